"""Adjusts, samples and scores where the logits are. With the same noise it picks the host's token, up to rounding.

It launches only what some row needs, and never waits.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from quantmesh_kernels.draws import Adjustments, Draw, Drawn, Scores
from quantmesh_kernels.gpu.device import Device
from quantmesh_kernels.gpu.instructions import await_inputs, let_next_start
from quantmesh_kernels.weight import Array

_BLOCK = tl.constexpr(1024)  # A draw finds its block first, since a running sum of a whole vocabulary is slow.
_SETTINGS = tl.constexpr(6)  # A row's factor, candidates, top_p, min_p and noise, and its row among the sorted or -1.
_MOST_TOP_K = 1024  # For more, sorting everything is as fast as selecting.


def sample(device: Device, logits: Tensor, draws: Sequence[Draw], tokens: Tensor) -> Callable[[], list[Drawn]]:
    """Writes each row's token into `tokens`. Gives what reads the results, once the device has come this far."""
    if not draws:
        return list
    adjusted = _adjust(device, logits, draws)
    peaks = _take_likeliest(device, adjusted, logits, tokens)
    if any(draw.factor for draw in draws):
        _draw_at_random(device, adjusted, peaks, draws, tokens)
    read_scores = _score(device, logits, draws, tokens)
    host_tokens = device.receive(tokens)

    def read() -> list[Drawn]:
        scores = read_scores()
        return [Drawn(max(0, token), token >= 0, scores.get(row)) for row, token in enumerate(host_tokens.tolist())]

    return read


def _take_likeliest(device: Device, logits: Tensor, raw: Tensor, tokens: Tensor) -> Tensor:
    """Writes each row's likeliest token, or -1 if its logits are not finite. Gives the largest logits."""
    rows, vocabulary = logits.shape
    blocks = triton.cdiv(vocabulary, _BLOCK.value)
    block_peaks = device.empty(rows, blocks)
    block_tokens = device.empty(rows, blocks, dtype=torch.int32)
    peaks = device.empty(rows)
    sources = logits, logits.stride(0), raw, raw.stride(0)
    device.launch(_find_block_peaks, (rows, blocks), *sources, block_peaks, block_tokens, vocabulary, early=False)
    device.launch(_find_peak, (rows,), block_peaks, block_tokens, peaks, tokens, blocks, num_warps=1)
    return peaks


@triton.jit
def _find_block_peaks(
    logits: tl.tensor,
    stride: tl.tensor,
    raw: tl.tensor,
    raw_stride: tl.tensor,
    peaks: tl.tensor,
    tokens: tl.tensor,
    VOCABULARY: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    let_next_start(FEATURES)
    row = tl.program_id(0).to(tl.int64)
    places = tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)
    values = tl.load(logits + row * stride + places, places < VOCABULARY, float("-inf"))
    raw_values = tl.load(raw + row * raw_stride + places, places < VOCABULARY, 0)
    # A NaN counts as infinite, and no mask may hide one.
    values = tl.where((values < float("inf")) & (raw_values < float("inf")), values, float("inf"))
    peak, index = tl.max(values, 0, return_indices=True)
    block = row * tl.num_programs(1) + tl.program_id(1)
    tl.store(peaks + block, peak)
    tl.store(tokens + block, tl.program_id(1) * _BLOCK + index)


