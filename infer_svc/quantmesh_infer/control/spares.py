"""Keeps warm processes ready to become workers, so that a restart or a wake does not wait for Python to start."""

import asyncio
import uuid
from collections.abc import Mapping
from typing import Any, Protocol

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from quantmesh_infer.control import cluster, ranks
from quantmesh_infer.control.watchdog import FROZEN_SECONDS, START_SECONDS
from quantmesh_infer.worker.actor import WorkerActor
from quantmesh_protos import tasks

PREFIX = "worker/"  # of the name of every worker and spare
_DELAY_SECONDS = 3  # so that a new process does not take a core from the requests that are resuming


class Spares(Protocol):
    """Where one replica's workers come from."""

    def take(self) -> tuple[list[str], bool]:
        """Gives the name of an actor for each rank, starting any that lack, and whether all of them are warm."""

    def keep(self) -> None:
        """Tells it that the replica runs."""

    def close(self) -> None: ...


class _Spare:
    """One actor, which is replaced if it dies or freezes. `options` say where it runs."""

    def __init__(self, start_seconds: int, **options: Any) -> None:
        self._start_seconds, self._options = start_seconds, options
        self.name, self.warm = "", False
        self._task = tasks.supervise("keeps a spare", self._keep)

    def take(self) -> str:
        self._task.cancel()
        return self.name or self._start()

    def close(self) -> None:
        self._task.cancel()
        kill([self.name])

    def _start(self) -> str:
        self.name = f"{PREFIX}{uuid.uuid4().hex[:12]}"
        cluster.detached(WorkerActor, self.name, **self._options).remote()
        return self.name

    async def _keep(self) -> None:
        while True:
            await asyncio.sleep(_DELAY_SECONDS)
            try:
                actors = ranks.find([self._start()])
                await ranks.ask_all(self._start_seconds, [actor.locate.remote() for actor in actors])
                self.warm = True
                await ranks.ping(actors, FROZEN_SECONDS)
            except ranks.RankLostError:
                kill([self.name])
                self.name, self.warm = "", False


def _take_all(spares: list[_Spare]) -> tuple[list[str], bool]:
    return [spare.take() for spare in spares], all(spare.warm for spare in spares)


class NodePool:
    """The spares of each node, for any model on the CPU kernels."""

    def __init__(self) -> None:
        self._by_node: dict[str, list[_Spare]] = {}

    def want(self, counts: Mapping[str, int]) -> None:
        for node_id in self._by_node.keys() | counts.keys():
            spares, count = self._by_node.pop(node_id, []), counts.get(node_id, 0)
            for surplus in spares[count:]:
                surplus.close()
            if count:
                self._by_node[node_id] = spares[:count] + [self._make(node_id) for _ in range(count - len(spares))]

    def pop(self, node_id: str) -> _Spare:
        spares = self._by_node.get(node_id, [])
        spares.sort(key=lambda spare: (not spare.warm, not spare.name))
        return spares.pop(0) if spares else self._make(node_id)

    def _make(self, node_id: str) -> _Spare:
        return _Spare(START_SECONDS, scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft=False))


class NodeSpares:
    """Takes a replica's workers from the nodes of its placement group, which then only holds the reservation."""

    def __init__(self, pool: NodePool, group: Any) -> None:
        self._pool, self._group = pool, group

    def take(self) -> tuple[list[str], bool]:
        nodes = cluster.nodes_of(self._group)
        if len(nodes) < self._group.bundle_count:
            raise ranks.RankLostError(0, "was lost with its node")
        return _take_all(list(map(self._pool.pop, nodes)))

    def keep(self) -> None:
        """The controller fills the pool."""

    def close(self) -> None:
        """They are the nodes' own."""


class BundleSpares:
    """A spare in each bundle of a replica's placement group, where Ray gives it the bundle's GPUs."""

    def __init__(self, group: Any, start_seconds: int) -> None:
        self._group, self._start_seconds = group, start_seconds
        self._spares: list[_Spare] = []

    def take(self) -> tuple[list[str], bool]:
        self.keep()
        taken, self._spares = self._spares, []
        return _take_all(taken)

    def keep(self) -> None:
        for rank in range(len(self._spares), self._group.bundle_count):
            bundle = PlacementGroupSchedulingStrategy(self._group, rank)
            gpus = self._group.bundle_specs[rank].get("GPU", 0)
            # Ray halves one GPU between a worker and its spare, but not several: then the spare waits for its turn.
            self._spares.append(
                _Spare(self._start_seconds, scheduling_strategy=bundle, num_gpus=0.5 if gpus == 1 else gpus)
            )

    def close(self) -> None:
        while self._spares:
            self._spares.pop().close()


def kill(names: list[str]) -> None:
    for actor in filter(None, map(cluster.find_actor, filter(None, names))):
        ray.kill(actor)
