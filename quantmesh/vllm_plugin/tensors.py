"""The tensors of an entry for vLLM. `quantmesh_loader.entries.vllm_entry` says how they are named."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import TypeVar

import torch

from quantmesh_infer.model.shard import Shard
from quantmesh_kernels.packing import PackedWeight
from quantmesh_kernels.panels import PANEL
from quantmesh_kernels.tensors import to_torch
from quantmesh_kernels.weight import Array

T = TypeVar("T")


def for_our_kernels(shard: Shard) -> dict[str, list[PackedWeight]]:
    """Returns the matrices that are packed for quantmesh's kernels, as the parts of each module."""
    packed = {name: matrix for name, matrix in shard.matrices.items() if json.loads(matrix.layout)["device"] != "vllm"}
    return _by_owner(packed)


def as_checkpoint(shard: Shard) -> Iterator[tuple[str, torch.Tensor]]:
    """Gives the tensors that vLLM loads itself, as a checkpoint would."""
    for name, arrays in _by_owner(shard.vectors).items():
        yield name, _joined(arrays)
    packed = for_our_kernels(shard)
    for module, parts in _by_owner(shard.matrices).items():
        if module in packed:
            continue
        for key in parts[0].arrays:
            yield f"{module}.{key}", _joined([_unpadded(part, key) for part in parts])
        if "weight_packed" in parts[0].arrays:
            rows = sum(part.shape[0] for part in parts)
            yield f"{module}.weight_shape", torch.tensor([rows, parts[0].shape[1]])


def _by_owner(stored: Mapping[str, T]) -> dict[str, list[T]]:
    """Groups the parts of a tensor or a module, whose names differ only after a "#"."""
    owners = defaultdict(list)
    for name in sorted(stored):
        owners[name.partition("#")[0]].append(stored[name])
    return dict(owners)


def _unpadded(part: PackedWeight, key: str) -> Array:
    """Returns one of a matrix's arrays, without the rows that pad it to whole panels."""
    array = part.arrays[key]
    rows = part.shape[0]
    padded_rows = rows + -rows % PANEL
    return array[: len(array) * rows // padded_rows]


def _joined(arrays: list[Array]) -> torch.Tensor:
    return torch.cat(list(map(to_torch, arrays))) if len(arrays) > 1 else to_torch(arrays[0])
