"""Waits for as long as the Hub asks, and reports that wait as progress.

The Hub's client would sleep in silence for some requests, which looks like a hang, and would fail at once for others.
So a hook on its session interrupts any request that is told to wait, and the whole call is made again afterwards.
"""

import contextlib
import contextvars
import email.utils
import math
import threading
import time
from collections.abc import Callable, Iterator
from http import HTTPStatus
from typing import Any, TypeVar

from huggingface_hub import get_session, utils

from quantmesh_loader.progress import HUB_WAIT, Report

T = TypeVar("T")

_MAX_WAITS_PER_CALL = 5
_MAX_WAIT_SECONDS = 3600
_is_interrupting = contextvars.ContextVar("is_watching", default=False)


class AskedToWaitError(Exception):
    def __init__(self, status: int, seconds: int) -> None:
        super().__init__(f"it answers with status {status}, and asks to wait for {seconds:,} s")
        self.status = status
        self.seconds = seconds


class RateLimitedCaller:
    """Makes calls to the Hub from any number of threads, and repeats each after the wait that the Hub asks for."""

    def __init__(self, report: Report) -> None:
        self._report = report
        self._counting_down = threading.Lock()
        self._cancelled = threading.Event()

    def call(self, request: Callable[[], T]) -> T:
        for _ in range(_MAX_WAITS_PER_CALL):
            try:
                with raising_if_asked_to_wait():
                    return request()
            except AskedToWaitError as asked:
                self.wait(asked)
        with raising_if_asked_to_wait():
            return request()

    def cancel(self) -> None:
        """Ends every wait, so that no thread outlasts a download that has failed."""
        self._cancelled.set()

    def wait(self, asked: AskedToWaitError) -> None:
        """Raises the error if the wait is too long or is cancelled. Threads take turns, so one wait shows at a time."""
        if asked.seconds > _MAX_WAIT_SECONDS:
            raise asked
        end = time.monotonic() + asked.seconds
        with self._counting_down:
            seconds_left = math.ceil(end - time.monotonic())
            for waited in range(seconds_left):
                self._report(HUB_WAIT, waited, seconds_left)
                if self._cancelled.wait(1):
                    raise asked
            if seconds_left > 0:
                self._report(HUB_WAIT, seconds_left, seconds_left)


@contextlib.contextmanager
def raising_if_asked_to_wait() -> Iterator[None]:
    """Makes this thread's requests raise `AskedToWaitError` if told to wait. Other threads are unaffected."""
    hooks = get_session().event_hooks["response"]
    if _interrupt not in hooks:
        hooks.append(_interrupt)
    token = _is_interrupting.set(True)
    try:
        yield
    finally:
        _is_interrupting.reset(token)


def _interrupt(response: Any) -> None:
    may_wait = response.status_code == HTTPStatus.TOO_MANY_REQUESTS or response.is_server_error
    if may_wait and _is_interrupting.get() and (seconds := _stated_seconds(response.headers)) is not None:
        raise AskedToWaitError(response.status_code, max(1, seconds))


def _stated_seconds(headers: Any) -> int | None:
    """Reads the Hub's own RateLimit header, or else HTTP's Retry-After, which holds either seconds or a date."""
    limit = utils.parse_ratelimit_headers(headers)  # type: ignore[attr-defined]
    if limit and not limit.remaining:
        return int(limit.reset_in_seconds) + 1  # The Hub rounds down.
    stated = headers.get("Retry-After", "").strip()
    if stated.isdecimal():
        return int(stated)
    with contextlib.suppress(ValueError):
        return math.ceil(email.utils.parsedate_to_datetime(stated).timestamp() - time.time())
    return None
