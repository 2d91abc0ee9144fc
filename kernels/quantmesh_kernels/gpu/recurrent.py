"""Recurrent layers.

A row of `segments` is a sequence's first row, its length, its state's source and its slot. `checkpoints` has a further
slot for the state after each token, or -1.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from quantmesh_kernels.gpu.program import Context
from quantmesh_kernels.ops import StateCache

_CONV_COLUMNS = 256
_SCAN_COLUMNS = 16  # One program holds this many columns of a head's state in registers.


@triton.jit
def _causal_conv(
    x: tl.tensor,
    taps: tl.tensor,
    bias: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    segments: tl.tensor,
    checkpoints: tl.tensor,
    stride: tl.tensor,
    WIDTH: tl.constexpr,
    PAST: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    segment = segments + 4 * tl.program_id(0)
    row = tl.load(segment)
    length = tl.load(segment + 1)
    source = tl.load(segment + 2)
    slot = tl.load(segment + 3)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < WIDTH
    old = states + source.to(tl.int64) * PAST * WIDTH + columns
    new = states + slot.to(tl.int64) * PAST * WIDTH + columns
    inputs = x + row.to(tl.int64) * stride + columns
    for token in range(length):
        checkpoint = tl.load(checkpoints + row + token)
        saved = states + checkpoint.to(tl.int64) * PAST * WIDTH + columns
        total = tl.zeros((COLUMNS,), tl.float32)
        for tap in tl.static_range(PAST + 1):
            at = token - PAST + tap
            value = tl.load(inputs + at * stride, inside & (at >= 0), 0).to(tl.float32)
            value += tl.load(old + (PAST + at) * WIDTH, inside & (at < 0) & (source >= 0), 0)
            total += value * tl.load(taps + columns * (PAST + 1) + tap, inside, 0)
            if tap > 0:
                tl.store(saved + (tap - 1) * WIDTH, value, inside & (checkpoint >= 0))
        if bias is not None:
            total += tl.load(bias + columns, inside, 0)
        tl.store(out + (row + token) * WIDTH + columns, total, inside)
    # The oldest goes first, so a slot that is its own source is read before it is written.
    for kept in tl.static_range(PAST):
        back = length - PAST + kept
        last = tl.load(inputs + back * stride, inside & (back >= 0), 0).to(tl.float32)
        last += tl.load(old + (PAST + back) * WIDTH, inside & (back < 0) & (source >= 0), 0)
        tl.debug_barrier()
        tl.store(new + kept * WIDTH, last, inside)


def causal_conv(context: Context, state: StateCache, taps: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    segments = context.inputs.arrays["states"]
    out = context.device.empty(*x.shape)
    grid = (len(segments) // 4, triton.cdiv(state.columns, _CONV_COLUMNS))
    checkpoints = context.inputs.arrays["checkpoints"]
    arguments = x, taps, bias, context.caches.states(state), out, segments, checkpoints, x.stride(0)
    context.device.launch(_causal_conv, grid, *arguments, state.columns, state.rows, _CONV_COLUMNS)
    return out


@triton.jit
def _scan(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    kept: tl.tensor,
    rates: tl.tensor,
    skip: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    segments: tl.tensor,
    checkpoints: tl.tensor,
    HEADS: tl.constexpr,
    SHARERS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    segment = segments + 4 * tl.program_id(0)
    head = tl.program_id(1)
    row = tl.load(segment)
    length = tl.load(segment + 1)
    source = tl.load(segment + 2)
    slot = tl.load(segment + 3)
    within = tl.arange(0, triton.next_power_of_2(KEY))
    columns = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    inside = (within < KEY)[:, None] & (columns < VALUE)[None, :]
    places = (head * KEY + within[:, None]) * VALUE + columns[None, :]
    state = tl.load(states + source.to(tl.int64) * HEADS * KEY * VALUE + places, inside & (source >= 0), 0)
    for token in range(row, row + length):
        at = (token * (HEADS // SHARERS) + head // SHARERS) * KEY + within
        key = tl.load(keys + at, within < KEY, 0)[:, None]
        query = tl.load(queries + at, within < KEY, 0)[:, None]
        outputs = (token * HEADS + head) * VALUE + columns
        state *= tl.load(kept + token * HEADS + head)
        value = tl.load(values + outputs, columns < VALUE, 0)
        change = value - tl.sum(state * key, 0) if skip is None else value
        state += key * (change * tl.load(rates + token * HEADS + head))[None, :]
        result = tl.sum(state * query, 0)
        if skip is not None:
            result += value * tl.load(skip + head)
        tl.store(out + outputs, result, columns < VALUE)
        checkpoint = tl.load(checkpoints + token)
        if checkpoint >= 0:
            tl.store(states + checkpoint.to(tl.int64) * HEADS * KEY * VALUE + places, state, inside)
    tl.store(states + slot.to(tl.int64) * HEADS * KEY * VALUE + places, state, inside)


def scan(
    context: Context, state: StateCache, inputs: tuple[Tensor, ...], kept: Tensor, rates: Tensor, skip: Tensor | None
) -> Tensor:
    """Runs the delta rule, or with `skip` the selective scan.

    `inputs` are the queries, keys and values. `kept` and `rates` are each head's two factors for each token.
    """
    queries, keys, values = (tensor.float().contiguous() for tensor in inputs)
    segments = context.inputs.arrays["states"]
    heads = kept.shape[1]
    key_size = state.rows // heads
    value_size = state.columns
    out = torch.empty_like(values)
    context.device.launch(
        _scan,
        (len(segments) // 4, heads, triton.cdiv(value_size, _SCAN_COLUMNS)),
        queries,
        keys,
        values,
        kept.contiguous(),
        rates.contiguous(),
        skip,
        context.caches.states(state),
        out,
        segments,
        context.inputs.arrays["checkpoints"],
        heads,
        heads * key_size // keys.shape[1],
        key_size,
        value_size,
        _SCAN_COLUMNS,
    )
    return out
