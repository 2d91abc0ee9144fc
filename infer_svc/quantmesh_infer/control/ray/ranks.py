"""Awaits calls to the ranks of a replica, and turns each way in which Ray can fail them into one error."""

import asyncio
from collections.abc import Awaitable, Sequence
from typing import Any

import ray

from quantmesh_infer.control.waiting import within
from quantmesh_infer.worker.process import CrashReport, ProcessInfo


class RankLostError(Exception):
    """A rank has died or stopped answering.

    `cause` completes a sentence about the rank's worker. It is empty for a death whose cause only its node knows.
    """

    def __init__(self, rank: int, cause: str = "") -> None:
        self.rank = rank
        self.cause = cause

    def describe(self, process: ProcessInfo | None, crash: CrashReport) -> str:
        pid = f" (pid {process.pid})" if process else ""
        return f"rank {self.rank}{pid} {self.cause or crash.cause}"


async def await_rank(rank: int, timeout: int, call: Awaitable[Any]) -> Any:
    """Returns one rank's answer. Raises `RankLostError` if the call fails or takes more than `timeout` seconds."""
    try:
        return await within(timeout, call)
    except ray.exceptions.RayTaskError as error:
        raise RankLostError(rank, f"failed: {error.cause!r:.300}") from None
    except TimeoutError:
        raise RankLostError(rank, f"did not answer for {timeout} s") from None
    except ray.exceptions.RayError as error:
        raise RankLostError(rank, _cause_of_death(error)) from None


async def await_ranks(timeout: int, calls: Sequence[Awaitable[Any]]) -> list[Any]:
    """Returns the answers to one call for each rank. It fails as soon as one of them does."""
    answers = [asyncio.ensure_future(await_rank(rank, timeout, call)) for rank, call in enumerate(calls)]
    try:
        return await asyncio.gather(*answers)
    finally:
        for answer in answers:
            answer.cancel()


def _cause_of_death(error: Exception) -> str:
    """Says why an actor died, as far as Ray knows."""
    text = str(error)
    if isinstance(error, ray.exceptions.OutOfMemoryError) or "running low on memory" in text:
        return "was killed by Ray for lack of memory"
    return "was lost with its node" if "node has died" in text else ""
