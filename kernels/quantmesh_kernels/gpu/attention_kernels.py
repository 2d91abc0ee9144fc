"""Attention over a paged cache, with a running softmax. `attention.py` chooses the tiles.

A *run* is some consecutive tokens of one sequence. Its queries for one KV head are numbered token by token, and a
program takes a block of them. A very wide head's result is cut into slices, each of which computes the whole scores.
Where that makes few programs, as in decoding, the context is split among several, and its length decides at run time
how many of them work. A second launch then merges their results.
"""

import triton
import triton.language as tl

from quantmesh_kernels.gpu.heads import cache_places, load_heads, store_new
from quantmesh_kernels.gpu.instructions import (
    await_inputs,
    await_product,
    let_next_start,
    operand,
    soft_cap,
    store,
)

_HIDDEN = tl.constexpr(-1e30)  # It is finite, so that a query which has seen nothing yet gets no NaN.
_LOG2_E = tl.constexpr(1.4426950408889634)  # Scores are kept in powers of two, which the hardware computes directly.


@triton.jit
def _load_run(runs: tl.tensor, index: tl.tensor) -> tl.tuple:
    """Gives a run's first row, its tokens, its first position, the end of its segment or span, and its page table."""
    run = runs + 5 * index
    return tl.load(run), tl.load(run + 1), tl.load(run + 2), tl.load(run + 3), tl.load(run + 4)


@triton.jit
def store_keys(
    new_keys: tl.tuple,
    new_values: tl.tuple,
    keys: tl.tensor,
    values: tl.tensor,
    runs: tl.tensor,
    pages: tl.tensor,
    S: tl.constexpr,
    TOKENS: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    let_next_start(FEATURES)
    row, count, position, _, table_start = _load_run(runs, tl.program_id(0))
    if tl.program_id(1) * TOKENS >= count:
        return
    tokens = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)
    head = tl.program_id(2)
    places = cache_places(pages + table_start, position + tokens, tokens < count, head, S)
    await_inputs(FEATURES)
    store_new(new_keys, new_values, keys, values, row + tokens, places, tokens < count, head, S)


