"""Starts a replica's workers.

The slow parts overlap. The loaders convert the checkpoint while the workers' processes start, and on a GPU the workers
compile their kernels as soon as the loader has planned the entry. A node that already has the entry needs no loader.
Only a pipeline's loaders wait for the workers, whose memory decides how the layers are divided.
"""

import asyncio
import contextlib
from collections.abc import Sequence
from dataclasses import replace

from quantmesh_infer.control.deployment import Deployment
from quantmesh_infer.control.loading import Report
from quantmesh_infer.control.parts import NodePart, share_stages
from quantmesh_infer.control.ray import cluster, records
from quantmesh_infer.control.ray.watchdog import FROZEN_SECONDS, START_SECONDS
from quantmesh_infer.control.ray.worker_group import WorkerGroup
from quantmesh_infer.control.replica import Replica
from quantmesh_infer.control.replicas.context import ControllerContext
from quantmesh_infer.control.replicas.health import HealthMonitor
from quantmesh_infer.control.replicas.held_adapters import HeldAdapters
from quantmesh_infer.control.replicas.reservation import Reservation, UnusableGpuError
from quantmesh_infer.engine.cache.sizing import Claim
from quantmesh_infer.worker.messages import RankConfig, RankInfo
from quantmesh_infer.worker.process import ProcessInfo, WorkerSlot
from quantmesh_protos.errors import InternalError, NotFoundError
from quantmesh_protos.runtime import tasks
from quantmesh_protos.runtime.tasks import all_of
from quantmesh_protos.v1.admin_pb2 import DeployEvent
from quantmesh_protos.v1.model_pb2 import Manifest

# A start is ended after this long without progress.
_RENDEZVOUS_SECONDS = 300
_COMPILE_SECONDS = 3600
# After this time, the gateways learn that requests should go on waiting for the start.
_SLOW_START_SECONDS = 30

# Each item is a node's id, and the manifest of the entry that is being written there. None ends the queue.
_PlannedEntries = asyncio.Queue[tuple[str, Manifest] | None]


class StartAgainError(InternalError):
    """Nothing has failed, but the replica's entry has left the store, or its reservation has moved to another GPU."""


