"""What users stored with each release opens whole. The slow tests write it with that release's code, from git."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from quantmesh.mesh.mesh_file import open_mesh_file
from quantmesh_kernels import _native
from tests.support import loading, tiny
from tests.support.compare import EXACT, MATCH, relative_error

HERE = Path(__file__).parent
COMMITS = {"0.1": "99af1f9", "0.2": "a7afceb"}
PACKAGES = ("", "protos", "kernels", "loader_svc", "infer_svc", "gateway")


def test_a_mesh_file_of_the_first_release_opens_whole():
    (plain, small, other), mesh, _ = open_mesh_file(HERE / "mesh-0.1.yaml", {})
    assert (mesh.port, mesh.grpc_port, mesh.store_max_bytes) == (8001, 50052, 10**9)
    assert mesh.allowed_origins == ("https://example.com",)
    assert (plain.name, small.name, small.quantization) == ("owner/repo:Q4_K_M", "small", "rtn")
    assert small.quant_kwargs == {"num_bits": 6, "ignore": ["lm_head"], "rules": {"down_proj": {"num_bits": 8}}}
    assert (small.kv_cache_dtype, small.device, small.replicas, small.tensor_parallel_size) == ("int8", "cpu", 2, 2)
    assert (other.engine, other.engine_kwargs) == ("vllm", {"enforce_eager": True})


def test_a_mesh_file_of_the_second_release_opens_whole():
    (chat, dense), mesh, _ = open_mesh_file(HERE / "mesh-0.2.yaml", {})
    assert mesh.admin_key == "secret"
    assert (chat.replica_range, chat.idle_timeout, chat.lora_modules) == ((0, 4), 60, {"sql": "adapters/sql"})
    assert (chat.reasoning_parser, chat.tool_call_parser, chat.parse_special_tokens) == ("auto", "hermes", True)
    assert list(chat.speculation.model_dump().values()) == ["draft_model", "owner/small", "int8", 4]
    assert (dense.is_auto, dense.quant_kwargs) == (True, {"bits_per_weight": 4.5, "calibration": "self"})
    assert (dense.lora_modules, dense.speculation.method) == ({"legal": "adapters/legal.gguf"}, "none")


def test_a_plan_of_the_second_release_gives_each_matrix_its_format(llama):
    plan = HERE / "plan-0.2.yaml"
    for module, rule in yaml.safe_load(plan.read_text())["rules"].items():
        weight = loading.stored(llama, loading.role_of(f"{module}.weight"), quantization="auto", quant_kwargs=plan)
        assert (weight.bits, weight.scale[0].size) == (rule["num_bits"], rule["group_size"])


def export_with(release, model, folder, method):
    """Runs that release's command, on today's native code. -S keeps this checkout's install out of sight."""
    archive = subprocess.check_output(["git", "archive", COMMITS[release]], cwd=HERE.parents[1])
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    extension = Path(_native.__file__)
    (folder / "kernels/quantmesh_kernels" / extension.name).symlink_to(extension)
    libraries = Path(yaml.__file__).parents[1]
    path = os.pathsep.join([*(str(folder / name) for name in PACKAGES), str(libraries)])
    command = [sys.executable, "-S", "-m", "quantmesh", "export", str(model), "out", "--quantization", *method.split()]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, cwd=folder, check=True)
    return folder / "out"


def assert_as_today(export, model, method):
    name, _, kwargs = method.partition(" --quant-kwargs ")
    expected = loading.logits(model, quantization=name, quant_kwargs=kwargs, **EXACT)
    assert relative_error(loading.logits(export, **EXACT), expected) < MATCH


@pytest.mark.slow
@pytest.mark.parametrize("release", COMMITS)
@pytest.mark.parametrize("method", ["int4", "fp8", "rtn --quant-kwargs num_bits=3,symmetric=false,group_size=64"])
def test_an_export_has_the_logits_that_transformers_finds_in_it(llama, tmp_path, release, method):
    export = export_with(release, llama, tmp_path, method)
    assert relative_error(loading.logits(export, **EXACT), tiny.logits(export)) < MATCH
    assert_as_today(export, llama, method)


@pytest.mark.slow
def test_an_export_in_quantmeshs_own_format_has_the_logits_that_its_options_give(llama, tmp_path):
    method = "rtn --quant-kwargs num_bits=4,group_size=32,nonuniform=true,scale_bits=8"
    export = export_with("0.2", llama, tmp_path, method)
    assert '"model_type": "quantmesh"' in (export / "config.json").read_text()
    assert_as_today(export, llama, method)
