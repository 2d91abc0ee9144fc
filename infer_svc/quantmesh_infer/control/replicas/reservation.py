"""Waits for a replica's CPUs and GPUs, and decides when to give up on them."""

import contextlib
import math
import time

from quantmesh_infer.control.deployment import Deployment
from quantmesh_infer.control.loading import Report
from quantmesh_infer.control.ray import placement
from quantmesh_infer.control.ray.placement import Placement
from quantmesh_infer.control.ray.ranks import RankLostError
from quantmesh_infer.control.replica import Replica
from quantmesh_infer.control.replicas.context import ControllerContext
from quantmesh_infer.worker.process import WorkerSlot
from quantmesh_protos.errors import QuantmeshError, UnavailableError
from quantmesh_protos.v1.admin_pb2 import DeployEvent

_CPU_WAIT_SECONDS = 2

# The first wait for a GPU is short, so that an idle model is soon asked to give one up.
_FIRST_GPU_WAIT_SECONDS = 0.1

# Ray needs about this long to notice that a GPU has been given up.
_FREED_GPU_WAIT_SECONDS = 1.5


class UnusableGpuError(QuantmeshError):
    """A replica's GPU has failed its check, or none has room. With `--device auto`, the CPU is tried next."""


class Reservation:
    def __init__(self, context: ControllerContext, deployment: Deployment, replica: Replica, report: Report) -> None:
        self._context = context
        self._deployment = deployment
        self._replica = replica
        self._report = report

    async def open(self) -> None:
        """Asks Ray for the resources, or finds those that an earlier controller has reserved."""
        group = self._reserve()
        if self._replica.started and self._replica.uses_gpu:
            with contextlib.suppress(RankLostError):
                self.remember_gpu_slots(await group.slots())
                self._context.publish()

    def remember_gpu_slots(self, slots: list[WorkerSlot]) -> None:
        """Notes where the workers run, so that spares can open those GPUs ahead of need."""
        self._replica.gpu_slots = slots
        self._deployment.last_gpu_slots = slots

    async def wait_for_slots(self) -> list[WorkerSlot]:
        """Waits until the replica is placed.

        Without a caller, it waits for as long as it takes. A caller gets an error after `placement_timeout`, or at once
        if the replica lacks a GPU that nothing would ever free.
        """
        replica = self._replica
        group = replica.placement
        assert group
        began = time.monotonic()
        has_caller = replica.has_caller
        timeout = self._deployment.options.placement_timeout if has_caller else math.inf
        interval = _FIRST_GPU_WAIT_SECONDS if replica.uses_gpu else _CPU_WAIT_SECONDS
        is_worth_waiting = True
        has_announced_wait = False
        while not await group.wait(min(interval, timeout)):
            demand = group.describe_demand()
            if not has_caller:
                replica.problem = f"it waits to be placed: {demand}"
            if replica.uses_gpu and group.lacks_room:
                if has_caller and not is_worth_waiting:
                    raise UnusableGpuError(
                        f"no GPU has room for a replica: {demand}; "
                        "give this model or another a lower --gpu-memory-utilization, or undeploy one"
                    )
                is_worth_waiting = await self._context.make_gpu_room(self._deployment)
                interval = _FREED_GPU_WAIT_SECONDS
                if is_worth_waiting and not has_announced_wait:
                    has_announced_wait = True
                    self._report(DeployEvent(notice=f"A replica waits for a GPU: {demand}"))
            if is_worth_waiting and time.monotonic() - began > timeout:
                raise UnavailableError(
                    f"a replica could not be placed in {timeout:g} s: {demand}; "
                    "add nodes, or ask for fewer replicas, ranks or threads"
                )
        return await group.slots()

    async def shrink_gpu_share(self, needed: float, slots: list[WorkerSlot]) -> list[WorkerSlot]:
        """Reserves only the share that a model without a KV cache needs, so that an embedding model blocks no GPU.

        `needed` is 0 for other models. Returns the slots that the replica has afterwards, which may be other ones.
        """
        deployment = self._deployment
        if needed:
            share = min(deployment.options.gpu_memory_utilization, math.ceil(needed * 100) / 100)
            deployment.options = deployment.options.model_copy(update={"gpu_memory_utilization": share})
        assert self._replica.placement
        if placement.gpus_per_worker(deployment.options) >= self._replica.placement.gpus_per_worker:
            return slots
        placement.release(self._replica.name)
        self._reserve()
        return await self.wait_for_slots()

    def _reserve(self) -> Placement:
        self._replica.placement = Placement(self._replica.name, self._deployment.options, self._context.reserves_cpus)
        return self._replica.placement