@triton.jit
def _store_results(
    out: tl.tensor,
    sinks: tl.tensor,
    sums: tl.tensor,
    top: tl.tensor,
    total: tl.tensor,
    row: tl.tensor,
    slots: tl.tensor,
    is_live: tl.tensor,
    kv_head: tl.tensor,
    first_column: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Divides by the softmax's sum, and stores. `row` is the run's first."""
    heads = kv_head * S.group + slots % S.group
    if sinks is not None:
        total += tl.exp2(tl.load(sinks + heads) * _LOG2_E - top)
    columns = first_column + tl.arange(0, sums.shape[1])[None, :]
    out += row.to(tl.int64) * (S.kv_heads * S.group * S.size)
    places = (slots // S.group * (S.kv_heads * S.group) + heads)[:, None] * S.size + columns
    store(out + places, sums * (1 / total)[:, None], is_live[:, None] & (columns < S.size))


@triton.jit
def _find_work(runs: tl.tensor, unit: tl.tensor, splits: tl.tensor, S: tl.constexpr, T: tl.constexpr) -> tl.tuple:
    """Gives a unit's run, its KV head, its first column, its range of queries and of keys, and one part's keys."""
    SLICES: tl.constexpr = (S.size + T.columns - 1) // T.columns
    BLOCKS: tl.constexpr = (T.run_tokens * S.group + T.queries - 1) // T.queries
    block = unit // (SLICES * S.kv_heads)
    run = _load_run(runs, block // BLOCKS)
    _, count, position, two_way_end, _ = run
    first_slot = block % BLOCKS * T.queries
    slot_end = tl.minimum(count * S.group, first_slot + T.queries)
    begin = position * 0
    if S.window:
        begin = tl.maximum(0, position + first_slot // S.group + 1 - S.window) // T.keys * T.keys
    end = two_way_end if S.two_way else position + tl.cdiv(slot_end, S.group)
    if S.sees_spans:
        end = tl.maximum(end, two_way_end)
    share = tl.maximum(tl.cdiv(end - begin, T.keys * splits) * T.keys, T.least_share)
    return run, unit // SLICES % S.kv_heads, unit % SLICES * T.columns, first_slot, slot_end, begin, end, share


@triton.jit
def paged_attention(
    queries: tl.tuple,
    new_keys: tl.tuple,
    new_values: tl.tuple,
    keys: tl.tensor,
    values: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    runs: tl.tensor,
    pages: tl.tensor,
    partials: tl.tensor,
    scale: tl.tensor,
    S: tl.constexpr,
    T: tl.constexpr,
    STORES: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    """If it `STORES`, each run is a whole segment, and a program first stores the new tokens that it will read."""
    TYPE: tl.constexpr = out.dtype.element_ty
    QUERIES: tl.constexpr = T.queries
    KEYS: tl.constexpr = T.keys
    COLUMNS: tl.constexpr = T.columns
    SLICES: tl.constexpr = (S.size + COLUMNS - 1) // COLUMNS
    let_next_start(FEATURES)
    unit = tl.num_programs(0) - 1 - tl.program_id(0)  # A prompt's last tokens have the most to do, so they start first.
    splits = tl.num_programs(1)
    run, kv_head, first_column, first_slot, slot_end, begin, end, share = _find_work(runs, unit, splits, S, T)
    row, _, position, two_way_end, table_start = run
    table = pages + table_start
    first_position = position + first_slot // S.group
    is_split = end - begin > share
    part = tl.program_id(1)
    begin += part * share
    end = tl.minimum(end, begin + share)
    if (first_slot >= slot_end) | (begin >= end):
        return

    if STORES:
        new_positions = position + tl.arange(0, T.run_tokens)
        is_new = (new_positions >= begin) & (new_positions < end)
        new_places = cache_places(table, new_positions, is_new, kv_head, S)
    await_inputs(FEATURES)
    slots = first_slot + tl.arange(0, QUERIES)
    is_live = slots < slot_end
    tokens = slots // S.group
    heads = kv_head * S.group + slots % S.group
    if SLICES == 1:
        whole_queries = load_heads(queries, row + tokens, heads, is_live, 0, S.size, COLUMNS, S.query_pairs)
        whole_queries = operand(whole_queries * (scale * _LOG2_E), TYPE)
    if STORES:
        store_new(new_keys, new_values, keys, values, row + tl.arange(0, T.run_tokens), new_places, is_new, kv_head, S)
        tl.debug_barrier()

    columns = tl.arange(0, COLUMNS)[None, :]
    top = tl.full((QUERIES,), _HIDDEN, tl.float32)
    total = tl.zeros((QUERIES,), tl.float32)
    sums = tl.zeros((QUERIES, COLUMNS), tl.float32)
    for start in range(begin, end, KEYS):
        seen = start + tl.arange(0, KEYS)
        places = cache_places(table, seen, seen < end, kv_head, S)[:, None] + columns
        is_stored = (seen < end)[:, None]
        if SLICES == 1:
            some_keys = tl.load(keys + places, is_stored & (columns < S.size), 0)
        some_values = tl.load(values + places + first_column, is_stored & (first_column + columns < S.size), 0)
        if SLICES == 1:
            scores = tl.dot(whole_queries, operand(some_keys, TYPE).T, input_precision="ieee")
        else:
            scores = tl.zeros((QUERIES, KEYS), tl.float32)
            for column in range(0, S.size, COLUMNS):
                query_slice = load_heads(queries, row + tokens, heads, is_live, column, S.size, COLUMNS, 0)
                query_slice = operand(query_slice * (scale * _LOG2_E), TYPE)
                key_slice = tl.load(keys + places + column, is_stored & (column + columns < S.size), 0)
                scores = tl.dot(query_slice, operand(key_slice, TYPE).T, scores, input_precision="ieee")
                scores = await_product(scores, FEATURES)
        if S.cap > 0:  # The compiler takes no float as a condition, though the interpreter does.
            scores = soft_cap(scores, S.cap * _LOG2_E)

        if S.two_way:
            scores = tl.where((seen < end)[None, :], scores, _HIDDEN)
        elif S.sees_spans:
            distances = (position + tokens)[:, None] - seen[None, :]
            is_visible = (distances >= 0) | (seen < two_way_end)[None, :]
            if S.window:
                is_visible &= distances < S.window
            scores = tl.where(is_visible, scores, _HIDDEN)
        elif S.window:
            distances = (position + tokens)[:, None] - seen[None, :]
            scores = tl.where((distances >= 0) & (distances < S.window), scores, _HIDDEN)
        elif start + KEYS > first_position:
            scores = tl.where(seen[None, :] <= (position + tokens)[:, None], scores, _HIDDEN)
        # While a query has seen nothing, its weights are ones. Its first real score makes them fade to zero.
        higher = tl.maximum(top, tl.max(scores, 1))
        weights = tl.exp2(scores - higher[:, None])
        fade = tl.exp2(top - higher)
        top = higher
        total = total * fade + tl.sum(weights, 1)
        sums = tl.dot(operand(weights, TYPE), operand(some_values, TYPE), sums * fade[:, None], input_precision="ieee")
        sums = await_product(sums, FEATURES)

    if is_split:  # Each query's share is its sums, then its top score and its total.
        shares = partials + ((unit * QUERIES + tl.arange(0, QUERIES)) * splits + part) * (COLUMNS + 4)
        tl.store(shares[:, None] + columns, sums, is_live[:, None])
        tl.store(shares + COLUMNS, top, is_live)
        tl.store(shares + COLUMNS + 1, total, is_live)
    else:
        _store_results(out, sinks, sums, top, total, row, slots, is_live, kv_head, first_column, S)


@triton.jit(do_not_specialize=["splits"])
def merge_parts(
    sinks: tl.tensor,
    out: tl.tensor,
    runs: tl.tensor,
    partials: tl.tensor,
    splits: tl.tensor,
    S: tl.constexpr,
    T: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    """Merges the parts of one query whose context was split. One load takes them all, so none waits for another."""
    let_next_start(FEATURES)
    unit = tl.program_id(0)
    run, kv_head, first_column, first_slot, slot_end, begin, end, share = _find_work(runs, unit, splits, S, T)
    slot = first_slot + tl.program_id(1)
    await_inputs(FEATURES)
    if (slot >= slot_end) | (end - begin <= share):
        return
    parts = tl.arange(0, T.most_parts)[:, None]
    is_done = parts < tl.cdiv(end - begin, share)
    shares = partials + ((unit * T.queries + tl.program_id(1)) * splits + parts) * (T.columns + 4)
    tops = tl.load(shares + T.columns, is_done, _HIDDEN)
    totals = tl.load(shares + T.columns + 1, is_done, 0)
    sums = tl.load(shares + tl.arange(0, T.columns)[None, :], is_done, 0)
    top = tl.max(tops, 0)
    fades = tl.exp2(tops - top[None, :])
    merged = tl.sum(sums * fades, 0, keep_dims=True)
    slots = slot + tl.arange(0, 1)
    _store_results(
        out, sinks, merged, top, tl.sum(totals * fades, 0), run[0], slots, slots >= 0, kv_head, first_column, S
    )
