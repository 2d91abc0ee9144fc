"""RMS norm and layer norm, with the sum that often comes before them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from quantmesh_kernels.gpu.device import Device
from quantmesh_kernels.gpu.instructions import await_inputs, let_next_start, store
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
    FEATURES: tl.constexpr,
) -> None:
    let_next_start(FEATURES)
    token = tl.program_id(0)
    head = tl.program_id(1)
    within = tl.arange(0, triton.next_power_of_2(WIDTH))
    is_inside = within < WIDTH
    columns = head * WIDTH + within
    places = token * tl.num_programs(1) * WIDTH + columns
    weight_columns = head % GROUPS * WIDTH + within
    factors = tl.load(weight + weight_columns, is_inside, 0)
    await_inputs(FEATURES)
    values = tl.load(x + token * x_stride + columns, is_inside, 0).to(tl.float32)
    if addend is not None:
        values += tl.load(addend + token * addend_stride + columns, is_inside, 0).to(tl.float32)
        tl.store(total + places, values, is_inside)
    if CENTRE:
        values = tl.where(is_inside, values - tl.sum(values) / WIDTH, 0)
    values *= tl.rsqrt(tl.sum(values * values) / WIDTH + epsilon) * factors
    if bias is not None:
        values += tl.load(bias + weight_columns, is_inside, 0)
    store(out + places, values, is_inside)


def normalize(
    device: Device,
    x: Tensor,
    addend: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    norm: Norm,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """Gives the sum of `x` and `addend`, and its norm as `dtype`."""
    out = device.empty(*x.shape, dtype=dtype)
    total = x if addend is None else device.empty(*x.shape)
    width = len(weight) // norm.groups
    device.launch(
        _norm,
        (len(x), x.shape[1] // width),
        x,
        addend,
        total,
        weight,
        bias,
        out,
        x.stride(0),
        0 if addend is None else addend.stride(0),
        norm.epsilon,
        width,
        norm.centre,
        norm.groups,
        num_warps=min(8, triton.next_power_of_2(triton.cdiv(width, 512))),
    )
    return total, out
