"""What users wrote and stored with release 0.1, against this code. It needs the repository's history."""

import itertools
import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import httpx
import pytest

from quantmesh import LLM
from quantmesh.cli.mesh_file import read_mesh_file
from tests.support import command_line, loading, tiny
from tests.support.compare import EXACT, MATCH, relative_error
from tests.support.server import command, launch, launch_command

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
RELEASE = "99af1f9"
PACKAGES = ("", "protos", "kernels", "loader_svc", "infer_svc", "gateway")


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    """That release's source."""
    folder = tmp_path_factory.mktemp("release")
    subprocess.run(["tar", "-x"], input=subprocess.check_output(["git", "archive", RELEASE], cwd=ROOT), cwd=folder)
    return folder


def blocks(old, language, page="**/*.md"):
    found = command_line.blocks(language, [each.read_text() for each in sorted(old.glob(page))])
    assert found
    return found


def run_old(old, *arguments):
    """Runs that release's command, which exports without its kernels. -S keeps this checkout's install out of sight."""
    path = os.pathsep.join([*(str(old / name) for name in PACKAGES), sysconfig.get_path("purelib")])
    line = [sys.executable, "-S", "-m", "quantmesh", *map(str, arguments)]
    subprocess.run(line, env=os.environ | {"PYTHONPATH": path}, cwd=old, check=True)


def test_its_python_example_runs(old, capsys):
    for block in blocks(old, "python"):
        exec(block, {})
        assert capsys.readouterr().out.strip()


def test_its_commands_mean_what_they_say(old):
    found = [arguments for block in blocks(old, "sh") for arguments in command_line.commands(block)]
    assert len(found) > 15
    for arguments in found:
        values = command_line.parse(arguments)
        for flag, value in itertools.pairwise(arguments):
            if flag.startswith("--"):
                assert str(values[flag[2:].replace("-", "_")]) == value


def test_its_tools_and_overrides_run(old, llama, tmp_path):
    (tmp_path / "sample.txt").write_text(tiny.PROSE)
    for arguments in command_line.commands(blocks(old, "sh", "docs/formats.md")[0]):
        own = [llama if word in ("MODEL", "owner/repo:Q4_K_M") else word for word in arguments]
        assert subprocess.check_output(command(*own), cwd=tmp_path)
    (file := tmp_path / "overrides.yaml").write_text(*blocks(old, "yaml", "docs/formats.md"))
    LLM(llama, quantization="rtn", quant_kwargs=file).close()


def test_its_mesh_files_serve_and_its_first_steps_run(old, llama, tmp_path):
    (file := tmp_path / "mesh.yaml").write_text(*blocks(old, "yaml", "docs/reference.md"))
    assert [model.quantization for model in read_mesh_file(file, {})[0]] == [None, "int4"]
    serve, *others = command_line.commands(blocks(old, "sh", "docs/deploy.md")[0])
    with launch_command(*serve[:-1], old / serve[-1]) as server:
        for name in ("chat", "small"):
            body = {"model": name, "prompt": "The capital of France is", "max_tokens": 1, "temperature": 0}
            reply = httpx.post(f"{server.wait().url}/v1/completions", json=body, timeout=120).json()
            assert reply["choices"][0]["text"] == " Paris"
        for arguments in others:
            assert server.admin(*(llama if word == "model.gguf" else word for word in arguments))


def test_stubs_of_its_protos_chat_and_administer(old, smol, tmp_path):
    protos = old / "protos/quantmesh_protos/v1"
    outputs = [f"--proto_path={protos}", f"--python_out={tmp_path}", f"--grpc_python_out={tmp_path}"]
    subprocess.run([sys.executable, "-m", "grpc_tools.protoc", *outputs, "inference.proto", "admin.proto"], check=True)
    with launch(smol, "--served-model-name", "smol", "--api-key", "key") as server:
        program = [sys.executable, old / "tests/interop/use_stubs.py", server.wait().grpc_address]
        found = subprocess.check_output(program, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    text, name = json.loads(found)
    assert (text.startswith("The capital of France is Paris"), name) == (True, "smol")


@pytest.mark.parametrize("method", ["int4", "fp8", "rtn --quant-kwargs num_bits=3,symmetric=false,group_size=64"])
def test_its_exports_open_whole(old, llama, tmp_path, method):
    """The export has the logits that transformers finds in it, and those that the same options give today."""
    run_old(old, "export", llama, tmp_path / "out", "--quantization", *method.split())
    name, _, kwargs = method.partition(" --quant-kwargs ")
    found = loading.logits(tmp_path / "out", **EXACT)
    assert relative_error(found, tiny.logits(tmp_path / "out")) < MATCH
    assert relative_error(found, loading.logits(llama, quantization=name, quant_kwargs=kwargs, **EXACT)) < MATCH
