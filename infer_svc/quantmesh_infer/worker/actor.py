"""The Ray actor that holds one rank. Ray starts and watches it; no token passes through Ray."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from quantmesh_infer.engine.backends import devices, visible_gpus
from quantmesh_infer.engine.cache.sizing import Claim
from quantmesh_infer.engine.factory import open_engine
from quantmesh_infer.engine.interface import Rank
from quantmesh_infer.engine.model_runner import ModelRunner
from quantmesh_infer.engine.pooling_engine import PoolingEngine
from quantmesh_infer.engine.ranks import rendezvous
from quantmesh_infer.engine.ranks.group import RankGroup
from quantmesh_infer.engine.ranks.ring import Ring
from quantmesh_infer.worker import process
from quantmesh_infer.worker.messages import Heartbeat, RankConfig, RankInfo
from quantmesh_infer.worker.process import ProcessInfo, WorkerSlot
from quantmesh_infer.worker.service import Worker, serve_worker
from quantmesh_protos.entry import Entry
from quantmesh_protos.errors import QuantmeshError
from quantmesh_protos.options import ModelOptions
from quantmesh_protos.runtime import memory, retry
from quantmesh_protos.runtime.prefix_files import WritableFolder
from quantmesh_protos.runtime.store_folders import prefix_store
from quantmesh_protos.v1.model_pb2 import Manifest

logger = logging.getLogger(__name__)

R = TypeVar("R", bound=Rank)

_DRAIN_POLL_SECONDS = 0.05


class WorkerActor:
    """Holds one rank. Until `start` is called, it is a warm spare.

    Its methods return the errors that a user should read, because Ray would wrap a raised one in a traceback.
    """

    # `start` sets these. `_running` is the engine's thread, or on the other ranks the one that follows rank 0.
    _entry: Entry
    _prefix_folder: WritableFolder
    _rank: Rank
    _running: asyncio.Future[None]

    def __init__(self) -> None:
        process.prepare()
        # Both stacks stay open until the process ends.
        self._resources = contextlib.AsyncExitStack()
        self._rendezvous = contextlib.ExitStack()
        # Only rank 0 has a service.
        self._service: Worker | None = None
        # Only the first rank of a pipeline's stage has a ring.
        self._ring: Ring | None = None
        self._paged_in_bytes = 0

    async def describe_process(self) -> ProcessInfo:
        return process.current()

    async def assign_slot(self, slot: WorkerSlot, open_card: bool) -> None:
        """Learns which GPUs are its own. Opening a card takes seconds, so a spare does that ahead of need."""
        if slot.gpus or slot.opens_card:
            visible_gpus.show_gpus(slot.gpus, slot.visible_gpus)
        if open_card:
            await asyncio.to_thread(devices.open_card)

    async def compile_ahead(self, manifest: bytes, options: ModelOptions, rank: int) -> None:
        await asyncio.to_thread(devices.compile_ahead, Manifest.FromString(manifest), options, rank)

    async def check_gpu(self, options: ModelOptions) -> str:
        """Says why its GPU cannot be used, if it cannot."""
        return await asyncio.to_thread(devices.gpu_problem, options)

    async def open_rendezvous(self, across_nodes: bool) -> str:
        host = process.current().host if across_nodes else None
        return await asyncio.to_thread(rendezvous.open_rendezvous, host, self._rendezvous)

    async def open_ring(self, across_nodes: bool) -> str:
        host = process.current().host if across_nodes else None
        self._ring = await asyncio.to_thread(rendezvous.open_ring, host, self._rendezvous)
        return self._ring.address

    async def measure_device(self, options: ModelOptions) -> int:
        """Gives the bytes of its GPU's memory, or of its node's."""
        return await asyncio.to_thread(devices.memory_bytes, options)

    async def has_paged_in(self) -> bool:
        """Tells whether it has mapped or read more of any file since the last call."""
        before = self._paged_in_bytes
        self._paged_in_bytes = memory.paged_in_bytes()
        return self._paged_in_bytes > before

    async def start(self, config: RankConfig) -> tuple[RankInfo, Claim | None] | QuantmeshError:
        """Starts the rank. It also returns what its KV cache asks of the node's memory, if the cache lies there."""
        host = process.current().host
        address = ""
        try:
            if config.rank == 0:
                address = await self._start_engine(config, host)
            else:
                await self._start_follower(config, host)
        except QuantmeshError as error:
            return error
        rank = self._rank
        gpu_share = rank.gpu_share if isinstance(rank, PoolingEngine) else 0.0
        return RankInfo(address, rank.vocab_size, rank.max_model_len, rank.kernels, rank.notices, gpu_share), rank.claim

    async def _start_engine(self, config: RankConfig, host: str) -> str:
        """Starts rank 0, and returns the address at which it serves the gateways."""
        draft = self._open_entry(config.draft_entry_path) if config.draft_entry_path else None
        factory = functools.partial(open_engine, draft=draft, store_options=config.store_options)
        engine = await asyncio.to_thread(self._open_rank, factory, config, host)
        address, self._service = await self._resources.enter_async_context(serve_worker(engine, host, config.secret))
        self._rank = engine
        self._running = self._service.engine_thread
        return address

    async def _start_follower(self, config: RankConfig, host: str) -> None:
        factory = functools.partial(ModelRunner, store_options=config.store_options)
        runner = await asyncio.to_thread(self._open_rank, factory, config, host)
        self._rank = runner
        self._running = asyncio.ensure_future(asyncio.to_thread(runner.follow))

    def _open_rank(
        self, factory: Callable[[Entry, ModelOptions, RankGroup, bool], R], config: RankConfig, host: str
    ) -> R:
        self._entry = self._open_entry(config.entry_path)
        self._prefix_folder = WritableFolder(prefix_store(self._entry.path), config.store_options)
        if self._ring:
            self._ring.connect(config.next_stage_address)
        spec = self._entry.manifest.spec
        ranks = rendezvous.join_replica(config.rendezvous_address, self._ring, config.rank, spec, config.options, host)
        rank = factory(self._entry, config.options, ranks, True)
        rank.share_cores(config.cpu_ranks)
        return rank

    def _open_entry(self, path: str) -> Entry:
        return self._resources.enter_context(Entry(Path(path)))

    async def set_shares(self, cpu_ranks: int, pages: int) -> str:
        """Takes the count of ranks that share the node's cores, and the KV cache's limit in pages, or 0 for none.

        Returns the description of the kernels, which includes the new count of threads.
        """
        self._rank.share_cores(cpu_ranks)
        if self._service and pages and (limit_cache := self._service.engine.capabilities.limit_cache):
            self._service.run_between_steps(functools.partial(limit_cache, pages))
        return self._rank.kernels

    async def set_adapters(self, paths: Mapping[str, Sequence[str]]) -> QuantmeshError | None:
        """Makes all ranks hold exactly these adapters. Call it on rank 0.

        The result is a `NotFoundError` if an adapter's entry has left the store.
        """
        assert self._service
        set_adapters = self._service.engine.capabilities.set_adapters

        def change_adapters() -> QuantmeshError | None:
            assert set_adapters
            try:
                set_adapters(paths)
            except QuantmeshError as error:
                return error
            return None

        return await self._service.call_between_steps(change_adapters)

    async def release_idle_pages(self) -> None:
        """Makes all ranks give back the memory of finished requests. Call it on rank 0."""
        if self._service and (release := self._service.engine.capabilities.release_idle_pages):
            await self._service.call_between_steps(release)

    async def heartbeat(self, delay: float) -> Heartbeat:
        """Answers after `delay` seconds. The call stays open so that it fails as soon as the engine or process does."""
        stopped, _ = await asyncio.wait([self._running], timeout=delay)
        if stopped:
            logger.error("The engine has stopped", exc_info=self._running.exception())
            self._running.result()
        node_memory = await self._give_way_and_measure()
        progressed = self._rank.take_progress() | await self.has_paged_in()
        if not self._service:
            return Heartbeat(process.current(), node_memory, progressed)
        progressed |= self._service.take_progress()
        touched_pages = self._service.engine.touched_pages
        return Heartbeat(process.current(), node_memory, progressed, self._service.busy, touched_pages)

    async def _give_way_and_measure(self) -> memory.Memory:
        """Has finished prompts make room for whatever else needs the node's memory, and measures that."""
        prefix_bytes = await asyncio.to_thread(self._prefix_folder.give_way)
        measured = memory.measure()
        if measured.is_short and self._service and (release := self._service.engine.capabilities.release_idle_pages):
            self._service.run_between_steps(release)
        return replace(measured, available=measured.available + prefix_bytes)

    async def drain(self) -> None:
        """Returns once every gateway has closed its stream, and the prefix cache has been saved."""
        if service := self._service:
            await retry.wait_until(lambda: not service.open_streams, delay=_DRAIN_POLL_SECONDS)
            if finish_saving := service.engine.capabilities.finish_saving:
                await service.call_between_steps(finish_saving)
        self._entry.note_use()
