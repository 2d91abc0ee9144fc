"""Guesses by sampling from a cheaper model, one token after another."""

import time
from typing import Protocol

from quantmesh_infer.engine.request import Request
from quantmesh_infer.engine.sampling import sampler
from quantmesh_infer.engine.sampling.logits_processor import LogitsProcessor, Row
from quantmesh_infer.engine.speculation.drafter import AcceptanceRate, Calibration, Guess, Path
from quantmesh_kernels import cpu
from quantmesh_kernels.draws import Draw, Drawn

_PRIOR_ACCEPTANCE_RATE = 0.7
_TIME_LEARNING_RATE = 0.1
# Besides the token that it samples, up to this many of the cheaper model's likeliest are guesses.
_TOP_TOKENS = 5
# At a temperature of zero, the model follows the cheaper one's favourite more often than its probability says.
_GREEDY_SHARPNESS = 1.5


class Predictor(Protocol):
    """A cheaper model: a draft model, or a prediction head."""

    def prepare(self, request: Request) -> bool:
        """Does a bounded part of any work that must come before a request's draft, and says whether that is done."""

    def predict(self, request: Request, path: Path, draw: Draw) -> Row | None:
        """Gives the row for the token after a path, or None if there is no room for that. A device samples with `draw`.

        A draft's first path is empty, and each later one adds a token to the one before.
        """

    def forget(self, request: Request) -> None:
        """Drops what it keeps for a request that has ended."""


class SampledDrafter:
    """A `Drafter` that samples with the request's own noise, so it is right wherever the two models nearly agree.

    Each guess takes time, so it follows one path. The other likely tokens along that path become the tree's leaves.
    """

    def __init__(self, predictor: Predictor, vocab_size: int) -> None:
        self.seconds_per_guess = 0.0
        self._predictor = predictor
        self._vocab_size = vocab_size
        self._rate = AcceptanceRate(_PRIOR_ACCEPTANCE_RATE)
        self._rates: dict[Request, AcceptanceRate] = {}
        self._greedy = Calibration()
        self._sampled = Calibration()
        self._not_sampled = Calibration()
        # This is the path that the predictor last went on from, in the tree that is being grown.
        self._path: Path | None = None

    def expected_chance(self, request: Request) -> float:
        """Estimates the chance of its best guess, without running the predictor."""
        if request not in self._rates:
            self._rates[request] = self._rate.for_request()
        return self._rates[request].value

    def begin_tree(self, request: Request) -> None:
        self._path = None
        if request in self._rates:
            self._rates[request].decay_toward_prior()

    def guess(self, request: Request, processor: LogitsProcessor, path: Path) -> list[Guess]:
        if not (path[:-1] == self._path if path else self._predictor.prepare(request)):
            return []
        start_time = time.perf_counter()
        draw = processor.draw_ahead(len(path))
        row = self._predictor.predict(request, path, draw)
        if row is None:
            return []
        self._path = path
        guesses = self._guesses_from(row, draw)
        self._record_time(time.perf_counter() - start_time)
        # The two models may pad their vocabularies to different sizes.
        return [guess for guess in guesses if guess.token < self._vocab_size]

    def record(self, request: Request, is_hit: bool) -> None:
        """Learns whether its best guess was right."""
        if request in self._rates:
            self._rates[request].record(is_hit)

    def forget(self, request: Request) -> None:
        self._rates.pop(request, None)
        self._predictor.forget(request)

    def _guesses_from(self, row: Row, draw: Draw) -> list[Guess]:
        if isinstance(row, Drawn):
            return [self._sampled.guess(row.token, _PRIOR_ACCEPTANCE_RATE)] if row.is_finite else []
        likeliest = cpu.likeliest_tokens(row, _TOP_TOKENS, draw.factor or _GREEDY_SHARPNESS)
        if not likeliest:
            return []
        if draw.factor:
            # The shared noise makes the sampled token likelier than its probability says, and all others less so.
            drawn = sampler.sample_row(row, draw).token
            first = self._sampled.guess(drawn, (0.5 + likeliest.pop(drawn, 0.0)) / 1.5)
            others = [self._not_sampled.guess(token, share / 2) for token, share in likeliest.items()]
        else:
            first, *others = [self._greedy.guess(token, share) for token, share in likeliest.items()]
        # Whatever the calibration says, a chain goes on with the token that the cheaper model would choose.
        return [first, *(guess._replace(chance=min(guess.chance, 0.9 * first.chance)) for guess in others)]

    def _record_time(self, seconds: float) -> None:
        if self.seconds_per_guess:
            # One slow guess must not end all drafting, after which nothing would correct the estimate.
            seconds = min(seconds, 2 * self.seconds_per_guess)
        self.seconds_per_guess += _TIME_LEARNING_RATE * (seconds - self.seconds_per_guess)
