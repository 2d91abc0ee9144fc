"""Kernels that take a token's row at a time."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from quantmesh_kernels.gpu.device import Device, store
from quantmesh_kernels.ops import Norm


@triton.jit
def _norm(
    x: tl.tensor,
    addend: tl.tensor,
    total: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    x_stride: tl.tensor,
    addend_stride: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    CENTRE: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    token, head = tl.program_id(0), tl.program_id(1)
    within = tl.arange(0, triton.next_power_of_2(WIDTH))
    inside, columns = within < WIDTH, head * WIDTH + within
    places = token * tl.num_programs(1) * WIDTH + columns
    values = tl.load(x + token * x_stride + columns, inside, 0).to(tl.float32)
    if addend is not None:
        values += tl.load(addend + token * addend_stride + columns, inside, 0).to(tl.float32)
        tl.store(total + places, values, inside)
    if CENTRE:
        values = tl.where(inside, values - tl.sum(values) / WIDTH, 0)
    own = head % GROUPS * WIDTH + within
    values *= tl.rsqrt(tl.sum(values * values) / WIDTH + epsilon) * tl.load(weight + own, inside, 0)
    if bias is not None:
        values += tl.load(bias + own, inside, 0)
    store(out + places, values, inside)


def norm(
    device: Device,
    x: Tensor,
    addend: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    settings: Norm,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """The sum of `x` and `addend`, and its norm as `dtype`."""
    out, total = device.empty(*x.shape, dtype=dtype), x if addend is None else device.empty(*x.shape)
    strides = x.stride(0), 0 if addend is None else addend.stride(0)
    width = len(weight) // settings.groups
    if len(x):
        _norm[len(x), x.shape[1] // width](
            x,
            addend,
            total,
            weight,
            bias,
            out,
            *strides,
            settings.epsilon,
            width,
            settings.centre,
            settings.groups,
            enable_fp_fusion=True,
            num_warps=min(8, triton.next_power_of_2(triton.cdiv(width, 512))),
        )
    return total, out


@triton.jit
def _rope(
    x: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    WIDTH: tl.constexpr,
    HEAD: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    columns = tl.program_id(1) * 512 + tl.arange(0, 512)
    within, inside = columns % HEAD, columns < WIDTH
    turned, first = inside & (within < 2 * PAIRS), within < PAIRS
    own = tl.load(x + token * stride + columns, inside, 0).to(tl.float32)
    other = tl.load(x + token * stride + columns + tl.where(first, PAIRS, -PAIRS), turned, 0).to(tl.float32)
    cosines = table + token * 2 * PAIRS + within % PAIRS
    values = own * tl.load(cosines, turned, 1) + tl.where(first, -other, other) * tl.load(cosines + PAIRS, turned, 0)
    tl.store(out + token * WIDTH + columns, values, inside)


def rope(device: Device, x: Tensor, table: Tensor, head_size: int) -> Tensor:
    out, width = device.empty(*x.shape), x.shape[1]
    if len(x):
        _rope[len(x), triton.cdiv(width, 512)](
            x, table, out, x.stride(0), width, head_size, table.shape[1] // 2, enable_fp_fusion=True
        )
    return out
