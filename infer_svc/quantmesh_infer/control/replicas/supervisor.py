"""Keeps one replica running: it starts the workers, watches them, and starts new ones when any is lost."""

import asyncio
import contextlib
import logging
import time

from quantmesh_infer.control.deployment import Deployment
from quantmesh_infer.control.loading import Report
from quantmesh_infer.control.ray import cluster, placement
from quantmesh_infer.control.ray.ranks import RankLostError
from quantmesh_infer.control.ray.worker_group import WorkerGroup
from quantmesh_infer.control.replica import Replica
from quantmesh_infer.control.replicas.context import ControllerContext
from quantmesh_infer.control.replicas.failure_reports import FailureReporter
from quantmesh_infer.control.replicas.health import HealthMonitor
from quantmesh_infer.control.replicas.held_adapters import HeldAdapters
from quantmesh_infer.control.replicas.reservation import Reservation
from quantmesh_infer.control.replicas.startup import ReplicaStarter, StartAgainError
from quantmesh_protos.errors import QuantmeshError
from quantmesh_protos.runtime import retry, tasks

logger = logging.getLogger(__name__)

_DRAIN_SECONDS = 600

# A caller that waits for the first start gets an error after this many failed attempts.
_FIRST_START_ATTEMPTS = 3

# A replica that was ready restarts at once. After each start that fails, the delay doubles.
_RESTART_DELAY = retry.Backoff(first=0.1, longest=10)


class ReplicaSupervisor:
    def __init__(self, context: ControllerContext, deployment: Deployment, replica: Replica, report: Report) -> None:
        self._context = context
        self._name = deployment.options.name
        self._replica = replica
        self._reservation = Reservation(context, deployment, replica, report)
        self._adapters = HeldAdapters(context.entry_loader, deployment, replica, report)
        self._health = HealthMonitor(context, deployment, replica)
        self._failures = FailureReporter(context, deployment, replica)
        self._starter = ReplicaStarter(
            context, deployment, replica, report, self._reservation, self._adapters, self._health
        )
        self._task = tasks.supervise(f"keeps a replica of {deployment.options.name!r}", self._run)

    async def update_adapters(self) -> None:
        """Gives running workers the deployment's adapters. Workers that start later get them as they start."""
        if self._replica.started:
            with contextlib.suppress(RankLostError):
                await self._adapters.update()

    async def remove(self) -> None:
        """Lets the replica's requests finish, and then frees its resources. Call it once it is out of the routes."""
        replica = self._replica
        replica.state = "draining"
        self._task.cancel()
        await asyncio.wait([self._task])
        if replica.started:
            with contextlib.suppress(RankLostError):
                workers = WorkerGroup(replica.workers)
                await tasks.first_of(workers.drain(_DRAIN_SECONDS), self._health.watch(workers))
        cluster.kill_actors(replica.workers)
        placement.release(replica.name)

    async def _run(self) -> None:
        replica = self._replica
        await self._reservation.open()
        failed_starts = 0
        while True:
            try:
                if not replica.started:
                    began = time.monotonic()
                    await self._starter.start()
                    logger.info("A replica of %r is ready after %.1f s", self._name, time.monotonic() - began)
                    failed_starts = 0
                    self._mark_ready()
                await self._health.watch(WorkerGroup(replica.workers))
            except Exception as error:  # Whatever went wrong, the replica is still wanted.
                if not replica.started:
                    failed_starts += 1
                if replica.has_caller and (_is_final(error) or failed_starts == _FIRST_START_ATTEMPTS):
                    replica.first_start.set_exception(await self._failures.error_for_caller(error))
                    return
                if not isinstance(error, StartAgainError):
                    self._failures.record(error)
            self._discard_workers()
            await asyncio.sleep(_RESTART_DELAY.after(failed_starts))

    def _mark_ready(self) -> None:
        replica = self._replica
        replica.state = "ready"
        replica.problem = ""
        replica.needs_user = False
        self._context.publish()
        if replica.has_caller:
            replica.first_start.set_result(None)

    def _discard_workers(self) -> None:
        """Takes the replica out of the routes, and ends all of its workers. No rank can go on without the others."""
        replica = self._replica
        if replica.problem:
            replica.state = "restarting"
        replica.started = None
        replica.processes = []
        replica.touched_pages = 0
        replica.load_progress = ""
        self._context.publish()
        cluster.kill_actors(replica.workers)
        replica.workers = []


def _is_final(error: Exception) -> bool:
    """Tells whether an error is for the caller to hear, as a bad checkpoint is. A lost worker is worth another try."""
    return isinstance(error, QuantmeshError) and not isinstance(error, StartAgainError)
