"""A timeout that does not count the time for which this process is stopped."""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

T = TypeVar("T")


async def within(seconds: int, work: Awaitable[T]) -> T:
    """Raises `TimeoutError` if `work` takes longer than that.

    A stretch in which this process is stopped counts as one second. So when a whole machine is suspended and resumed,
    its processes do not take each other for frozen.
    """
    task = asyncio.ensure_future(work)
    try:
        for _ in range(seconds):
            done, _pending = await asyncio.wait([task], timeout=1)
            if done:
                return task.result()
        raise TimeoutError
    finally:
        task.cancel()
