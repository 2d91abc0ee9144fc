"""MXFP4, ModelOpt, bitsandbytes, MLX and AutoRound, by their specifications. `make test-writers` runs their tools."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from quantmesh import QuantmeshError
from quantmesh_loader.exporter.export import export
from quantmesh_protos.options import ModelOptions
from tests.support import converter, gptq, loading, tiny
from tests.support.compare import EXACT, MATCH, assert_same_model, relative_error
from tests.support.families import MODELS

DOWN = "model.layers.1.mlp.down_proj"
ROWS = 256
# With this many columns, some blocks of 64 span two rows.
COLUMNS = 160
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def codes(below, *shape):
    return torch.randint(below, shape, generator=torch.Generator().manual_seed(below), dtype=torch.uint8)


def nvfp4():
    drawn = codes(16, ROWS, COLUMNS)
    scales = (torch.rand(ROWS, COLUMNS // 16) * 9).to(torch.float8_e4m3fn)
    tensors = {"weight": drawn[:, ::2] | drawn[:, 1::2] << 4, "weight_scale": scales, "input_scale": torch.tensor(3.0)}
    weight = FP4[drawn.int()] * scales.float().repeat_interleave(16, 1) * 2**-8
    config = {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4", "producer": {"name": "x"}}}
    return tensors | {"weight_scale_2": torch.tensor(2**-8)}, weight, config


def fp8():
    drawn = torch.randn(ROWS, COLUMNS).to(torch.float8_e4m3fn)
    config = {"quantization_config": {"quant_method": "modelopt", "quant_algo": "FP8"}}
    return {"weight": drawn, "weight_scale": torch.tensor(0.07)}, drawn.float() * 0.07, config


def nf4():
    drawn = codes(16, ROWS * COLUMNS)
    table = torch.linspace(-1, 1, 16) ** 3
    scale_codes = codes(256, len(drawn) // 64)
    nested_table = torch.linspace(-1, 1, 256)
    nested = torch.rand(3) / 20
    state = {"blocksize": 64, "shape": [ROWS, COLUMNS], "nested_blocksize": 256, "nested_offset": 0.125}
    tensors = {
        "weight": (drawn[::2] << 4 | drawn[1::2])[:, None],
        "weight.quant_map": table,
        "weight.absmax": scale_codes,
        "weight.nested_quant_map": nested_table,
        "weight.nested_absmax": nested,
        "weight.quant_state.bitsandbytes__nf4": torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8),
    }
    scales = nested_table[scale_codes.int()] * nested.repeat_interleave(256)[: len(scale_codes)] + 0.125
    weight = (table[drawn.int()] * scales.repeat_interleave(64)).view(ROWS, COLUMNS)
    return tensors, weight, {"quantization_config": {"quant_method": "bitsandbytes", "load_in_8bit": False}}


def mlx():
    drawn = codes(8, ROWS, COLUMNS)
    scales = torch.rand(ROWS, 5).half() / 20
    biases = -torch.rand(ROWS, 5).half() / 5
    bits = np.unpackbits(drawn.numpy()[..., None], axis=2, count=3, bitorder="little").reshape(ROWS, -1)
    words = torch.from_numpy(np.packbits(bits, axis=1, bitorder="little").view(np.uint32))
    weight = drawn * scales.float().repeat_interleave(32, 1) + biases.float().repeat_interleave(32, 1)
    config = {"group_size": 64, "bits": 4, "mode": "affine", DOWN: {"group_size": 32, "bits": 3}}
    return (
        {"weight": words, "scales": scales, "biases": biases},
        weight,
        {"quantization": config, "quantization_config": config},
    )


def write(tmp_path, method):
    reference = tiny.save(tmp_path / "dense", intermediate_size=COLUMNS)
    folder = shutil.copytree(reference, tmp_path / "model")
    tensors, weight, config = method()
    tiny.edit_tensors(reference, {f"{DOWN}.weight": weight})
    tiny.edit_tensors(folder, {f"{DOWN}.{part}": array for part, array in tensors.items()})
    tiny.edit_json(folder / "config.json", **config)
    return folder, reference


@pytest.mark.parametrize("method", [nvfp4, fp8, nf4, mlx])
def test_the_weights_are_read_exactly(tmp_path, method):
    assert_same_model(*write(tmp_path, method))


def test_modelopt_may_have_only_its_own_config_file(tmp_path):
    folder, reference = write(tmp_path, nvfp4)
    tiny.edit_json(folder / "config.json", quantization_config=None)
    settings = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8", "group_size": 16, "exclude_modules": ["lm_head"]}
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    assert_same_model(folder, reference)
    assert "kv_cache_quant_algo is unused" in loading.notices(folder)


@pytest.mark.parametrize(
    ("method", "section", "key", "value"),
    [
        (nvfp4, "quantization_config", "quant_algo", "NVFP4_AWQ"),
        (nf4, "quantization_config", "load_in_8bit", True),
        (mlx, "quantization", "mode", "mxfp4"),
    ],
)
def test_another_layout_is_refused_by_name(tmp_path, method, section, key, value):
    folder, _ = write(tmp_path, method)
    tiny.edit_json(folder / "config.json", **{section: method()[2][section] | {key: value}})
    with pytest.raises(QuantmeshError, match=f"{key}=.* is not supported"):
        loading.entry(folder)


def test_nf4_cannot_be_exported_exactly(tmp_path):
    with pytest.raises(QuantmeshError, match="no multiples of one step"):
        export(ModelOptions(model=write(tmp_path, nf4)[0]), tmp_path / "out", lambda *_: None)


@pytest.mark.parametrize(
    ("packing", "scheme"),
    [
        ("auto_round:auto_gptq", {}),
        ("auto_round", {"checkpoint_format": "gptq_v2", "sym": False}),
        ("auto_round:auto_awq", {"method": "awq", "sym": False}),
    ],
)
def test_auto_round_packs_as_gptq_or_awq_does(llama, tmp_path, packing, scheme):
    reference = gptq.write(
        llama, tmp_path / "model", layer=lambda name: {"group_size": 32} if DOWN in name else None, **scheme
    )
    config = {"quant_method": "auto-round", "packing_format": packing, "bits": 4, "group_size": 128, "data_type": "int"}
    config |= {
        "sym": scheme.get("sym", True),
        "extra_config": {DOWN: {"bits": 4, "group_size": 32}, "lm_head": {"bits": 16}},
    }
    tiny.edit_json(tmp_path / "model/config.json", quantization_config=config)
    assert_same_model(tmp_path / "model", reference)


def test_gpt_oss_keeps_its_mxfp4_experts_as_stored(tmp_path):
    reference = tiny.save(tmp_path / "dense", **MODELS["gpt_oss"])
    folder = shutil.copytree(reference, tmp_path / "model")
    packed = {}
    decoded = {}
    for name, stack in load_file(reference / "model.safetensors").items():
        if name.endswith(("gate_up_proj", "down_proj")):
            experts, inputs, outputs = stack.shape
            blocks = codes(256, experts, outputs, inputs // 32, 16)
            scales = codes(3, experts, outputs, inputs // 32) + 121
            packed |= {name: None, f"{name}_blocks": blocks, f"{name}_scales": scales}
            decoded[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    tiny.edit_tensors(reference, decoded)
    tiny.edit_tensors(folder, packed)
    config = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
    tiny.edit_json(folder / "config.json", quantization_config=config)
    for model in (folder, converter.convert(folder, tmp_path / "model.gguf")):
        assert loading.stored(model, "layers.1.experts.5.up").bits == 4
        assert relative_error(loading.logits(model, **EXACT), tiny.logits(reference)) < MATCH
