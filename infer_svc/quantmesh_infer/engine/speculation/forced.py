"""Guesses the tokens that a request's grammar leaves no choice of."""

from collections.abc import Iterator

from quantmesh_infer.engine.request import Request
from quantmesh_infer.engine.sampling.logits_processor import LogitsProcessor
from quantmesh_infer.engine.speculation.drafter import AcceptanceRate


class ForcedDrafter:
    """A `Drafter` for requests with structured output or tools."""

    seconds_per_token = 0.0

    def __init__(self) -> None:
        # The grammar fixes only the text, which the model may spell in other tokens.
        self._rate = AcceptanceRate(0.98)

    def chances(self, request: Request, processor: LogitsProcessor) -> Iterator[float]:
        return (self._rate.value for _ in processor.forced_tokens())

    def draft(self, request: Request, processor: LogitsProcessor, count: int) -> list[int]:
        return processor.forced_tokens()[:count]

    def learn(self, request: Request, drafted: int, accepted: int) -> None:
        self._rate.record_draft(drafted, accepted)

    def forget(self, request: Request) -> None:
        """Does nothing, since it keeps nothing for a request."""
