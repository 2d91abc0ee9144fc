"""The Ray actor that holds one rank. Ray starts and watches it; no token passes through Ray."""

import asyncio
import contextlib
import os
from dataclasses import dataclass
from pathlib import Path

from quantmesh_infer import group
from quantmesh_infer.engine import Engine
from quantmesh_infer.engines import AnyEngine, open_engine
from quantmesh_infer.worker import Worker, serve_worker
from quantmesh_protos.entry import Entry
from quantmesh_protos.errors import QuantmeshError
from quantmesh_protos.options import ModelOptions


@dataclass(frozen=True)
class Place:
    pid: int
    node_id: str
    host: str


@dataclass(frozen=True)
class Started:
    address: str  # of rank 0's `Worker` service
    vocab_size: int
    max_model_len: int
    kernels: str
    notices: list[str]


def here() -> Place:
    import ray

    return Place(os.getpid(), ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address())


class WorkerActor:
    """Until `start`, it is a warm spare."""

    def __init__(self) -> None:
        self._held = contextlib.AsyncExitStack()  # until the process ends
        self._descriptor = -1
        self._worker: Worker | None = None

    async def locate(self) -> Place:
        return here()

    async def open_meeting(self, across_nodes: bool) -> str:
        self._descriptor, address = group.open_meeting(here().host if across_nodes else None)
        return address

    async def start(
        self, path: str, options: ModelOptions, rank: int, meeting: str, secret: str, neighbours: int
    ) -> Started | QuantmeshError:
        """An error is returned: Ray would wrap a raised one in a traceback."""
        host = here().host

        def make_engine() -> AnyEngine:
            entry = self._held.enter_context(Entry(Path(path)))
            link = group.join(meeting, rank, entry.manifest.spec, options, host, self._descriptor) if meeting else None
            return open_engine(entry, options, link)

        try:
            engine = await asyncio.to_thread(make_engine)
        except QuantmeshError as error:
            return error
        self._engine, address = engine, ""
        await self.share(neighbours)
        if rank == 0:
            address, self._worker = await self._held.enter_async_context(serve_worker(engine, host, secret))
            self._running = self._worker.driving
        else:
            assert isinstance(engine, Engine)
            self._running = asyncio.ensure_future(asyncio.to_thread(engine.follow))
        return Started(address, engine.vocab_size, engine.max_model_len, engine.kernels, engine.notices)

    async def share(self, neighbours: int) -> str:
        """`neighbours` is the number of CPU ranks on this node. Gives the new description of the kernels."""
        self._engine.share(neighbours)
        return self._engine.kernels

    async def watch(self, seconds: float) -> None:
        """Returns after that long, and fails as soon as the engine or its process does."""
        if (await asyncio.wait([self._running], timeout=seconds))[0]:
            self._running.result()

    async def drain(self) -> None:
        """Returns once every gateway has hung up."""
        while self._worker and self._worker.streams:
            await asyncio.sleep(0.05)
