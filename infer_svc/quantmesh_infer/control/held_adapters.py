"""Keeps the workers of one replica holding exactly the adapters of their deployment."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Sequence

from quantmesh_infer.control.deployment import Deployment
from quantmesh_infer.control.ray.ranks import ask, find
from quantmesh_infer.worker.process import Place
from quantmesh_protos.errors import NotFoundError

_SET_SECONDS = 300  # The ranks take adapters between two steps, and on a GPU a step may have to compile.

# It makes the deployment's entries on a node, and holds them until the stack closes.
Load = Callable[[str, contextlib.AsyncExitStack], Awaitable[None]]


class HeldAdapters:
    def __init__(self, deployment: Deployment, load: Load) -> None:
        self._deployment = deployment
        self._load = load
        self._lock = asyncio.Lock()
        # The ids of those that the workers hold. It is None while that is not known, as after a controller's restart.
        self._ids: set[str] | None = set() if deployment.options.engine == "vllm" else None

    def note_new_workers(self) -> None:
        self._ids = set()

    @property
    def are_outdated(self) -> bool:
        """Whether the workers hold any others than the deployment's."""
        return self._ids != {adapter.id for adapter in self._deployment.usable_adapters}

    async def update(self, workers: Sequence[str], places: Sequence[Place], are_running: Callable[[], bool]) -> None:
        """Gives those workers the deployment's adapters. It stops once they have been replaced by others."""
        deployment = self._deployment
        nodes = [place.node_id for place in places]
        async with self._lock, contextlib.AsyncExitStack() as held:
            while are_running() and self.are_outdated:
                for node in set(nodes):
                    while not deployment.is_loaded_on(node):
                        await self._load(node, held)
                try:
                    paths = {each.id: [each.entries[node] for node in nodes] for each in deployment.usable_adapters}
                except KeyError:  # An adapter has come meanwhile.
                    continue
                self._ids = None
                error = await ask(0, _SET_SECONDS, find(workers)[0].set_adapters.remote(paths))
                if isinstance(error, NotFoundError):
                    for node in nodes:
                        deployment.forget_entries(node)
                elif error:
                    raise error
                elif are_running():
                    self._ids = set(paths)
