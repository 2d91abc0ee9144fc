"""The Ray actor that holds one rank. Ray starts and watches it; no token passes through Ray."""

import asyncio
import contextlib
import functools
import logging
from dataclasses import dataclass
from pathlib import Path

from quantmesh_infer.control.node_memory import Claim
from quantmesh_infer.engine import devices, rendezvous
from quantmesh_infer.engine.interface import AnyEngine, open_engine
from quantmesh_infer.engine.native_engine import Engine
from quantmesh_infer.worker import process
from quantmesh_infer.worker.process import Place
from quantmesh_infer.worker.service import Worker, serve_worker
from quantmesh_protos import memory
from quantmesh_protos.entry import Entry
from quantmesh_protos.errors import QuantmeshError
from quantmesh_protos.options import ModelOptions

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Started:
    address: str  # of rank 0's `Worker` service
    vocab_size: int
    max_model_len: int
    kernels: str
    notices: list[str]


@dataclass(frozen=True)
class Pulse:
    """A rank's answer to being watched."""

    place: Place
    available_memory: int  # on its node
    progressed: bool  # since the last pulse
    # Only rank 0 knows these.
    busy: bool
    touched_pages: int


class WorkerActor:
    """Until `start`, it is a warm spare. Errors are returned, since Ray would wrap a raised one in a traceback."""

    def __init__(self) -> None:
        process.prepare()
        self._held = contextlib.AsyncExitStack()  # until the process ends
        self._descriptor = -1
        self._worker: Worker | None = None

    async def locate(self) -> Place:
        return process.here()

    async def show_gpus(self, on_node: list[str]) -> None:
        """Takes the GPUs of the replica's ranks on this node."""
        devices.show_gpus(process.here().gpus, on_node)

    async def check_gpu(self, options: ModelOptions) -> str:
        """Why its GPU cannot be used, if it cannot."""
        return await asyncio.to_thread(devices.gpu_problem, options)

    async def open_rendezvous(self, across_nodes: bool) -> str:
        self._descriptor, address = rendezvous.open_rendezvous(process.here().host if across_nodes else None)
        return address

    async def start(
        self, path: str, options: ModelOptions, rank: int, address: str, secret: str, neighbours: int
    ) -> tuple[Started, Claim | None] | QuantmeshError:
        """Also gives what its KV cache asks of the node's memory, unless that lies elsewhere or is vLLM's."""
        host = process.here().host

        def make_engine() -> AnyEngine:
            entry = self._held.enter_context(Entry(Path(path)))
            comm = (
                rendezvous.join(address, rank, entry.manifest.spec, options, host, self._descriptor)
                if address
                else None
            )
            return open_engine(entry, options, comm, shares_memory=True)

        try:
            engine = await asyncio.to_thread(make_engine)
        except QuantmeshError as error:
            return error
        self._engine, served_at = engine, ""
        engine.share(neighbours)
        if rank == 0:
            served_at, self._worker = await self._held.enter_async_context(serve_worker(engine, host, secret))
            self._running = self._worker.driving
        else:
            assert isinstance(engine, Engine)
            self._running = asyncio.ensure_future(asyncio.to_thread(engine.follow))
        return Started(served_at, engine.vocab_size, engine.max_model_len, engine.kernels, engine.notices), engine.claim

    async def share(self, neighbours: int, pages: int) -> str:
        """Takes the CPU ranks on this node, and the KV cache's pages or 0. Gives the new description of the kernels."""
        self._engine.share(neighbours)
        if self._worker and pages:
            assert isinstance(self._engine, Engine)
            self._worker.inbox.put(functools.partial(self._engine.limit_cache, pages))
        return self._engine.kernels

    async def watch(self, seconds: float) -> Pulse:
        """Returns after that long, and fails as soon as the engine or its process does."""
        if (await asyncio.wait([self._running], timeout=seconds))[0]:
            logger.error("The engine has stopped", exc_info=self._running.exception())
            self._running.result()
        worker, engine = self._worker, self._engine
        progressed = [engine.take_progress(), bool(worker and worker.take_progress())]
        busy = bool(worker and worker.busy)
        return Pulse(process.here(), memory.measure().available, any(progressed), busy, engine.touched_pages)

    async def drain(self) -> None:
        """Returns once every gateway has hung up."""
        while self._worker and self._worker.streams:
            await asyncio.sleep(0.05)
