"""Spends a budget of bytes where they lower the loss most. It knows nothing of models."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple


class Choice(NamedTuple):
    size: int
    loss: float


def spend(options: Sequence[Sequence[Choice]], budget: int) -> list[int]:
    """Picks one choice for each item, and returns their indexes. The budget must hold each item's smallest choice.

    It starts from the smallest choices. Of all upgrades that still fit, it then keeps taking the one that lowers the
    loss most for each byte.
    """
    picked = [choices.index(min(choices)) for choices in options]
    remaining = budget - sum(choices[index].size for choices, index in zip(options, picked, strict=True))
    assert remaining >= 0
    # This heap holds each item's best upgrade, as (change of loss per byte, item, index of the choice).
    upgrades: list[tuple[float, int, int]] = []

    def push_best_upgrade(item: int) -> None:
        current = options[item][picked[item]]
        candidates = [
            ((choice.loss - current.loss) / (choice.size - current.size), item, index)
            for index, choice in enumerate(options[item])
            if 0 < choice.size - current.size <= remaining and choice.loss < current.loss
        ]
        if candidates:
            heapq.heappush(upgrades, min(candidates))

    for item in range(len(options)):
        push_best_upgrade(item)
    while upgrades:
        _, item, index = heapq.heappop(upgrades)
        cost = options[item][index].size - options[item][picked[item]].size
        if cost <= remaining:
            remaining -= cost
            picked[item] = index
        push_best_upgrade(item)
    return picked
