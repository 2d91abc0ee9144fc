"""Chooses a token from logits. The noise depends only on the seed and the position."""

import hashlib
import struct

import numpy as np
from numpy.typing import NDArray

from quantmesh_kernels.ops import Floats
from quantmesh_protos.errors import InternalError
from quantmesh_protos.sampling import SamplingParams

_GREEDY_BELOW, _FLAT_ABOVE = 1e-5, 1e30  # as temperatures
_FIRST_GUESS = 256  # tokens that usually hold all of top_p, so that the rest need no sorting


def likeliest(logits: Floats) -> int:
    best = int(logits.argmax())  # a NaN counts as the largest
    if not np.isfinite(logits[best]):
        raise InternalError("the model's logits are not finite; if it overflows float16, try --dtype bfloat16")
    return best


def sample(logits: Floats, params: SamplingParams, seed: int, position: int) -> int:
    best = likeliest(logits)
    if params.temperature < _GREEDY_BELOW or params.top_k == 1:
        return best

    tokens = largest(logits, params.top_k) if 0 < params.top_k < len(logits) else np.arange(len(logits))
    weights = np.exp((logits[tokens] - logits[best]) * np.float32(1 / min(params.temperature, _FLAT_ABOVE)))
    if params.min_p:  # the likeliest token's weight is 1
        kept = np.flatnonzero(weights >= params.min_p)
        tokens, weights = tokens[kept], weights[kept]
    if params.top_p < 1:
        kept = _nucleus(weights, params.top_p)
        tokens, weights = tokens[kept], weights[kept]
    totals = np.cumsum(weights, dtype=np.float64)
    return int(tokens[np.searchsorted(totals, _uniform(seed, position) * totals[-1], side="right")])


def largest(values: Floats, count: int) -> NDArray[np.intp]:
    """The indexes of the `count` largest values, largest first. Among equals, the lower index wins."""
    candidates = np.flatnonzero(values >= np.partition(values, -count)[-count])
    return candidates[np.argsort(-values[candidates], kind="stable")[:count]]


def _nucleus(weights: Floats, share: float) -> NDArray[np.intp]:
    """The fewest indexes whose weights reach `share` of the total."""
    wanted, count = share * weights.sum(dtype=np.float64), _FIRST_GUESS
    while True:
        order = largest(weights, min(count, len(weights)))
        totals = np.cumsum(weights[order], dtype=np.float64)
        if totals[-1] >= wanted or count >= len(weights):
            return order[: np.searchsorted(totals, wanted) + 1]
        count *= 16


def _uniform(seed: int, position: int) -> float:
    digest = hashlib.blake2b(struct.pack("<qq", seed, position), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 12) / 2**52
