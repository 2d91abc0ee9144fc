"""Fused dequantize-and-multiply, on tensor cores, for any layout.

The weights are the left operand, which tensor cores take straight from registers. For decoding there are too few tiles
to fill a GPU, so each tile's sum is split along the columns (split-K).
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from quantmesh_kernels.gpu.dequantize import dequantize
from quantmesh_kernels.gpu.device import Device, arrives_last, operand, store
from quantmesh_kernels.gpu.matrices import Stack
from quantmesh_kernels.gpu_codes import BLOCK
from quantmesh_kernels.ops import SWIGLU_LIMIT, SWIGLU_SLOPE, Activation

_LEAST_BLOCKS = 4  # in one part of a split sum, so that its loads have a pipeline to fill
_MOST_SPLITS = 8
_LIMIT, _SLOPE = tl.constexpr(SWIGLU_LIMIT), tl.constexpr(SWIGLU_SLOPE)


@dataclass(frozen=True)
class Grouping:
    """Which expert of a stack each row of the result comes from."""

    order: Tensor  # the rows, sorted by expert
    bounds: Tensor  # the stack's expert e has order[bounds[e] : bounds[e + 1]]
    repeat: int  # row r of the result reads row r // repeat of the input


@triton.jit
def _expert_tile(bounds: tl.tensor, tile: tl.tensor, EXPERTS: tl.constexpr, TOKENS: tl.constexpr) -> tl.tuple:
    """A tile's expert, and its range in the sorted rows. The range of a surplus tile is empty."""
    experts = tl.arange(0, triton.next_power_of_2(EXPERTS))
    starts, stops = tl.load(bounds + experts, experts < EXPERTS, 0), tl.load(bounds + experts + 1, experts < EXPERTS, 0)
    tiles = tl.cdiv(stops - starts, TOKENS)
    within = tile - (tl.cumsum(tiles, 0) - tiles)
    own = ((within >= 0) & (within < tiles)).to(tl.int32)
    return tl.sum(own * experts), tl.sum(own * (starts + within * TOKENS)), tl.sum(own * stops)


