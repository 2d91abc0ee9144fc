"""Causal attention over a paged cache, `[page, KV head, 16 positions, head size]`, with a running softmax.

A program takes a *run* of one sequence's tokens, and all the query heads that share one KV head. When that makes few
programs, as in decoding, the context is split among several. So that any shape fits a program's memory, very many query
heads are dealt out in parts, and a very wide head's result in slices, each of which computes the whole scores.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from quantmesh_kernels.gpu.batches import Inputs
from quantmesh_kernels.gpu.device import Device, arrives_last, operand, soft_cap, store
from quantmesh_kernels.ops import Attention

RUN_QUERIES = 64  # that a program takes at once
_WIDEST, _SLICE = 256, 128  # a head beyond the first is cut into slices of the second
_MOST_SPLITS = 16
_HIDDEN = tl.constexpr(-1e30)  # finite, so that a query which has seen nothing yet gets no NaN


class PagedCache(NamedTuple):
    slab: Tensor  # the keys, then the values
    group: int
    window: int


@triton.jit
def _store_kv(
    new_keys: tl.tensor,
    new_values: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    key_stride: tl.tensor,
    value_stride: tl.tensor,
    SIZE: tl.constexpr,
) -> None:
    token, head = tl.program_id(0), tl.program_id(1)
    slot, within = tl.load(slots + token).to(tl.int64), tl.arange(0, triton.next_power_of_2(SIZE))
    places, inside = ((slot // 16 * tl.num_programs(1) + head) * 16 + slot % 16) * SIZE + within, within < SIZE
    store(keys + places, tl.load(new_keys + token * key_stride + head * SIZE + within, inside), inside)
    store(values + places, tl.load(new_values + token * value_stride + head * SIZE + within, inside), inside)


@triton.jit
def _paged_attention(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    runs: tl.tensor,
    pages: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    stride: tl.tensor,
    scale: tl.tensor,
    WINDOW: tl.constexpr,
    CAP: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    GROUP: tl.constexpr,
    PARTS: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    TYPE: tl.constexpr = out.dtype.element_ty
    SLICES: tl.constexpr = (SIZE + PADDED - 1) // PADDED
    run, unit, part, units = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(1)
    kv_head, kv_heads, first_column = unit // (SLICES * PARTS), units // (SLICES * PARTS), unit % SLICES * PADDED
    row, count = tl.load(runs + 4 * run), tl.load(runs + 4 * run + 1)
    position, table = tl.load(runs + 4 * run + 2), pages + tl.load(runs + 4 * run + 3)

    slots, within = tl.arange(0, QUERIES), tl.arange(0, PADDED)
    tokens, heads = slots // GROUP, unit // SLICES * GROUP + slots % GROUP
    columns, inside = heads[:, None] * SIZE + within[None, :], (first_column + within < SIZE)[None, :]
    live, own_queries = (tokens < count)[:, None] & inside, queries + (row + tokens)[:, None] * stride + columns
    if SLICES == 1:
        own = operand(tl.load(own_queries, live, 0), TYPE)

    end = position + count
    begin = tl.maximum(0, position + 1 - WINDOW) // KEYS * KEYS if WINDOW else 0
    share = tl.cdiv(end - begin, KEYS * SPLITS) * KEYS
    top, total = tl.full((QUERIES,), _HIDDEN, tl.float32), tl.zeros((QUERIES,), tl.float32)
    sums = tl.zeros((QUERIES, PADDED), tl.float32)
    for start in range(begin + part * share, tl.minimum(end, begin + (part + 1) * share), KEYS):
        seen = start + tl.arange(0, KEYS)
        page = tl.load(table + seen // 16, seen < end, 0).to(tl.int64)
        places = ((page * kv_heads + kv_head) * 16 + seen % 16)[:, None] * SIZE + within[None, :]
        stored = (seen < end)[:, None] & inside
        if SLICES == 1:
            scores = tl.dot(own, tl.trans(operand(tl.load(keys + places, stored, 0), TYPE)), input_precision="ieee")
        else:
            scores = tl.zeros((QUERIES, KEYS), tl.float32)
            for at in range(0, SIZE, PADDED):
                fits = (at + within < SIZE)[None, :]
                some_queries = operand(tl.load(own_queries + at, (tokens < count)[:, None] & fits, 0), TYPE)
                some_keys = operand(tl.load(keys + places + at, (seen < end)[:, None] & fits, 0), TYPE)
                scores = tl.dot(some_queries, tl.trans(some_keys), scores, input_precision="ieee")
        scores *= scale
        if CAP > 0:  # the compiler takes no float as a condition, though the interpreter does
            scores = soft_cap(scores, CAP)
        distance = (position + tokens)[:, None] - seen[None, :]
        visible = (distance >= 0) & (distance < WINDOW) if WINDOW else distance >= 0
        higher = tl.maximum(top, tl.max(tl.where(visible, scores, _HIDDEN), 1))
        weights, fade = tl.where(visible, tl.exp(scores - higher[:, None]), 0), tl.exp(top - higher)
        top, total = higher, total * fade + tl.sum(weights, 1)
        mixed = operand(tl.load(values + places + first_column, stored, 0), TYPE)
        sums = tl.dot(operand(weights, TYPE), mixed, sums * fade[:, None], input_precision="ieee")

    if SPLITS > 1:  # each query's share is its sums, then its top score and its total
        PART: tl.constexpr = QUERIES * (PADDED + 4)
        shares = partials + (run * units + unit) * SPLITS * PART + slots * (PADDED + 4)
        tl.store(shares[:, None] + part * PART + within[None, :], sums, live)
        tl.store(shares + part * PART + PADDED, top)
        tl.store(shares + part * PART + PADDED + 1, total)
        if not arrives_last(arrivals + run * units + unit, SPLITS):
            return
        top, total = tl.full((QUERIES,), _HIDDEN, tl.float32), tl.zeros((QUERIES,), tl.float32)
        sums = tl.zeros((QUERIES, PADDED), tl.float32)
        for other in range(SPLITS):
            theirs = shares + other * PART
            their_top = tl.load(theirs + PADDED, cache_modifier=".cg")
            best = tl.maximum(top, their_top)
            old, new = tl.exp(top - best), tl.exp(their_top - best)
            top, total = best, total * old + tl.load(theirs + PADDED + 1, cache_modifier=".cg") * new
            their_sums = tl.load(theirs[:, None] + within[None, :], live, 0, cache_modifier=".cg")
            sums = sums * old[:, None] + their_sums * new[:, None]
    if sinks is not None:
        total += tl.exp(tl.load(sinks + heads) - top)
    results = out + (row + tokens)[:, None] * (units // SLICES * GROUP * SIZE) + columns + first_column
    store(results, sums / total[:, None], live)


def heads_at_once(sharers: int) -> int:
    """Counts the query heads that one program takes, out of those that share a KV head."""
    return max(count for count in range(1, RUN_QUERIES + 1) if sharers % count == 0)


def store_kv(inputs: Inputs, cache: PagedCache, keys: Tensor, values: Tensor) -> None:
    slab, slots = cache.slab, inputs.arrays[f"slots.{cache.group}"]
    _store_kv[len(keys), slab.shape[2]](
        keys, values, *slab, slots, keys.stride(0), values.stride(0), slab.shape[4], num_warps=1, enable_fp_fusion=True
    )


def paged_attention(
    device: Device, inputs: Inputs, cache: PagedCache, attention: Attention, sinks: Tensor | None, queries: Tensor
) -> Tensor:
    slab, run_table = cache.slab, inputs.arrays[f"runs.{cache.group}"]
    kv_heads, size = slab.shape[2], slab.shape[4]
    sharers = queries.shape[1] // (kv_heads * size)
    group, padded = heads_at_once(sharers), max(16, triton.next_power_of_2(size)) if size <= _WIDEST else _SLICE
    runs, units = len(run_table) // 4, kv_heads * sharers // group * triton.cdiv(size, padded)
    head_bytes = padded * max(slab.itemsize, device.dtype.itemsize)
    at_once = max(16, min(64, device.shared_bytes // (6 * head_bytes)))
    at_once = 1 << at_once.bit_length() - 1
    slots = max(16, triton.next_power_of_2(inputs.run_tokens * group))
    splits = device.splits(runs * units, _MOST_SPLITS) if inputs.run_tokens == 1 else 1
    partials = device.empty(runs * units * splits, slots, padded + 4) if splits > 1 else None
    out = device.empty(*queries.shape, dtype=device.dtype)
    _paged_attention[runs, units, splits](
        queries,
        *slab,
        sinks,
        out,
        run_table,
        inputs.arrays["pages"],
        partials,
        device.arrivals,
        queries.stride(0),
        attention.scale,
        cache.window,
        attention.cap,
        size,
        padded,
        group,
        sharers // group,
        slots,
        at_once,
        splits,
        enable_fp_fusion=True,
        num_stages=3 if size <= padded and device.shared_bytes >= (slots + 5 * at_once) * head_bytes else 1,
    )
    return out
