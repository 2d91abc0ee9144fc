"""Keeps the workers of one replica holding exactly the adapters of their deployment."""

import asyncio
import contextlib

from quantmesh_infer.control.deployment import Deployment
from quantmesh_infer.control.loading import EntryLoader, Report
from quantmesh_infer.control.parts import NodePart
from quantmesh_infer.control.ray.worker_group import WorkerGroup
from quantmesh_infer.control.replica import Replica
from quantmesh_protos.errors import NotFoundError

# The ranks take adapters between two steps, and on a GPU a step may have to compile.
_SET_ADAPTERS_SECONDS = 300


class HeldAdapters:
    def __init__(self, entry_loader: EntryLoader, deployment: Deployment, replica: Replica, report: Report) -> None:
        self._entry_loader = entry_loader
        self._deployment = deployment
        self._replica = replica
        self._report = report
        self._lock = asyncio.Lock()
        # The workers hold the adapters with these ids. It is None while that is not known, as after a controller's
        # restart. The vLLM engine never holds any.
        self._held_ids: set[str] | None = set() if deployment.options.engine == "vllm" else None

    def note_new_workers(self) -> None:
        self._held_ids = set()

    @property
    def are_outdated(self) -> bool:
        """Whether the workers hold other adapters than the deployment has."""
        return self._held_ids != {adapter.id for adapter in self._deployment.usable_adapters}

    async def update(self) -> None:
        """Gives the present workers the deployment's adapters. It stops if they are replaced by others meanwhile."""
        deployment = self._deployment
        workers = self._replica.workers
        parts = self._replica.parts()

        def are_workers_current() -> bool:
            return workers is self._replica.workers

        async with self._lock, contextlib.AsyncExitStack() as leases:
            while are_workers_current() and self.are_outdated:
                await self._load_entries(set(parts), leases)
                try:
                    paths = {
                        adapter.id: [adapter.entries[part.key] for part in parts]
                        for adapter in deployment.usable_adapters
                    }
                except KeyError:
                    # Another adapter was added during the loads.
                    continue
                self._held_ids = None
                try:
                    await WorkerGroup(workers).set_adapters(paths, _SET_ADAPTERS_SECONDS)
                except NotFoundError:
                    deployment.forget_entries(parts)
                    continue
                if are_workers_current():
                    self._held_ids = set(paths)

    async def _load_entries(self, parts: set[NodePart], leases: contextlib.AsyncExitStack) -> None:
        deployment = self._deployment
        for part in parts:
            while not deployment.is_loaded(part):
                await self._entry_loader.load_for_replica(deployment, self._replica, part, self._report, leases)
