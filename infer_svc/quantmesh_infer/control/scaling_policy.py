"""Decides how many replicas a model should have. It is a pure function of demand and time."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

_QUEUE_SECONDS = 2  # a shorter queue is gone before a new replica could help
_SLACK = 0.7  # replicas go only if the others would be at most this full, so that no steady demand moves the count


@dataclass(frozen=True)
class Bounds:
    least: int
    most: int
    capacity: int  # the outputs that one replica runs at once
    idle_seconds: float

    def replicas_for(self, outputs: float) -> int:
        return min(self.most, max(self.least, math.ceil(outputs / self.capacity)))


@dataclass(frozen=True)
class Spell:
    """A stretch of time in which the count has been too low, or too high, throughout."""

    since: float
    enough: int  # the count that is nearest to the present one, of those that it called for


@dataclass(frozen=True)
class History:
    busy_at: float  # when there last was any demand
    shortage: Spell | None = None
    surplus: Spell | None = None


def decide(bounds: Bounds, history: History, replicas: int, demand: int, now: float) -> tuple[int, History]:
    """Gives the count, and the history for the next call. `demand` is the outputs that are running or waiting."""
    busy_at = now if demand else history.busy_at
    needed, ample = bounds.replicas_for(demand), bounds.replicas_for(demand / _SLACK)
    shortage = surplus = None
    if needed > replicas:
        before = history.shortage or Spell(now, needed)
        shortage = Spell(before.since, min(before.enough, needed))
    elif ample < replicas:
        before = history.surplus or Spell(now, ample)
        surplus = Spell(before.since, max(before.enough, ample))

    if now - busy_at >= bounds.idle_seconds:
        count = bounds.least
    elif shortage and not replicas:
        count = 1
    elif shortage and now - shortage.since >= _QUEUE_SECONDS:
        count = shortage.enough
    elif surplus and now - surplus.since >= bounds.idle_seconds:
        count = surplus.enough
    else:
        count = replicas
    count = min(bounds.most, max(bounds.least, count))
    return count, History(busy_at, shortage, surplus) if count == replicas else History(busy_at)


def complete_changes(present: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Fills in the count and the bounds that a `scale` leaves out.

    With `replicas`, the bounds are exactly those that are given. Without it, whatever is not given stays as it is.
    """
    if "replicas" in changes:
        return {"min_replicas": None, "max_replicas": None, **changes}
    values = {name: present[name] for name in ("replicas", "min_replicas", "max_replicas")} | dict(changes)
    least, most = values["min_replicas"], values["max_replicas"]
    # The old count stands in for a bound that is missing, so it has to give way to the other one.
    if values["replicas"] != 1 and (least, most) != (None, None):
        values["replicas"] = min(most or math.inf, max(least or 1, values["replicas"]))
    return values
