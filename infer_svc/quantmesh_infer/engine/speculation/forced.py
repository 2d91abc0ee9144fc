"""Guesses the tokens that a request's grammar leaves no choice of."""

from quantmesh_infer.engine.request import Request
from quantmesh_infer.engine.sampling.logits_processor import LogitsProcessor
from quantmesh_infer.engine.speculation.drafter import AcceptanceRate, Guess, Path


class ForcedDrafter:
    """A `Drafter` for requests with structured output or tools."""

    def __init__(self) -> None:
        # The grammar fixes only the text, which the model may spell in other tokens.
        self._rate = AcceptanceRate(0.98)
        self._forced: Path = ()

    def guess(self, request: Request, processor: LogitsProcessor, path: Path) -> list[Guess]:
        if not path:
            self._forced = tuple(processor.forced_tokens())
        if len(path) >= len(self._forced) or path != self._forced[: len(path)]:
            return []
        return [Guess(self._forced[len(path)], self._rate.value, self._rate)]

    def forget(self, request: Request) -> None:
        """Does nothing, since it keeps nothing for a request."""
