from pathlib import Path

from quantmesh.cli.mesh_file import read_mesh_file
from tests.release import interface


def test_nothing_that_was_released_has_gone_or_changed():
    assert not sorted(interface.recorded() - interface.describe())


def test_every_addition_is_recorded():
    assert not sorted(interface.describe() - interface.recorded()), "run python -m tests.release.interface"


def test_a_mesh_file_of_the_first_release_opens_whole():
    (plain, small, other), mesh = read_mesh_file(Path(__file__).with_name("mesh-0.1.yaml"), {})
    assert (mesh.port, mesh.grpc_port, mesh.store_max_bytes) == (8001, 50052, 10**9)
    assert mesh.allowed_origins == ("https://example.com",)
    assert (plain.name, small.name, small.quantization) == ("owner/repo:Q4_K_M", "small", "rtn")
    assert small.quant_kwargs == {"num_bits": 6, "ignore": ["lm_head"], "rules": {"down_proj": {"num_bits": 8}}}
    assert (small.kv_cache_dtype, small.device, small.replicas, small.tensor_parallel_size) == ("int8", "cpu", 2, 2)
    assert (other.engine, other.engine_kwargs) == ("vllm", {"enforce_eager": True})
