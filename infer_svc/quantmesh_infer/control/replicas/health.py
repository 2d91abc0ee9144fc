"""Watches a replica's running workers, and keeps them to their shares of the cores and the memory.

Health is progress. The kernels' threads raise a flag with every task that they finish, and each heartbeat reports and
clears it. So a slow step is told from a hung one, however long it takes.
"""

from dataclasses import replace

from quantmesh_infer.control.deployment import Deployment
from quantmesh_infer.control.ray.ranks import RankLostError
from quantmesh_infer.control.ray.worker_group import HEARTBEAT_SECONDS, WorkerGroup
from quantmesh_infer.control.replica import Replica
from quantmesh_infer.control.replicas.context import ControllerContext
from quantmesh_infer.worker.messages import Heartbeat
from quantmesh_protos.runtime import tasks

# A step on a CPU has hung if no kernel finishes a task for this long.
_HANG_SECONDS = 20

# On a GPU and in vLLM only whole steps can be seen, and a step may have to compile.
_COMPILING_HANG_SECONDS = 300


class HealthMonitor:
    def __init__(self, context: ControllerContext, deployment: Deployment, replica: Replica) -> None:
        self._context = context
        self._deployment = deployment
        self._replica = replica

    async def check_new_workers(self, workers: WorkerGroup) -> None:
        """Takes the first heartbeat, which measures the nodes' memory before the replica gets its share of that."""
        self._record(await workers.heartbeats(delay=0), is_starting=True)

    async def watch(self, workers: WorkerGroup) -> None:
        """Runs until a rank dies, stops answering or hangs in a step, and then raises `RankLostError`."""
        await tasks.first_of(self._watch_progress(workers), self._send_shares(workers))

    async def _watch_progress(self, workers: WorkerGroup) -> None:
        limit = _COMPILING_HANG_SECONDS if self._deployment.compiles else _HANG_SECONDS
        stalled_seconds = 0
        while stalled_seconds < limit:
            heartbeats = await workers.heartbeats(delay=HEARTBEAT_SECONDS)
            self._record(heartbeats, is_starting=False)
            if heartbeats[0].busy and not any(heartbeat.progressed for heartbeat in heartbeats):
                stalled_seconds += HEARTBEAT_SECONDS
            else:
                stalled_seconds = 0
        raise RankLostError(0, f"made no progress in a step for {limit} s")

    def _record(self, heartbeats: list[Heartbeat], is_starting: bool) -> None:
        replica = self._replica
        replica.processes = [heartbeat.process for heartbeat in heartbeats]
        replica.touched_pages = heartbeats[0].touched_pages
        if replica.claims:
            for heartbeat in heartbeats:
                self._context.report_memory(heartbeat.process.node_id, heartbeat.node_memory, is_starting)

    async def _send_shares(self, workers: WorkerGroup) -> None:
        """Tells the workers their shares, and again whenever those change."""
        replica = self._replica
        last_sent = None
        while True:
            replica.shares_changed.clear()
            cpu_ranks = [self._context.count_cpu_ranks(node_id, self._deployment) for node_id in replica.rank_nodes()]
            shares = (cpu_ranks, replica.pages)
            if shares != last_sent and replica.started:
                kernels = await workers.set_shares(*shares)
                replica.started = replace(replica.started, kernels=kernels)
                last_sent = shares
            await replica.shares_changed.wait()
