"""Keeps a stream from falling silent, which proxies and clients take for a dead server.

A stream has nothing to say while its request is queued, its prompt is computed, its worker is replaced, or its model
writes a thought that is not shown.
"""

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

from quantmesh_protos.runtime import tasks
from quantmesh_protos.v1.inference_pb2 import Completion

T = TypeVar("T")

# The docs promise an event every 15 s. The difference is for a busy event loop.
SILENT_SECONDS = 10.0


class KeepAlive(Generic[T]):
    """Sends a stream's messages through `send`, and one that `filler` makes after each silence.

    `filler` takes the index of an output that has not finished, since nothing may follow an output's last message.
    """

    def __init__(self, send: Callable[[T], Awaitable[None]], filler: Callable[[int], T]) -> None:
        self._send = send
        self._filler = filler
        self._finished: set[int] = set()
        self._sending = asyncio.Lock()
        self._last_sent = time.monotonic()

    async def write(self, message: T, piece: Completion | None = None) -> None:
        """Sends a message, which tells of `piece` if there is one."""
        async with self._sending:
            await self._send(message)
            if piece and piece.finish_reason:
                self._finished.add(piece.index)
            self._last_sent = time.monotonic()

    async def during(self, work: Awaitable[None]) -> None:
        """Fills the silences for as long as `work` runs. A failure of either ends both."""

        async def finish_work() -> None:
            await work
            await self._sending.acquire()  # A filler that is on its way must not be cut off.

        await tasks.first_of(finish_work(), self._fill_silences())

    async def _fill_silences(self) -> None:
        while True:
            await asyncio.sleep(self._last_sent + SILENT_SECONDS - time.monotonic())
            async with self._sending:
                if time.monotonic() - self._last_sent >= SILENT_SECONDS:
                    unfinished = next(index for index in itertools.count() if index not in self._finished)
                    await self._send(self._filler(unfinished))
                    self._last_sent = time.monotonic()
