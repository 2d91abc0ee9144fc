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
# Parameters that vLLM makes for itself, and that no checkpoint need fill.
_OPTIONAL = re.compile(r".*(\.[qkv]_scale|\.prob_scale|\.[qkv]_zero_point|g_idx\w*|\.input_scale)")


def load_weights(model: Any, path: str, dtype: torch.dtype) -> None:
    with Entry(Path(path)) as entry:
        shard = map_shard(entry)
    packed, loaded = for_our_kernels(shard), model.load_weights(as_checkpoint(shard))
    # vLLM makes no such check of a quantized model, and would run on whatever the memory holds.
    if missing := [
        name for name, _ in model.named_parameters() if name not in loaded and not _OPTIONAL.fullmatch(name)
    ]:
        raise QuantmeshError(f"vLLM's model has a parameter {missing[0]}, and the checkpoint has nothing for it")
    for name, layer in model.named_modules():
        if isinstance(getattr(layer, "quant_method", None), Method):
            parent, _, own = name.rpartition(".")
            sources = [name] if name in packed else [f"{parent}.{each}" for each in _FUSED.get(own, [own])]
            layer.quant_method.bind(layer, f"{path}:{name}", [part for each in sources for part in packed[each]], dtype)
