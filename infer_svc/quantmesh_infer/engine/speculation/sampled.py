"""Guesses by sampling from a cheaper model, one token after another."""

import itertools
import time
from collections.abc import Callable, Iterator
from typing import Protocol

from quantmesh_infer.engine.sampling.logits_processor import LogitsProcessor
from quantmesh_infer.engine.scheduler import Request
from quantmesh_infer.engine.speculation.drafter import HitRate
from quantmesh_kernels.draws import Draw, Drawn

_FIRST_RATE = 0.7
_NEW_TIME_WEIGHT = 0.1


class Predictor(Protocol):
    def prepare(self, request: Request) -> bool:
        """Does a bounded part of any work that must come before a request's draft, and says whether that is done."""

    def predict(self, request: Request, draws: Callable[[int], Draw]) -> Iterator[Drawn]:
        """Yields a guess at the request's next token, and then at each that follows. `draws` says how, by index."""

    def forget(self, request: Request) -> None: ...


class SampledDrafter:
    """It samples with the request's own noise, so it is right wherever the two models nearly agree."""

    def __init__(self, predictor: Predictor) -> None:
        self.token_seconds = 0.0
        self._predictor = predictor
        self._rate = HitRate(_FIRST_RATE)
        self._rates: dict[Request, HitRate] = {}

    def chances(self, request: Request, processor: LogitsProcessor) -> Iterator[float]:
        if request not in self._rates:
            self._rates[request] = self._rate.for_request()
        self._rates[request].fade()
        while True:
            yield self._rates[request].value

    def draft(self, request: Request, processor: LogitsProcessor, count: int) -> list[int]:
        if not self._predictor.prepare(request):
            return []
        began = time.perf_counter()
        guesses = itertools.islice(self._predictor.predict(request, processor.guess_draw), count)
        tokens = [guess.token for guess in itertools.takewhile(lambda guess: guess.is_finite, guesses)]
        seconds = (time.perf_counter() - began) / max(1, len(tokens))
        # One slow draft must not end all drafting, after which nothing would correct the estimate.
        self.token_seconds += _NEW_TIME_WEIGHT * (min(seconds, 2 * self.token_seconds or seconds) - self.token_seconds)
        return tokens

    def learn(self, request: Request, drafted: int, accepted: int) -> None:
        self._rates[request].note_draft(drafted, accepted)

    def forget(self, request: Request) -> None:
        self._rates.pop(request, None)
        self._predictor.forget(request)
