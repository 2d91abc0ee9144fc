"""What the speculator needs of a source of guesses, and the running estimate that each keeps of its luck."""

from collections.abc import Iterator
from typing import Protocol

from quantmesh_infer.engine.sampling.logits_processor import LogitsProcessor
from quantmesh_infer.engine.scheduler import Request

_PRIOR_WEIGHT = 4  # in guesses
_REQUEST_MEMORY, _ENGINE_MEMORY = 0.97, 0.998  # what each guess leaves of the earlier ones' weight


class Drafter(Protocol):
    token_seconds: float  # that each token of a draft takes to guess

    def chances(self, request: Request, processor: LogitsProcessor) -> Iterator[float]:
        """Yields the chance of each token that it could guess now, given that those before it are right."""

    def draft(self, request: Request, processor: LogitsProcessor, count: int) -> list[int]:
        """Guesses up to that many tokens, after `chances`. The request's pages for them are reserved."""

    def learn(self, request: Request, drafted: int, accepted: int) -> None:
        """Hears how its draft fared."""

    def forget(self, request: Request) -> None: ...


class HitRate:
    """How often recent guesses were right. A request's rate starts from the engine's, and feeds it."""

    def __init__(self, prior: float, parent: "HitRate | None" = None) -> None:
        self._prior, self._parent = prior, parent
        self._memory = _REQUEST_MEMORY if parent else _ENGINE_MEMORY
        self._hits = self._tries = 0.0

    @property
    def value(self) -> float:
        return (self._hits + _PRIOR_WEIGHT * self._prior) / (self._tries + _PRIOR_WEIGHT)

    def for_request(self) -> "HitRate":
        return HitRate(self.value, self)

    def note(self, is_hit: bool) -> None:
        self._hits = self._hits * self._memory + is_hit
        self._tries = self._tries * self._memory + 1
        if self._parent:
            self._parent.note(is_hit)

    def note_draft(self, drafted: int, accepted: int) -> None:
        """Counts the guesses up to the first wrong one. Those after it had no chance."""
        for index in range(min(drafted, accepted + 1)):
            self.note(index < accepted)

    def fade(self) -> None:
        """Moves a little toward the prior, so that a source which is out of use is tried again."""
        self._hits *= _ENGINE_MEMORY
        self._tries *= _ENGINE_MEMORY
        if self._parent:
            self._parent.fade()
            self._prior = self._parent.value
