"""Learns what a step of so many tokens costs, and chooses the drafts' lengths that give most tokens a second."""

import math
from collections.abc import Sequence
from typing import NamedTuple

# The cost grows as a power of the tokens, with one exponent from 1 to 2 tokens, the next from 2 to 4, and so on.
CPU_EXPONENTS = (0.2, 0.4, 0.7, 0.85, 0.95, 1.0)
GPU_EXPONENTS = (0.05, 0.2, 0.2, 0.1, 0.25, 0.4, 0.6, 0.9, 1.0)
_LEARNING_RATE = 0.05
_RETURN_RATE = 0.0005  # toward the first exponents: a size that seems dear is not tried, so nothing else corrects it
_MOST_SURPRISE = 0.5  # in doublings; more is a disturbance
_LEAST_GAIN = 1.03


def _doublings(tokens: float, last: int) -> list[float]:
    """Gives the part of each exponent's range that lies below a count."""
    total = math.log2(tokens)
    return [max(0.0, total - index if index == last else min(1.0, total - index)) for index in range(last + 1)]


class StepCost:
    """It learns from the ratios of neighbouring steps, which a machine's drift and a growing context leave alone."""

    def __init__(self, first_exponents: Sequence[float] = CPU_EXPONENTS) -> None:
        self._first_exponents = first_exponents
        self._exponents = list(first_exponents)
        self._unit = 0.0  # the seconds of one token
        self._last = (0, 0, 0.0)

    def seconds(self, tokens: float) -> float:
        return (self._unit or 1.0) * self._relative(tokens)

    def note(self, requests: int, tokens: int, seconds: float) -> None:
        (last_requests, last_tokens, last_seconds), self._last = self._last, (requests, tokens, seconds)
        if requests == last_requests and tokens != last_tokens:
            last = len(self._exponents) - 1
            doublings = zip(_doublings(tokens, last), _doublings(last_tokens, last), strict=True)
            change = [now - then for now, then in doublings]
            surprise = math.log2(seconds / last_seconds * self._relative(last_tokens) / self._relative(tokens))
            surprise = max(-_MOST_SURPRISE, min(_MOST_SURPRISE, surprise))
            step = _LEARNING_RATE * surprise / max(0.5, sum(part * part for part in change))
            moved = (exponent + step * part for exponent, part in zip(self._exponents, change, strict=True))
            self._exponents = [max(0.02, min(1.2, exponent)) for exponent in moved]
        pairs = zip(self._exponents, self._first_exponents, strict=True)
        self._exponents = [exponent + _RETURN_RATE * (first - exponent) for exponent, first in pairs]
        unit = seconds / self._relative(tokens)
        self._unit += 0.2 * (unit - self._unit) if self._unit else unit

    def _relative(self, tokens: float) -> float:
        total = math.log2(tokens)
        whole = min(int(total), len(self._exponents) - 1)
        return math.exp2(sum(self._exponents[:whole]) + (total - whole) * self._exponents[whole])


class Offer(NamedTuple):
    """What one request could add to a step."""

    chances: Sequence[float]  # that each token is accepted, so they never rise
    token_seconds: float


def choose_lengths(offers: Sequence[Offer], tokens: int, cost: StepCost, reruns: bool, stall: float = 0.0) -> list[int]:
    """Takes the likeliest tokens of all offers, as many as pay. There is an offer for each request of the step.

    `tokens` are in the step without drafts. With `reruns`, a wrong guess makes the tokens before it run again.
    With any draft at all, the device is idle for `stall` seconds, since the next step cannot be launched ahead.
    """
    likeliest_first = sorted(
        (-chance, place, index) for index, offer in enumerate(offers) for place, chance in enumerate(offer.chances)
    )
    lengths, best_lengths = [0] * len(offers), [0] * len(offers)
    expected, size, drafting = float(len(offers)), float(tokens), stall
    best_rate = _LEAST_GAIN * expected / cost.seconds(size)
    for _, place, index in likeliest_first:
        chances, token_seconds = offers[index]
        lengths[index] += 1
        expected += chances[place]
        drafting += token_seconds
        size += 1
        if reruns:
            size += ((chances[place - 1] if place else 1) - chances[place]) * (place + 1)
        if (rate := expected / (cost.seconds(size) + drafting)) > best_rate:
            best_rate, best_lengths = rate, list(lengths)
    return best_lengths
