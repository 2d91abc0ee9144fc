"""Runs asyncio tasks so that none fails in silence, and none outlives its caller."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from quantmesh_protos.runtime.retry import Backoff, until_success

logger = logging.getLogger(__name__)

_RESTART_DELAY = Backoff(first=0.2, longest=30)


def supervise(job: str, run: Callable[[], Awaitable[None]]) -> asyncio.Task[None]:
    """Runs `run()` until it returns or the task is cancelled. After a failure, it logs that and runs it again."""

    def log_failure(error: Exception, seconds: float) -> None:
        logger.error("The task that %s failed, and starts again in %g s", job, seconds, exc_info=error)

    restarting = until_success(run, retry_on=Exception, delay=_RESTART_DELAY, on_retry=log_failure)
    return asyncio.create_task(restarting, name=job)


async def first_of(*works: Awaitable[object], timeout: float | None = None) -> None:
    """Waits until the first of the awaitables ends or the time is up, and cancels the rest. An error is raised."""
    tasks = [asyncio.ensure_future(work) for work in works]
    try:
        done, _ = await asyncio.wait(tasks, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in filter(done.__contains__, tasks):
        task.result()


async def all_of(*works: Awaitable[object]) -> None:
    """Waits for all of them. If one fails, the others are cancelled, and its error is raised without a group."""
    tasks = [asyncio.ensure_future(work) for work in works]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
