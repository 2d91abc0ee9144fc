"""Other people's clients, from a virtual environment that has no quantmesh in it."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.server import launch

HERE = Path(__file__).parent
BIN = HERE.parents[1] / ".cache/clients/bin"
PROTOS = HERE.parents[1] / "protos/quantmesh_protos/v1"


@pytest.fixture(scope="module")
def server(smol):
    keys = ("--api-key", "key", "--admin-key", "admin")
    with launch(smol, "--served-model-name", "smol", "--quantization", "int8", *keys) as launched:
        yield launched.wait()


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-3000:]
    return result.stdout


def test_langchain_chats_streams_and_calls_tools(server):
    found = json.loads(run(BIN / "python", HERE / "use_langchain.py", f"{server.url}/v1"))
    assert "Paris" in found["texts"][0] == found["texts"][1]
    assert found["tokens"][0] == found["tokens"][1] > 0
    assert found["structured"] == "Paris"
    assert found["calls"] == [["Capital", {"city": "Paris"}]] * 2
    assert found["after"]


def test_a_client_generated_from_the_proto_files_alone(server, tmp_path):
    files = [shutil.copy(PROTOS / name, tmp_path) for name in ("inference.proto", "admin.proto")]
    outputs = (f"{flag}={tmp_path}" for flag in ("--proto_path", "--python_out", "--grpc_python_out"))
    run(BIN / "python", "-m", "grpc_tools.protoc", *outputs, *files)
    found = run(BIN / "python", HERE / "use_stubs.py", server.grpc_address, env=os.environ | {"PYTHONPATH": tmp_path})
    assert json.loads(found) == ["The capital of France is Paris", "smol"]


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not installed")
def test_grpcurl_needs_no_proto_file(server):
    grpcurl = ("grpcurl", "-plaintext")
    address = server.grpc_address
    assert {"quantmesh.v1.Inference", "quantmesh.v1.Admin"} <= set(run(*grpcurl, address, "list").split())
    assert json.loads(run(*grpcurl, address, "grpc.health.v1.Health/Check")) == {"status": "SERVING"}
    request = json.dumps({"text": "The capital of France is", "sampling": {"max_tokens": 1, "temperature": 0}})
    reply = run(*grpcurl, "-H", "authorization: Bearer key", "-d", request, address, "quantmesh.v1.Inference/Generate")
    assert json.loads(reply)["text"] == " Paris"


def test_schemathesis_finds_no_server_error(llama, tmp_path):
    """Most made-up requests name no served model, so a hook gives those that have a name the right one."""
    hook = "@schemathesis.hook\ndef before_call(context, case, kwargs):\n"
    hook += "    if isinstance(case.body, dict) and isinstance(case.body.get('model'), str): case.body['model'] = 'm'\n"
    (tmp_path / "hooks.py").write_text(f"import schemathesis\n{hook}")
    environment = os.environ | {"SCHEMATHESIS_HOOKS": "hooks", "PYTHONPATH": tmp_path}
    with launch(llama, "--served-model-name", "m", "--max-model-len", 128) as server:
        options = [
            "--checks",
            "not_a_server_error",
            "--max-examples",
            300,
            "--seed",
            1,
            "--suppress-health-check",
            "all",
        ]
        print(run(BIN / "st", "run", f"{server.wait().url}/openapi.json", *options, cwd=tmp_path, env=environment))
        assert "status=500" not in server.output
        assert "Traceback" not in server.output
        for route in ("/v1/completions", "/v1/chat/completions", "/tokenize", "/detokenize"):
            assert f"route={route} status=200" in server.output
