"""Fused dequantize-and-multiply on tensor cores, for any layout. `product.py` chooses among these kernels.

The weights are the left operand, which tensor cores take straight from registers.
"""

import triton
import triton.language as tl

from quantmesh_kernels.gpu.dequantize import decode, fetch, load_block, shortfall
from quantmesh_kernels.gpu.epilogue import finish, load_norm_inputs
from quantmesh_kernels.gpu.instructions import arrives_last, await_inputs, await_product, let_next_start, operand


@triton.jit
def _load_inputs(pointers: tl.tensor, columns: tl.tensor, STEP: tl.constexpr, L: tl.constexpr) -> tl.tensor:
    if L.columns % STEP:
        return tl.load(pointers + columns, columns < L.columns, 0)
    else:
        return tl.load(pointers + columns)


@triton.jit
def _fetch_tiles(row_of_tiles: tl.tensor, first: tl.tensor, WARPS: tl.constexpr, L: tl.constexpr) -> tl.tuple:
    TILES: tl.constexpr = (L.columns + 255) // 256
    start = row_of_tiles + first * L.tile.words
    if TILES % WARPS:
        return fetch(start, 0, TILES - first, 2, WARPS, L.tile.words, True, L)
    else:
        return fetch(start, 0, None, 2, WARPS, L.tile.words, True, L)


@triton.jit
def _add_tiles(
    fetched: tl.tuple,
    table: tl.tensor,
    inputs: tl.tensor,
    sums: tl.tensor,
    L: tl.constexpr,
    FEATURES: tl.constexpr,
) -> tl.tensor:
    """Has each warp multiply its own tile. Both operands' columns are reordered, so that no weight changes lane."""
    WARPS: tl.constexpr = sums.shape[0]
    TOKENS: tl.constexpr = sums.shape[2]
    weights = decode(fetched, table, 2, WARPS, L, inputs.dtype, FEATURES)
    weights = weights.reshape(2, WARPS, 8, 4, 2, 2, 2, 2, 4).permute(1, 6, 2, 0, 8, 5, 3, 4, 7)
    inputs = operand(inputs, inputs.dtype).reshape(TOKENS, WARPS, 2, 4, 4, 2, 2, 2).permute(1, 2, 4, 6, 3, 5, 7, 0)
    return tl.dot(weights.reshape(WARPS, 16, 256), inputs.reshape(WARPS, 256, TOKENS), sums)


