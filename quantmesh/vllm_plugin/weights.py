"""Gives a vLLM model the tensors of an entry."""

import re
from pathlib import Path
from typing import Any

import torch

from quantmesh.vllm_plugin.linear import Method
from quantmesh.vllm_plugin.tensors import as_checkpoint, for_our_kernels
from quantmesh_infer.model.shard import map_shard
from quantmesh_protos.entry import Entry
from quantmesh_protos.errors import QuantmeshError

_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
# vLLM makes these parameters for itself, so a checkpoint need not fill them.
_OPTIONAL = re.compile(r".*(\.[qkv]_scale|\.prob_scale|\.[qkv]_zero_point|g_idx\w*|\.input_scale)")


def load_weights(model: Any, path: str, dtype: torch.dtype) -> None:
    with Entry(Path(path)) as entry:
        shard = map_shard(entry)
    packed = for_our_kernels(shard)
    loaded = model.load_weights(as_checkpoint(shard))
    # vLLM makes no such check of a quantized model, and would run on whatever the memory holds.
    for name, _ in model.named_parameters():
        if name not in loaded and not _OPTIONAL.fullmatch(name):
            raise QuantmeshError(f"vLLM's model has a parameter {name}, and the checkpoint has nothing for it")
    for name, layer in model.named_modules():
        if isinstance(getattr(layer, "quant_method", None), Method):
            modules = [name] if name in packed else _unfused(name)
            parts = [part for module in modules for part in packed[module]]
            layer.quant_method.bind(layer, f"{path}:{name}", parts, dtype)


def _unfused(name: str) -> list[str]:
    """Names the checkpoint's modules that one layer of vLLM is made of."""
    parent, _, leaf = name.rpartition(".")
    return [f"{parent}.{part}" for part in _FUSED.get(leaf, [leaf])]
