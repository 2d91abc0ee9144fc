"""Packed matrices on the device, and their layout as a constant that the kernels are compiled for."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from quantmesh_kernels.gpu.device import Device
from quantmesh_kernels.gpu_codes import BLOCK
from quantmesh_kernels.ops import Linear
from quantmesh_kernels.packing import PackedWeight, stored_layout
from quantmesh_kernels.panels import PANEL
from quantmesh_kernels.weight import E4M3, E8M0, Array, minifloat_table

_LEVELS = ("scale0", "scale1", "minimum0", "minimum1", "zero")


class Level(NamedTuple):
    """Of scales, zeros or minimums. An absent one has no groups."""

    groups: int = 0
    size: int = BLOCK
    offset: int = 0
    exponent_bits: int = 0  # if its bytes are floats


class Layout(NamedTuple):
    """A tuple, because Triton writes a kernel's constants as JSON whenever a program has set one of its JIT hooks."""

    columns: int
    bits: int
    zero: int
    has_table: bool
    mantissa_bits: int  # if the table is that of a small float type, which is then decoded without it
    span: int  # no group begins within this many columns
    scale0: Level
    scale1: Level
    minimum0: Level
    minimum1: Level
    zeros: Level


@dataclass(frozen=True, eq=False)
class Stack:
    """Matrices of one layout, one below the other, which one launch can multiply by."""

    layout: Layout
    arrays: tuple[Tensor, ...]  # the codes, the levels and the table; the codes stand in for any that is absent
    bias: Tensor | None
    permutation: Tensor | None
    parts: tuple[slice, ...]  # the rows of each matrix; each begins a panel

    @property
    def rows(self) -> int:
        return int(self.parts[-1].stop)


def upload(device: Device, linears: Sequence[Linear]) -> list[Stack]:
    """Neighbours share a stack where they can."""
    return [_stack(device, list(run)) for _, run in itertools.groupby(linears, lambda each: _kind(each.weight))]


def _kind(weight: PackedWeight) -> tuple[object, ...]:
    shared = [weight.arrays[name].tobytes() for name in ("table", "permutation") if name in weight.arrays]
    return _layout(weight), shared, [(name, weight.arrays[name].dtype) for name in sorted(weight.arrays)]


def _layout(weight: PackedWeight) -> Layout:
    stored, arrays = stored_layout(weight.layout, "cuda"), weight.arrays
    columns, bits = stored["shape"][1], stored["bits"]
    levels = dict.fromkeys(_LEVELS, Level())
    for name, (size, offset) in stored["groups"].items():
        groups, exponent_bits = arrays[name].shape[1], {E4M3: 4, E8M0: 8}.get(arrays[name].dtype, 0)
        levels[name] = Level(groups, size, offset, exponent_bits) if groups > 1 else Level(1, BLOCK, 0, exponent_bits)
    span = math.gcd(BLOCK, *(each for level in levels.values() for each in (level.size, level.offset)))
    table = arrays.get("table", ())
    mantissa_bits = next((m for m in range(1, bits - 2) if np.array_equal(table, minifloat_table(bits - 1 - m, m))), 0)
    return Layout(columns, bits, stored["zero"], "table" in arrays, mantissa_bits, span, *levels.values())


def _stack(device: Device, linears: Sequence[Linear]) -> Stack:
    first = linears[0].weight.arrays
    heights = [linear.weight.shape[0] for linear in linears]
    starts = [0, *itertools.accumulate(rows + -rows % PANEL for rows in heights)]
    parts = tuple(slice(start, start + rows) for start, rows in zip(starts, heights, strict=False))

    def join(arrays: list[Array]) -> Tensor:
        return torch.cat(list(map(device.upload, arrays))) if len(arrays) > 1 else device.upload(arrays[0])

    held = {name: join([each.weight.arrays[name] for each in linears]) for name in ("codes", *_LEVELS) if name in first}
    held |= {name: device.upload(first[name]) for name in ("table", "permutation") if name in first}
    if any(linear.bias is not None for linear in linears):
        bias = np.zeros(starts[-1], np.float32)
        for linear, part in zip(linears, parts, strict=True):
            bias[part] = 0 if linear.bias is None else linear.bias
        held["bias"] = device.upload(bias)
    arrays = tuple(held.get(name, held["codes"]) for name in ("codes", *_LEVELS, "table"))
    return Stack(_layout(linears[0].weight), arrays, held.get("bias"), held.get("permutation"), parts)