@triton.jit(do_not_specialize=["count", "first_expert", "repeat"])
def multiply_few(
    weights: tl.tensor,
    table: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    count: tl.tensor,
    epilogue: tl.tuple,
    chosen: tl.tensor,
    first_expert: tl.tensor,
    repeat: tl.tensor,
    L: tl.constexpr,
    E: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOKENS: tl.constexpr,
    WARPS: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    """Multiplies 16 rows by up to 4 tokens. The warps split the columns, and load one step ahead into registers.

    With `chosen`, a program takes one row of the result, and that row's expert.
    """
    TILES: tl.constexpr = (L.columns + 255) // 256
    let_next_start(FEATURES)
    first_row = tl.program_id(0) * 16
    index = tl.arange(0, TOKENS * WARPS * 32)[:, None]
    if chosen is None:
        expert = 0
        tokens = tl.arange(0, TOKENS)
        x += tl.minimum(index // (WARPS * 32), count - 1) * x_stride
    else:
        await_inputs(FEATURES)
        expert = tl.load(chosen + tl.program_id(1)) - first_expert
        if (expert < 0) | (expert >= EXPERTS):
            return
        tokens = tl.program_id(1) + tl.arange(0, TOKENS)
        x += tl.program_id(1) // repeat * x_stride

    row_of_tiles = weights + ((expert * epilogue.height + first_row) // 16).to(tl.int64) * (TILES * L.tile.words)
    fetched = _fetch_tiles(row_of_tiles, 0, WARPS, L)
    if chosen is None:
        await_inputs(FEATURES)
    columns = index % (WARPS * 32) * 8 + tl.arange(0, 8)
    inputs = _load_inputs(x, columns, WARPS * 256, L)
    sums = tl.zeros((WARPS, 16, TOKENS), tl.float32)
    for tile in tl.range(WARPS, TILES, WARPS, num_stages=1):
        next_fetched = _fetch_tiles(row_of_tiles, tile, WARPS, L)
        next_inputs = _load_inputs(x, tile * 256 + columns, WARPS * 256, L)
        sums = _add_tiles(fetched, table, inputs, sums, L, FEATURES)
        fetched = next_fetched
        inputs = next_inputs
    norm_inputs = load_norm_inputs(epilogue, first_row, tokens, tokens < count, 16, E)
    totals = tl.sum(_add_tiles(fetched, table, inputs, sums, L, FEATURES), 0)
    totals *= shortfall(L, x.dtype.element_ty, FEATURES)
    finish(epilogue, totals, norm_inputs, expert, first_row, tokens, tokens < count, E)


@triton.jit
def _expert_tile(bounds: tl.tensor, tile: tl.tensor, EXPERTS: tl.constexpr, TOKENS: tl.constexpr) -> tl.tuple:
    """Finds a tile's expert, and its range in the sorted rows. The range of a surplus tile is empty."""
    experts = tl.arange(0, triton.next_power_of_2(EXPERTS))
    starts = tl.load(bounds + experts, experts < EXPERTS, 0)
    stops = tl.load(bounds + experts + 1, experts < EXPERTS, 0)
    tiles = tl.cdiv(stops - starts, TOKENS)
    within = tile - (tl.cumsum(tiles, 0) - tiles)
    is_owner = ((within >= 0) & (within < tiles)).to(tl.int32)
    return tl.sum(is_owner * experts), tl.sum(is_owner * (starts + within * TOKENS)), tl.sum(is_owner * stops)


@triton.jit
def _by_fours(x: tl.tensor) -> tl.tensor:
    """Reorders columns so that each lane has four neighbours, which is what Triton's mma wants of decoded weights."""
    return x.reshape(x.shape[0], x.shape[1] // 16, 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(x.shape)


@triton.jit(do_not_specialize=["count", "repeat"])
def multiply_many(
    weights: tl.tensor,
    table: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    count: tl.tensor,
    epilogue: tl.tuple,
    order: tl.tensor,
    bounds: tl.tensor,
    repeat: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    L: tl.constexpr,
    TYPE: tl.constexpr,
    E: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    MOST_SPLITS: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    """Multiplies `ROWS` rows by `TOKENS` tokens. All loads are of whole words, and go through the compiler's pipeline.

    Without `x_stride`, `x` is a tensor descriptor. The grid's last axis splits the sum along the columns (split-K).
    It never starts early: its programs would crowd onto the first free processors, and take half as long again.
    """
    let_next_start(FEATURES)
    tile = tl.program_id(0)
    first_row = tl.program_id(1) * ROWS
    if order is None:
        expert = 0
        tokens = tile * TOKENS + tl.arange(0, TOKENS)
        is_live = tokens < count
        sources = tokens
    else:
        expert, start, stop = _expert_tile(bounds, tile, EXPERTS, TOKENS)
        if start >= stop:
            return
        is_live = start + tl.arange(0, TOKENS) < stop
        tokens = tl.load(order + start + tl.arange(0, TOKENS), is_live, 0)
        sources = tokens // repeat

    BLOCKS: tl.constexpr = (L.columns + COLUMNS - 1) // COLUMNS
    part = tl.program_id(2)
    parts = tl.num_programs(2)
    stored_row = expert * epilogue.height + first_row
    sums = tl.zeros((ROWS, TOKENS), tl.float32)
    for block in range(BLOCKS * part // parts, BLOCKS * (part + 1) // parts):
        left = load_block(weights, table, stored_row, block, ROWS, COLUMNS, L, TYPE, FEATURES)
        if x_stride is None:
            inputs = x.load([tile * TOKENS, block * COLUMNS])
        else:
            rows = x + tl.where(is_live, sources, 0).to(tl.int64)[:, None] * x_stride
            inputs = _load_inputs(rows, block * COLUMNS + tl.arange(0, COLUMNS)[None, :], COLUMNS, L)
        if L.bits and FEATURES.tensor_cores == "mma":
            left = _by_fours(left)
            inputs = _by_fours(inputs)
        sums = tl.dot(left, operand(inputs, TYPE).T, sums, input_precision="ieee")
        sums = await_product(sums, FEATURES)

    norm_inputs = load_norm_inputs(epilogue, first_row, tokens, is_live, ROWS, E)
    if parts > 1:
        shares = partials + tokens[None, :] * epilogue.height + first_row + tl.arange(0, ROWS)[:, None]
        share_size = count * epilogue.height
        tl.store(shares + part * share_size, sums, is_live[None, :])
        if not arrives_last(arrivals + tile * tl.num_programs(1) + tl.program_id(1), parts):
            return
        sums = tl.zeros((ROWS, TOKENS), tl.float32)
        for other in tl.static_range(MOST_SPLITS):
            is_stored = is_live[None, :] & (other < parts)
            sums += tl.load(shares + other * share_size, is_stored, 0, cache_modifier=".cg")
    sums *= shortfall(L, TYPE, FEATURES)
    finish(epilogue, sums, norm_inputs, expert, first_row, tokens, is_live, E)


@triton.jit(do_not_specialize=["count"])
def finish_sums(
    sums: tl.tensor,
    count: tl.tensor,
    epilogue: tl.tuple,
    E: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Applies the epilogue to the `[token, stored row]` sums that cuBLAS has left."""
    first_row = tl.program_id(0) * ROWS
    tokens = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)
    places = tokens.to(tl.int64)[None, :] * epilogue.height + first_row + tl.arange(0, ROWS)[:, None]
    values = tl.load(sums + places, (tokens < count)[None, :], 0).to(tl.float32)
    finish(epilogue, values, None, 0, first_row, tokens, tokens < count, E)
