"""Keeps warm processes ready to become workers, so that a restart or a wake does not wait for Python to start."""

import asyncio
import uuid
from collections.abc import Mapping, Sequence

from quantmesh_infer.control.ray import cluster
from quantmesh_infer.control.ray.ranks import RankLostError
from quantmesh_infer.control.ray.watchdog import FROZEN_SECONDS
from quantmesh_infer.control.ray.worker_group import WorkerGroup
from quantmesh_infer.worker.actor import WorkerActor
from quantmesh_infer.worker.process import WorkerSlot
from quantmesh_protos.runtime import tasks

# The name of every worker and spare begins with this.
WORKER_PREFIX = "worker/"

# A new spare waits this long to start, so that it does not take a core from the requests that are resuming.
_START_DELAY_SECONDS = 3


class _Spare:
    """One idle worker actor, which is replaced if it dies or freezes."""

    def __init__(self, slot: WorkerSlot) -> None:
        self._slot = slot
        # The name is empty while there is no actor.
        self.name = ""
        self.is_warm = False
        self._task = tasks.supervise("keeps a spare", self._keep_alive)

    def take(self) -> str:
        """Hands the actor over by its name, and starts it first if need be."""
        self._task.cancel()
        if not self.name:
            self._start_actor()
        return self.name

    def close(self) -> None:
        self._task.cancel()
        self._kill_actor()

    def _start_actor(self) -> None:
        self.name = f"{WORKER_PREFIX}{uuid.uuid4().hex[:12]}"
        cluster.ensure_actor(WorkerActor, self.name, self._slot.node_id)

    def _kill_actor(self) -> None:
        if self.name:
            cluster.kill_actors([self.name])
        self.name = ""
        self.is_warm = False

    async def _keep_alive(self) -> None:
        while True:
            await asyncio.sleep(_START_DELAY_SECONDS)
            try:
                self._start_actor()
                worker = WorkerGroup([self.name])
                await worker.assign_slots([self._slot], open_cards=self._slot.opens_card)
                self.is_warm = True
                await worker.ping_forever(FROZEN_SECONDS)
            except RankLostError:
                self._kill_actor()


class SparePool:
    """The spares of each slot. Any model on a node's CPU can take that node's, and any model on a GPU that GPU's."""

    def __init__(self) -> None:
        self._spares: dict[WorkerSlot, list[_Spare]] = {}

    def resize(self, counts: Mapping[WorkerSlot, int]) -> None:
        """Keeps that many spares in each slot, and none in any other."""
        for slot in self._spares.keys() | counts.keys():
            spares = self._spares.pop(slot, [])
            count = counts.get(slot, 0)
            for surplus in spares[count:]:
                surplus.close()
            if count:
                self._spares[slot] = spares[:count] + [_Spare(slot) for _ in range(count - len(spares))]

    def take(self, slots: Sequence[WorkerSlot]) -> tuple[list[str], bool]:
        """Returns an actor's name for each slot, and whether all of them are warm. It starts any that are missing."""
        taken = []
        for slot in slots:
            spares = self._spares.get(slot, [])
            # A warm spare is best, and then one whose process is already starting.
            spares.sort(key=lambda spare: (not spare.is_warm, not spare.name))
            taken.append(spares.pop(0) if spares else _Spare(slot))
        return [spare.take() for spare in taken], all(spare.is_warm for spare in taken)
