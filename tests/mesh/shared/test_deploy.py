"""deploy, scale, undeploy and status."""

import json
import os
import re
import shutil
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import openai
import psutil
import pytest
from tokenizers import Tokenizer, models

from quantmesh import LLM, SamplingParams
from quantmesh_infer.engine.backends.machine import usable_cores
from quantmesh_protos.runtime.channels import open_channel
from quantmesh_protos.v1.admin_pb2 import DeployRequest
from quantmesh_protos.v1.admin_pb2_grpc import AdminStub
from tests.support import command_line, tiny
from tests.support.server import command, is_alive, launch_command, wait_until
from tests.support.traffic import LONG, disturbed, stream, text, traffic


def expected(model, seed=1, **options):
    with LLM(model, **options) as llm:
        return llm.generate("The", SamplingParams(max_tokens=40, seed=seed, ignore_eos=True))[0].outputs[0].text


@pytest.mark.parametrize("rank_count", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_a_model_is_deployed_beside_others_and_undeployed(server, llama, rank_count):
    listed_before = server.listed()
    name = llama.name
    server.cli("deploy", name, "--tensor-parallel-size", rank_count, "--quantization", "int8", cwd=llama.parent)
    assert text(server.url, model=name) == expected(llama, tensor_parallel_size=rank_count, quantization="int8")
    assert f'model="{name}"' in server.get("/metrics").text

    [replica] = server.replicas(name)
    assert replica["state"] == "ready"
    assert [rank["node"] for rank in replica["ranks"]] == ["127.0.0.1"] * rank_count
    assert f"{replica['ranks'][-1]['pid']}@127.0.0.1" in server.cli("status")
    [printed] = [model for model in json.loads(server.cli("status", "--json"))["models"] if model["name"] == name]
    assert printed["replicas"][0]["ranks"] == replica["ranks"]

    processes = [psutil.Process(rank["pid"]) for rank in replica["ranks"]]
    server.cli("undeploy", name)
    wait_until(lambda: not any(map(is_alive, processes)))
    assert server.listed() == listed_before
    wait_until(lambda: f'model="{name}"' not in server.get("/metrics").text)


def test_replicas_share_an_entry_take_turns_and_drain(server, texts):
    server.cli("scale", "m", "--replicas", 2)
    workers = server.workers()
    mapped = {region.path for worker in workers for region in worker.memory_maps()}
    # One shard is the model's, and one is its adapter's.
    assert len([path for path in mapped if path.endswith("rank-0.bin")]) == 2
    share = f"{max(1, usable_cores() // 2)} thread"
    wait_until(lambda: all(replica["kernels"].startswith(share) for replica in server.replicas()))

    streams = [stream(server.url, LONG) for _ in workers]
    firsts = [next(pieces) for pieces in streams]
    assert [server.load_of(worker).running for worker in workers] == [1, 1]
    with ThreadPoolExecutor() as pool:
        rests = pool.map("".join, streams)
        # With no replica left, nothing could resume a stream that was cut off.
        server.cli("scale", "m", "--replicas", 0)
        assert [first + rest for first, rest in zip(firsts, rests, strict=True)] == [texts["m"]] * 2
    wait_until(lambda: not any(map(is_alive, workers)))
    with pytest.raises(openai.InternalServerError, match="scaled to zero"):
        text(server.url)
    server.cli("scale", "m", "--replicas", 1)
    assert text(server.url, LONG) == texts["m"]


def test_an_error_longer_than_a_grpc_status_still_arrives(server, tmp_path):
    for index in range(100):
        (tmp_path / f"{index}{'é' * 100}.gguf").touch()
    assert "is ambiguous" in server.cli_error("deploy", tmp_path)


def test_a_second_gateway_serves_the_same_mesh(server):
    with launch_command("gateway", "--address", server.grpc_address) as second:
        wait_until(lambda: second.wait().health() == 200)
        assert text(second.url) == text(server.url)
        assert second.replicas() == server.replicas()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["deploy", "absent.gguf"], "no such file"),
        (["deploy", "owner/model", "--port", 9], "port is for starting a mesh"),
        (["deploy", "owner/model", "--trust-remote-code"], "a request cannot change that"),
    ],
)
def test_a_refusal_is_one_line_and_changes_nothing(server, arguments, message):
    error = server.cli_error(*arguments)
    assert error.count("\n") == 1
    assert message in error
    assert server.model_names() == ["m", "rare"]


