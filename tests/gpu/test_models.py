"""Whole models on the Triton back end. They are very small, since the interpreter is slow."""

import re
import subprocess

import pytest

from quantmesh import QuantmeshError, SamplingParams
from quantmesh_infer.engine.backends import devices
from tests.support import gptq, loading, tiny
from tests.support.compare import EXACT, MATCH, relative_error
from tests.support.families import MODELS
from tests.support.gpu import SMALL, stand_in_gpus
from tests.support.server import launch
from tests.support.stored_llm import stored_llm
from tests.support.traffic import connect

TOKENS = tiny.TOKENS[:18]
GREEDY = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True)


@pytest.mark.parametrize("name", ["mixtral", "phi2", "gemma2", "qwen3", "granite"])
def test_logits_match_transformers(tmp_path, name):
    tiny.save(tmp_path, **MODELS[name] | SMALL | {"num_key_value_heads": 1, "partial_rotary_factor": 1.0})
    assert relative_error(loading.logits(tmp_path, TOKENS, device="cuda"), tiny.logits(tmp_path, TOKENS)) < MATCH


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("gemma4_e2b", {"num_hidden_layers": 2, "layer_types": ["full_attention"] * 2, "num_kv_shared_layers": 1}),
        ("gemma4_a4b", {"layer_types": ["full_attention"], "num_experts": 3, "global_head_dim": 288}),
        ("gpt_oss", {"num_local_experts": 3, "sliding_window": 4}),
        ("lfm2", {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]}),
        ("lfm3", {"num_hidden_layers": 3, "sliding_window": 4}),
        ("deepseek_v3", {"num_key_value_heads": 2}),
        ("nemotron3", {"hybrid_override_pattern": "M*E", "mamba_num_heads": 4, "mamba_head_dim": 12}),
    ],
)
def test_each_further_block_matches_transformers(tmp_path, name, sizes):
    folder = tiny.save(tmp_path, **MODELS[name] | SMALL | {"num_key_value_heads": 1} | sizes)
    tokens = TOKENS[:6]
    assert relative_error(loading.logits(folder, tokens, device="cuda"), tiny.logits(folder, tokens)) < MATCH


def test_queries_that_grow_with_the_position(tmp_path):
    rope = MODELS["ministral3"]["rope_parameters"] | {"original_max_position_embeddings": 8, "factor": 128.0}
    tiny.save(tmp_path, **MODELS["ministral3"] | SMALL | {"num_key_value_heads": 1, "rope_parameters": rope})
    assert relative_error(loading.logits(tmp_path, TOKENS, device="cuda"), tiny.logits(tmp_path, TOKENS)) < MATCH


@pytest.mark.parametrize(
    ("dtype", "bound", "length"), [("float16", 4e-3, 18), ("bfloat16", 3e-2, 18), ("bfloat16", 3e-2, 3)]
)
def test_a_quantized_model_in_16_bits_matches_the_cpu(small, dtype, bound, length):
    options = {"quantization": "int4", "dtype": dtype}
    expected = loading.logits(small, TOKENS[:length], **EXACT, **options)
    assert relative_error(loading.logits(small, TOKENS[:length], device="cuda", **options), expected) < bound


@pytest.mark.slow
def test_sliding_layers_that_free_their_pages_generate_what_the_cpu_does(tmp_path):
    sizes = SMALL | {"num_key_value_heads": 1, "num_hidden_layers": 2, "sliding_window": 8}
    folder = tiny.save(tmp_path, **MODELS["gemma2"] | sizes)
    prompts = [tiny.TOKENS[:47], TOKENS[:2], TOKENS[5:6]]
    # The full layer needs four pages. The sliding one gets two, and without freeing would need four too.
    pages = 6 * (2 * 16 * 64 * 4)
    options = {"max_model_len": 64, "kv_cache_memory_bytes": pages}
    with stored_llm(folder, device="cpu") as cpu, stored_llm(folder, device="cuda", **options) as gpu:
        assert relative_error(gpu.logits(tiny.TOKENS[:64]), tiny.logits(folder, tiny.TOKENS[:64])) < MATCH
        actual, expected = (
            [result.outputs[0].token_ids for result in llm.generate(prompts, GREEDY)] for llm in (gpu, cpu)
        )
    assert actual == expected


