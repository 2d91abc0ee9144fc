"""Names, defaults, keys, priorities, the log and the small routes, on one team's mesh."""

import asyncio
import contextlib
import re
from datetime import datetime
from importlib import metadata

import httpx
import numpy as np
import pytest
import yaml

from quantmesh import LLM, AsyncClient, Client, QuantmeshError, SamplingParams
from quantmesh.mesh.mesh_file import open_mesh_file
from tests.support import embedders, scripted, weather
from tests.support.server import NO_CERTIFICATES, launch_command, wait_until
from tests.support.team import KEYS, SYSTEM, bearing, post


def log_fields(mesh, request_id):
    line = wait_until(lambda: re.search(rf"request={request_id} route=.*", mesh.output))[0]
    return dict(field.split("=", 1) for field in line.split())


@contextlib.contextmanager
def backlog(mesh, label, priority, count=20):
    """Keeps endless requests open, far more than the model has slots."""
    body = {"model": "m", "prompt": "a", "max_tokens": 99_000, "ignore_eos": True, "stream": True, "priority": priority}
    with (
        httpx.Client(verify=NO_CERTIFICATES, headers=bearing(label), timeout=120) as client,
        contextlib.ExitStack() as stack,
    ):
        lines = [
            stack.enter_context(client.stream("POST", f"{mesh.url}/v1/completions", json=body)).iter_lines()
            for _ in range(count)
        ]
        wait_until(lambda: mesh.metrics("m", headers=bearing("ann"))["num_requests_waiting"] == count - 2)
        yield lines


@pytest.mark.parametrize(
    ("label", "priority", "cause"), [("ann", 1, "a more urgent request"), ("nightly", 0, "another API key")]
)
def test_a_chat_passes_a_batch_of_a_lower_priority_or_of_another_key(mesh, label, priority, cause):
    with backlog(mesh, label, priority):
        post(mesh, "/v1/chat/completions", model="m", messages=weather.HELLO, max_tokens=4)
        wait_until(lambda: f"was preempted, since {cause}" in mesh.output)


def test_grpc_has_a_priority_too(mesh):
    with backlog(mesh, "ann", 0), Client(mesh.grpc_address, api_key=KEYS["ann"]) as client:
        [result] = client.generate("a", SamplingParams(max_tokens=3, ignore_eos=True), model="m", priority=-1)
        assert len(result.outputs[0].token_ids) == 3


def test_a_model_answers_under_each_of_its_names(mesh, long_model):
    listed = [model["id"] for model in mesh.get("/v1/models", headers=bearing("ann")).json()["data"]]
    assert listed[:2] == ["m", "default"]
    replies = [post(mesh, "/v1/completions", model=name, prompt="The", seed=1) for name in listed[:2]]
    assert replies[0]["choices"] == replies[1]["choices"]
    assert replies[1]["model"] == "m"
    assert "is taken" in mesh.cli_error("deploy", long_model, "--served-model-name", "other", "default")


def test_a_models_defaults_count_unless_the_request_has_its_own(mesh):
    def text(model, messages, **fields):
        return post(mesh, "/v1/chat/completions", model=model, messages=messages, **fields)["choices"]

    explicit = {"temperature": 0.5, "top_k": 3, "max_tokens": 7, "seed": 3, "presence_penalty": 2}
    with_system = [{"role": "system", "content": SYSTEM}, *weather.HELLO]
    assert text("tuned", weather.HELLO) == text("m", with_system, **explicit)
    other = {"temperature": 1, "top_k": 0, "max_tokens": 20, "seed": 4, "presence_penalty": 0}
    other_system = [{"role": "system", "content": "Other."}, *weather.HELLO]
    assert text("tuned", other_system, **other) == text("m", other_system, **other)
    with Client(mesh.grpc_address, api_key=KEYS["ann"]) as client:
        tuned, plain = (client.chat(other_system, SamplingParams(**other), model=name) for name in ("tuned", "m"))
    assert tuned == plain


def test_default_template_variables_give_way_to_a_requests(tmp_path):
    with LLM(scripted.save(tmp_path), default_chat_template_kwargs="enable_thinking=false") as llm:

        def thinks(**options):
            return not llm.chat(weather.HELLO, **options)[0].prompt.endswith("</think>\n\n")

        assert [thinks(), thinks(reasoning_effort="high"), thinks(chat_template_kwargs={"enable_thinking": True})] == [
            False,
            True,
            True,
        ]


