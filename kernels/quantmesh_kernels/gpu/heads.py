"""Reads heads of queries, keys or values, with their norm and RoPE on the way, and stores new ones in the cache."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from quantmesh_kernels.gpu.device import Device
from quantmesh_kernels.gpu.instructions import await_inputs, let_next_start, store


class Heads(NamedTuple):
    """A kernel's argument: heads as a product has left them, and what is still to be done to them."""

    source: Tensor  # [token, heads * size]
    stride: int
    norm_weight: Tensor | None = None  # Of an RMS norm of each head.
    epsilon: float = 0.0
    rope_table: Tensor | None = None

    @property
    def pairs(self) -> int:
        """The number of RoPE's frequencies."""
        return 0 if self.rope_table is None else self.rope_table.shape[1] // 2


@triton.jit
def load_heads(
    heads: tl.tuple,
    tokens: tl.tensor,
    indexes: tl.tensor,
    is_live: tl.tensor,
    first_column: tl.tensor,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    PAIRS: tl.constexpr,
) -> tl.tensor:
    """Gives `[head, PADDED]` in float32. A head with a norm must fit that width."""
    columns = first_column + tl.arange(0, PADDED)[None, :]
    starts = heads.source + tokens.to(tl.int64)[:, None] * heads.stride + indexes[:, None] * SIZE
    x = tl.load(starts + columns, is_live[:, None] & (columns < SIZE), 0).to(tl.float32)
    if PAIRS:
        is_turned = is_live[:, None] & (columns < 2 * PAIRS)
        partner_columns = (columns + PAIRS) % (2 * PAIRS)
        partners = tl.load(starts + partner_columns, is_turned, 0).to(tl.float32)
        angles = heads.rope_table + tokens[:, None] * (2 * PAIRS) + columns % PAIRS
        cosines = tl.load(angles, is_turned, 1)
        sines = tl.load(angles + PAIRS, is_turned, 0)
    if heads.norm_weight is not None:
        factors = tl.rsqrt(tl.sum(x * x, 1) / SIZE + heads.epsilon)[:, None]
        x *= factors * tl.load(heads.norm_weight + columns, columns < SIZE, 0)
        if PAIRS:
            partners *= factors * tl.load(heads.norm_weight + partner_columns)
    if PAIRS:
        x = x * cosines + tl.where(columns < PAIRS, -partners, partners) * sines
    return x


@triton.jit
def cache_places(
    table: tl.tensor, positions: tl.tensor, is_live: tl.tensor, head: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """Finds where a KV head begins at each position, in a cache of `[page, KV head, 16 positions, size]`."""
    pages = tl.load(table + positions // 16, is_live, 0).to(tl.int64)
    return ((pages * S.kv_heads + head) * 16 + positions % 16) * S.size


@triton.jit
def store_new(
    new_keys: tl.tuple,
    new_values: tl.tuple,
    keys: tl.tensor,
    values: tl.tensor,
    tokens: tl.tensor,
    places: tl.tensor,
    is_live: tl.tensor,
    head: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Stores one KV head of some tokens."""
    PADDED: tl.constexpr = triton.next_power_of_2(S.size)
    indexes = tl.zeros_like(tokens) + head
    placed_keys = load_heads(new_keys, tokens, indexes, is_live, 0, S.size, PADDED, S.key_pairs)
    placed_values = load_heads(new_values, tokens, indexes, is_live, 0, S.size, PADDED, 0)
    columns = tl.arange(0, PADDED)[None, :]
    is_stored = is_live[:, None] & (columns < S.size)
    store(keys + places[:, None] + columns, placed_keys, is_stored)
    store(values + places[:, None] + columns, placed_values, is_stored)


@triton.jit
def _rope(
    heads: tl.tuple,
    out: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    AT_ONCE: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    PADDED: tl.constexpr = triton.next_power_of_2(SIZE)
    let_next_start(FEATURES)
    await_inputs(FEATURES)
    indexes = tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)
    tokens = tl.zeros_like(indexes) + tl.program_id(0)
    turned = load_heads(heads, tokens, indexes, indexes < HEADS, 0, SIZE, PADDED, PAIRS)
    columns = tl.arange(0, PADDED)[None, :]
    places = (tokens * HEADS + indexes)[:, None] * SIZE + columns
    tl.store(out + places, turned, (indexes < HEADS)[:, None] & (columns < SIZE))


def rope(device: Device, x: Tensor, table: Tensor, head_size: int) -> Tensor:
    """Applies RoPE in a launch of its own, for heads that do not go straight into attention."""
    out = device.empty(*x.shape)
    heads = Heads(x, x.stride(0), rope_table=table)
    count = x.shape[1] // head_size
    at_once = max(1, 512 // triton.next_power_of_2(head_size))
    device.launch(_rope, (len(x), triton.cdiv(count, at_once)), heads, out, count, head_size, heads.pairs, at_once)
    return out


@triton.jit
def _rope_table(
    positions: tl.tensor,
    frequencies: tl.tensor,
    magnitude: tl.tensor,
    out: tl.tensor,
    PAIRS: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    let_next_start(FEATURES)
    token = tl.program_id(0)
    pairs = tl.arange(0, triton.next_power_of_2(PAIRS))
    angles = tl.load(positions + token).to(tl.float32) * tl.load(frequencies + pairs, pairs < PAIRS, 0)
    cosines = tl.cos(angles) * magnitude
    sines = tl.sin(angles) * magnitude
    await_inputs(FEATURES)
    tl.store(out + token * 2 * PAIRS + pairs, cosines, pairs < PAIRS)
    tl.store(out + token * 2 * PAIRS + PAIRS + pairs, sines, pairs < PAIRS)


def rope_table(device: Device, positions: Tensor, frequencies: Tensor, magnitude: float) -> Tensor:
    out = device.empty(len(positions), 2 * len(frequencies))
    arguments = positions, frequencies, float(magnitude), out, len(frequencies)
    device.launch(_rope_table, (len(positions),), *arguments, num_warps=1)
    return out
