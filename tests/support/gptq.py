"""Writes GPTQ and AWQ checkpoints from the formats' definitions, with nothing of quantmesh.

tests/interop checks the same readers against checkpoints that gptqmodel wrote.
"""

import json
import shutil

import numpy as np
import torch
from safetensors.torch import load_file

from tests.support import tiny


def is_projection(name, tensor):
    return tensor.ndim == 2 and ".layers." in name and not name.endswith(".gate.weight")


def pack(fields, bits):
    """Packs each row as one little-endian stream of bits, in int32 words."""
    stream = (fields[..., None] >> np.arange(bits) & 1).reshape(len(fields), -1).astype(np.uint8)
    stream = np.pad(stream, ((0, 0), (0, -stream.shape[1] % 32)))
    return torch.tensor(np.packbits(stream, axis=1, bitorder="little").view(np.int32))


def round_groups(weight, rng, bits, group_size, sym, desc_act, scale_type):
    """Gives the codes `[K, N]`, the zeros and scales `[G, N]`, each input's group, and the decoded weight."""
    weight = weight.float().numpy().T
    top = (1 << bits) - 1
    group_index = np.arange(len(weight)) // (len(weight) if group_size == -1 else group_size)
    group_index = rng.permutation(group_index) if desc_act else group_index
    largest = np.stack([np.abs(weight[group_index == group]).max(axis=0) for group in range(group_index.max() + 1)])
    scales = torch.tensor(2 * largest / top * rng.uniform(0.7, 1, largest.shape)).to(scale_type)
    zeros = np.full(largest.shape, 1 << (bits - 1)) + (0 if sym else rng.integers(-1, 2, largest.shape))
    if not sym:
        zeros[0, :16] = [0, top, 0, 0] * 4  # These are both ends, beside fields that a borrow would reach.
    codes = np.clip(np.rint(weight / scales.float().numpy()[group_index]) + zeros[group_index], 0, top).astype(int)
    values = (codes - zeros[group_index]).astype(np.float32) * scales.float().numpy()[group_index]
    return codes, zeros, scales, group_index, torch.tensor(values.T.copy())


def write(dense, folder, method="gptq", layer=None, g_idx=True, scale_type=torch.float16, **config):
    """Writes the checkpoint into `folder`. Returns a second folder, which holds the weights that the codes stand for.

    `layer(name)` may give one tensor other settings, or False to keep it dense.
    """
    config = {"bits": 4, "group_size": 128} | ({"sym": True, "desc_act": False} if method == "gptq" else {}) | config
    reference = shutil.copytree(dense, folder.with_name(f"{folder.name}-reference"))
    shutil.copytree(dense, folder)
    rng = np.random.default_rng(0)
    packed = {}
    values = {}
    for name, weight in load_file(dense / "model.safetensors").items():
        layer_config = layer(name) if layer and weight.ndim == 2 else None
        if layer_config is False or (layer_config is None and not is_projection(name, weight)):
            continue
        layer_config = {"sym": False, "desc_act": False} | config | (layer_config or {})
        bits = layer_config["bits"]
        module = name.removesuffix("weight")
        codes, zeros, scales, group_index, values[name] = round_groups(
            weight, rng, bits, layer_config["group_size"], layer_config["sym"], layer_config["desc_act"], scale_type
        )
        packed |= {name: None, f"{module}scales": scales}
        if method == "awq":
            order = np.arange(codes.shape[1]).reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].ravel()
            packed |= {f"{module}qweight": pack(codes[:, order], 4), f"{module}qzeros": pack(zeros[:, order], 4)}
            continue
        less = config.get("checkpoint_format", "gptq") == "gptq"
        packed[f"{module}qweight"] = pack(codes.T, bits).T.contiguous()
        packed[f"{module}qzeros"] = pack((zeros - less) % (1 << bits), bits)
        packed[f"{module}g_idx"] = torch.tensor(group_index, dtype=torch.int32) if g_idx else None
    tiny.edit_tensors(folder, packed)
    tiny.edit_tensors(reference, values)
    tiny.edit_json(folder / "config.json", quantization_config={"quant_method": method, **config})
    return reference


def edit_config(folder, **changes):
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    tiny.edit_json(folder / "config.json", quantization_config=settings | changes)