def test_apply_adds_and_revokes_a_key_at_every_gateway(mesh, mesh_file, document, tmp_path):
    def statuses(server):
        return [server.get("/v1/models", headers=bearing(key)).status_code for key in ("ann", "nightly", "sk-new")]

    changed = tmp_path / "mesh.yaml"
    changed.write_text(yaml.safe_dump(document | {"api_key": {"ann": KEYS["ann"], "bo": "sk-new"}}))
    with launch_command("gateway", "--address", mesh.grpc_address, "--api-key", *KEYS.values()) as further:
        assert "revoke the API key nightly" in mesh.cli("apply", changed, "--dry-run")
        assert statuses(mesh) == statuses(further.wait()) == [200, 200, 401]
        assert mesh.cli("apply", changed) == "revoke the API key nightly\nadd the API key bo\n"
        assert statuses(mesh) == [200, 401, 200]
        wait_until(lambda: statuses(further) == [200, 401, 200])
    with Client(mesh.grpc_address, api_key=KEYS["nightly"]) as client, pytest.raises(QuantmeshError, match="API key"):
        client.generate("a", model="m")

    changed.write_text(yaml.safe_dump({"models": document["models"]}))
    assert "only a restart" in mesh.cli_error("apply", changed)
    mesh.cli("apply", mesh_file)
    assert statuses(mesh) == [200, 200, 401]
    assert "sk-" not in mesh.output


def test_the_log_says_why_a_request_was_slow(mesh):
    wait_until(lambda: mesh.model_status("tuned")["asleep"])
    for request_id in ("cold", "warm"):
        headers = {"x-request-id": request_id}
        post(mesh, "/v1/completions", "nightly", headers, model="tuned", prompt=list(range(5, 45)))
    cold = log_fields(mesh, "cold")
    assert 0 < float(cold["queued"]) <= float(cold["first_token"]) <= float(cold["seconds"])
    assert (cold["cached"], log_fields(mesh, "warm")["cached"], cold["key"]) == ("0", "32", "nightly")
    assert re.search(r'key_prompt_tokens_total{key="nightly"} [1-9]', mesh.get("/metrics", headers=bearing("ann")).text)

    mesh.get("/v1/nothing%0Ahere?secret=1", headers={"x-request-id": "lost", **bearing("ann")})
    assert log_fields(mesh, "lost")["path"] == "/v1/nothing%0Ahere"
    for event in ("is loading from", "goes to sleep, since it has had no request", "wakes, since a request"):
        assert f"'tuned' {event}" in mesh.output
    for line in mesh.output.partition("  curl ")[2].splitlines()[1:]:
        assert datetime.fromisoformat(line.split()[0]).tzinfo


def test_the_running_mesh_is_printed_as_a_file_that_apply_finds_unchanged(mesh, long_model, tmp_path, monkeypatch):
    mesh.cli("deploy", long_model, "--served-model-name", "extra", "--default-system-prompt", "${HOME}")
    try:
        wait_until(lambda: "A restart would forget 'extra';" in mesh.output)
        (file := tmp_path / "saved.yaml").write_text(mesh.cli("status", "--mesh-file"))
        assert "sk-" not in file.read_text()
        for label, key in KEYS.items():
            monkeypatch.setenv(f"QUANTMESH_KEY_{label.upper()}", key)
        saved = open_mesh_file(file, {})
        assert (saved.mesh.api_key, saved.models[-1].default_system_prompt) == (KEYS, "${HOME}")
        assert mesh.cli("apply", file, "--prune", "--dry-run") == "Nothing to change\n"
    finally:
        mesh.cli("undeploy", "extra")


def test_the_routes_that_describe_a_server(mesh):
    def get(path):
        return mesh.get(path, headers=bearing("ann")).json()

    assert get("/version") == {"version": metadata.version("quantmesh")}
    props = get("/props?model=tuned")
    assert props["default_generation_settings"]["params"]["top_k"] == 3
    assert props["default_generation_settings"]["n_ctx"] == get("/v1/models/tuned")["max_model_len"]
    info = get("/tokenizer_info?model=default")
    assert (info["eos_token"], info["chat_template"]) == (props["eos_token"], props["chat_template"])
    assert "<|im_start|>" in info["chat_template"]


def test_scores_and_vectors_are_those_of_llm(mesh):
    texts = embedders.TEXTS * 40
    queries = texts[::-1]
    with LLM(embedders.download(embedders.MINILM), threads=1) as llm:
        vectors = llm.embed(texts)
    with LLM(embedders.download(embedders.RERANKER), threads=1) as llm:
        scores = llm.score(queries, texts)

    async def ask():
        async with AsyncClient(mesh.grpc_address, api_key=KEYS["ann"]) as client:
            return await client.embed(texts[:3], model="embed"), await client.score(
                queries[:3], texts[:3], model="rank"
            )

    with Client(mesh.grpc_address, api_key=KEYS["ann"]) as client:
        assert client.embed(texts, model="embed") == vectors
        assert client.score(queries, texts, model="rank") == scores
    assert asyncio.run(ask()) == (vectors[:3], scores[:3])

    reply = post(mesh, "/v1/score", model="rank", text_1=queries[:3], text_2=texts[:3])
    assert [item["score"] for item in reply["data"]] == [result.outputs.score for result in scores[:3]]
    reply = post(mesh, "/score", model="embed", queries=texts[0], documents=texts[:3])
    cosines = [np.dot(vectors[0].outputs.embedding, result.outputs.embedding) for result in vectors[:3]]
    assert [item["score"] for item in reply["data"]] == pytest.approx(cosines, abs=1e-6)