def test_a_refused_command_exits_with_one_line_and_status_one(server):
    scale = command("scale", "absent", "--replicas", 2, "--address", server.grpc_address)
    result = subprocess.run(scale, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (1, "error: the model 'absent' is not deployed; these are: m, rare\n")
    assert server.model_names() == ["m", "rare"]


def test_a_deploy_over_a_name_fails_no_request_and_a_failed_one_leaves_the_old(server, long_model):
    deploy = ("deploy", long_model, "--served-model-name", "swapped", "--threads", 1)
    server.cli(*deploy)
    [old_worker] = server.workers("swapped")
    old_text = text(server.url, model="swapped", seed=0)
    new_text = expected(long_model, 0, quantization="rtn", quant_kwargs="num_bits=3")
    assert new_text != old_text

    with traffic(server.url, clients=1, model="swapped") as [received]:
        server.cli_error(*deploy, "--quantization", "rtn", "--quant-kwargs", "num_bitz=3")
        assert server.workers("swapped") == [old_worker]
        server.cli(*deploy, "--quantization", "rtn", "--quant-kwargs", "num_bits=3")
        assert text(server.url, model="swapped", seed=0) == new_text
        wait_until(lambda: received[-1] == new_text)
    assert received == sorted(received, key=[old_text, new_text].index)
    wait_until(lambda: not is_alive(old_worker))


def test_the_store_is_listed_and_pruned_of_what_is_not_in_use(server, texts, tmp_path):
    def entries():
        return json.loads(command_line.output("store", "ls", "--json"))["entries"]

    LLM(tiny.save(tmp_path)).close()
    newest = entries()[0]
    assert (newest["model"], newest["in_use"]) == (str(tmp_path), False)
    assert str(tmp_path) in command_line.output("store", "ls")

    assert disturbed(server.url, LONG, lambda: command_line.output("store", "prune")) == texts["m"]
    assert {entry["in_use"] for entry in entries()} == {True}
    assert set(os.listdir(os.environ["QUANTMESH_STORE"])) - {"quantmesh-prefixes"} == {
        entry["key"] for entry in entries()
    }


def test_workers_run_as_their_user_would_run_them(server, tmp_path):
    worker = server.worker
    assert worker.nice() == psutil.Process().nice()
    folder = Path(worker.environ()["QUANTMESH_EMBEDDED_RAY"])
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    (tmp_path / "text.gguf").write_text("hello")
    # Ray's processes have another HOME, and must still expand this path as their user would.
    from_home = f"~/{os.path.relpath(tmp_path / 'text.gguf', Path.home())}"
    with open_channel(server.grpc_address) as channel, pytest.raises(grpc.RpcError, match="is not a GGUF file"):
        list(AdminStub(channel).Deploy(DeployRequest(options=json.dumps({"model": from_home}))))


def test_a_tokenizer_that_cannot_encode_fails_its_deploy_and_no_other(server, llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "bad")
    Tokenizer(models.WordLevel({"a": 0, "b": 1}, unk_token="[UNK]")).save(str(folder / "tokenizer.json"))
    assert "Missing [UNK] token" in server.cli_error("deploy", folder)

    server.cli("deploy", llama, "--served-model-name", "sound")
    assert text(server.url, model="sound")
    assert server.model_names() == ["m", "rare", "sound"]


def test_a_deployment_stays_one_version_of_its_checkpoint(server, tmp_path):
    folder = tiny.save(tmp_path / "model")
    kept = shutil.copytree(folder, tmp_path / "kept")
    deployed = server.run_cli("deploy", folder, "--served-model-name", "pinned")
    before = text(server.url, model="pinned")
    tiny.save(folder, seed=1)
    shutil.rmtree(re.search(r"Stored the shards in (\S+)", deployed.stderr)[1])

    assert "has changed since it was deployed" in server.cli_error("scale", "pinned", "--replicas", 2)
    assert text(server.url, model="pinned") == before

    psutil.Process(server.replicas("pinned")[0]["ranks"][0]["pid"]).kill()
    with pytest.raises(openai.APIError, match="has changed since it was deployed"):
        text(server.url, model="pinned")
    assert "has changed since it was deployed" in server.replicas("pinned")[0]["problem"]
    assert server.health() == 200  # The other model still answers.

    shutil.copytree(kept, folder, dirs_exist_ok=True)
    wait_until(lambda: server.replicas("pinned")[0]["state"] == "ready")
    assert text(server.url, model="pinned") == before


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "attacker.example:8000"}, 403),
        ({"Origin": "https://attacker.example"}, 403),
        ({"Origin": "http://localhost.attacker.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "localhost:8000", "Origin": "http://localhost:3000"}, 200),
        ({"Host": "[::1]:8000", "Origin": "vscode-webview://editor"}, 200),
    ],
)
def test_another_sites_page_cannot_use_a_keyless_server(server, headers, status):
    reply = server.post("/v1/completions", json={"model": "m", "prompt": "a"}, headers=headers)
    assert (reply.status_code, "--allowed-origins" in reply.text) == (status, status == 403)
