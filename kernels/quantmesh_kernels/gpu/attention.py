"""Launches attention, with the tiles that suit the heads, the length of the batch's runs and the card."""

from typing import NamedTuple

import triton
from torch import Tensor

from quantmesh_kernels.gpu import attention_kernels
from quantmesh_kernels.gpu.batches import RUN_FIELDS, SHORT_RUN_TOKENS, Inputs
from quantmesh_kernels.gpu.device import Device
from quantmesh_kernels.gpu.heads import Heads
from quantmesh_kernels.ops import Attention

WIDEST_HEAD = 256  # A wider head is cut into slices, and its queries must come with their norm and RoPE applied.
_SLICE_COLUMNS = 128
_MOST_PARTS = 32
_STORED_AT_ONCE = 2048  # The values of keys that a program of `store_keys` takes.


class PagedCache(NamedTuple):
    slab: Tensor  # The keys and then the values, each `[page, KV head, 16 positions, size]`.
    group: int
    window: int


class HeadShape(NamedTuple):
    """The constants of one layer's attention."""

    size: int
    kv_heads: int
    group: int  # The query heads that share a KV head.
    query_pairs: int
    key_pairs: int
    window: int
    cap: float
    two_way: bool
    sees_spans: bool = False


class Tiling(NamedTuple):
    run_tokens: int
    queries: int
    keys: int  # In one step of the loop.
    columns: int
    most_parts: int  # Into which a context is split.
    least_share: int  # Of positions, for one part.
    warps: int
    stages: int


def choose_tiling(device: Device, shape: HeadShape, run_tokens: int, cache_itemsize: int) -> Tiling:
    is_sliced = shape.size > WIDEST_HEAD
    columns = _SLICE_COLUMNS if is_sliced else max(16, triton.next_power_of_2(shape.size))
    if device.is_plain:
        return Tiling(run_tokens, 16, 32, columns, most_parts=1, least_share=32, warps=2, stages=1)

    head_bytes = columns * max(cache_itemsize, device.dtype.itemsize)
    is_roomy = device.features.tensor_cores == "wgmma" and head_bytes <= 256 and not is_sliced
    if is_roomy:
        most_queries = 128
    elif head_bytes <= 256 or device.dtype.itemsize == 2:
        most_queries = 64
    else:
        most_queries = 16
    queries = max(16, min(most_queries, triton.next_power_of_2(run_tokens * shape.group)))
    if queries == 16:  # Decoding waits for memory, so a step loads as much as the registers hold.
        keys = min(128, 32768 // head_bytes, device.shared_bytes // (3 * head_bytes))
        stages = 1
    else:
        keys = max(16, min(128 if is_roomy else 64, device.shared_bytes // (6 * head_bytes)))
        stages = 3 if not is_sliced and device.shared_bytes >= (queries + 5 * keys) * head_bytes else 1
    keys = 1 << keys.bit_length() - 1
    least_share = max(keys, 2 * queries)
    warps = 8 if queries * columns > 64 * 128 else 4
    return Tiling(run_tokens, queries, keys, columns, _MOST_PARTS, least_share, warps, stages)


def attend(
    device: Device,
    inputs: Inputs,
    cache: PagedCache,
    attention: Attention,
    sinks: Tensor | None,
    queries: Heads,
    new_keys: Heads | None = None,
    new_values: Heads | None = None,
) -> Tensor:
    """Stores any new keys and values, and attends. With short runs, as in decoding, one launch does both."""
    slab = cache.slab
    _, _, kv_heads, _, size = slab.shape
    group = queries.source.shape[1] // (kv_heads * size)
    key_pairs = new_keys.pairs if new_keys else 0
    reach = attention.two_way, attention.sees_spans
    shape = HeadShape(size, kv_heads, group, queries.pairs, key_pairs, cache.window, float(attention.cap), *reach)
    run_table = inputs.arrays[f"runs.{cache.group}"]
    runs = len(run_table) // RUN_FIELDS
    pages = inputs.arrays["pages"]

    if new_keys and (inputs.run_tokens > SHORT_RUN_TOKENS or size > WIDEST_HEAD or device.is_plain):
        tokens = max(1, min(inputs.run_tokens, _STORED_AT_ONCE // triton.next_power_of_2(size)))
        arguments = new_keys, new_values, *slab, run_table, pages, shape, tokens
        device.launch(attention_kernels.store_keys, (runs, inputs.run_tokens // tokens, kv_heads), *arguments)
        new_keys = None
        new_values = None

    tiling = choose_tiling(device, shape, inputs.run_tokens, slab.itemsize)
    per_block = kv_heads * triton.cdiv(size, tiling.columns)
    units = runs * triton.cdiv(inputs.run_tokens * group, tiling.queries) * per_block
    parts = device.splits(units * max(1, tiling.queries // 64), tiling.most_parts) if inputs.is_deep else 1
    partials = device.empty(units * tiling.queries * parts if parts > 1 else 1, tiling.columns + 4)
    out = device.empty(*queries.source.shape, dtype=device.dtype)
    device.launch(
        attention_kernels.paged_attention,
        (units, parts),
        queries,
        new_keys,
        new_values,
        *slab,
        sinks,
        out,
        run_table,
        pages,
        partials,
        float(attention.scale),
        shape,
        tiling,
        new_keys is not None,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    if parts > 1:
        grid = (units, min(tiling.queries, inputs.run_tokens * group))
        device.launch(attention_kernels.merge_parts, grid, sinks, out, run_table, partials, parts, shape, tiling)
    return out
