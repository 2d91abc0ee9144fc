"""Keeps a warm spare beside each worker of a replica. It lives in that worker's bundle, so it need not be placed."""

import asyncio
import uuid
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from quantmesh_infer.control import cluster, ranks
from quantmesh_infer.control.watchdog import FROZEN_SECONDS
from quantmesh_infer.worker.actor import WorkerActor

_DELAY_SECONDS = 3  # so that a new process does not take a core from the requests that are resuming


class Spares:
    """The spares of one replica.

    `group` is the replica's placement group, and the actors' names begin with `prefix`.
    """

    def __init__(self, prefix: str, group: Any) -> None:
        self.names: list[str] = []
        self.warm = False  # they have all answered
        self._prefix, self._group = prefix, group

    def take(self) -> list[str]:
        """The names of actors to use as workers, which are started now if there are no spares."""
        self._add()
        taken, self.names, self.warm = self.names, [], False
        return taken

    async def keep(self, start_seconds: int) -> None:
        """Starts the spares, and replaces them if one dies or freezes. It does not return."""
        while True:
            await asyncio.sleep(_DELAY_SECONDS)
            self._add()
            try:
                actors = ranks.find(self.names)
                await ranks.ask_all(start_seconds, [actor.locate.remote() for actor in actors])
                self.warm = True
                await ranks.ping(actors, FROZEN_SECONDS)
            except ranks.RankLostError:
                for actor in filter(None, map(cluster.find_actor, self.names)):
                    ray.kill(actor)
                self.names, self.warm = [], False

    def _add(self) -> None:
        self.names = self.names or [f"{self._prefix}{uuid.uuid4().hex[:8]}" for _ in self._group.bundle_specs]
        for rank, name in enumerate(self.names):
            bundle = PlacementGroupSchedulingStrategy(self._group, rank)
            gpus = self._group.bundle_specs[rank].get("GPU", 0)
            # Ray halves one GPU between a worker and its spare, but not several: then the spare waits for its turn.
            cluster.detached(
                WorkerActor, name, scheduling_strategy=bundle, num_gpus=0.5 if gpus == 1 else gpus
            ).remote()
