"""deploy, scale, undeploy and status, on one embedded Ray."""

import json
import os
import re
import shutil
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import httpx
import openai
import psutil
import pytest
from tokenizers import Tokenizer, models

from quantmesh import LLM, SamplingParams
from quantmesh_infer.engine.backends.machine import usable_cores
from quantmesh_protos.runtime.channels import open_channel
from quantmesh_protos.v1.admin_pb2 import DeployRequest
from quantmesh_protos.v1.admin_pb2_grpc import AdminStub
from tests.support import tiny
from tests.support.server import command, is_alive, launch, launch_command, wait_until
from tests.support.traffic import disturbed, stream, text, traffic


@pytest.fixture(scope="module")
def server(long_model):
    with launch(long_model, "--served-model-name", "m", "--threads", 1) as launched:
        yield launched.wait()


def expected(model, seed=1, **options):
    with LLM(model, **options) as llm:
        return llm.generate("The", SamplingParams(max_tokens=40, seed=seed, ignore_eos=True))[0].outputs[0].text


def test_a_model_is_deployed_beside_another_and_undeployed(server, llama):
    server.admin("deploy", llama.name, "--tensor-parallel-size", 3, "--quantization", "int8", cwd=llama.parent)
    assert text(server.url, model=llama.name) == expected(llama, tensor_parallel_size=3, quantization="int8")
    [replica] = server.replicas(llama.name)
    assert (replica["state"], [rank["node"] for rank in replica["ranks"]]) == ("ready", ["127.0.0.1"] * 3)
    assert f"{replica['ranks'][2]['pid']}@127.0.0.1" in server.admin("status")
    assert json.loads(server.admin("status", "--json"))["models"][1]["replicas"][0]["ranks"] == replica["ranks"]

    ranks = [psutil.Process(rank["pid"]) for rank in replica["ranks"]]
    server.admin("undeploy", llama.name)
    wait_until(lambda: not any(map(is_alive, ranks)))
    assert [model["id"] for model in httpx.get(f"{server.url}/v1/models").json()["data"]] == ["m"]


def test_replicas_share_an_entry_take_turns_and_drain(server):
    whole = text(server.url, 3000)
    server.admin("scale", "m", "--replicas", 2)
    workers = [psutil.Process(replica["ranks"][0]["pid"]) for replica in server.replicas()]
    assert len({m.path for worker in workers for m in worker.memory_maps() if m.path.endswith("rank-0.bin")}) == 1

    share = f"{max(1, usable_cores() // 2)} thread"
    wait_until(lambda: all(replica["kernels"].startswith(share) for replica in server.replicas()))

    streams = [stream(server.url, 3000) for _ in workers]
    firsts = [next(each) for each in streams]
    assert [server.load_of(worker).running for worker in workers] == [1, 1]
    with ThreadPoolExecutor() as pool:
        rests = pool.map("".join, streams)
        server.admin("scale", "m", "--replicas", 0)  # so nothing could resume them
        assert [first + rest for first, rest in zip(firsts, rests, strict=True)] == [whole, whole]
    wait_until(lambda: not any(map(is_alive, workers)))
    with pytest.raises(openai.InternalServerError, match="scaled to zero"):
        text(server.url)
    server.admin("scale", "m", "--replicas", 1)
    assert text(server.url, 3000) == whole


def test_an_error_longer_than_a_grpc_status_still_arrives(server, tmp_path):
    for index in range(100):
        (tmp_path / f"{index}{'é' * 100}.gguf").touch()
    with pytest.raises(subprocess.CalledProcessError) as caught:
        server.admin("deploy", tmp_path, stderr=subprocess.STDOUT)
    assert "is ambiguous" in caught.value.output


