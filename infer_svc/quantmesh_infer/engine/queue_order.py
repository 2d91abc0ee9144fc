"""The order in which an engine serves what it has been given.

A lower `priority` comes first. Within one priority, callers take turns: every caller's first request comes before any
caller's second, and of two callers the one that has waited longer for a result goes first. Among one caller's requests,
every group's first output comes before any group's second, and otherwise the older comes first.
"""

import itertools
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import Generic, NamedTuple, Protocol, TypeVar


class Queued(Protocol):
    @property
    def priority(self) -> int: ...

    @property
    def caller(self) -> str: ...

    @property
    def group(self) -> Hashable: ...


ItemT = TypeVar("ItemT", bound=Queued)


class _Standing(NamedTuple):
    # Place 0 is served first.
    place: int
    # This many items of the same caller and priority come before it.
    turn: int
    index_in_group: int


class QueueOrder(Generic[ItemT]):
    """Holds running and waiting items alike. Iterating gives them in their order."""

    def __init__(self) -> None:
        # This is an ordered set, with the oldest first.
        self._arrivals: dict[ItemT, None] = {}
        self._cached_standings: dict[ItemT, _Standing] | None = None
        self._removals = itertools.count(1)
        self._last_removal_by_caller: dict[str, int] = {}

    def __len__(self) -> int:
        return len(self._arrivals)

    def __iter__(self) -> Iterator[ItemT]:
        return iter(self._standings)

    def add(self, item: ItemT) -> None:
        self._arrivals[item] = None
        self._cached_standings = None

    def remove(self, item: ItemT) -> None:
        if item in self._arrivals:
            del self._arrivals[item]
            self._last_removal_by_caller[item.caller] = next(self._removals)
            self._cached_standings = None

    def place(self, item: ItemT) -> int:
        return self._standings[item].place

    def reason_to_displace(self, waiting: ItemT, running: ItemT) -> str:
        """Says why a waiting item may have a running one's slot. It is empty if being older is its only claim."""
        waiting_standing = self._standings[waiting]
        running_standing = self._standings[running]
        if waiting.priority != running.priority:
            return "a more urgent request needed its slot" if waiting.priority < running.priority else ""
        if waiting.caller != running.caller:
            return "another API key had fewer slots" if waiting_standing.turn < running_standing.turn else ""
        has_fewer_slots = waiting_standing.index_in_group < running_standing.index_in_group
        return "its other outputs had more slots than another request" if has_fewer_slots else ""

    @property
    def _standings(self) -> dict[ItemT, _Standing]:
        if self._cached_standings is None:
            self._cached_standings = self._sort()
        return self._cached_standings

    def _sort(self) -> dict[ItemT, _Standing]:
        group_sizes: Counter[Hashable] = Counter()
        index_in_group = {}
        for item in self._arrivals:
            index_in_group[item] = group_sizes[item.group]
            group_sizes[item.group] += 1
        turns_taken: Counter[tuple[int, str]] = Counter()
        turns = {}
        for item in sorted(self._arrivals, key=index_in_group.__getitem__):
            turns[item] = turns_taken[item.priority, item.caller]
            turns_taken[item.priority, item.caller] += 1
        last_removals = self._last_removal_by_caller
        ordered = sorted(turns, key=lambda item: (item.priority, turns[item], last_removals.get(item.caller, 0)))
        return {item: _Standing(place, turns[item], index_in_group[item]) for place, item in enumerate(ordered)}
