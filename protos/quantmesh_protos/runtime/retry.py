"""Tries something again after a delay: until it succeeds, until a condition holds, or for as long as it is wanted."""

import asyncio
import contextlib
import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")

# More doublings than this would pass any longest delay, and in the end overflow a float.
_MAX_DOUBLINGS = 64


@dataclass(frozen=True)
class Backoff:
    """A delay in seconds that starts at `first`, and doubles with each failure up to `longest`."""

    first: float
    longest: float

    def after(self, failures: int) -> float:
        """Returns the delay after that many failures in a row. With no failure there is no delay."""
        if not failures:
            return 0
        return min(self.first * 2.0 ** min(failures - 1, _MAX_DOUBLINGS), self.longest)


async def until_success(
    operation: Callable[[], Awaitable[T]],
    *,
    retry_on: type[Exception] | tuple[type[Exception], ...],
    delay: float | Backoff,
    attempts: int | None = None,
    on_retry: Callable[[Exception, float], object] | None = None,
) -> T:
    """Returns the result of the first call that does not raise `retry_on`. The last attempt's error is raised.

    Before each delay, `on_retry` is given the error and the delay in seconds.
    """
    failures = 0
    while True:
        try:
            return await operation()
        except retry_on as error:
            failures += 1
            if failures == attempts:
                raise
            seconds = _seconds(delay, failures)
            if on_retry:
                on_retry(error, seconds)
        await asyncio.sleep(seconds)


async def repeat(
    operation: Callable[[], Awaitable[object]],
    *,
    delay: float,
    ignore: tuple[type[Exception], ...] = (),
    until: Callable[[], bool] = lambda: False,
) -> None:
    """Calls `operation` again whenever it returns or raises `ignore`, as a stream that must stay open needs.

    `until` is asked before each call.
    """
    while not until():
        with contextlib.suppress(*ignore):
            await operation()
        await asyncio.sleep(delay)


async def wait_until(condition: Callable[[], object], *, delay: float | Backoff, timeout: float = math.inf) -> bool:
    """Polls `condition` until it is true. Returns False if it is still false after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    failures = 0
    while not condition():
        if time.monotonic() > deadline:
            return False
        failures += 1
        await asyncio.sleep(_seconds(delay, failures))
    return True


def _seconds(delay: float | Backoff, failures: int) -> float:
    return delay.after(failures) if isinstance(delay, Backoff) else delay