def test_a_second_gateway_serves_the_same_mesh(server):
    with launch_command("gateway", "--address", server.grpc_address) as second:
        wait_until(lambda: second.wait().health() == 200)
        assert text(second.url) == text(server.url)
        assert second.replicas() == server.replicas()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["scale", "absent", "--replicas", 2], "the model 'absent' is not deployed; these are: m"),
        (["deploy", "absent.gguf"], "no such file"),
        (["deploy", "owner/model", "--port", 9], "port is for starting a mesh"),
        (["deploy", "owner/model", "--trust-remote-code"], "a request cannot change that"),
    ],
)
def test_a_refusal_is_one_line_and_changes_nothing(server, arguments, message):
    result = subprocess.run(command(*arguments, "--address", server.grpc_address), capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert message in result.stderr
    assert [model["name"] for model in server.status()["models"]] == ["m"]


def test_a_deploy_over_a_name_fails_no_request_and_a_failed_one_leaves_the_old(server, long_model):
    new = {"quantization": "rtn", "quant_kwargs": "num_bits=3"}
    before, after, old = text(server.url, seed=0), expected(long_model, 0, **new), server.worker
    deploy = (
        "deploy",
        long_model,
        "--served-model-name",
        "m",
        "--threads",
        1,
        "--quantization",
        "rtn",
        "--quant-kwargs",
    )
    with traffic(server.url, clients=1) as [texts]:
        with pytest.raises(subprocess.CalledProcessError):
            server.admin(*deploy, "num_bitz=3")
        assert server.worker == old
        server.admin(*deploy, "num_bits=3")
        assert text(server.url, seed=0) == after != before
        wait_until(lambda: texts[-1] == after)
    assert texts == sorted(texts, key=[before, after].index)
    wait_until(lambda: not is_alive(old))


def test_the_store_is_listed_and_pruned_of_what_is_not_in_use(server, tmp_path):
    LLM(tiny.save(tmp_path)).close()

    def entries():
        return json.loads(subprocess.check_output(command("store", "ls", "--json")))["entries"]

    assert (entries()[0]["model"], entries()[0]["in_use"]) == (str(tmp_path), False)
    assert str(tmp_path) in subprocess.check_output(command("store", "ls"), text=True)
    whole = text(server.url, 500)
    assert disturbed(server.url, 500, lambda: subprocess.run(command("store", "prune"), check=True)) == whole
    assert {entry["in_use"] for entry in entries()} == {True}
    assert len(os.listdir(os.environ["QUANTMESH_STORE"])) == len(entries())


def test_workers_run_as_their_user_would_run_them(server, tmp_path):
    worker = server.worker
    assert worker.nice() == psutil.Process().nice()
    folder = Path(worker.environ()["QUANTMESH_EMBEDDED_RAY"])
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    (tmp_path / "text.gguf").write_text("hello")
    from_home = f"~/{os.path.relpath(tmp_path / 'text.gguf', Path.home())}"  # which Ray's processes have to expand
    with open_channel(server.grpc_address) as channel, pytest.raises(grpc.RpcError, match="is not a GGUF file"):
        list(AdminStub(channel).Deploy(DeployRequest(options=json.dumps({"model": from_home}))))


def test_a_tokenizer_that_cannot_encode_fails_its_deploy_and_no_other(server, llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "bad")
    Tokenizer(models.WordLevel({"a": 0, "b": 1}, unk_token="[UNK]")).save(str(folder / "tokenizer.json"))
    with pytest.raises(subprocess.CalledProcessError) as caught:
        server.admin("deploy", folder, stderr=subprocess.STDOUT)
    assert "Missing [UNK] token" in caught.value.output

    server.admin("deploy", llama, "--served-model-name", "brief")
    assert text(server.url, model="brief")
    assert 'model="brief"' in httpx.get(f"{server.url}/metrics").text
    server.admin("undeploy", "brief")
    wait_until(lambda: 'model="brief"' not in httpx.get(f"{server.url}/metrics").text)
    assert [model["name"] for model in server.status()["models"]] == ["m"]


def test_a_deployment_stays_one_version_of_its_checkpoint(server, tmp_path):
    folder = tiny.save(tmp_path / "model")
    kept = shutil.copytree(folder, tmp_path / "kept")
    output = server.admin("deploy", folder, "--served-model-name", "pinned", stderr=subprocess.STDOUT)
    before = text(server.url, model="pinned")
    tiny.save(folder, seed=1)
    shutil.rmtree(re.search(r"Stored the shards in (\S+)", output)[1])

    with pytest.raises(subprocess.CalledProcessError) as caught:
        server.admin("scale", "pinned", "--replicas", 2, stderr=subprocess.STDOUT)
    assert "has changed since it was deployed" in caught.value.output
    assert text(server.url, model="pinned") == before

    psutil.Process(server.replicas("pinned")[0]["ranks"][0]["pid"]).kill()
    with pytest.raises(openai.APIError, match="has changed since it was deployed"):
        text(server.url, model="pinned")
    assert "has changed since it was deployed" in server.replicas("pinned")[0]["problem"]
    assert server.health() == 200  # The other model still answers.

    shutil.copytree(kept, folder, dirs_exist_ok=True)
    wait_until(lambda: server.replicas("pinned")[0]["state"] == "ready")
    assert text(server.url, model="pinned") == before
    server.admin("undeploy", "pinned")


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
    reply = httpx.post(f"{server.url}/v1/completions", json={"model": "m", "prompt": "a"}, headers=headers)
    assert (reply.status_code, "--allowed-origins" in reply.text) == (status, status == 403)
