"""Guesses by sampling from a cheaper model, one token after another."""

import itertools
import time
from collections.abc import Callable, Iterator
from typing import Protocol

from quantmesh_infer.engine.request import Request
from quantmesh_infer.engine.sampling.logits_processor import LogitsProcessor
from quantmesh_infer.engine.speculation.drafter import AcceptanceRate
from quantmesh_kernels.draws import Draw, Drawn

_PRIOR_ACCEPTANCE_RATE = 0.7
_TIME_LEARNING_RATE = 0.1


class Predictor(Protocol):
    """A cheaper model: a draft model, or a prediction head."""

    def prepare(self, request: Request) -> bool:
        """Does a bounded part of any work that must come before a request's draft, and says whether that is done."""

    def predict(self, request: Request, draws: Callable[[int], Draw]) -> Iterator[Drawn]:
        """Yields a guess at the request's next token, and then at each that follows. Guess n uses `draws(n)`."""

    def forget(self, request: Request) -> None:
        """Drops what it keeps for a request that has ended."""


class SampledDrafter:
    """A `Drafter` that samples with the request's own noise, so it is right wherever the two models nearly agree."""

    def __init__(self, predictor: Predictor) -> None:
        self.seconds_per_token = 0.0
        self._predictor = predictor
        self._rate = AcceptanceRate(_PRIOR_ACCEPTANCE_RATE)
        self._rates: dict[Request, AcceptanceRate] = {}

    def chances(self, request: Request, processor: LogitsProcessor) -> Iterator[float]:
        if request not in self._rates:
            self._rates[request] = self._rate.for_request()
        self._rates[request].decay_toward_prior()
        while True:
            yield self._rates[request].value

    def draft(self, request: Request, processor: LogitsProcessor, count: int) -> list[int]:
        if not self._predictor.prepare(request):
            return []
        start_time = time.perf_counter()
        tokens = []
        for guess in itertools.islice(self._predictor.predict(request, processor.draw_ahead), count):
            if not guess.is_finite:
                break
            tokens.append(guess.token)
        seconds = (time.perf_counter() - start_time) / max(1, len(tokens))
        if self.seconds_per_token:
            # One slow draft must not end all drafting, after which nothing would correct the estimate.
            seconds = min(seconds, 2 * self.seconds_per_token)
        self.seconds_per_token += _TIME_LEARNING_RATE * (seconds - self.seconds_per_token)
        return tokens

    def learn(self, request: Request, drafted: int, accepted: int) -> None:
        self._rates[request].record_draft(drafted, accepted)

    def forget(self, request: Request) -> None:
        self._rates.pop(request, None)
        self._predictor.forget(request)
