"""The controller's calls to the workers of one replica, and what it makes of their failures."""

import asyncio
from collections.abc import Awaitable, Sequence
from typing import Any

import ray

from quantmesh_infer.control.ray import cluster
from quantmesh_infer.worker.process import Place, Remains
from quantmesh_protos.runtime.tasks import within

WATCH_SECONDS = 2  # between two looks at a worker


class RankLostError(Exception):
    """A rank has died or stopped answering.

    `cause` completes a sentence about the rank's worker. It is empty for a death, whose cause is on the node.
    """

    def __init__(self, rank: int, cause: str = "") -> None:
        self.rank, self.cause = rank, cause

    def describe(self, place: Place | None, remains: Remains) -> str:
        worker = f"rank {self.rank}" + (f" (pid {place.pid})" if place else "")
        return f"{worker} {self.cause or remains.cause}"


async def ask_all(seconds: int, calls: Sequence[Awaitable[Any]]) -> list[Any]:
    """The answers to a call to each rank. Raises `RankLostError` as soon as one fails, or if one takes too long."""
    asking = [asyncio.ensure_future(ask(rank, seconds, call)) for rank, call in enumerate(calls)]
    try:
        return await asyncio.gather(*asking)
    finally:
        for each in asking:
            each.cancel()


async def ask(rank: int, seconds: int, call: Awaitable[Any]) -> Any:
    try:
        return await within(seconds, call)
    except ray.exceptions.RayTaskError as error:
        raise RankLostError(rank, f"failed: {error.cause!r:.300}") from None
    except TimeoutError:
        raise RankLostError(rank, f"did not answer for {seconds} s") from None
    except ray.exceptions.RayError as error:
        raise RankLostError(rank, _cause_of_death(error)) from None


def _cause_of_death(error: Exception) -> str:
    """Says why an actor died, as far as Ray knows."""
    text = str(error)
    if isinstance(error, ray.exceptions.OutOfMemoryError) or "running low on memory" in text:
        return "was killed by Ray for lack of memory"
    return "was lost with its node" if "node has died" in text else ""


def find(names: Sequence[str]) -> list[Any]:
    """The actors of those names, by rank."""
    actors = list(map(cluster.find_actor, names))
    if None in actors:
        raise RankLostError(actors.index(None))
    return actors


async def ping(actors: Sequence[Any], patience: int) -> None:
    """Asks each actor for a sign of life, and fails when one dies or stops answering."""
    while True:
        await ask_all(patience, [actor.locate.remote() for actor in actors])
        await asyncio.sleep(WATCH_SECONDS)
