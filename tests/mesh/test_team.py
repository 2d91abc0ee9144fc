"""One mesh with several kinds of model: sleep, autoscaling, adapters, embeddings and `apply`. The tests go in order."""

import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import numpy as np
import openai
import psutil
import pytest
import yaml

from quantmesh import LLM, Client, LoRARequest, SamplingParams
from quantmesh_protos.runtime.channels import open_channel
from quantmesh_protos.v1 import inference_pb2 as pb
from quantmesh_protos.v1.inference_pb2_grpc import InferenceStub
from tests.support import adapters, embedders, tiny
from tests.support.gguf_export import export
from tests.support.server import command, is_alive, launch, launch_command, wait_until
from tests.support.traffic import connect, stream, text

LONG = 2500


@pytest.fixture(scope="module")
def files(long_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("team")
    for seed, name in enumerate("ab"):
        adapters.save(long_model, folder / name, seed)
    return folder


@pytest.fixture(scope="module")
def models(long_model, files):
    return [
        {"model": str(long_model), "served_model_name": "m", "threads": 1, "lora_modules": {"a": str(files / "a")}},
        {
            "model": str(long_model),
            "served_model_name": "rare",
            "min_replicas": 0,
            "idle_timeout": 1,
            "max_num_seqs": 1,
        },
        {"model": str(embedders.download(embedders.MINILM)), "served_model_name": "embed", "threads": 1},
        {"model": str(embedders.download(embedders.RERANKER)), "served_model_name": "rank", "threads": 1},
    ]


def write(files, models):
    (files / "mesh.yaml").write_text(yaml.safe_dump({"models": models}))
    return files / "mesh.yaml"


@pytest.fixture(scope="module")
def server(files, models):
    with launch_command("serve", "--config", write(files, models)) as launched:
        yield launched.wait()


@pytest.fixture(scope="module")
def texts(long_model, files):
    """The long text under no adapter, and under each."""
    params = SamplingParams(max_tokens=LONG, seed=1, ignore_eos=True)
    requests = [None, *(LoRARequest(name, 1, files / name) for name in "ab")]
    with LLM(long_model, threads=1) as llm:
        results = llm.generate(["The"] * 3, params, lora_request=requests)
    return {name: each.outputs[0].text for name, each in zip("mab", results, strict=True)}


def model_status(server, name):
    return next(each for each in server.status()["models"] if each["name"] == name)


def workers(server, name):
    return [psutil.Process(each["ranks"][0]["pid"]) for each in server.replicas(name) if each["state"] == "ready"]


def listed(server):
    return {each["id"]: each.get("parent") for each in httpx.get(f"{server.url}/v1/models").json()["data"]}


def refusal(server, *arguments):
    result = subprocess.run(command(*arguments, "--address", server.grpc_address), capture_output=True, text=True)
    assert result.returncode == 1
    return result.stderr


def test_an_idle_model_sleeps_stays_listed_and_wakes(server, texts):
    wait_until(lambda: not server.replicas("rare"))
    assert (server.health(), "rare" in listed(server), server.metrics()["model_asleep"]) == (200, True, 1)
    assert "asleep" in server.admin("status")
    assert httpx.post(f"{server.url}/tokenize", json={"model": "rare", "prompt": "a"}).json()["count"] == 1
    assert model_status(server, "rare")["asleep"]

    wakes, pieces = server.metrics()["model_wakes_total"], stream(server.url, LONG, "rare")
    first, [worker] = next(pieces), workers(server, "rare")
    assert first + "".join(pieces) == texts["m"]
    wait_until(lambda: not is_alive(worker))
    assert server.metrics()["model_wakes_total"] == wakes + 1


def test_the_count_follows_the_queue_and_drains_before_it_shrinks(server, texts):
    server.admin("scale", "rare", "--replicas", 1, "--min-replicas", 0, "--max-replicas", 2)
    endless = {"model": "rare", "prompt": "a", "max_tokens": 90_000, "stream": True, "extra_body": {"ignore_eos": True}}
    held = [connect(server.url).completions.create(**endless) for _ in range(2)]
    wait_until(lambda: len(workers(server, "rare")) == 2)
    with ThreadPoolExecutor() as pool:
        last = pool.submit(text, server.url, LONG, "rare")
        wait_until(lambda: server.metrics()["queue_length"] == 3)
        for each in held:
            each.close()
        assert last.result() == texts["m"]
    wait_until(lambda: not server.replicas("rare"))


def test_adapters_come_and_go_while_they_stream(server, files, texts):
    assert listed(server) == {"m": None, "a": "m", "rare": None, "embed": None, "rank": None}
    server.admin("load-adapter", "m", "b", "b", cwd=files)
    assert f"b adapts m: {files / 'b'}" in server.admin("status")
    assert connect(server.url).completions.create(model="b", prompt="a").model == "b"
    streams = {name: stream(server.url, LONG, name) for name in "mab"}
    firsts = {name: next(each) for name, each in streams.items()}
    with ThreadPoolExecutor() as pool:
        rests = pool.map("".join, streams.values())
        workers(server, "m")[0].kill()
        server.admin("unload-adapter", "b")
        assert {name: firsts[name] + rest for name, rest in zip(firsts, rests, strict=True)} == texts
    assert len(set(texts.values())) == 3
    with pytest.raises(openai.NotFoundError):
        text(server.url, model="b")


def test_a_sleeping_model_takes_an_adapter_and_a_new_controller_keeps_it(server, files, texts):
    server.admin("load-adapter", "rare", "b", files / "b")
    assert model_status(server, "rare")["asleep"]
    psutil.Process(server.status()["controller"]["pid"]).kill()
    with Client(server.grpc_address) as client:
        [result] = client.generate("The", SamplingParams(max_tokens=LONG, seed=1, ignore_eos=True), model="b")
    assert result.outputs[0].text == texts["b"]


def test_a_bad_adapter_is_refused_and_changes_nothing(server, files, long_model):
    before = listed(server)
    assert "is taken" in refusal(server, "load-adapter", "m", "b", files / "b")
    assert "is taken" in refusal(server, "deploy", long_model, "--lora-modules", f"c={files / 'a'}", f"m={files / 'b'}")
    assert "is no adapter" in refusal(server, "load-adapter", "m", "c", long_model)
    assert "need a model that generates" in refusal(server, "load-adapter", "embed", "c", files / "a")
    assert "is not loaded; these are: a, b" in refusal(server, "unload-adapter", "c")
    assert listed(server) == before


def test_embeddings_are_the_same_on_every_route(server, models):
    given = embedders.TEXTS * 12  # more than one part
    with LLM(models[2]["model"]) as llm:
        results = llm.embed(given, dimensions=64)
    expected, tokens = [each.outputs.embedding for each in results], sum(len(each.prompt_token_ids) for each in results)
    workers(server, "embed")[0].kill()
    for options in ({}, {"encoding_format": "float"}):  # the client's default is base64
        reply = connect(server.url).embeddings.create(model="embed", input=given, dimensions=64, **options)
        assert ([each.embedding for each in reply.data], reply.usage.prompt_tokens) == (expected, tokens)
    with open_channel(server.grpc_address) as channel:
        request = pb.EmbedRequest(model="embed", inputs=[pb.Prompt(text=each) for each in given], dimensions=64)
        assert [list(each.values) for each in InferenceStub(channel).Embed(request).embeddings] == expected


def test_rerank_gives_the_best_first(server, models):
    query, documents = "How is the soup made?", embedders.TEXTS
    with LLM(models[3]["model"]) as llm:
        scores = [each.outputs.score for each in llm.score(query, documents)]
    expected = [(index, scores[index]) for index in np.argsort(scores)[:-4:-1]]
    body = {"model": "rank", "query": query, "documents": [{"text": documents[0]}, *documents[1:]], "top_n": 3}
    results = httpx.post(f"{server.url}/v1/rerank", json=body).json()["results"]
    assert [(each["index"], each["relevance_score"]) for each in results] == expected
    assert "soup" in results[0]["document"]["text"]
    for path in ("/rerank", "/v2/rerank"):
        assert httpx.post(server.url + path, json=body).json()["results"] == results
    listed = {model.id: model.capabilities for model in connect(server.url).models.list()}
    assert (listed["rank"], listed["embed"], "completion" in listed["rare"]) == (["rerank"], ["embedding"], True)
    with open_channel(server.grpc_address) as channel:
        reply = InferenceStub(channel).Rerank(pb.RerankRequest(model="rank", query=query, documents=documents, top_n=3))
        assert [(each.index, each.relevance_score) for each in reply.results] == expected
        with pytest.raises(grpc.RpcError, match="it is a cross-encoder"):
            InferenceStub(channel).Embed(pb.EmbedRequest(model="rank", inputs=[pb.Prompt(text="a")]))


@pytest.mark.parametrize(
    ("route", "body", "message"),
    [
        ("embeddings", {"model": "m", "input": "a"}, "it generates text"),
        ("completions", {"model": "embed", "prompt": "a"}, "it is an embedding model"),
        (
            "chat/completions",
            {"model": "rank", "messages": [{"role": "user", "content": "a"}]},
            "it is a cross-encoder",
        ),
        ("embeddings", {"model": "embed", "input": "a " * 300}, "truncate_prompt_tokens"),
        ("embeddings", {"model": "embed", "input": []}, "input: give from 1 to 2048"),
        ("embeddings", {"model": "embed", "input": [True]}, "input: give a string"),
        ("embeddings", {"model": "embed", "input": [101, 2**40, 102]}, "1099511627776"),
        ("embeddings", {"model": "embed", "input": "a", "normalize": False}, "normalize: it is not supported"),
        ("rerank", {"model": "rank", "query": "a", "documents": [{"image": "b"}]}, "documents: give strings"),
    ],
)
def test_a_wrong_request_gets_a_400_that_says_why(server, route, body, message):
    reply = httpx.post(f"{server.url}/v1/{route}", json=body)
    assert (reply.status_code, message in reply.json()["error"]["message"]) == (400, True), reply.text


def test_apply_changes_only_what_differs_and_drops_no_stream(server, files, models, texts):
    assert server.admin("apply", write(files, models)).splitlines() == [
        "scale rare: max_replicas 2 -> null",
        "keep the adapter b: only --prune removes it",
    ]
    assert listed(server)["b"] == "rare"

    file = write(files, [models[0] | {"lora_modules": [f"a={files / 'b'}"]}, models[2] | {"max_model_len": 99}])
    plan = ["load the adapter a for m", "replace embed: max_model_len null -> 99"]
    before = {name: workers(server, name) for name in ("m", "embed")}
    kept = [f"keep {name}: only --prune removes it" for name in ("rank", "rare")]
    assert server.admin("apply", file, "--dry-run").splitlines() == [*plan, *kept]
    assert workers(server, "embed") == before["embed"]

    pieces = stream(server.url, LONG, "a")
    first = next(pieces)
    assert server.admin("apply", file, "--prune").splitlines() == [*plan, "undeploy rank", "undeploy rare"]
    assert (first + "".join(pieces), text(server.url, LONG, "a")) == (texts["a"], texts["b"])
    assert (workers(server, "m"), listed(server).keys()) == (before["m"], {"m", "a", "embed"})


@pytest.mark.slow
def test_a_folder_of_models_takes_turns_in_a_store_that_holds_two(llama, tmp_path):
    folder, store = tmp_path / "models", tmp_path / "store"
    shutil.copytree(llama, folder / "one")
    tiny.save(folder / "two", seed=2)
    export(tiny.save(tmp_path / "third", seed=3), folder / "three.gguf")
    (folder / "broken.gguf").write_text("hello")
    room = int(2.7 * (llama / "model.safetensors").stat().st_size)
    with launch(folder, "--store", store, "--store-max-bytes", room, "--dtype", "float32") as server:
        assert listed(server.wait()).keys() == {"one", "two", "three"}
        assert "broken is left out" in server.output
        assert [each["name"] for each in server.status()["models"] if each["asleep"]] == ["one"]
        first = [text(server.url, model=name) for name in ("one", "two", "three")]
        assert [text(server.url, model=name) for name in ("one", "two", "three")] == first
        assert (len(set(first)), len(list(store.iterdir())), server.health()) == (3, 2, 200)
