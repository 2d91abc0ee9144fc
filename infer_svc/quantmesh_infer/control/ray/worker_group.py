"""The controller's handle on the worker actors of one replica."""

import asyncio
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from quantmesh_infer.control.ray import cluster
from quantmesh_infer.control.ray.ranks import RankLostError, await_rank, await_ranks
from quantmesh_infer.control.ray.watchdog import FROZEN_SECONDS, START_SECONDS
from quantmesh_infer.engine.cache.sizing import Claim
from quantmesh_infer.worker.messages import Heartbeat, RankConfig, RankInfo
from quantmesh_infer.worker.process import ProcessInfo, WorkerSlot
from quantmesh_protos.errors import QuantmeshError
from quantmesh_protos.options import ModelOptions
from quantmesh_protos.runtime import tasks
from quantmesh_protos.v1.model_pb2 import Manifest

# The controller checks each worker at this interval.
HEARTBEAT_SECONDS = 2


class WorkerGroup:
    """Calls the methods of `WorkerActor` on the actors of these names, which are in rank order.

    Making a group, or any call, raises `RankLostError` if a worker has died or does not answer within the timeout.
    """

    def __init__(self, names: Sequence[str]) -> None:
        self._actors = [cluster.find_actor(name) for name in names]
        if None in self._actors:
            raise RankLostError(self._actors.index(None))

    async def describe_processes(self, timeout: int) -> list[ProcessInfo]:
        return await await_ranks(timeout, [actor.describe_process.remote() for actor in self._actors])

    async def ping_forever(self, timeout: int) -> None:
        """Watches workers that have not started a rank yet, and so have no heartbeat."""
        while True:
            await self.describe_processes(timeout)
            await asyncio.sleep(HEARTBEAT_SECONDS)

    async def assign_slots(self, slots: Sequence[WorkerSlot], open_cards: bool) -> None:
        calls = [actor.assign_slot.remote(slot, open_cards) for actor, slot in zip(self._actors, slots, strict=True)]
        await await_ranks(START_SECONDS, calls)

    async def check_gpus(self, options: ModelOptions, timeout: int) -> str:
        """Returns the first reason why one of the GPUs cannot be used, or "" if all can."""
        problems = await await_ranks(timeout, [actor.check_gpu.remote(options) for actor in self._actors])
        return next(filter(None, problems), "")

    async def compile_ahead(
        self, ranks: Sequence[int], manifest: Manifest, options: ModelOptions, timeout: int
    ) -> None:
        serialized = manifest.SerializeToString()
        calls = [self._actors[rank].compile_ahead.remote(serialized, options, rank) for rank in ranks]
        await await_ranks(timeout, calls)

    async def measure_devices(self, options: ModelOptions) -> list[int]:
        return await await_ranks(START_SECONDS, [actor.measure_device.remote(options) for actor in self._actors])

    async def open_rendezvous(self, rank: int, across_nodes: bool, timeout: int) -> str:
        address: str = await await_rank(rank, timeout, self._actors[rank].open_rendezvous.remote(across_nodes))
        return address

    async def open_ring(self, rank: int, across_nodes: bool, timeout: int) -> str:
        address: str = await await_rank(rank, timeout, self._actors[rank].open_ring.remote(across_nodes))
        return address

    async def start(self, configs: Sequence[RankConfig], timeout: int) -> list[tuple[RankInfo, Claim | None]]:
        """Starts all ranks, for as long as any of them reads weights at least once within each `timeout`.

        One rank's error is raised at once, because the others would wait for that rank.
        """

        async def start_rank(config: RankConfig) -> Any:
            result = await self._actors[config.rank].start.remote(config)
            if isinstance(result, QuantmeshError):
                raise result
            return result

        async def watch_progress() -> None:
            stalled_seconds = 0
            while stalled_seconds < timeout:
                await asyncio.sleep(HEARTBEAT_SECONDS)
                have_read = await await_ranks(timeout, [actor.has_paged_in.remote() for actor in self._actors])
                stalled_seconds = 0 if any(have_read) else stalled_seconds + HEARTBEAT_SECONDS
            raise RankLostError(0, f"made no progress in its start for {timeout} s")

        starting = asyncio.ensure_future(await_ranks(sys.maxsize, [start_rank(config) for config in configs]))
        await tasks.first_of(starting, watch_progress())
        return starting.result()

    async def set_shares(self, cpu_ranks: Sequence[int], pages: int) -> str:
        """Tells each rank how many share its cores, and limits the KV cache. Returns rank 0's `kernels`."""
        calls = [actor.set_shares.remote(count, pages) for actor, count in zip(self._actors, cpu_ranks, strict=True)]
        kernels: list[str] = await await_ranks(FROZEN_SECONDS, calls)
        return kernels[0]

    async def set_adapters(self, paths: Mapping[str, Sequence[str]], timeout: int) -> None:
        """Takes the entry for each rank, by adapter id. Raises `NotFoundError` if one has left the store."""
        if error := await await_rank(0, timeout, self._actors[0].set_adapters.remote(paths)):
            raise error

    async def release_idle_pages(self, timeout: int) -> None:
        await await_rank(0, timeout, self._actors[0].release_idle_pages.remote())

    async def heartbeats(self, delay: float) -> list[Heartbeat]:
        return await await_ranks(FROZEN_SECONDS, [actor.heartbeat.remote(delay) for actor in self._actors])

    async def drain(self, timeout: int) -> None:
        await await_rank(0, timeout, self._actors[0].drain.remote())
