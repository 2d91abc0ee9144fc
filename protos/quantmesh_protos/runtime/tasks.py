"""Background tasks that cannot end in silence."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

logger = logging.getLogger(__name__)

_FIRST_PAUSE, _LONGEST_PAUSE = 0.2, 30


def supervise(job: str, run: Callable[[], Awaitable[None]]) -> asyncio.Task[None]:
    """Runs `run()` until it returns or the task is cancelled. After a failure, it logs that and runs it again."""

    async def keep_running() -> None:
        pause = _FIRST_PAUSE
        while True:
            try:
                return await run()
            except Exception:
                logger.exception("The task that %s failed, and starts again in %g s", job, pause)
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    return asyncio.create_task(keep_running(), name=job)


async def first_of(*works: Awaitable[object], timeout: float | None = None) -> None:
    """Returns when one of them does or the time is up, and fails when one does. The others are cancelled."""
    tasks = [asyncio.ensure_future(work) for work in works]
    try:
        done, _ = await asyncio.wait(tasks, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in filter(done.__contains__, tasks):
        task.result()
