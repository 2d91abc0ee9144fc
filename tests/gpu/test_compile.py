"""Compiles the kernels that real models launch, for GPUs that are not here. `make test-gpu-compile` runs all of it.

A kernel takes about a second to compile for one target. So every family, layout, type and phase appears, but not every
combination of them.
"""

import contextlib
import json
import os
import re
import subprocess
import sys

import pytest

from quantmesh_loader.adapters.entry import ensure_adapter
from quantmesh_loader.entries.store import Store
from quantmesh_protos.v1.loader_pb2 import AdapterSource
from tests.gpu import checkpoints, sass
from tests.support import adapters, embedders, gptq, loading
from tests.support.families import FAMILIES

TARGETS = ("sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120", "gfx942")
# The tokens in a step.
PROMPT = 512
DECODE = 1
KERNELS = {"_embed", "_norm", "paged_attention"}
PRODUCTS = {"multiply_few", "multiply_many"}
Q4_K_M = {"attn_v": "Q6_K", "ffn_down": "Q6_K", "blk.": "Q4_K", "token_embd": "Q4_K", "output": "Q6_K"}
slow = pytest.mark.slow


def compile_launches(targets=TARGETS, **job):
    """Checks every kernel of a job of `compile_for.py`, and gives them."""
    command = [sys.executable, "-m", "tests.gpu.compile_for", json.dumps({"targets": targets, **job})]
    printed = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"})
    kernels = [json.loads(line) for line in printed.splitlines()]
    assert {(kernel["target"], kernel["name"]) for kernel in kernels} >= {
        (t, name) for t in targets for name in KERNELS
    }
    too_large = [kernel for kernel in kernels if kernel["shared"] > kernel["limit"]]
    assert not too_large, "\n".join(map(str, too_large))
    for kernel in kernels:
        assert kernel["bytes"] > 0
        assert not kernel.get("hazards"), kernel
        is_attention = kernel["name"] == "paged_attention" and kernel["types"]["out"] != "*fp32"
        if is_attention or (kernel["name"] in PRODUCTS and kernel["constants"].get("TYPE") != "fp32"):
            assert kernel["tensor_cores"], kernel
    return kernels


def run(model, steps=(PROMPT, DECODE), **options):
    """A model, the lengths of the steps to run on it, and its options."""
    return {"steps": steps, "options": {"model": str(model), "device": "cuda", **options}}


def compile_runs(runs, **job):
    """Loads each model, and compiles what the engine launches for it."""
    with contextlib.ExitStack() as held:
        entries = [held.enter_context(loading.entry(**settings["options"])) for settings in runs]
        models = [settings | {"entry": str(entry.path)} for settings, entry in zip(runs, entries, strict=True)]
        return compile_launches(models=models, **job)


def constants(kernels, name, field=""):
    """The values of one of the kernels' constants, or of a field of it."""
    values = {kernel["constants"][name] for kernel in kernels if name in kernel["constants"]}
    return {re.search(rf"\b{field}=([^,)]+)", value)[1] for value in values} if field else values


def named(kernels, name):
    return [kernel for kernel in kernels if kernel["name"] == name]


@pytest.fixture(scope="module")
def dense_llama(tmp_path_factory):
    return checkpoints.dense(tmp_path_factory.mktemp("dense"))


def test_the_default_model_compiles(tmp_path):
    model = checkpoints.dense(tmp_path, **checkpoints.SMOLLM2)
    runs = [run(model, quantization="int8"), run(model, [DECODE], tensor_parallel_size=2)]
    kernels = compile_runs(runs, targets=["sm_90"])
    assert constants(kernels, "S", "cap") == {"0.0"}
    assert constants(named(kernels, "multiply_many"), "TOKENS") == {"16", "128"}
    assert named(kernels, "multiply_few")


@slow
@pytest.mark.parametrize("name", ["idefics3", "qwen3_vl", "gemma4_e2b", "gemma3", "mistral3"])
def test_a_vision_tower_and_a_step_with_its_image_compile(seeing, name):
    kernels = compile_runs([run(seeing(name), [DECODE], dtype="bfloat16")], targets=["sm_80", "sm_90"])
    assert len(constants(named(kernels, "paged_attention"), "S")) > 1


def test_the_search_for_hazards_finds_a_wgmma_that_outlasts_its_step():
    listing = """
        /*0010*/ HFMA2.BF16_V2 R25, R4, R5, R6 ;
        /*0020*/ HGMMA.64x16x16.F32.BF16 R40, R24, gdesc[UR4], R40, gsb0 ;
        /*0030*/ WARPGROUP.DEPBAR.LE gsb0, {} ;
        /*0040*/ @P0 BRA 0x10 ;
    """
    assert [sass.count_hazards(sass.parse(listing.format(running))) for running in ("0x0", "0x1")] == [0, 1]


@slow
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_a_dense_layer_decodes_in_five_launches_or_with_norms_of_their_own_in_seven(tmp_path, family):
    def launches(layers, dtype):
        model = checkpoints.dense(tmp_path / str(layers), family, **checkpoints.SMOLLM2, num_hidden_layers=layers)
        kernels = compile_runs([run(model, [DECODE], quantization="int8", dtype=dtype)], targets=["sm_90"])
        return sum(kernel["launches"] for kernel in kernels)

    assert [launches(3, dtype) - launches(2, dtype) for dtype in ("bfloat16", "float16")] == [5, 7]


