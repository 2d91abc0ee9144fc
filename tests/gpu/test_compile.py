"""Compiles the kernels that real models launch, for GPUs that are not here. `make test-gpu-compile` runs all of it.

A kernel takes about a second to compile for one target. So every family, layout, type and phase appears, but not every
combination of them.
"""

import contextlib
import json
import os
import subprocess
import sys

import pytest

from tests.gpu import checkpoints
from tests.support import gptq, loading
from tests.support.families import FAMILIES

TARGETS = ("sm_80", "sm_89", "sm_90", "gfx942")
PROMPT, DECODE = 512, 1  # tokens in a step
KERNELS = {"_embed", "_norm", "_product", "_store_kv", "_paged_attention"}
ROUTING = {"_top_k", "_group"}
OPERANDS = {"_product": "x", "_paged_attention": "out"}  # the argument that has the type in which a kernel multiplies
slow = pytest.mark.slow


def compile_launches(targets=TARGETS, **job):
    """Checks every kernel of a job of `compile_for.py`, and gives them."""
    command = [sys.executable, "-m", "tests.gpu.compile_for", json.dumps({"targets": targets, **job})]
    printed = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"})
    kernels = [json.loads(line) for line in printed.splitlines()]
    assert {(each["target"], each["name"]) for each in kernels} >= {(t, name) for t in targets for name in KERNELS}
    too_large = [each for each in kernels if each["shared"] > each["limit"]]
    assert not too_large, "\n".join(map(str, too_large))
    for kernel in kernels:
        assert kernel["bytes"] > 0
        if kernel["name"] in OPERANDS and kernel["types"][OPERANDS[kernel["name"]]] != "*fp32":
            assert kernel["tensor_cores"], kernel
    return kernels


def run(model, steps=(PROMPT, DECODE), **options):
    """A model, the lengths of the steps to run on it, and its options."""
    return {"steps": steps, "options": {"model": str(model), "device": "cuda", **options}}


def compile_runs(runs, **job):
    """Loads each model, and compiles what the engine launches for it."""
    with contextlib.ExitStack() as held:
        entries = [held.enter_context(loading.entry(**each["options"])) for each in runs]
        models = [each | {"entry": str(entry.path)} for each, entry in zip(runs, entries, strict=True)]
        return compile_launches(models=models, **job)


def constants(kernels, name):
    return {kernel["constants"][name] for kernel in kernels if name in kernel["constants"]}


@pytest.fixture(scope="module")
def dense_llama(tmp_path_factory):
    return checkpoints.dense(tmp_path_factory.mktemp("dense"))


def test_the_default_model_compiles(tmp_path):
    model = checkpoints.dense(tmp_path, **checkpoints.SMOLLM2)
    kernels = compile_runs([run(model), run(model, [DECODE], tensor_parallel_size=2)], targets=["sm_90"])
    assert constants(kernels, "CAP") == {"0.0"}
    assert constants(kernels, "TOKENS") == {"16", "128"}


@slow
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_compiles_in_each_type_and_on_two_ranks(tmp_path, family):
    model = checkpoints.dense(tmp_path, family)
    kernels = compile_runs(
        [
            run(model, dtype="bfloat16"),
            run(model, [DECODE], dtype="float16"),  # it has the tiles of bfloat16
            run(model, [PROMPT], dtype="float32"),  # its prompts need the most shared memory
            run(model, [DECODE], dtype="bfloat16", tensor_parallel_size=2),
        ]
    )
    assert str(FAMILIES[family].published.get("head_dim", 512 + 64)) in constants(kernels, "SIZE")  # or a latent's


@slow
@pytest.mark.parametrize("write", checkpoints.FORMATS)
def test_each_layout_compiles_for_a_prompt_and_for_decoding(dense_llama, tmp_path, write):
    models = list(write(dense_llama, tmp_path))
    runs = [run(model, [PROMPT], dtype="bfloat16", **options) for model, options in models]
    runs += [run(model, [DECODE], dtype="float16", **options) for model, options in models]
    assert len(constants(compile_runs(runs), "L")) > len(models) / 2  # some formats share a layout


@slow
def test_each_kind_of_layout_compiles_in_float32(dense_llama, tmp_path):
    types = {"attn_q": "Q4_K", "attn_k": "IQ4_NL", "attn_v": "MXFP4", "attn_output": "Q8_0", "ffn_down": "F32"}
    model = checkpoints.write_gguf(dense_llama, tmp_path / "model.gguf", types)
    assert len(constants(compile_runs([run(model, [DECODE], dtype="float32")]), "L")) == len(types)  # F32 is as BF16


@slow
def test_ranks_that_cut_groups_or_gather_heads_compile(dense_llama, tmp_path):
    uneven = checkpoints.dense(tmp_path / "uneven", intermediate_size=768)
    cut = checkpoints.write_gguf(uneven, tmp_path / "cut.gguf", {"ffn_down": "Q4_K"})
    gptq.write(dense_llama, tmp_path / "act-order", desc_act=True, sym=False)
    runs = [run(model, [PROMPT], tensor_parallel_size=2, dtype="bfloat16") for model in (cut, tmp_path / "act-order")]
    assert any("offset=128" in layout for layout in constants(compile_runs(runs), "L"))


@slow
def test_many_quantized_experts_compile(tmp_path):
    model = checkpoints.dense(tmp_path, "qwen3_moe", num_experts=128, num_experts_per_tok=8, moe_intermediate_size=64)
    kernels = compile_runs([run(model, quantization="fp8")])
    assert "128" in constants(kernels, "EXPERTS")
    assert {kernel["name"] for kernel in kernels} == KERNELS | ROUTING | {"_rope"}


@slow
def test_the_widest_heads_compile_with_a_cache_of_another_type(tmp_path):
    model = checkpoints.dense(tmp_path, "gemma2")
    pairs = [("bfloat16", "float32"), ("float16", "bfloat16")]
    kernels = compile_runs([run(model, [PROMPT], dtype=dtype, kv_cache_dtype=cache) for dtype, cache in pairs])
    attention = [kernel["types"] for kernel in kernels if kernel["name"] == "_paged_attention"]
    assert {(types["out"], types["keys"]) for types in attention} == {("*bf16", "*fp32"), ("*fp16", "*bf16")}


@slow
def test_the_whole_warm_up_of_a_q4_k_m_file_compiles(tmp_path):
    source = checkpoints.dense(tmp_path / "dense", **checkpoints.LLAMA_8B)
    types = {"attn_v": "Q6_K", "ffn_down": "Q6_K", "blk.": "Q4_K", "token_embd": "Q4_K", "output": "Q6_K"}
    kernels = compile_runs([run(checkpoints.write_gguf(source, tmp_path / "model.gguf", types))], warm_up=True)
    assert constants(kernels, "TOKENS") == {"16", "64", "128"}
    assert constants(kernels, "SPLITS") == {"1", "2", "4", "8", "16"}


@slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_the_self_check_compiles(dtype):
    assert constants(compile_launches(self_check_dtype=dtype), "CAP") == {"0.0", "2.0"}
