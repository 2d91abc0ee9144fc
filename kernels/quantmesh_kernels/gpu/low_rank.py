"""LoRA adapters on the device. Two launches give the term that they add to a stack's sums, whichever each token has.

The kernels find an adapter's matrices through a table of addresses, `[slot, matrix of the stack, 5]`: those of `down`
and `up`, the rank, the matrix's first stored row, and its panels. Slot 0 is for tokens without an adapter.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from quantmesh_kernels.adapters import by_matrix
from quantmesh_kernels.gpu.batches import ADAPTER_RUN_TOKENS
from quantmesh_kernels.gpu.device import Device
from quantmesh_kernels.gpu.instructions import await_inputs, let_next_start, operand, store
from quantmesh_kernels.gpu.matrices import Stack
from quantmesh_kernels.ops import Floats
from quantmesh_kernels.panels import PANEL

_TOKENS = tl.constexpr(ADAPTER_RUN_TOKENS)
_PANEL = tl.constexpr(PANEL)
_RANKS = tl.constexpr(16)  # That one product takes.
_COLUMNS = tl.constexpr(256)
_SPLITS = 8  # Of the sum over the inputs, when there are few runs.


class _Change(NamedTuple):
    rank: int
    down: Tensor
    up: Tensor


@triton.jit
def _load_entry(runs: tl.tensor, table: tl.tensor, matrix: tl.tensor, MATRICES: tl.constexpr) -> tl.tuple:
    """Gives this program's tokens, which of them exist, and their adapter's entry in the table."""
    run = runs + 3 * tl.program_id(0)
    tokens = tl.load(run).to(tl.int64) + tl.arange(0, _TOKENS)
    is_live = tl.arange(0, _TOKENS) < tl.load(run + 1)
    return tokens[:, None], is_live[:, None], table + (tl.load(run + 2) * MATRICES + matrix) * 5


@triton.jit
def _shrink(
    x: tl.tensor,
    x_stride: tl.tensor,
    runs: tl.tensor,
    table: tl.tensor,
    reduced: tl.tensor,
    most_rank: tl.tensor,
    WIDTH: tl.constexpr,
    MATRICES: tl.constexpr,
    SPLITS: tl.constexpr,
    TYPE: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    """Multiplies by `down`, into `[token, matrix, split, rank]`."""
    let_next_start(FEATURES)
    matrix = tl.program_id(1) % MATRICES
    tokens, is_live, entry = _load_entry(runs, table, matrix, MATRICES)
    first_rank = tl.program_id(1) // MATRICES * _RANKS
    rank = tl.load(entry + 2)
    down = tl.multiple_of(tl.load(entry).to(tl.pointer_type(TYPE)), 16)
    await_inputs(FEATURES)
    if first_rank >= rank:
        return
    ranks = first_rank + tl.arange(0, _RANKS)
    sums = tl.zeros((_TOKENS, _RANKS), tl.float32)
    for start in range(tl.program_id(2) * _COLUMNS, WIDTH, SPLITS * _COLUMNS):
        columns = start + tl.arange(0, _COLUMNS)[None, :]
        inputs = tl.load(x + tokens * x_stride + columns, is_live & (columns < WIDTH), 0)
        weights = tl.load(down + ranks[:, None] * WIDTH + columns, (ranks < rank)[:, None] & (columns < WIDTH), 0)
        sums = tl.dot(operand(inputs, TYPE), operand(weights, TYPE).T, sums, input_precision="ieee")
    starts = ((tokens * MATRICES + matrix) * SPLITS + tl.program_id(2)) * most_rank
    tl.store(reduced + starts + ranks[None, :], sums, is_live)


@triton.jit
def _grow(
    reduced: tl.tensor,
    runs: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    most_rank: tl.tensor,
    height: tl.tensor,
    MATRICES: tl.constexpr,
    SPLITS: tl.constexpr,
    GATED: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    """Multiplies by one panel of `up`, into `[token, stored row]`."""
    TYPE: tl.constexpr = out.dtype.element_ty
    let_next_start(FEATURES)
    panel = tl.program_id(1)
    matrix = tl.program_id(2)
    tokens, is_live, entry = _load_entry(runs, table, matrix, MATRICES)
    up = tl.multiple_of(tl.load(entry + 1).to(tl.pointer_type(TYPE)), 16)
    rank = tl.load(entry + 2).to(tl.int32)
    await_inputs(FEATURES)
    if panel >= tl.load(entry + 4):
        return
    sums = tl.zeros((_TOKENS, _PANEL), tl.float32)
    for first_rank in tl.range(0, rank, _RANKS, num_stages=1):
        ranks = first_rank + tl.arange(0, _RANKS)
        inputs = tl.zeros((_TOKENS, _RANKS), tl.float32)
        for split in tl.static_range(SPLITS):
            starts = ((tokens * MATRICES + matrix) * SPLITS + split) * most_rank
            inputs += tl.load(reduced + starts + ranks[None, :], is_live, 0)
        places = (panel * rank + ranks[:, None]) * _PANEL + tl.arange(0, _PANEL)[None, :]
        weights = tl.load(up + places, (ranks < rank)[:, None], 0)
        sums = tl.dot(operand(inputs, TYPE), operand(weights, TYPE), sums, input_precision="ieee")
    rows = panel * _PANEL + tl.arange(0, _PANEL)[None, :]
    if GATED:
        rows += rows // 8 * 8
    store(out + tokens * height + tl.multiple_of(tl.load(entry + 3), 8) + rows, sums, is_live)


class Adapters:
    """The adapters that one program holds, by their numbers."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._changes: dict[int, dict[str, _Change]] = {0: {}}
        self._tables: dict[Stack, tuple[Tensor, int]] = {}

    @property
    def slots(self) -> dict[int, int]:
        return {number: slot for slot, number in enumerate(self._changes)}

    def add(self, number: int, arrays: Mapping[str, Floats]) -> None:
        def upload(array: Floats) -> Tensor:
            return self._device.upload(array).to(self._device.dtype)

        self._changes[number] = {
            name: _Change(rank, upload(down), upload(up)) for name, (rank, down, up) in by_matrix(arrays).items()
        }
        self._tables.clear()

    def remove(self, number: int) -> None:
        del self._changes[number]
        self._tables.clear()

    def term(self, device: Device, stack: Stack, x: Tensor, runs: Tensor) -> Tensor | None:
        """Gives what the adapters add to a stack's sums, or None if none of them changes it."""
        if stack not in self._tables:
            self._tables[stack] = self._make_table(stack)
        table, most_rank = self._tables[stack]
        if not most_rank:
            return None
        run_count = len(runs) // 3
        matrices = len(stack.linears)
        splits = _SPLITS if len(x) <= 64 else 1
        reduced = device.empty(len(x), matrices, splits, most_rank)
        grid = (run_count, matrices * most_rank // _RANKS.value, splits)
        arguments = x, x.stride(0), runs, table, reduced, most_rank
        device.launch(_shrink, grid, *arguments, x.shape[1], matrices, splits, device.operand_type, num_stages=2)

        out = device.empty(len(x), stack.stored_rows, dtype=device.dtype)
        grid = (run_count, max(map(_panels, stack.parts)), matrices)
        device.launch(_grow, grid, reduced, runs, table, out, most_rank, out.shape[1], matrices, splits, stack.is_gated)
        return out

    def _make_table(self, stack: Stack) -> tuple[Tensor, int]:
        """Also gives the highest rank, rounded up to whole products."""
        table = np.zeros((len(self._changes), len(stack.linears), 5), np.int64)
        for index, linear in enumerate(stack.linears):
            part = stack.parts[0 if stack.is_gated else index]
            table[:, index, 3:] = 8 * index if stack.is_gated else part.start, _panels(part)
            for slot, changes in enumerate(self._changes.values()):
                if change := changes.get(linear.name):
                    table[slot, index, :3] = change.down.data_ptr(), change.up.data_ptr(), change.rank
        most_rank = int(table[:, :, 2].max())
        return self._device.send(table), most_rank + -most_rank % _RANKS.value


def _panels(part: slice) -> int:
    return int(triton.cdiv(part.stop - part.start, PANEL))