@triton.jit(do_not_specialize=["count", "repeat"])
def _product(
    arrays: tl.tuple,
    bias: tl.tensor,
    x: tl.tensor,
    factors: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    count: tl.tensor,
    repeat: tl.tensor,
    height: tl.tensor,
    x_stride: tl.tensor,
    L: tl.constexpr,
    ACTIVATION: tl.constexpr,
    EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    TYPE: tl.constexpr = x.dtype.element_ty
    tile, panel, part = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    padded = tl.cdiv(height, 64) * 64
    rows = panel * ROWS + tl.arange(0, ROWS)
    stored = rows % padded if ROWS > 64 else rows
    if order is None:
        tokens = tile * TOKENS + tl.arange(0, TOKENS)
        live, sources = tokens < count, tokens
    else:
        expert, start, stop = _expert_tile(bounds, tile, EXPERTS, TOKENS)
        if start >= stop:
            return
        live = start + tl.arange(0, TOKENS) < stop
        tokens = tl.load(order + start + tl.arange(0, TOKENS), live, 0)
        sources = tokens // repeat
        stored += expert * padded

    BLOCKS: tl.constexpr = (L.columns + 127) // 128
    inputs = x + sources.to(tl.int64)[None, :] * x_stride + tl.arange(0, 128)[:, None]
    sums = tl.zeros((ROWS, TOKENS), tl.float32)
    for block in range(BLOCKS * part // SPLITS, BLOCKS * (part + 1) // SPLITS):
        mask = live[None, :]
        if L.columns % 128:
            mask &= (block * 128 + tl.arange(0, 128) < L.columns)[:, None]
        values = operand(tl.load(inputs + block * 128, mask, 0), TYPE)
        sums = tl.dot(dequantize(arrays, stored, block, L, TYPE), values, sums, input_precision="ieee")

    places = tokens.to(tl.int64)[None, :] * height + rows[:, None]
    wanted = live[None, :] & (rows < height)[:, None]
    if SPLITS > 1:
        shares = partials + places
        tl.store(shares + part * count * height, sums, wanted)
        if not arrives_last(arrivals + tile * tl.num_programs(1) + panel, SPLITS):
            return
        sums = tl.zeros((ROWS, TOKENS), tl.float32)
        for other in tl.static_range(SPLITS):
            sums += tl.load(shares + other * count * height, wanted, 0, cache_modifier=".cg")
    if bias is not None:
        sums += tl.load(bias + stored)[:, None]
    if ACTIVATION == "silu":
        sums *= tl.sigmoid(sums)
    elif ACTIVATION == "gelu":
        sums *= 0.5 + 0.5 * tl.erf(sums * 0.70710678)
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh u) / 2 is the logistic function of 2u
        sums *= tl.sigmoid(1.59576912 * (sums + 0.044715 * sums * sums * sums))
    elif ACTIVATION == "sigmoid":
        sums = tl.sigmoid(sums)
    elif ACTIVATION == "relu_squared":
        sums = tl.where(sums < 0, 0, sums * sums)
    elif ACTIVATION == "clamped_swiglu":  # a NaN passes each comparison
        sums = tl.where(sums > _LIMIT, _LIMIT, sums)
        sums *= tl.sigmoid(sums * _SLOPE)
    if factors is not None:
        factor = tl.load(factors + places, wanted, 0)
        if ACTIVATION == "clamped_swiglu":
            factor = tl.where(factor > _LIMIT, _LIMIT, tl.where(factor < -_LIMIT, -_LIMIT, factor)) + 1
        sums *= factor
    store(out + places, sums, wanted)


def multiply(
    device: Device,
    stack: Stack,
    x: Tensor,
    out: Tensor,
    activation: Activation | None = None,
    factors: Tensor | None = None,
    grouping: Grouping | None = None,
) -> Tensor:
    """`out = activation(stack(x)) * factors`. Both are contiguous."""
    count, height = out.shape
    if not count:
        return out
    x, layout = x.to(device.dtype), stack.layout
    if stack.permutation is not None:
        x = torch.nn.functional.pad(x, (0, 1))[:, stack.permutation]
    x = x if x.stride(1) == 1 else x.contiguous()

    experts = len(stack.parts) if grouping else 1
    tokens = 16 if count <= 32 * experts or x.itemsize == 4 else 64 if count <= 128 * experts else 128
    rows = 128 if tokens == 128 else 64
    grid = min(count, triton.cdiv(count, tokens) + experts - 1), triton.cdiv(height, rows)
    most = min(_MOST_SPLITS, layout.columns // BLOCK // _LEAST_BLOCKS) if tokens < 128 else 1
    splits = device.splits(grid[0] * grid[1], most)
    weight_bytes = layout.bits / 8 or stack.arrays[0].itemsize
    if device.amd and layout.has_table and not layout.mantissa_bits:
        weight_bytes += 4  # there each stage also holds the floats that were looked up
    _product[(*grid, splits)](
        stack.arrays,
        stack.bias,
        x,
        factors,
        out,
        device.empty(splits, count, height) if splits > 1 else None,
        device.arrivals,
        grouping and grouping.order,
        grouping and grouping.bounds,
        count,
        grouping.repeat if grouping else 1,
        height,
        x.stride(0),
        layout,
        activation,
        experts,
        rows,
        tokens,
        splits,
        enable_fp_fusion=True,
        num_warps=rows // 16,
        num_stages=device.stages(int(BLOCK * (tokens * x.itemsize + rows * weight_bytes))),
    )
    return out


def multiply_each(device: Device, stacks: list[Stack], x: Tensor, dtype: torch.dtype = torch.float32) -> list[Tensor]:
    """The product with each matrix of each stack."""
    sums = [multiply(device, stack, x, device.empty(len(x), stack.rows, dtype=dtype)) for stack in stacks]
    return [each[:, part] for each, stack in zip(sums, stacks, strict=True) for part in stack.parts]