class ReplicaStarter:
    def __init__(
        self,
        context: ControllerContext,
        deployment: Deployment,
        replica: Replica,
        report: Report,
        reservation: Reservation,
        adapters: HeldAdapters,
        health: HealthMonitor,
    ) -> None:
        self._context = context
        self._deployment = deployment
        self._replica = replica
        self._report = report
        self._reservation = reservation
        self._adapters = adapters
        self._health = health

    async def start(self) -> None:
        """Makes one attempt. When it returns, `replica.started` is set, and the workers can take requests."""
        replica = self._replica
        # An earlier controller may have left some workers half started.
        cluster.kill_actors(replica.workers)
        slots = await self._reservation.wait_for_slots()
        replica.workers, are_warm = self._context.spares.take(slots)
        self._adapters.note_new_workers()
        workers = WorkerGroup(replica.workers)
        replica.processes = []
        for node_id in replica.nodes():
            self._context.loaders.ensure_on(node_id)

        workers_answered = asyncio.Event()

        async def watch_workers() -> None:
            replica.processes = await workers.describe_processes(self._first_answer_seconds(are_warm))
            workers_answered.set()
            await workers.ping_forever(_RENDEZVOUS_SECONDS if self._deployment.compiles else START_SECONDS)

        def note_slow_start() -> None:
            replica.starts_slowly = True
            self._context.publish()

        timer = asyncio.get_running_loop().call_later(_SLOW_START_SECONDS, note_slow_start)
        try:
            await tasks.first_of(self._load_and_start(workers, slots, workers_answered), watch_workers())
        finally:
            timer.cancel()
            replica.starts_slowly = False

    def _first_answer_seconds(self, are_warm: bool) -> int:
        if are_warm:
            return FROZEN_SECONDS
        return START_SECONDS if self._replica.restarts else _RENDEZVOUS_SECONDS

    async def _load_and_start(
        self, workers: WorkerGroup, slots: list[WorkerSlot], workers_answered: asyncio.Event
    ) -> None:
        replica = self._replica
        planned = _PlannedEntries()
        workers_ready = asyncio.Event()

        async def prepare_workers() -> None:
            await workers_answered.wait()
            if replica.uses_gpu:
                await self._check_gpus(workers, slots)
            workers_ready.set()
            if replica.uses_gpu:
                await self._compile_ahead(workers, slots, planned)

        async def load_entries() -> None:
            if (stages := self._deployment.options.pipeline_parallel_size) > 1:
                await workers_ready.wait()
                sizes = await workers.measure_devices(self._deployment.model_options())
                replica.stage_shares = share_stages(replica.rank_nodes(), sizes, stages, replica.uses_gpu)
            await all_of(*(self._load_entry(part, leases, planned) for part in set(replica.parts())))
            planned.put_nowait(None)

        async with contextlib.AsyncExitStack() as leases:
            await all_of(load_entries(), prepare_workers())
            try:
                results = await self._start_ranks(workers)
            except NotFoundError:
                self._deployment.forget_entries(replica.parts())
                raise StartAgainError("its entry has left the store") from None

        started, _ = results[0]
        if replica.uses_gpu:
            if await self._reservation.shrink_gpu_share(started.gpu_share, slots) != slots:
                raise StartAgainError("its reservation has moved to another card")
            self._reservation.remember_gpu_slots(slots)
        replica.claims = _claims_by_node(replica.processes, [claim for _, claim in results])
        await self._health.check_new_workers(workers)
        while self._adapters.are_outdated:
            await self._adapters.update()
        replica.started = started
        for notice in started.notices:
            self._report(DeployEvent(notice=notice))

    async def _load_entry(self, part: NodePart, leases: contextlib.AsyncExitStack, planned: _PlannedEntries) -> None:
        def announce_plan(manifest: Manifest) -> None:
            planned.put_nowait((part.node_id, manifest))

        deployment = self._deployment
        if deployment.passed_through or not deployment.is_loaded(part):
            await self._context.entry_loader.load_for_replica(
                deployment, self._replica, part, self._report, leases, announce_plan
            )

    async def _check_gpus(self, workers: WorkerGroup, slots: list[WorkerSlot]) -> None:
        """Shows the workers their GPUs, and checks any that the model has not run on."""
        await workers.assign_slots(slots, open_cards=False)
        has_run_there = slots == self._deployment.last_gpu_slots
        options = self._deployment.model_options()
        if not has_run_there and (problem := await workers.check_gpus(options, _COMPILE_SECONDS)):
            raise UnusableGpuError(problem)

    async def _compile_ahead(self, workers: WorkerGroup, slots: list[WorkerSlot], planned: _PlannedEntries) -> None:
        options = self._deployment.model_options()
        while plan := await planned.get():
            node_id, manifest = plan
            ranks = [rank for rank, slot in enumerate(slots) if slot.node_id == node_id]
            await workers.compile_ahead(ranks, manifest, options, _COMPILE_SECONDS)

    async def _start_ranks(self, workers: WorkerGroup) -> list[tuple[RankInfo, Claim | None]]:
        """Starts the engine on each rank. Raises `NotFoundError` if an entry was evicted or deleted."""
        deployment = self._deployment
        parts = self._replica.parts()
        options = deployment.model_options()
        # Another task may forget an entry while the rendezvous opens, so this works on a copy.
        entries = dict(deployment.entries)
        if any(part.key not in entries for part in parts):
            raise NotFoundError
        timeout = _COMPILE_SECONDS if deployment.compiles else _RENDEZVOUS_SECONDS
        rendezvous_addresses, next_stage_addresses = await self._open_links(workers, timeout)
        secret = records.secret()
        configs = [
            RankConfig(
                rank=rank,
                options=options,
                store_options=self._context.store_options,
                entry_path=entries[part.key],
                draft_entry_path=deployment.draft_entries[part.key],
                rendezvous_address=rendezvous_addresses.get(rank, ""),
                next_stage_address=next_stage_addresses.get(rank, ""),
                cpu_ranks=self._context.count_cpu_ranks(part.node_id, deployment),
                secret=secret,
            )
            for rank, part in enumerate(parts)
        ]
        return await workers.start(configs, timeout)

    async def _open_links(self, workers: WorkerGroup, timeout: int) -> tuple[dict[int, str], dict[int, str]]:
        """Gives the address of each rank's rendezvous, and that of the stage which it sends to, where it needs them."""
        nodes = self._replica.rank_nodes()
        stage_size = len(nodes) // self._deployment.options.pipeline_parallel_size
        first_ranks = range(0, len(nodes), stage_size)
        rendezvous_addresses: dict[int, str] = {}
        next_stage_addresses = {}
        for first in first_ranks:
            stage = range(first, first + stage_size)
            if stage_size > 1:
                across_nodes = len({nodes[rank] for rank in stage}) > 1
                rendezvous_addresses |= dict.fromkeys(
                    stage, await workers.open_rendezvous(first, across_nodes, timeout)
                )
            if len(first_ranks) > 1:
                previous = (first - stage_size) % len(nodes)
                next_stage_addresses[previous] = await workers.open_ring(
                    first, nodes[previous] != nodes[first], timeout
                )
        return rendezvous_addresses, next_stage_addresses


def _claims_by_node(processes: Sequence[ProcessInfo], claims: Sequence[Claim | None]) -> dict[str, Claim]:
    """Merges the claims of the ranks on each node. A page of the cache has a part on every rank."""
    merged: dict[str, Claim] = {}
    for process, claim in zip(processes, claims, strict=True):
        if claim:
            earlier = merged.get(process.node_id)
            earlier_bytes = earlier.page_bytes if earlier else 0
            merged[process.node_id] = replace(claim, page_bytes=claim.page_bytes + earlier_bytes)
    return merged
