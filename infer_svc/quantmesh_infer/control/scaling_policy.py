"""Decides how many replicas a model should have. It is a pure function of demand and time."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

# A queue must last this long to add replicas. A shorter one is gone before a new replica could help.
_QUEUE_SECONDS = 2

# Replicas are removed only if the others would be at most this full, so that no steady demand makes the count flap.
_SCALE_DOWN_LOAD = 0.7


@dataclass(frozen=True)
class Bounds:
    min_replicas: int
    max_replicas: int
    # One replica runs this many outputs at once.
    capacity: int
    idle_seconds: float

    def clamp(self, replicas: int) -> int:
        return min(self.max_replicas, max(self.min_replicas, replicas))

    def replicas_for(self, outputs: float) -> int:
        return self.clamp(math.ceil(outputs / self.capacity))


@dataclass(frozen=True)
class Imbalance:
    """A stretch of time throughout which the count has been too low, or too high."""

    since: float
    # Of all the counts that the demand has called for in that time, this one is the nearest to the present count.
    target: int


@dataclass(frozen=True)
class History:
    # This is when there last was any demand.
    busy_at: float
    shortage: Imbalance | None = None
    surplus: Imbalance | None = None


def decide(bounds: Bounds, history: History, replicas: int, demand: int, now: float) -> tuple[int, History]:
    """Returns the count, and the history for the next call. `demand` is the outputs that are running or waiting."""
    busy_at = now if demand else history.busy_at
    needed = bounds.replicas_for(demand)
    needed_with_headroom = bounds.replicas_for(demand / _SCALE_DOWN_LOAD)
    shortage = None
    surplus = None
    if needed > replicas:
        so_far = history.shortage or Imbalance(now, needed)
        shortage = Imbalance(so_far.since, min(so_far.target, needed))
    elif needed_with_headroom < replicas:
        so_far = history.surplus or Imbalance(now, needed_with_headroom)
        surplus = Imbalance(so_far.since, max(so_far.target, needed_with_headroom))

    if now - busy_at >= bounds.idle_seconds:
        count = bounds.min_replicas
    elif shortage and not replicas:
        count = 1
    elif shortage and now - shortage.since >= _QUEUE_SECONDS:
        count = shortage.target
    elif surplus and now - surplus.since >= bounds.idle_seconds:
        count = surplus.target
    else:
        count = replicas
    count = bounds.clamp(count)
    if count != replicas:
        return count, History(busy_at)
    return count, History(busy_at, shortage, surplus)


def complete_changes(present: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Fills in the count and the bounds that a `scale` leaves out.

    With `replicas`, the bounds are exactly those that are given. Without it, whatever is not given stays as it is.
    """
    if "replicas" in changes:
        return {"min_replicas": None, "max_replicas": None, **changes}
    values = {name: present[name] for name in ("replicas", "min_replicas", "max_replicas")} | dict(changes)
    min_replicas = values["min_replicas"]
    max_replicas = values["max_replicas"]
    # The old count stands in for a bound that is missing, so it has to give way to the other one.
    if values["replicas"] != 1 and (min_replicas, max_replicas) != (None, None):
        values["replicas"] = min(max_replicas or math.inf, max(min_replicas or 1, values["replicas"]))
    return values
