"""Keeps warm processes ready to become workers, so that a restart or a wake does not wait for Python to start."""

import asyncio
import uuid
from collections.abc import Mapping, Sequence

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from quantmesh_infer.control.ray import cluster, ranks
from quantmesh_infer.control.ray.watchdog import FROZEN_SECONDS, START_SECONDS
from quantmesh_infer.worker.actor import WorkerActor
from quantmesh_infer.worker.process import Seat
from quantmesh_protos.runtime import tasks

PREFIX = "worker/"  # of the name of every worker and spare
_DELAY_SECONDS = 3  # so that a new process does not take a core from the requests that are resuming


class _Spare:
    """One actor, which is replaced if it dies or freezes."""

    def __init__(self, seat: Seat) -> None:
        self._seat = seat
        self.name = ""
        self.warm = False
        self._task = tasks.supervise("keeps a spare", self._keep)

    def take(self) -> str:
        self._task.cancel()
        return self.name or self._start()

    def close(self) -> None:
        self._task.cancel()
        kill([self.name])

    def _start(self) -> str:
        self.name = f"{PREFIX}{uuid.uuid4().hex[:12]}"
        node = NodeAffinitySchedulingStrategy(self._seat.node_id, soft=False)
        cluster.detached(WorkerActor, self.name, scheduling_strategy=node).remote()
        return self.name

    async def _keep(self) -> None:
        while True:
            await asyncio.sleep(_DELAY_SECONDS)
            try:
                actors = ranks.find([self._start()])
                await ranks.ask(0, START_SECONDS, actors[0].take_seat.remote(self._seat, self._seat.opens_card))
                self.warm = True
                await ranks.ping(actors, FROZEN_SECONDS)
            except ranks.RankLostError:
                kill([self.name])
                self.name, self.warm = "", False


class Pool:
    """The spares of each seat. Any model on a node's CPU can take one, and any model on a card one of that card's."""

    def __init__(self) -> None:
        self._by_seat: dict[Seat, list[_Spare]] = {}

    def want(self, counts: Mapping[Seat, int]) -> None:
        for seat in self._by_seat.keys() | counts.keys():
            spares = self._by_seat.pop(seat, [])
            count = counts.get(seat, 0)
            for surplus in spares[count:]:
                surplus.close()
            if count:
                self._by_seat[seat] = spares[:count] + [_Spare(seat) for _ in range(count - len(spares))]

    def take(self, seats: Sequence[Seat]) -> tuple[list[str], bool]:
        """Gives the name of an actor for each seat, starting any that lack, and whether all of them are warm."""
        taken = []
        for seat in seats:
            spares = self._by_seat.get(seat, [])
            spares.sort(key=lambda spare: (not spare.warm, not spare.name))
            taken.append(spares.pop(0) if spares else _Spare(seat))
        return [spare.take() for spare in taken], all(spare.warm for spare in taken)


def kill(names: list[str]) -> None:
    for actor in filter(None, map(cluster.find_actor, filter(None, names))):
        ray.kill(actor)
