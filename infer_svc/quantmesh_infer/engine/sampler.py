"""Chooses a token from logits. The noise depends only on the seed and the position."""

import hashlib
import struct

import numpy as np
from numpy.typing import NDArray

from quantmesh_kernels.ops import Floats
from quantmesh_protos.errors import InternalError
from quantmesh_protos.sampling import SamplingParams

_GREEDY_BELOW, _FLAT_ABOVE = 1e-5, 1e30  # as temperatures
_BLOCK = 256
_LIKELY = 1e-4  # of the likeliest token's weight: those above usually hold all of top_p, and the rest need no sorting


class NonFiniteLogitsError(InternalError):
    pass


def likeliest(logits: Floats) -> int:
    best = int(logits.argmax())  # a NaN counts as the largest
    if not np.isfinite(logits[best]):
        raise NonFiniteLogitsError("the model's logits are not finite; if it overflows float16, try --dtype bfloat16")
    return best


def sample(logits: Floats, params: SamplingParams, seed: int, position: int) -> int:
    best = likeliest(logits)
    factor, *_ = sampler_settings(params)
    if not factor:
        return best

    tokens = largest(logits, params.top_k) if 0 < params.top_k < len(logits) else None
    weights = (logits if tokens is None else logits[tokens]) - logits[best]
    weights *= np.float32(factor)
    np.exp(weights, out=weights)
    if params.min_p:  # the likeliest token's weight is 1
        weights[weights < params.min_p] = 0
    noise = uniform(seed, position)
    index = _draw_from_nucleus(weights, params.top_p, noise) if params.top_p < 1 else _draw(weights, noise)
    return index if tokens is None else int(tokens[index])


def sampler_settings(params: SamplingParams) -> tuple[float, ...]:
    """Gives the factor of the logits, which is 0 for the likeliest token, and then top_k, top_p and min_p."""
    is_greedy = params.temperature < _GREEDY_BELOW or params.top_k == 1
    factor = 0 if is_greedy else 1 / min(params.temperature, _FLAT_ABOVE)
    return factor, max(0, params.top_k), params.top_p, params.min_p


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
