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


def test_a_mesh_file_of_the_second_release_opens_whole():
    (chat, dense), mesh = read_mesh_file(Path(__file__).with_name("mesh-0.2.yaml"), {})
    assert (mesh.admin_key, mesh.admin_key_on_loopback) == ("secret", True)
    assert (chat.replica_range, chat.idle_timeout, chat.lora_modules) == ((0, 4), 60, {"sql": "adapters/sql"})
    assert (chat.reasoning_parser, chat.tool_call_parser, chat.parse_special_tokens) == ("auto", "hermes", True)
    assert list(chat.speculation.model_dump().values()) == ["draft_model", "owner/small", "int8", 4]
    assert (dense.is_auto, dense.quant_kwargs) == (True, {"bits_per_weight": 4.5, "calibration": "self"})
    assert (dense.lora_modules, dense.speculation.method) == ({"legal": "adapters/legal.gguf"}, "none")
