"""Adds replicas to deployments and removes them. It owns every replica's supervisor."""

import asyncio
import contextlib
import functools
from collections.abc import Iterable, Sequence
from typing import Any

from quantmesh_infer.control.deployment import Deployment
from quantmesh_infer.control.loading import Report, ignore
from quantmesh_infer.control.ray import cluster, placement
from quantmesh_infer.control.ray.ranks import RankLostError
from quantmesh_infer.control.ray.spares import WORKER_PREFIX
from quantmesh_infer.control.ray.watchdog import START_SECONDS
from quantmesh_infer.control.ray.worker_group import WorkerGroup
from quantmesh_infer.control.replica import Replica
from quantmesh_infer.control.replicas.context import ControllerContext
from quantmesh_infer.control.replicas.supervisor import ReplicaSupervisor
from quantmesh_protos.runtime import tasks


class ReplicaManager:
    def __init__(self, context: ControllerContext) -> None:
        self._context = context
        self._supervisors: dict[Replica, ReplicaSupervisor] = {}
        # These replicas are being removed. Each has its model's name beside it.
        self.draining: dict[Replica, str] = {}
        # The event loop holds its tasks only weakly, so this keeps them alive.
        self._removals: set[asyncio.Task[None]] = set()

    async def grow(self, deployment: Deployment, count: int, report: Report) -> None:
        """Starts the replicas that are missing from `count`, and waits for them. If one fails, all are removed."""
        missing = count - len(deployment.replicas)
        added = [self._add(deployment, report, has_caller=True) for _ in range(missing)]
        try:
            await asyncio.gather(*(replica.first_start for replica in added))
        except BaseException:
            deployment.replicas = [replica for replica in deployment.replicas if replica not in added]
            self.remove(deployment, added)
            raise

    def resize(self, deployment: Deployment, count: int) -> asyncio.Future[Any]:
        """Sets the count at once. New replicas wait for room for as long as it takes.

        The result is done when the surplus replicas have drained.
        """
        if count and deployment.is_asleep:
            deployment.wakes += 1
        # Replicas that are not ready are the first to go.
        deployment.replicas.sort(key=lambda replica: replica.state != "ready")
        surplus = deployment.replicas[count:]
        deployment.replicas = deployment.replicas[:count]
        if surplus:
            deployment.last_problem = "" if surplus[0].started else surplus[0].problem
        while len(deployment.replicas) < count:
            self._add(deployment, ignore, has_caller=False)
        return self.remove(deployment, surplus)

    def remove(self, deployment: Deployment, replicas: Sequence[Replica]) -> asyncio.Future[Any]:
        """Drains and ends replicas that are no longer in the routes. Cancelling the result does not stop that."""
        name = deployment.options.name
        self.draining |= dict.fromkeys(replicas, name)
        self._context.publish()
        removals = []
        for replica in replicas:
            removal = tasks.supervise(f"removes a replica of {name!r}", functools.partial(self._drain, replica))
            self._removals.add(removal)
            removal.add_done_callback(self._removals.discard)
            removals.append(asyncio.shield(removal))
        return asyncio.gather(*removals)

    async def update_adapters(self, deployment: Deployment) -> None:
        """Gives every running replica of a deployment its present adapters."""
        supervisors = [self._supervisors[replica] for replica in deployment.replicas if replica in self._supervisors]
        await asyncio.gather(*(supervisor.update_adapters() for supervisor in supervisors))

    async def release_idle_pages(self, node_id: str) -> None:
        """Has the KV caches in a node's memory give back what finished requests have left there."""
        for replica in list(self._supervisors):
            if replica.started and node_id in replica.claims:
                with contextlib.suppress(RankLostError):
                    await WorkerGroup(replica.workers).release_idle_pages(START_SECONDS)

    def take_over(self, deployment: Deployment, replica_records: Iterable[dict[str, Any]]) -> None:
        """Supervises the replicas that an earlier controller has recorded."""
        for record in replica_records:
            self._supervise(deployment, Replica.restore(record, deployment.uses_gpu), ignore)

    def remove_orphans(self) -> None:
        """Frees the placement groups and workers that no replica has taken over. Gateways resume their requests."""
        for orphan in placement.reserved_replicas() - {replica.name for replica in self._supervisors}:
            placement.release(orphan)
        known_workers = {worker for replica in self._supervisors for worker in replica.workers}
        cluster.kill_actors(set(cluster.actor_names(WORKER_PREFIX)) - known_workers)

    def _add(self, deployment: Deployment, report: Report, has_caller: bool) -> Replica:
        replica = Replica.create(deployment.id, deployment.uses_gpu, has_caller)
        self._supervise(deployment, replica, report)
        return replica

    def _supervise(self, deployment: Deployment, replica: Replica, report: Report) -> None:
        self._supervisors[replica] = ReplicaSupervisor(self._context, deployment, replica, report)
        deployment.replicas.append(replica)

    async def _drain(self, replica: Replica) -> None:
        # If publishing fails, this task runs again, and the supervisor has already gone.
        if supervisor := self._supervisors.get(replica):
            await supervisor.remove()
        self._supervisors.pop(replica, None)
        self.draining.pop(replica, None)
        self._context.publish()
