"""Checkpoints that other quantizers really wrote, against what those tools read back from them."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from quantmesh_infer.model.shard import map_shard
from quantmesh_kernels.packing import unpack
from quantmesh_loader.families import all_families
from quantmesh_loader.spec.tensors import tensor_specs
from tests.support import loading, tiny
from tests.support.compare import EXACT, MATCH, MATCH_INT8, relative_error
from tests.support.compressed import linear
from tests.support.families import MODELS

HERE = Path(__file__).parent
ACT_ORDER = {"group_size": 128, "desc_act": True, "act_group_aware": False}
# The tools decode in bfloat16, rounding first the scale and then the product.
BFLOAT16_STEP = 2**-7


def write(tool, tmp_path, architecture, settings):
    job = {
        "dense": str(tiny.save(tmp_path / "dense", dtype=torch.bfloat16, **MODELS[architecture])),
        "folder": str(tmp_path / "model"),
        "found": str(tmp_path / "found.safetensors"),
        "settings": settings,
        "texts": [tiny.PROSE[start : start + 400] for start in range(0, 600, 150)],
        "tokens": tiny.TOKENS,
    }
    tiny.edit_json(tmp_path / "dense" / "tokenizer_config.json", pad_token="</s>", unk_token="</s>")
    (tmp_path / "job.json").write_text(json.dumps(job))
    command = [HERE.parents[1] / ".cache" / tool / "bin/python", HERE / f"write_{tool}.py", tmp_path / "job.json"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"HF_HUB_OFFLINE": "1"}, check=True)
    return tmp_path / "model", load_file(job["found"])


def expected_weight(tool_weights, name):
    """Finds a module's weight among the tool's, which may have renamed it or split it in two."""
    renamed = name.replace("block_sparse_moe", "mlp")
    renamed = renamed.replace("w1", "gate_proj").replace("w3", "up_proj").replace("w2", "down_proj")
    for candidate in (name, renamed):
        if candidate in tool_weights:
            return tool_weights[candidate]
    return np.concatenate([tool_weights[name.replace("gate_up", part)] for part in ("gate", "up")])


def assert_read_alike(folder, found):
    """The weights equal the tool's, and the logits equal those that transformers gets from these weights."""
    with loading.entry(folder) as entry:
        spec = entry.manifest.spec
        matrices = map_shard(entry).matrices
    names = all_families()[spec.architecture].names
    modules = {}
    for tensor in tensor_specs(spec):
        if tensor.name in matrices and (weight := unpack(matrices[tensor.name])).bits:
            modules.setdefault(tensor.modules(names)[0], []).append(weight.dequantize())
    weights = {name: np.concatenate(parts) for name, parts in modules.items()}
    # MLX stacks the experts of a layer in one tensor.
    for name in [name for name in found if "switch_mlp" in name]:
        for index, expert in enumerate(found.pop(name)):
            found[name.replace("switch_mlp", f"experts.{index}")] = expert
    tool_weights = {name: found[name] for name in found.keys() - {"logits"}}
    size = sum(weight.size for weight in weights.values())
    assert size == sum(weight.size for weight in tool_weights.values()) > 0
    for name, weight in weights.items():
        expected = expected_weight(tool_weights, name)
        np.testing.assert_allclose(weight, expected, rtol=BFLOAT16_STEP, err_msg=name)

    reference = shutil.copytree(folder.with_name("dense"), folder.with_name("reference"))
    stored = tiny.load_file(folder / "model.safetensors")
    dense = {name: stored[name] for name in stored.keys() & tiny.load_file(reference / "model.safetensors").keys()}
    tiny.edit_tensors(reference, dense | {f"{name}.weight": torch.tensor(weight) for name, weight in weights.items()})
    assert relative_error(loading.logits(folder, **EXACT), tiny.logits(reference)) < MATCH


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("llama3", {"bits": 4, **ACT_ORDER}),
        ("llama3", {"bits": 3, "group_size": 64, "sym": False}),
        ("llama3", {"bits": 2, "group_size": 32, "sym": False, "format": "gptq_v2"}),
        ("llama3", {"bits": 4, "group_size": 128, "quant_method": "awq", "format": "gemm", "sym": False}),
        ("phi2", {"bits": 4, "group_size": 64}),
        ("mixtral", {"bits": 8, **ACT_ORDER}),
        ("phi3_128k", {"bits": 4, **ACT_ORDER}),
    ],
    ids=str,
)
def test_checkpoints_of_gptqmodel_are_read_alike(tmp_path, architecture, settings):
    folder, found = write("gptqmodel", tmp_path, architecture, settings)
    assert_read_alike(folder, found)
    errors = [relative_error(*pair) for pair in zip(loading.logits(folder), found["logits"], strict=True)]
    assert np.median(errors) < MATCH_INT8


@pytest.mark.parametrize(
    "settings",
    [
        {"config_groups": linear(num_bits=4, symmetric=False, strategy="group", group_size=64)},
        {"targets": "Linear", "scheme": "W4A16", "calibrated": True},
        *({"targets": "Linear", "scheme": name} for name in ("W8A8", "FP8", "FP8_BLOCK", "NVFP4", "MXFP4")),
    ],
    ids=str,
)
def test_checkpoints_of_llmcompressor_are_read_alike(tmp_path, settings):
    assert_read_alike(*write("llmcompressor", tmp_path, "llama3", settings))


MIXED = {"model.layers.0.mlp.up_proj": {"bits": 8, "group_size": 32}, "model.layers.1.mlp.up_proj": {"bits": 16}}


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("llama3", {"tool": "bitsandbytes", "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}),
        ("phi2", {"tool": "bitsandbytes", "bnb_4bit_quant_type": "fp4", "bnb_4bit_quant_storage": "bfloat16"}),
        ("llama3", {"tool": "mlx", "quant_predicate": "mixed_3_6"}),
        ("qwen3_moe", {"tool": "mlx", "q_bits": 5, "q_group_size": 32}),
        ("gemma3", {"tool": "mlx", "q_bits": 4}),
        ("llama3", {"tool": "modelopt", "recipe": "NVFP4_DEFAULT_CFG"}),
        ("llama3", {"tool": "modelopt", "recipe": "FP8_DEFAULT_CFG"}),
        ("llama3", {"tool": "modelopt", "recipe": "FP8_PER_CHANNEL_PER_TOKEN_CFG"}),
        ("llama3", {"tool": "auto_round", "scheme": "W4A16", "layer_config": MIXED}),
        ("llama3", {"tool": "auto_round", "scheme": "W4A16", "sym": False, "format": "auto_round:auto_awq"}),
        # Its model-free path would round some of these codes otherwise than the path that gives the expected weights.
        ("llama3", {"tool": "auto_round", "scheme": "W2A16", "sym": False, "disable_model_free": True}),
    ],
    ids=str,
)
def test_checkpoints_of_other_tools_are_read_alike(tmp_path, architecture, settings):
    assert_read_alike(*write("others", tmp_path, architecture, settings))
