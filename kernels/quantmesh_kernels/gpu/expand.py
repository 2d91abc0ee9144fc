"""Kernels that write a matrix's weights out: the rows of an embedding, and whole matrices for cuBLAS."""

import triton
import triton.language as tl
from torch import Tensor

from quantmesh_kernels.gpu.dequantize import load_block, shortfall
from quantmesh_kernels.gpu.device import Device
from quantmesh_kernels.gpu.instructions import await_inputs, let_next_start, store
from quantmesh_kernels.gpu.matrices import Stack
from quantmesh_kernels.panels import PANEL

_BLOCK_COLUMNS = 128


@triton.jit(do_not_specialize=["first", "height"])
def _embed(
    weights: tl.tensor,
    table: tl.tensor,
    tokens: tl.tensor,
    sampled: tl.tensor,
    out: tl.tensor,
    first: tl.tensor,
    height: tl.tensor,
    L: tl.constexpr,
    COLUMNS: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    let_next_start(FEATURES)
    index = tl.program_id(0)
    block = tl.program_id(1)
    token = tl.load(tokens + index)
    await_inputs(FEATURES)
    if token < 0:
        token = tl.load(sampled + (-1 - token)).to(tl.int32)
    row = token - first
    is_here = (row >= 0) & (row < height)
    first_row = tl.where(is_here, row // 16 * 16, 0)
    values = load_block(weights, table, first_row, block, 16, COLUMNS, L, tl.float32, FEATURES)
    is_wanted = is_here & (first_row + tl.arange(0, 16) == row)
    columns = block * COLUMNS + tl.arange(0, COLUMNS)
    tl.store(out + index * L.columns + columns, tl.sum(tl.where(is_wanted[:, None], values, 0), 0), columns < L.columns)


def embed(device: Device, table: Stack, tokens: Tensor, sampled: Tensor, first: int) -> Tensor:
    """Gives the tokens' rows, in the order of the stored columns. The token -1 - n stands for `sampled[n]`.

    A token that the table lacks, such as the -1 of a row that could not be sampled, gets zeros.
    """
    layout = table.layout
    out = device.empty(len(tokens), layout.columns)
    grid = (len(tokens), triton.cdiv(layout.columns, _BLOCK_COLUMNS))
    arguments = table.weights, table.table, tokens, sampled, out, first, table.width
    device.launch(_embed, grid, *arguments, layout, _BLOCK_COLUMNS)
    return out


@triton.jit
def _expand(
    weights: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    L: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    TYPE: tl.constexpr = out.dtype.element_ty
    block = tl.program_id(0)
    first_row = tl.program_id(1) * ROWS
    values = load_block(weights, table, first_row, block, ROWS, COLUMNS, L, TYPE, FEATURES)
    columns = block * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    places = first_row.to(tl.int64) * L.columns + tl.arange(0, ROWS)[:, None] * L.columns + columns
    await_inputs(FEATURES)
    store(out + places, values * shortfall(L, TYPE, FEATURES), columns < L.columns)


def expand(device: Device, stack: Stack) -> Tensor:
    """Gives all of a stack's stored rows, in the device's type."""
    if stack.weights.dtype == device.dtype:
        return stack.weights
    layout = stack.layout
    out = device.empty(stack.stored_rows, layout.columns, dtype=device.dtype)
    grid = (triton.cdiv(layout.columns, _BLOCK_COLUMNS), stack.stored_rows // PANEL)
    device.launch(_expand, grid, stack.weights, stack.table, out, layout, PANEL, _BLOCK_COLUMNS)
    return out
