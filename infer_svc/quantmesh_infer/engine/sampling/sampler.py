"""The host's sampler: it adjusts a row of logits, chooses a token and scores it.

The noise depends only on the seed and the position. So a request gives the same text however it is batched, and any
worker can continue it after a failover.
"""

import hashlib
import struct

import numpy as np
from numpy.typing import NDArray

from quantmesh_kernels.draws import Adjustments, Draw, Drawn, Scores
from quantmesh_kernels.ops import Floats
from quantmesh_protos.errors import InternalError
from quantmesh_protos.sampling import SamplingParams

# A lower temperature than this is greedy, and a higher one than the maximum is clamped to it.
_MIN_TEMPERATURE = 1e-5
_MAX_TEMPERATURE = 1e30
# `_draw_index` sums the weights in blocks of this many.
_BLOCK_SIZE = 256
# The tokens with at least this fraction of the likeliest one's weight usually hold all of top_p. If they do, the rest
# need no sorting.
_LIKELY_WEIGHT = 1e-4


class NonFiniteLogitsError(InternalError):
    pass


def check_finite(is_finite: bool) -> None:
    if not is_finite:
        raise NonFiniteLogitsError("the model's logits are not finite; if it overflows float16, try --dtype bfloat16")


def sampler_settings(params: SamplingParams) -> Draw:
    """Gives the part of a draw that is the same for all of a request's tokens."""
    is_greedy = params.temperature < _MIN_TEMPERATURE or params.top_k == 1
    factor = 0 if is_greedy else 1 / min(params.temperature, _MAX_TEMPERATURE)
    return Draw(factor, max(0, params.top_k), params.top_p, params.min_p)


def uniform(seed: int, position: int) -> float:
    """Gives the noise for the token at a position, from 0 up to but not including 1."""
    digest = hashlib.blake2b(struct.pack("<qq", seed, position), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 12) / 2**52


def sample_row(raw_logits: Floats, draw: Draw) -> Drawn:
    """Carries out a draw. Log-probabilities are those of the raw logits, before any adjustment."""
    # To argmax a NaN is the largest value. The raw logits are checked too, so that no mask can hide one.
    raw_best = int(raw_logits.argmax())
    logits = raw_logits
    best = raw_best
    if draw.adjustments:
        logits = _adjust(raw_logits, draw.adjustments)
        best = int(logits.argmax())
    if not (np.isfinite(raw_logits[raw_best]) and np.isfinite(logits[best])):
        return Drawn(0, False, None)
    token = draw.given_token
    if token is None:
        token = _sample(logits, best, draw) if draw.factor else best
    scores = None if draw.logprobs is None else _score(raw_logits, raw_best, token, draw.logprobs)
    return Drawn(token, True, scores)


def _adjust(raw_logits: Floats, adjustments: Adjustments) -> Floats:
    logits = raw_logits.copy()
    logits[adjustments.biased] += adjustments.biases
    repeated = logits[adjustments.repeated]
    penalty = adjustments.repetition_penalty
    logits[adjustments.repeated] = np.where(repeated > 0, repeated / penalty, repeated * penalty)
    logits[adjustments.penalized] -= adjustments.penalties
    if adjustments.allowed is None:
        return logits
    is_allowed = np.unpackbits(adjustments.allowed, count=len(logits), bitorder="little")
    return np.where(is_allowed, logits, np.float32("-inf"))


def _sample(logits: Floats, best: int, draw: Draw) -> int:
    """Applies top_k, the temperature, min_p and top_p, in that order, and draws a token."""
    top_tokens = _top_indexes(logits, draw.top_k) if 0 < draw.top_k < len(logits) else None
    candidates = logits if top_tokens is None else logits[top_tokens]
    # The weights are probabilities that are scaled so that the likeliest token's is 1.
    weights = candidates - logits[best]
    weights *= np.float32(draw.factor)
    np.exp(weights, out=weights)
    if draw.min_p:
        weights[weights < draw.min_p] = 0
    index = _draw_from_nucleus(weights, draw.top_p, draw.noise) if draw.top_p < 1 else _draw_index(weights, draw.noise)
    return index if top_tokens is None else int(top_tokens[index])


def _score(logits: Floats, best: int, token: int, top_count: int) -> Scores:
    log_sum = float(logits[best]) + np.log(np.exp(logits - logits[best]).sum(dtype=np.float64))
    top_tokens = _top_indexes(logits, min(top_count, len(logits))).tolist() if top_count else []
    top_logprobs = [float(logits[top_token]) - log_sum for top_token in top_tokens]
    likelier = int(np.count_nonzero(logits > logits[token]))
    return Scores(float(logits[token]) - log_sum, likelier, top_tokens, top_logprobs)


def _top_indexes(values: Floats, count: int) -> NDArray[np.intp]:
    """Gives the indexes of the `count` largest values, the largest first. Among equals, the lower index wins."""
    threshold = np.partition(values, -count)[-count]
    candidates = np.flatnonzero(values >= threshold)
    return candidates[np.argsort(-values[candidates], kind="stable")[:count]]


def _draw_index(weights: Floats, noise: float) -> int:
    """Draws an index in proportion to its weight.

    A running sum of a whole vocabulary is slow, so it draws a block first, and then an index within that.
    """
    block_sums = np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK_SIZE))
    block_ends = np.cumsum(block_sums, dtype=np.float64)
    target = noise * block_ends[-1]
    block = int(np.searchsorted(block_ends, target, side="right"))
    block_start = block_ends[block - 1] if block else 0.0
    # Rounding must not push the fraction to 1, which would lie beyond the block.
    fraction = min((target - block_start) / (block_ends[block] - block_start), 1 - 2**-52)
    first = block * _BLOCK_SIZE
    running_sums = np.cumsum(weights[first : first + _BLOCK_SIZE], dtype=np.float64)
    return first + int(np.searchsorted(running_sums, fraction * running_sums[-1], side="right"))


def _draw_from_nucleus(weights: Floats, top_p: float, noise: float) -> int:
    """Draws among the fewest indexes whose weights reach `top_p` of the total, the largest first.

    Only the weights are sorted, which is quicker than sorting their indexes. Among equals, the lower index is first.
    """
    nucleus_mass = top_p * weights.sum(dtype=np.float64)
    likely = weights[weights >= _LIKELY_WEIGHT]
    candidates = likely if likely.sum(dtype=np.float64) >= nucleus_mass else weights
    descending = np.sort(candidates)[::-1]
    nucleus_size = np.searchsorted(np.cumsum(descending, dtype=np.float64), nucleus_mass) + 1
    nucleus = descending[:nucleus_size]
    place = _draw_index(nucleus, noise)
    place_among_equals = place - np.count_nonzero(nucleus > nucleus[place])
    return int(np.flatnonzero(weights == nucleus[place])[place_among_equals])
