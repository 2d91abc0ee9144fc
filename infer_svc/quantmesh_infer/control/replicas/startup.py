"""Starts a replica's workers.

The slow parts overlap. The loaders convert the checkpoint while the workers' processes start, and on a GPU the workers
compile their kernels as soon as the loader has planned the entry. A node that already has the entry needs no loader.
"""

import asyncio
import contextlib
import functools
from collections.abc import Sequence
from dataclasses import replace

from quantmesh_infer.control.deployment import Deployment
from quantmesh_infer.control.loading import Report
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

# The ranks have this long to map their entry and meet each other.
_RENDEZVOUS_SECONDS = 300
_COMPILE_SECONDS = 3600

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

        await tasks.first_of(self._load_and_start(workers, slots, workers_answered), watch_workers())

    def _first_answer_seconds(self, are_warm: bool) -> int:
        if are_warm:
            return FROZEN_SECONDS
        return START_SECONDS if self._replica.restarts else _RENDEZVOUS_SECONDS

    async def _load_and_start(
        self, workers: WorkerGroup, slots: list[WorkerSlot], workers_answered: asyncio.Event
    ) -> None:
        replica = self._replica
        nodes = replica.nodes()
        planned = _PlannedEntries()

        async def prepare_workers() -> None:
            await workers_answered.wait()
            if replica.uses_gpu:
                await self._prepare_gpus(workers, slots, planned)

        async with contextlib.AsyncExitStack() as leases:
            await all_of(self._load_entries(nodes, leases, planned), prepare_workers())
            try:
                results = await self._start_ranks(workers)
            except NotFoundError:
                self._deployment.forget_entries(nodes)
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

    async def _load_entries(self, nodes: set[str], leases: contextlib.AsyncExitStack, planned: _PlannedEntries) -> None:
        def announce_plan(node_id: str, manifest: Manifest) -> None:
            planned.put_nowait((node_id, manifest))

        deployment = self._deployment
        for node_id in nodes:
            if deployment.passed_through or not deployment.is_loaded_on(node_id):
                on_planned = functools.partial(announce_plan, node_id)
                await self._context.entry_loader.load_for_replica(
                    deployment, self._replica, node_id, self._report, leases, on_planned
                )
        planned.put_nowait(None)

    async def _prepare_gpus(self, workers: WorkerGroup, slots: list[WorkerSlot], planned: _PlannedEntries) -> None:
        """Shows the workers their GPUs, checks any that the model has not run on, and has the kernels compiled."""
        options = self._deployment.model_options()
        await workers.assign_slots(slots, open_cards=False)
        has_run_there = slots == self._deployment.last_gpu_slots
        if not has_run_there and (problem := await workers.check_gpus(options, _COMPILE_SECONDS)):
            raise UnusableGpuError(problem)
        while plan := await planned.get():
            node_id, manifest = plan
            ranks = [rank for rank, slot in enumerate(slots) if slot.node_id == node_id]
            await workers.compile_ahead(ranks, manifest, options, _COMPILE_SECONDS)

    async def _start_ranks(self, workers: WorkerGroup) -> list[tuple[RankInfo, Claim | None]]:
        """Starts the engine on each rank. Raises `NotFoundError` if an entry was evicted or deleted."""
        deployment = self._deployment
        nodes = self._replica.nodes()
        options = deployment.model_options()
        # Another task may forget an entry while the rendezvous opens, so this works on a copy.
        entries = dict(deployment.entries)
        if nodes - entries.keys():
            raise NotFoundError
        timeout = _COMPILE_SECONDS if deployment.compiles else _RENDEZVOUS_SECONDS
        rendezvous_address = ""
        if len(self._replica.workers) > 1:
            rendezvous_address = await workers.open_rendezvous(across_nodes=len(nodes) > 1, timeout=timeout)
        secret = records.secret()
        configs = [
            RankConfig(
                rank=rank,
                options=options,
                store_options=self._context.store_options,
                entry_path=entries[node_id],
                draft_entry_path=deployment.draft_entries[node_id],
                rendezvous_address=rendezvous_address,
                cpu_ranks=self._context.count_cpu_ranks(node_id, deployment),
                secret=secret,
            )
            for rank, node_id in enumerate(self._replica.rank_nodes())
        ]
        return await workers.start(configs, timeout)


def _claims_by_node(processes: Sequence[ProcessInfo], claims: Sequence[Claim | None]) -> dict[str, Claim]:
    """Merges the claims of the ranks on each node. A page of the cache has a part on every rank."""
    merged: dict[str, Claim] = {}
    for process, claim in zip(processes, claims, strict=True):
        if claim:
            earlier = merged.get(process.node_id)
            earlier_bytes = earlier.page_bytes if earlier else 0
            merged[process.node_id] = replace(claim, page_bytes=claim.page_bytes + earlier_bytes)
    return merged