@triton.jit
def _find_peak(
    block_peaks: tl.tensor,
    block_tokens: tl.tensor,
    peaks: tl.tensor,
    tokens: tl.tensor,
    BLOCKS: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    await_inputs(FEATURES)
    row = tl.program_id(0)
    blocks = tl.arange(0, triton.next_power_of_2(BLOCKS))
    values = tl.load(block_peaks + row * BLOCKS + blocks, blocks < BLOCKS, float("-inf"))
    candidates = tl.load(block_tokens + row * BLOCKS + blocks, blocks < BLOCKS, 0)
    peak, block = tl.max(values, 0, return_indices=True)
    tl.store(peaks + row, peak)
    tl.store(tokens + row, tl.where(tl.abs(peak) < float("inf"), tl.sum(tl.where(blocks == block, candidates, 0)), -1))


def _adjust(device: Device, logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    rows: dict[int, Adjustments] = {row: draw.adjustments for row, draw in enumerate(draws) if draw.adjustments}
    if not rows:
        return logits
    adjusted = logits.clone(memory_format=torch.contiguous_format)
    flat = adjusted.view(-1)
    vocabulary = logits.shape[1]

    def send_entries(ids: list[Array], values: list[Array]) -> tuple[Tensor, Tensor]:
        places = np.concatenate([row * vocabulary + tokens for row, tokens in zip(rows, ids, strict=True)])
        return device.send(places), device.send(np.concatenate(values))

    changes = list(rows.values())
    if any(len(change.biased) for change in changes):
        flat.index_add_(0, *send_entries([change.biased for change in changes], [change.biases for change in changes]))
    if any(len(change.repeated) for change in changes):
        places, penalties = send_entries(
            [change.repeated for change in changes],
            [np.full(len(change.repeated), change.repetition_penalty, np.float32) for change in changes],
        )
        repeated = flat.index_select(0, places)
        flat.index_copy_(0, places, torch.where(repeated > 0, repeated / penalties, repeated * penalties))
    if any(len(change.penalized) for change in changes):
        entries = send_entries([change.penalized for change in changes], [change.penalties for change in changes])
        flat.index_add_(0, *entries, alpha=-1)
    masks = {row: change.allowed for row, change in rows.items() if change.allowed is not None}
    if masks:
        arguments = adjusted, device.send(np.array(list(masks))), device.send(np.stack(list(masks.values())))
        device.launch(_forbid, (len(masks), triton.cdiv(vocabulary, _BLOCK.value)), *arguments, vocabulary)
    return adjusted


@triton.jit
def _forbid(logits: tl.tensor, rows: tl.tensor, allowed: tl.tensor, VOCABULARY: tl.constexpr) -> None:
    tokens = tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)
    bits = tl.load(allowed + tl.program_id(0) * ((VOCABULARY + 7) // 8) + tokens // 8, tokens < VOCABULARY, 255)
    is_forbidden = (bits.to(tl.int32) >> tokens % 8 & 1) == 0
    row = tl.load(rows + tl.program_id(0))
    tl.store(logits + row * VOCABULARY + tokens, float("-inf"), is_forbidden & (tokens < VOCABULARY))


def _draw_at_random(device: Device, logits: Tensor, peaks: Tensor, draws: Sequence[Draw], tokens: Tensor) -> None:
    """As on the host, a row with top_k or top_p is drawn from in the order of its logits, and any other as it is."""
    vocabulary = logits.shape[1]
    settings = np.zeros((len(draws), _SETTINGS.value), np.float64)
    cut_rows: list[int] = []
    for row, draw in enumerate(draws):
        candidates = min(draw.top_k or vocabulary, vocabulary) if draw.factor else 0
        is_cut = draw.factor and (candidates < vocabulary or draw.top_p < 1)
        settings[row] = draw.factor, candidates, draw.top_p, draw.min_p, draw.noise, len(cut_rows) if is_cut else -1
        if is_cut:
            cut_rows.append(row)

    ordered = logits
    order = tokens
    if cut_rows:
        cut = _take_rows(device, logits, cut_rows)
        most = int(settings[cut_rows, 1].max())
        ordered, order = cut.topk(most) if most <= _MOST_TOP_K else cut.sort(dim=1, descending=True, stable=True)
    blocks = triton.cdiv(vocabulary, _BLOCK.value)
    totals = device.empty(len(draws), blocks, dtype=torch.float64)
    arguments = logits, logits.stride(0), ordered, ordered.stride(0), peaks, device.send(settings), totals
    device.launch(_sum_blocks, (len(draws), blocks), *arguments)
    device.launch(_draw, (len(draws),), *arguments, order, tokens, blocks)


@triton.jit
def _block_weights(
    logits: tl.tensor,
    stride: tl.tensor,
    ordered: tl.tensor,
    ordered_stride: tl.tensor,
    peaks: tl.tensor,
    settings: tl.tensor,
    block: tl.tensor,
) -> tl.tensor:
    """Gives the weights of a block of this program's row, of which the likeliest token's is 1."""
    row = tl.program_id(0).to(tl.int64)
    settings += row * _SETTINGS
    sorted_row = tl.load(settings + 5).to(tl.int64)
    places = block * _BLOCK + tl.arange(0, _BLOCK)
    is_candidate = places < tl.load(settings + 1).to(tl.int32)
    values = tl.load(logits + row * stride + places, is_candidate & (sorted_row < 0), 0)
    values += tl.load(ordered + sorted_row * ordered_stride + places, is_candidate & (sorted_row >= 0), 0)
    weights = tl.exp(tl.where(is_candidate, values - tl.load(peaks + row), 0) * tl.load(settings).to(tl.float32))
    return tl.where(is_candidate & (weights >= tl.load(settings + 3).to(tl.float32)), weights, 0).to(tl.float64)


@triton.jit(do_not_specialize=["stride", "ordered_stride"])
def _sum_blocks(
    logits: tl.tensor,
    stride: tl.tensor,
    ordered: tl.tensor,
    ordered_stride: tl.tensor,
    peaks: tl.tensor,
    settings: tl.tensor,
    totals: tl.tensor,
) -> None:
    weights = _block_weights(logits, stride, ordered, ordered_stride, peaks, settings, tl.program_id(1))
    tl.store(totals + tl.program_id(0) * tl.num_programs(1) + tl.program_id(1), tl.sum(weights))


@triton.jit
def _locate(weights: tl.tensor, point: tl.tensor, REACHES: tl.constexpr) -> tl.tuple:
    """Finds the first weight at which the running sum passes a point, or only `REACHES` it. It is never a zero.

    Gives its index, and the sums before and after it.
    """
    indexes = tl.arange(0, weights.shape[0])
    sums = tl.cumsum(weights, 0)
    is_beyond = sums >= point if REACHES else sums > point
    last = tl.max(tl.where(weights > 0, indexes, 0))
    index = tl.min(tl.where(is_beyond & (weights > 0), indexes, last))
    return index, tl.sum(tl.where(indexes < index, weights, 0)), tl.sum(tl.where(indexes <= index, weights, 0))


@triton.jit(do_not_specialize=["stride", "ordered_stride"])
def _draw(
    logits: tl.tensor,
    stride: tl.tensor,
    ordered: tl.tensor,
    ordered_stride: tl.tensor,
    peaks: tl.tensor,
    settings: tl.tensor,
    totals: tl.tensor,
    order: tl.tensor,
    tokens: tl.tensor,
    BLOCKS: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    row_settings = settings + row * _SETTINGS
    if (tl.load(row_settings) == 0) | (tl.load(tokens + row) < 0):
        return
    blocks = tl.arange(0, triton.next_power_of_2(BLOCKS))
    block_totals = tl.load(totals + row * BLOCKS + blocks, blocks < BLOCKS, 0)
    total = tl.sum(block_totals)
    top_p = tl.load(row_settings + 2)
    if top_p < 1:
        last_block, before_last, _ = _locate(block_totals, top_p * total, True)
        last_weights = _block_weights(logits, stride, ordered, ordered_stride, peaks, settings, last_block)
        total = before_last + _locate(last_weights, top_p * total - before_last, True)[2]

    point = tl.load(row_settings + 4) * total
    block, before, _ = _locate(block_totals, point, False)
    weights = _block_weights(logits, stride, ordered, ordered_stride, peaks, settings, block)
    token = (block * _BLOCK + _locate(weights, point - before, False)[0]).to(tl.int64)
    sorted_row = tl.load(row_settings + 5).to(tl.int64)
    if sorted_row >= 0:
        token = tl.load(order + sorted_row * ordered_stride + token)
    tl.store(tokens + row, token)


def _score(device: Device, logits: Tensor, draws: Sequence[Draw], tokens: Tensor) -> Callable[[], dict[int, Scores]]:
    counts = {row: draw.logprobs for row, draw in enumerate(draws) if draw.logprobs is not None}
    if not counts:
        return dict
    scored = _take_rows(device, logits, list(counts))
    chosen = _take_rows(device, tokens, list(counts))
    given = [-1 if (token := draws[row].given_token) is None else token for row in counts]
    if max(given) >= 0:
        given_tokens = device.send(np.array(given))
        chosen = torch.where(given_tokens >= 0, given_tokens, chosen)

    chosen_logits = scored.gather(1, chosen.clamp(min=0)[:, None])
    likelier = (scored > chosen_logits).sum(1, keepdim=True)
    top_logits, top_tokens = scored.topk(min(max(counts.values()), scored.shape[1]))
    logprobs = device.receive(torch.cat([chosen_logits, top_logits], 1) - scored.logsumexp(1, keepdim=True))
    integers = device.receive(torch.cat([likelier, top_tokens], 1))

    def read() -> dict[int, Scores]:
        rows = zip(counts.items(), logprobs.tolist(), integers.tolist(), strict=True)
        return {
            row: Scores(floats[0], whole[0], whole[1 : count + 1], floats[1 : count + 1])
            for (row, count), floats, whole in rows
        }

    return read


def _take_rows(device: Device, x: Tensor, rows: list[int]) -> Tensor:
    return x if len(rows) == len(x) else x.index_select(0, device.send(np.array(rows)))
