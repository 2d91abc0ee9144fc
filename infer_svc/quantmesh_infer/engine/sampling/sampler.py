"""The host's sampler: it adjusts a row of logits, chooses a token and scores it.

The noise depends only on the seed and the position.
"""

import hashlib
import struct

import numpy as np
from numpy.typing import NDArray

from quantmesh_kernels.draws import Adjustments, Draw, Drawn, Scores
from quantmesh_kernels.ops import Floats
from quantmesh_protos.errors import InternalError
from quantmesh_protos.sampling import SamplingParams

_GREEDY_BELOW, _FLAT_ABOVE = 1e-5, 1e30  # as temperatures
_BLOCK = 256
_LIKELY = 1e-4  # of the likeliest token's weight: those above usually hold all of top_p, and the rest need no sorting


class NonFiniteLogitsError(InternalError):
    pass


def check_finite(is_finite: bool) -> None:
    if not is_finite:
        raise NonFiniteLogitsError("the model's logits are not finite; if it overflows float16, try --dtype bfloat16")


def sampler_settings(params: SamplingParams) -> Draw:
    """Gives the part of a draw that is the same for all of a request's tokens."""
    is_greedy = params.temperature < _GREEDY_BELOW or params.top_k == 1
    factor = 0 if is_greedy else 1 / min(params.temperature, _FLAT_ABOVE)
    return Draw(factor, max(0, params.top_k), params.top_p, params.min_p)


def sample_row(raw: Floats, draw: Draw) -> Drawn:
    logits = raw
    best = raw_best = int(raw.argmax())  # A NaN counts as the largest, and no mask may hide it.
    if draw.adjustments:
        logits = _adjust(raw, draw.adjustments)
        best = int(logits.argmax())
    if not (np.isfinite(raw[raw_best]) and np.isfinite(logits[best])):
        return Drawn(0, False, None)
    token = draw.given_token
    if token is None:
        token = _sample(logits, best, draw) if draw.factor else best
    return Drawn(token, True, None if draw.logprobs is None else _score(raw, raw_best, token, draw.logprobs))


def _adjust(raw: Floats, changes: Adjustments) -> Floats:
    logits = raw.copy()
    logits[changes.biased] += changes.biases
    repeated = logits[changes.repeated]
    penalty = changes.repetition_penalty
    logits[changes.repeated] = np.where(repeated > 0, repeated / penalty, repeated * penalty)
    logits[changes.penalized] -= changes.penalties
    if changes.allowed is None:
        return logits
    return np.where(np.unpackbits(changes.allowed, count=len(logits), bitorder="little"), logits, np.float32("-inf"))


def _sample(logits: Floats, best: int, draw: Draw) -> int:
    tokens = largest(logits, draw.top_k) if 0 < draw.top_k < len(logits) else None
    weights = (logits if tokens is None else logits[tokens]) - logits[best]
    weights *= np.float32(draw.factor)
    np.exp(weights, out=weights)
    if draw.min_p:  # The likeliest token's weight is 1.
        weights[weights < draw.min_p] = 0
    index = _draw_from_nucleus(weights, draw.top_p, draw.noise) if draw.top_p < 1 else _draw(weights, draw.noise)
    return index if tokens is None else int(tokens[index])


def _score(logits: Floats, best: int, token: int, count: int) -> Scores:
    total = float(logits[best]) + np.log(np.exp(logits - logits[best]).sum(dtype=np.float64))
    top = largest(logits, min(count, len(logits))).tolist() if count else []
    likelier = int(np.count_nonzero(logits > logits[token]))
    return Scores(float(logits[token]) - total, likelier, top, [float(logits[each]) - total for each in top])


def _draw(weights: Floats, noise: float) -> int:
    """Draws an index in proportion to its weight.

    A block first, and then an index within it: a running sum of a whole vocabulary is slow.
    """
    totals = np.cumsum(np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)), dtype=np.float64)
    block = int(np.searchsorted(totals, noise * totals[-1], side="right"))
    before = totals[block - 1] if block else 0.0
    share = min((noise * totals[-1] - before) / (totals[block] - before), 1 - 2**-52)
    within = np.cumsum(weights[block * _BLOCK : (block + 1) * _BLOCK], dtype=np.float64)
    return block * _BLOCK + int(np.searchsorted(within, share * within[-1], side="right"))


def largest(values: Floats, count: int) -> NDArray[np.intp]:
    """The indexes of the `count` largest values, largest first. Among equals, the lower index wins."""
    candidates = np.flatnonzero(values >= np.partition(values, -count)[-count])
    return candidates[np.argsort(-values[candidates], kind="stable")[:count]]


def _draw_from_nucleus(weights: Floats, share: float, noise: float) -> int:
    """Draws among the fewest indexes whose weights reach `share` of the total, the largest first.

    Only the weights are sorted, which is quicker than sorting their indexes. Among equals, the lower index is first.
    """
    wanted, likely = share * weights.sum(dtype=np.float64), weights[weights >= _LIKELY]
    ordered = np.sort(likely if likely.sum(dtype=np.float64) >= wanted else weights)[::-1]
    ordered = ordered[: np.searchsorted(np.cumsum(ordered, dtype=np.float64), wanted) + 1]
    place = _draw(ordered, noise)
    return int(np.flatnonzero(weights == ordered[place])[place - np.count_nonzero(ordered > ordered[place])])


def uniform(seed: int, position: int) -> float:
    digest = hashlib.blake2b(struct.pack("<qq", seed, position), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 12) / 2**52
