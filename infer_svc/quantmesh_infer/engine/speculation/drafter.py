"""What the speculator needs of a source of drafts, and the running estimate of how often one is right."""

import bisect
from typing import NamedTuple, Protocol

from quantmesh_infer.engine.request import Request
from quantmesh_infer.engine.sampling.logits_processor import LogitsProcessor

# A prior counts as much as this many guesses.
_PRIOR_WEIGHT = 4
# Each guess multiplies the weight of the earlier ones by this. A request's rate adapts faster than the engine's.
_REQUEST_DECAY = 0.97
_ENGINE_DECAY = 0.998
# `Calibration` sorts scores into classes that end here, and each class has this typical score.
_SCORE_BOUNDS = (0.02, 0.05, 0.1, 0.2, 0.35, 0.55, 0.8)
_TYPICAL_SCORES = (0.01, 0.033, 0.07, 0.14, 0.27, 0.45, 0.67, 0.92)
_MAX_CHANCE = 0.99

# A path is the guessed tokens that follow a request's known ones.
Path = tuple[int, ...]


class Guess(NamedTuple):
    token: int
    # The chance that the token is the next one, given that the path before it is right.
    chance: float
    # This rate learns whether the guess was right, even if it did not join the draft.
    rate: "AcceptanceRate | None" = None


class Drafter(Protocol):
    def guess(self, request: Request, processor: LogitsProcessor, path: Path) -> list[Guess]:
        """Guesses the token after a path, with its best guess first.

        A request's tree is grown in one go, and begins with the empty path.
        """

    def forget(self, request: Request) -> None:
        """Drops what it keeps for a request that has ended."""


class AcceptanceRate:
    """How often recent guesses were right. A request's rate starts from the engine's, its parent, and updates it."""

    def __init__(
        self, prior: float, parent: "AcceptanceRate | None" = None, prior_weight: float = _PRIOR_WEIGHT
    ) -> None:
        self._prior = prior
        self._prior_weight = prior_weight
        self._parent = parent
        self._decay = _REQUEST_DECAY if parent else _ENGINE_DECAY
        self._hits = 0.0
        self._guesses = 0.0

    @property
    def value(self) -> float:
        return (self._hits + self._prior_weight * self._prior) / (self._guesses + self._prior_weight)

    def for_request(self) -> "AcceptanceRate":
        return AcceptanceRate(self.value, self)

    def record(self, is_hit: bool) -> None:
        self._hits = self._hits * self._decay + is_hit
        self._guesses = self._guesses * self._decay + 1
        if self._parent:
            self._parent.record(is_hit)

    def decay_toward_prior(self) -> None:
        """Moves a little toward the prior, so that a drafter which has gone out of use is tried again."""
        self._hits *= _ENGINE_DECAY
        self._guesses *= _ENGINE_DECAY
        if self._parent:
            self._parent.decay_toward_prior()
            self._prior = self._parent.value


class Calibration:
    """Turns a drafter's rough scores into chances, by how often guesses of a similar score have been right."""

    def __init__(self) -> None:
        # A rare event needs a heavier prior, which counts as about two hits.
        self._rates = [AcceptanceRate(score, prior_weight=_PRIOR_WEIGHT + 2 / score) for score in _TYPICAL_SCORES]

    def guess(self, token: int, score: float) -> Guess:
        index = bisect.bisect(_SCORE_BOUNDS, score)
        rate = self._rates[index]
        return Guess(token, min(_MAX_CHANCE, rate.value * score / _TYPICAL_SCORES[index]), rate)
