"""Guesses the tokens that a request's grammar leaves no choice of."""

from collections.abc import Iterator

from quantmesh_infer.engine.sampling.logits_processor import LogitsProcessor
from quantmesh_infer.engine.scheduler import Request
from quantmesh_infer.engine.speculation.drafter import HitRate


class ForcedDrafter:
    token_seconds = 0.0

    def __init__(self) -> None:
        self._rate = HitRate(0.98)  # the model may spell the same text in other tokens

    def chances(self, request: Request, processor: LogitsProcessor) -> Iterator[float]:
        return (self._rate.value for _ in processor.forced_tokens())

    def draft(self, request: Request, processor: LogitsProcessor, count: int) -> list[int]:
        return processor.forced_tokens()[:count]

    def learn(self, request: Request, drafted: int, accepted: int) -> None:
        self._rate.note_draft(drafted, accepted)

    def forget(self, request: Request) -> None:
        """Does nothing, since it keeps nothing for a request."""
