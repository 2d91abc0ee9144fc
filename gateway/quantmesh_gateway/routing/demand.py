"""Counts this gateway's open outputs for each model, and tells the controller, which wakes and scales by them."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator, Iterator

from quantmesh_protos.v1 import controller_pb2

# Two reports are at least this far apart, unless an idle model is asked for. That is reported at once.
_REPORT_SECONDS = 0.5


class Demand:
    """Counts open outputs by a model's name or an adapter's id. An adapter stays loaded while it is reported."""

    def __init__(self) -> None:
        self._open: Counter[str] = Counter()
        # A report has the peaks since the last one, so that the controller sees even a short request.
        self._peak: Counter[str] = Counter()
        self._reported: Counter[str] = Counter()
        self._urgent = asyncio.Event()

    def __contains__(self, name: str) -> bool:
        return name in self._peak or name in self._reported

    @contextlib.contextmanager
    def counting(self, name: str, outputs: int) -> Iterator[None]:
        self._open[name] += outputs
        self._peak[name] = max(self._peak[name], self._open[name])
        if name not in self._reported:
            self._urgent.set()
        try:
            yield
        finally:
            self._open -= Counter({name: outputs})

    async def reports(self) -> AsyncIterator[controller_pb2.Demand]:
        """Yields the demand now, and after each change."""
        sent = None
        while True:
            self._urgent.clear()
            self._reported = self._peak
            self._peak = self._open.copy()
            if self._reported != sent:
                sent = self._reported
                yield controller_pb2.Demand(outputs=sent)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_REPORT_SECONDS if sent else None):
                    await self._urgent.wait()