@slow
@pytest.mark.parametrize(("kind", "few", "many"), [("Q4_K", 297, 267), ("Q6_K", 431, 347), ("int4", 274, 193)])
def test_the_main_loops_stay_as_short_as_a_kernel_written_for_one_format(tmp_path, kind, few, many):
    """The counts are of such kernels' instructions in Triton 3.6, for one token and for sixteen."""
    model = checkpoints.dense(tmp_path / "dense", intermediate_size=14336, num_hidden_layers=2)
    options = {"quantization": "int4", "quant_kwargs": checkpoints.ONLY_DOWN | {"group_size": 128}}
    if kind != "int4":
        model = checkpoints.write_gguf(model, tmp_path / "model.gguf", {"ffn_down": kind})
        options = {}
    kernels = compile_runs([run(model, [DECODE, 16], **options)], targets=["sm_80", "sm_89", "sm_90"])
    down = [kernel for kernel in kernels if kernel["name"] in PRODUCTS and "columns=14336" in kernel["constants"]["L"]]
    # Q4_K fills its 80 registers at one token, and from Triton 3.7 on one address goes to the stack.
    for kernel in down:
        assert kernel["spilled"] <= (8 if (kind, kernel["name"]) == ("Q4_K", "multiply_few") else 0)
    for_one, for_many = (
        max((kernel for kernel in named(down, name) if kernel["target"] == "sm_90"), key=lambda kernel: kernel["loop"])
        for name in ("multiply_few", "multiply_many")
    )
    assert 0 < for_one["loop"] <= 1.1 * few
    assert 0 < for_many["loop"] <= 1.1 * many
    assert for_one["wide_loads"] == (7 if kind == "Q6_K" else 5)


@slow
@pytest.mark.parametrize("family", [name for name, entry in FAMILIES.items() if entry.published])
def test_each_family_compiles_in_each_type_and_on_two_ranks(tmp_path, family):
    model = checkpoints.dense(tmp_path, family)
    kernels = compile_runs(
        [
            run(model, dtype="bfloat16"),
            run(model, [DECODE], dtype="float16"),  # It has the tiles of bfloat16.
            run(model, [PROMPT], dtype="float32"),  # Its prompts need the most shared memory.
            run(model, [DECODE], dtype="bfloat16", tensor_parallel_size=2),
        ]
    )
    # A family with latent attention has a head of 512 + 64.
    assert str(FAMILIES[family].published.get("head_dim", 512 + 64)) in constants(kernels, "S", "size")


@slow
@pytest.mark.parametrize("write", checkpoints.FORMATS)
def test_each_layout_compiles_for_a_prompt_and_for_decoding(dense_llama, tmp_path, write):
    models = list(write(dense_llama, tmp_path))
    runs = [run(model, [PROMPT], dtype="bfloat16", **options) for model, options in models]
    runs += [run(model, [DECODE], dtype="float16", **options) for model, options in models]
    assert len(constants(compile_runs(runs), "L")) > len(models) / 2  # Some formats share a layout.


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
    assert any("columns=384" in layout and "span=128" in layout for layout in constants(compile_runs(runs), "L"))


@slow
def test_many_quantized_experts_compile(tmp_path):
    model = checkpoints.dense(tmp_path, "qwen3_moe", num_experts=128, num_experts_per_tok=8, moe_intermediate_size=64)
    kernels = compile_runs([run(model, quantization="fp8")])
    assert "128" in constants(kernels, "EXPERTS")
    assert {kernel["name"] for kernel in kernels} >= PRODUCTS | {"_route", "_sort_rows", "_mix"}


@slow
def test_the_widest_heads_compile_with_a_cache_of_another_type(tmp_path):
    model = checkpoints.dense(tmp_path, "gemma2")
    pairs = [("bfloat16", "float32"), ("float16", "bfloat16")]
    kernels = compile_runs([run(model, [PROMPT], dtype=dtype, kv_cache_dtype=cache) for dtype, cache in pairs])
    attention = [kernel["types"] for kernel in named(kernels, "paged_attention")]
    assert {(types["out"], types["keys"]) for types in attention} == {("*bf16", "*fp32"), ("*fp16", "*bf16")}


@slow
@pytest.mark.parametrize("target", TARGETS)
def test_all_that_a_q4_k_m_file_launches_is_compiled_ahead(tmp_path, target):
    source = checkpoints.dense(tmp_path / "dense", **checkpoints.LLAMA_8B, num_hidden_layers=2)
    model = checkpoints.write_gguf(source, tmp_path / "model.gguf", Q4_K_M)
    runs = [run(model, [1, 2, 3, 5, 17, 40, 100, 300, 700, 1500])]
    for plain in (False, True):
        kernels = compile_runs(runs, targets=[target], ahead=True, plain=plain)
        # For AMD, Triton compiles a kernel again if a tensor has over 2 GB, as the real KV cache does.
        late = {"paged_attention", "store_keys"} if target.startswith("gfx") else set()
        assert {kernel["name"] for kernel in kernels if not kernel["ahead"]} <= late
        assert bool(named(kernels, "_expand")) != plain


@slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_adapters_and_an_encoder_compile(dense_llama, tmp_path, dtype):
    source = AdapterSource(path=str(adapters.save(dense_llama, tmp_path / "adapter")))
    encoder = embedders.add_modules(embedders.save_bert(tmp_path / "encoder"), "mean_tokens")
    with loading.entry(dense_llama, device="cuda", dtype=dtype) as base:
        adapter, _ = ensure_adapter(source, base, Store(str(base.path.parent)), lambda *_: None)
        with adapter:
            adapted = run(dense_llama, dtype=dtype) | {"adapter": str(adapter.path)}
            kernels = compile_runs([adapted, run(encoder, [9, 200], dtype=dtype)])
    assert {kernel["name"] for kernel in kernels} >= {"_shrink", "_grow"}
    assert constants(kernels, "S", "two_way") == {"False", "True"}


@slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_the_self_check_compiles(dtype):
    assert constants(compile_launches(self_check_dtype=dtype), "S", "cap") == {"0.0", "2.0"}