@pytest.mark.slow
def test_delta_nets_generate_what_the_cpu_does(tmp_path):
    sizes = SMALL | {
        "num_key_value_heads": 1,
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
    }
    sizes |= {"linear_num_value_heads": 4, "linear_key_head_dim": 12, "linear_value_head_dim": 20, "num_experts": 3}
    folder = tiny.save(tmp_path, **MODELS["qwen3_5_moe"] | sizes)
    # The first prompt takes a snapshot, and the others are padded.
    prompts = [tiny.TOKENS[:25], TOKENS[:2], TOKENS[5:6]]
    with stored_llm(folder, device="cpu") as cpu, stored_llm(folder, device="cuda") as gpu:
        assert relative_error(gpu.logits(TOKENS[:6]), tiny.logits(folder, TOKENS[:6])) < MATCH
        scored = GREEDY.model_copy(update={"logprobs": 0})
        actual, expected = (
            [result.outputs[0].cumulative_logprob for result in llm.generate(prompts, scored)] for llm in (gpu, cpu)
        )
    assert actual == pytest.approx(expected, abs=1e-3)


def test_a_post_norm_beyond_the_range_of_float16_reaches_the_residual(tmp_path):
    model = tiny.make(**MODELS["gemma2"] | SMALL | {"num_key_value_heads": 1})
    for name in ("post_attention_layernorm", "post_feedforward_layernorm"):
        getattr(model.model.layers[0], name).weight.data.fill_(4e4)
    actual = loading.logits(tiny.save(tmp_path, model), TOKENS, device="cuda", dtype="float16")
    assert relative_error(actual, tiny.logits(tmp_path, TOKENS)) < 4e-3


def test_act_order_on_two_ranks_generates_what_the_cpu_does(small, tmp_path):
    if devices.count_gpus() < 2:
        pytest.skip("there is one GPU")
    reference = gptq.write(small, tmp_path / "gptq", desc_act=True, sym=False, group_size=32)
    prompts = [TOKENS[:5], TOKENS[3:5], TOKENS[9:10]]
    with stored_llm(reference, device="cpu", **EXACT) as llm:
        expected = [result.outputs[0].token_ids for result in llm.generate(prompts, GREEDY)]
    with stored_llm(tmp_path / "gptq", device="cuda", dtype="float32", tensor_parallel_size=2) as llm:
        assert [result.outputs[0].token_ids for result in llm.generate(prompts, GREEDY)] == expected
        assert relative_error(llm.logits(TOKENS[:4]), tiny.logits(reference, TOKENS[:4])) < MATCH


@pytest.mark.slow
def test_a_mesh_whose_gpu_fails_its_check_serves_on_the_cpu_unless_told_not_to(small, tmp_path, monkeypatch):
    for name, value in stand_in_gpus(tmp_path, "wrong").items():
        monkeypatch.setenv(name, value)
    with launch(small, "--served-model-name", "m", "--dtype", "float16") as server:
        assert re.search(r"The model runs on the CPU: .*self-check", server.wait().output)
        assert "thread" in server.replicas()[0]["kernels"]
        with pytest.raises(subprocess.CalledProcessError) as caught:
            server.admin("deploy", small, "--device", "cuda", "--dtype", "float16", stderr=subprocess.STDOUT)
        assert re.fullmatch(r"error: device: .*self-check.*\n", caught.value.output)
        assert connect(server.url).completions.create(model="m", prompt="The").choices


def test_too_small_a_share_of_the_gpu_is_refused(small):
    with pytest.raises(QuantmeshError, match="raise --gpu-memory-utilization"):
        loading.engine(small, device="cuda", gpu_memory_utilization=1e-6)
