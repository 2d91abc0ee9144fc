"""The Ray actor that holds one rank. Ray starts and watches it; no token passes through Ray."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from quantmesh_infer.engine.backends import devices, visible_gpus
from quantmesh_infer.engine.cache.sizing import Claim
from quantmesh_infer.engine.factory import open_engine
from quantmesh_infer.engine.interface import Rank
from quantmesh_infer.engine.model_runner import ModelRunner
from quantmesh_infer.engine.pooling_engine import PoolingEngine
from quantmesh_infer.engine.ranks import rendezvous
from quantmesh_infer.worker import process
from quantmesh_infer.worker.process import Place, Seat
from quantmesh_infer.worker.service import Worker, serve_worker
from quantmesh_kernels.communicator import Communicator
from quantmesh_protos.entry import Entry
from quantmesh_protos.errors import QuantmeshError
from quantmesh_protos.options import ModelOptions
from quantmesh_protos.runtime import memory
from quantmesh_protos.runtime.memory import Memory
from quantmesh_protos.v1.model_pb2 import Manifest

logger = logging.getLogger(__name__)

R = TypeVar("R", bound=Rank)


@dataclass(frozen=True)
class Started:
    address: str  # of rank 0's `Worker` service
    vocab_size: int
    max_model_len: int
    kernels: str
    notices: list[str]
    gpu_share: float = 0.0  # All that it needs of its card, if more memory would be of no use to it.


@dataclass(frozen=True)
class Pulse:
    """A rank's answer to being watched."""

    place: Place
    memory: Memory  # of its node
    progressed: bool  # since the last pulse
    # Only rank 0 knows these.
    busy: bool
    touched_pages: int


class WorkerActor:
    """Holds a rank, and until `start` is a warm spare. It returns errors, which Ray would wrap in a traceback."""

    def __init__(self) -> None:
        process.prepare()
        self._held = contextlib.AsyncExitStack()  # until the process ends
        self._rendezvous = contextlib.ExitStack()
        self._worker: Worker | None = None  # on rank 0

    async def locate(self) -> Place:
        return process.here()

    async def take_seat(self, seat: Seat, opens_card: bool) -> None:
        """Learns which cards are its own. A spare `opens_card` at once, which takes seconds."""
        if seat.gpus or seat.opens_card:
            visible_gpus.show_gpus(seat.gpus, seat.visible_gpus)
        if opens_card:
            await asyncio.to_thread(devices.open_card)

    async def compile_ahead(self, manifest: bytes, options: ModelOptions, rank: int) -> None:
        await asyncio.to_thread(devices.compile_ahead, Manifest.FromString(manifest), options, rank)

    async def check_gpu(self, options: ModelOptions) -> str:
        """Says why its GPU cannot be used, if it cannot."""
        return await asyncio.to_thread(devices.gpu_problem, options)

    async def open_rendezvous(self, across_nodes: bool) -> str:
        host = process.here().host if across_nodes else None
        return await asyncio.to_thread(rendezvous.open_rendezvous, host, self._rendezvous)

    async def start(
        self, path: str, draft_path: str, options: ModelOptions, rank: int, address: str, secret: str, neighbours: int
    ) -> tuple[Started, Claim | None] | QuantmeshError:
        """Starts the rank. It also gives what its KV cache asks of the node's memory, if it uses that."""
        host = process.here().host

        def open_rank(kind: Callable[[Entry, ModelOptions, Communicator | None, bool], R]) -> R:
            entry, comm = self._held.enter_context(Entry(Path(path))), None
            self._entry = entry
            if address:
                comm = rendezvous.join(address, rank, entry.manifest.spec, options, host)
            opened = kind(entry, options, comm, True)
            opened.share(neighbours)
            return opened

        own: Rank
        served_at = ""
        try:
            if rank == 0:
                draft = self._held.enter_context(Entry(Path(draft_path))) if draft_path else None
                own = engine = await asyncio.to_thread(open_rank, functools.partial(open_engine, draft=draft))
                served_at, self._worker = await self._held.enter_async_context(serve_worker(engine, host, secret))
                self._running = self._worker.driving
            else:
                own = runner = await asyncio.to_thread(open_rank, ModelRunner)
                self._running = asyncio.ensure_future(asyncio.to_thread(runner.follow))
        except QuantmeshError as error:
            return error
        self._rank = own
        gpu_share = own.gpu_share if isinstance(own, PoolingEngine) else 0.0
        return Started(served_at, own.vocab_size, own.max_model_len, own.kernels, own.notices, gpu_share), own.claim

    async def share(self, neighbours: int, pages: int) -> str:
        """Takes the CPU ranks on this node, and the KV cache's pages or 0. Gives the new description of the kernels."""
        self._rank.share(neighbours)
        if self._worker and pages and (limit_cache := self._worker.engine.capabilities.limit_cache):
            self._worker.inbox.put(functools.partial(limit_cache, pages))
        return self._rank.kernels

    async def set_adapters(self, paths: Mapping[str, Sequence[str]]) -> QuantmeshError | None:
        """On rank 0: has all ranks hold exactly these adapters. It is a `NotFoundError` if one has left the store."""
        assert self._worker
        change, done = self._worker.engine.capabilities.set_adapters, Future[QuantmeshError | None]()

        def between_steps() -> None:
            assert change
            try:
                change(paths)
                done.set_result(None)
            except QuantmeshError as error:
                done.set_result(error)

        self._worker.inbox.put(between_steps)
        return await asyncio.shield(asyncio.wrap_future(done))

    async def watch(self, seconds: float) -> Pulse:
        """Returns after that long, and fails as soon as the engine or its process does."""
        if (await asyncio.wait([self._running], timeout=seconds))[0]:
            logger.error("The engine has stopped", exc_info=self._running.exception())
            self._running.result()
        progressed, busy, touched_pages = self._rank.take_progress(), False, 0
        if worker := self._worker:
            progressed |= worker.take_progress()
            busy, touched_pages = worker.busy, worker.engine.touched_pages
        return Pulse(process.here(), memory.measure(), progressed, busy, touched_pages)

    async def drain(self) -> None:
        """Returns once every gateway has hung up."""
        while self._worker and self._worker.streams:
            await asyncio.sleep(0.05)
        self._entry.note_use()
