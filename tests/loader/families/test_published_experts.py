"""The quantized checkpoints of DeepSeek V4, Inkling and Qwen3.8-Flash-Next, as their makers lay them out."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import converter, loading, tiny
from tests.support.compare import EXACT, MATCH, relative_error
from tests.support.families import MODELS

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
FP8_CONFIG = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}


def error(model, expected):
    return relative_error(loading.logits(model, **EXACT), expected)


def random_fp4(shape):
    """Gives packed codes, with the first of two in the low half of a byte, and their values."""
    codes = torch.randint(16, shape)
    return (codes[..., 0::2] | codes[..., 1::2] << 4).to(torch.uint8), FP4[codes]


def random_exponents(shape, columns, least):
    """Gives E8M0 scales as bytes, and their value for each column."""
    exponents = torch.randint(least, least + 2, (*shape[:-1], shape[-1] // columns))
    return (exponents + 127).to(torch.uint8), (2.0**exponents).repeat_interleave(columns, -1)


def publish_deepseek(folder, target):
    """Writes FP4 experts and FP8 projections under DeepSeek's names, and puts their values into the dense folder."""
    published = {}
    dense = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        short = name.removeprefix("model.").replace("embed_tokens", "embed").replace("hc_head.hc_", "hc_head_")
        short = short.replace(".attn.norm.", ".attn.kv_norm.")
        scale_name = short.removesuffix("weight") + "scale"
        if ".experts." in name:
            codes, values = random_fp4(tensor.shape)
            scale, factors = random_exponents(tensor.shape, 32, -5)
            published |= {short: codes.view(torch.int8), scale_name: scale.view(torch.float8_e8m0fnu)}
            dense[name] = values * factors
        elif name.endswith(("attn.wq_a.weight", "attn.wo_b.weight")):
            codes = (tensor * 64).to(torch.float8_e4m3fn)
            scale = torch.full([-(-size // 128) for size in tensor.shape], 121, dtype=torch.uint8)
            published |= {short: codes, scale_name: scale.view(torch.float8_e8m0fnu)}
            dense[name] = codes.float() / 64
        else:
            published[short] = tensor
    tiny.edit_tensors(folder, dense)
    shutil.copytree(folder, target)
    save_file(published, target / "model.safetensors")
    return published


def deepseek_config(folder):
    config = json.loads((folder / "config.json").read_text())
    for key in ("layer_types", "mlp_layer_types", "compress_rates", "rope_parameters", "partial_rotary_factor"):
        del config[key]
    return config | {
        "compress_ratios": [0, 128, 4, 0],
        "num_hash_layers": 1,
        "qk_rope_head_dim": 16,
        "rope_scaling": {"type": "yarn", "factor": 32, "original_max_position_embeddings": 32},
        "expert_dtype": "fp4",
        "quantization_config": FP8_CONFIG | {"scale_fmt": "ue8m0"},
    }


def test_deepseeks_own_layout_and_its_gguf_file(tmp_path):
    settings = MODELS["deepseek_v4"] | {"compress_rates": None, "mlp_layer_types": ["hash_moe", "moe", "moe"]}
    folder = tiny.save(tmp_path / "dense", **settings)
    target = tmp_path / "published"
    published = publish_deepseek(folder, target)
    (target / "config.json").write_text(json.dumps(deepseek_config(folder)))
    tokens = tiny.TOKENS * 2
    expected = tiny.logits(folder, tokens)
    assert relative_error(loading.logits(target, tokens, **EXACT), expected) < MATCH

    # The converter rounds FP8 to Q8_0, so it is given those matrices as floats.
    for name in [name for name, tensor in published.items() if tensor.dtype == torch.float8_e4m3fn]:
        tiny.edit_tensors(target, {name: published[name].float() / 64, name.removesuffix("weight") + "scale": None})
    file = converter.convert(target, tmp_path / "model.gguf")
    assert relative_error(loading.logits(file, tokens, **EXACT), expected) < MATCH


def test_inklings_nvfp4_and_mxfp8_experts(tmp_path):
    folder = tiny.save(tmp_path, **MODELS["inkling2_loop"])
    changes = {}
    for name, stack in load_file(folder / "model.safetensors").items():
        if name.endswith("w13_weight"):
            changes |= {
                name: random_fp4(stack.shape)[0],
                f"{name}_scale": (torch.rand(*stack.shape[:2], stack.shape[2] // 16) + 1).to(torch.float8_e4m3fn),
                f"{name}_amax": torch.rand(len(stack)) + 1,
                f"{name}_outer_scale_denominator": torch.tensor([100.0]),
            }
        elif name.endswith("w2_weight"):
            changes |= {
                name: (stack * 64).to(torch.float8_e4m3fn),
                f"{name}_scale": random_exponents(stack.shape, 32, -7)[0],
            }
    assert changes
    tiny.edit_tensors(folder, changes)
    assert error(folder, tiny.logits(folder)) < MATCH


@pytest.mark.parametrize("name", ["llama3", "qwen4_exp"])
def test_fp8_with_one_scale_stays_fp8_in_safetensors_and_in_gguf(tmp_path, name):
    # These values lose nothing in either 16-bit type.
    model = tiny.make(**MODELS[name]).bfloat16()
    folder = tiny.save(tmp_path / "dense", model, **MODELS[name])
    target = shutil.copytree(folder, tmp_path / "fp8")
    stored = {}
    dense = {}
    for key, tensor in load_file(folder / "model.safetensors").items():
        if ".shard_" in key or (name == "llama3" and key.endswith("_proj.weight")):
            stored[key] = (tensor * 100).to(torch.float8_e4m3fn)
            dense[key] = stored[key].float() * 0.01
            # The parts of a table share one scale.
            scale_name = f"{key.partition('.shard_')[0]}.weight_scale" if ".shard_" in key else f"{key}_scale_inv"
            stored[scale_name] = torch.tensor([0.01])
    tiny.edit_tensors(folder, dense)
    tiny.edit_tensors(target, stored)
    config = FP8_CONFIG if name == "qwen4_exp" else {"quant_method": "fp8"}
    tiny.edit_json(target / "config.json", quantization_config=config)
    expected = tiny.logits(folder)
    assert error(target, expected) < MATCH

    # Only with "auto" does the converter keep FP8, and it then rounds the other matrices to 16 bits.
    file = converter.convert(target, tmp_path / "model.gguf", "auto")
    with loading.entry(file) as entry:
        assert "F8_E4M3" in {kind for layer in entry.manifest.layers for kind in layer.formats.values()}
    assert error(file, expected) < MATCH
