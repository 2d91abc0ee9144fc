"""Learns what a step of so many tokens costs, and chooses the drafts' lengths that give the most tokens per second."""

import math
from collections.abc import Sequence
from typing import NamedTuple

# A step's time grows as a power of its tokens, with one exponent from 1 to 2 tokens, the next from 2 to 4, and so on.
# The last one holds for all larger steps. Learning starts from these values.
CPU_EXPONENTS = (0.2, 0.4, 0.7, 0.85, 0.95, 1.0)
GPU_EXPONENTS = (0.05, 0.2, 0.2, 0.1, 0.25, 0.4, 0.6, 0.9, 1.0)
_MIN_EXPONENT = 0.02
_MAX_EXPONENT = 1.2
# Processors differ widely, so an exponent begins as the mean of its measurements, with its initial value counting as
# this many. Later ones count at least as much as the learning rate.
_INITIAL_EVIDENCE = 2.0
_EXPONENT_LEARNING_RATE = 0.05
_UNIT_LEARNING_RATE = 0.2
# A size that seems expensive is never tried, so no measurement could correct it. The exponents therefore drift back to
# their initial values at this rate.
_DRIFT_RATE = 0.0005
# A step that misses its predicted time by more than this many doublings was disturbed, and counts as only this much.
_MAX_ERROR = 0.5
# Drafts must promise at least this many times the tokens per second of a step without them.
_MIN_SPEEDUP = 1.03


class _Measurement(NamedTuple):
    requests: int
    tokens: int
    seconds: float


class StepCost:
    """Predicts a step's time from its tokens.

    It learns from the ratios of neighbouring steps, which a machine's drift and a growing context leave alone.
    """

    def __init__(self, initial_exponents: Sequence[float] = CPU_EXPONENTS) -> None:
        self._initial_exponents = initial_exponents
        self._exponents = list(initial_exponents)
        self._evidence = [_INITIAL_EVIDENCE] * len(initial_exponents)
        # The time of a step of one token. It is 0 until the first measurement.
        self._unit_seconds = 0.0
        self._previous = _Measurement(0, 0, 0.0)

    def seconds(self, tokens: float) -> float:
        return (self._unit_seconds or 1.0) * self._relative_cost(tokens)

    def growths(self, tokens: int, count: int) -> list[float]:
        """Gives the fraction by which each of `count` further tokens lengthens a step."""
        last = len(self._exponents) - 1
        return [self._exponents[min(size.bit_length() - 1, last)] / size for size in range(tokens, tokens + count)]

    def record(self, requests: int, tokens: int, seconds: float) -> None:
        """Learns from the time of a step."""
        current = _Measurement(requests, tokens, seconds)
        if requests == self._previous.requests and tokens != self._previous.tokens:
            self._fit_exponents(self._previous, current)
        self._previous = current
        pairs = zip(self._exponents, self._initial_exponents, strict=True)
        self._exponents = [exponent + _DRIFT_RATE * (initial - exponent) for exponent, initial in pairs]

        unit_seconds = seconds / self._relative_cost(tokens)
        if self._unit_seconds:
            self._unit_seconds += _UNIT_LEARNING_RATE * (unit_seconds - self._unit_seconds)
        else:
            self._unit_seconds = unit_seconds

    def _fit_exponents(self, previous: _Measurement, current: _Measurement) -> None:
        """Takes one normalized gradient step toward the ratio of two steps' times."""
        doublings = zip(self._doublings(current.tokens), self._doublings(previous.tokens), strict=True)
        gradient = [now - before for now, before in doublings]
        measured_ratio = current.seconds / previous.seconds
        error = math.log2(measured_ratio * self._relative_cost(previous.tokens) / self._relative_cost(current.tokens))
        error = max(-_MAX_ERROR, min(_MAX_ERROR, error))
        length = max(0.5, sum(slope * slope for slope in gradient))
        for index, slope in enumerate(gradient):
            self._evidence[index] += slope * slope / length
            learning_rate = max(_EXPONENT_LEARNING_RATE, 1 / self._evidence[index])
            exponent = self._exponents[index] + learning_rate * error * slope / length
            self._exponents[index] = max(_MIN_EXPONENT, min(_MAX_EXPONENT, exponent))

    def _doublings(self, tokens: float) -> list[float]:
        """Divides log2(tokens) among the exponents. Each takes up to one doubling, and the last takes the rest."""
        total = math.log2(tokens)
        last = len(self._exponents) - 1
        return [*(max(0.0, min(1.0, total - index)) for index in range(last)), max(0.0, total - last)]

    def _relative_cost(self, tokens: float) -> float:
        """Gives a step's time as a multiple of one token's."""
        doublings = math.log2(tokens)
        whole = min(int(doublings), len(self._exponents) - 1)
        return math.exp2(sum(self._exponents[:whole]) + (doublings - whole) * self._exponents[whole])


def choose_sizes(
    offers: Sequence[Sequence[float]],
    tokens: int,
    cost: StepCost,
    overhead: float = 0.0,
    stall: float = 0.0,
) -> list[int]:
    """Takes the likeliest guesses of all requests, as many as pay, and says how many each gets.

    A request's offer is its guesses' chances, the highest first. `tokens` are in the step without drafts, and it has
    taken `overhead` seconds to guess. With any draft at all, the device is idle for `stall` seconds, since the next
    step cannot be launched ahead.
    """
    likeliest_first = sorted(
        (-chance, place, index) for index, offer in enumerate(offers) for place, chance in enumerate(offer)
    )
    sizes = [0] * len(offers)
    expected_tokens = float(len(offers))
    step_tokens = float(tokens)
    best_sizes = list(sizes)
    best_rate = _MIN_SPEEDUP * expected_tokens / (cost.seconds(step_tokens) + overhead)
    for _, place, index in likeliest_first:
        chances = offers[index]
        sizes[index] += 1
        expected_tokens += chances[place]
        step_tokens += 1
        rate = expected_tokens / (cost.seconds(step_tokens) + overhead + stall)
        if rate > best_rate:
            best_rate = rate
            best_sizes = list(sizes)
    return best_sizes
