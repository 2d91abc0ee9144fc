"""What the speculator needs of a source of drafts, and the running estimate of how often one is right."""

from collections.abc import Iterator
from typing import Protocol

from quantmesh_infer.engine.request import Request
from quantmesh_infer.engine.sampling.logits_processor import LogitsProcessor

# A prior counts as much as this many guesses.
_PRIOR_WEIGHT = 4
# Each guess multiplies the weight of the earlier ones by this. A request's rate adapts faster than the engine's.
_REQUEST_DECAY = 0.97
_ENGINE_DECAY = 0.998


class Drafter(Protocol):
    # The time that it takes to guess one token.
    seconds_per_token: float

    def chances(self, request: Request, processor: LogitsProcessor) -> Iterator[float]:
        """Yields the chance of each token that it could guess now, given that those before it are right."""

    def draft(self, request: Request, processor: LogitsProcessor, count: int) -> list[int]:
        """Guesses up to `count` tokens. It follows `chances`, once the request's pages for them are reserved."""

    def learn(self, request: Request, drafted: int, accepted: int) -> None:
        """Learns how many tokens of its last draft were accepted."""

    def forget(self, request: Request) -> None:
        """Drops what it keeps for a request that has ended."""


class AcceptanceRate:
    """How often recent guesses were right. A request's rate starts from the engine's, its parent, and updates it."""

    def __init__(self, prior: float, parent: "AcceptanceRate | None" = None) -> None:
        self._prior = prior
        self._parent = parent
        self._decay = _REQUEST_DECAY if parent else _ENGINE_DECAY
        self._hits = 0.0
        self._guesses = 0.0

    @property
    def value(self) -> float:
        return (self._hits + _PRIOR_WEIGHT * self._prior) / (self._guesses + _PRIOR_WEIGHT)

    def for_request(self) -> "AcceptanceRate":
        return AcceptanceRate(self.value, self)

    def record(self, is_hit: bool) -> None:
        self._hits = self._hits * self._decay + is_hit
        self._guesses = self._guesses * self._decay + 1
        if self._parent:
            self._parent.record(is_hit)

    def record_draft(self, drafted: int, accepted: int) -> None:
        """Counts the guesses up to the first wrong one. Those after it had no chance."""
        for index in range(min(drafted, accepted + 1)):
            self.record(index < accepted)

    def decay_toward_prior(self) -> None:
        """Moves a little toward the prior, so that a drafter which has gone out of use is tried again."""
        self._hits *= _ENGINE_DECAY
        self._guesses *= _ENGINE_DECAY
        if self._parent:
            self._parent.decay_toward_prior()
            self._prior = self._parent.value
