"""Spends a budget of bytes where they lower the loss most. It knows nothing of models."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple


class Choice(NamedTuple):
    size: int
    loss: float


def spend(options: Sequence[Sequence[Choice]], budget: int) -> list[int]:
    """Picks one choice for each item, within a budget that holds the smallest of each.

    It starts from those, and always takes the step that gains most for its bytes, of all steps that still fit.
    """
    picked = [min(range(len(own)), key=own.__getitem__) for own in options]
    left = budget - sum(own[index].size for own, index in zip(options, picked, strict=True))
    assert left >= 0
    steps: list[tuple[float, int, int]] = []

    def offer(item: int) -> None:
        now = options[item][picked[item]]
        gains = [
            ((each.loss - now.loss) / (each.size - now.size), item, index)
            for index, each in enumerate(options[item])
            if 0 < each.size - now.size <= left and each.loss < now.loss
        ]
        if gains:
            heapq.heappush(steps, min(gains))

    for item in range(len(options)):
        offer(item)
    while steps:
        _, item, index = heapq.heappop(steps)
        if (cost := options[item][index].size - options[item][picked[item]].size) <= left:
            left -= cost
            picked[item] = index
        offer(item)
    return picked
