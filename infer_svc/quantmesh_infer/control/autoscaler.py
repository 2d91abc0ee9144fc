"""Follows the gateways' demand: it wakes models, grows and shrinks them, and puts idle ones to sleep.

Gateways stream their demand to the controller: at once when an idle model is asked for, and otherwise twice a second.
`scaling_policy.py` turns that into a count of replicas. An idle model also sleeps early if its GPU, its memory or its
room in the store is needed. It keeps its entry while there is room, so a wake needs no loader.
"""

import asyncio
import collections
import logging
import time
from collections.abc import Awaitable, Callable, Mapping

from quantmesh_infer.control import scaling_policy
from quantmesh_infer.control.deployment import Deployment
from quantmesh_infer.control.ray.loaders import Loaders
from quantmesh_protos.runtime import tasks

logger = logging.getLogger(__name__)

_TICK_SECONDS = 0.5

# After freeing memory on a node, the autoscaler waits this long for the measurements to show it.
_MEMORY_SETTLE_SECONDS = 2


class Autoscaler:
    """`resize` sets a deployment's count at once. Its result is done when the surplus replicas have drained."""

    def __init__(
        self,
        serving: Mapping[str, Deployment],
        resize: Callable[[Deployment, int], Awaitable[object]],
        loaders: Loaders,
    ) -> None:
        self._serving = serving
        self._resize = resize
        self._loaders = loaders
        # This counts the outputs that are running or waiting at all gateways, by model name and by adapter id.
        self.demand: collections.Counter[str] = collections.Counter()
        self._demand_by_gateway: dict[object, Mapping[str, int]] = {}
        self._freeing_by_node: dict[str, asyncio.Task[None]] = {}
        self._task = tasks.supervise("scales the models", self._run)

    def report(self, gateway: object, outputs: Mapping[str, int]) -> None:
        # The policy must first see that the old demand has lasted until now.
        self._apply_policy()
        if outputs:
            self._demand_by_gateway[gateway] = outputs
        else:
            self._demand_by_gateway.pop(gateway, None)
        self.demand = sum(map(collections.Counter, self._demand_by_gateway.values()), collections.Counter())
        self._apply_policy()

    async def free_an_entry(self, node_id: str, asking: Deployment) -> bool:
        """Waits until a model on that node is idle, and puts it to sleep, so that its entry can be evicted.

        Returns False if no model there may sleep.
        """
        while candidates := [deployment for deployment in self._awake_on(node_id) if deployment is not asking]:
            if await self._put_one_to_sleep(candidates, "the store is full"):
                return True
            await asyncio.sleep(_TICK_SECONDS)
        return False

    async def free_a_gpu(self, asking: Deployment) -> bool:
        """Puts an idle model on a GPU to sleep, if there is one. Returns False if no model on a GPU may ever sleep."""
        candidates = [deployment for deployment in self._awake() if deployment.uses_gpu and deployment is not asking]
        await self._put_one_to_sleep(candidates, f"{asking.options.name!r} needs its GPU")
        return bool(candidates)

    def free_memory(self, node_id: str) -> None:
        """Frees some of a node's memory: an idle model sleeps, or else a sleeping one loses its entry."""
        if node_id not in self._freeing_by_node or self._freeing_by_node[node_id].done():
            self._freeing_by_node[node_id] = tasks.supervise("frees memory", lambda: self._free_memory(node_id))

    async def _free_memory(self, node_id: str) -> None:
        if not await self._put_one_to_sleep(self._awake_on(node_id), "memory is short"):
            for deployment in self._least_recently_used_first():
                if deployment.is_asleep and (keys := deployment.stored_keys(node_id)):
                    await self._loaders.evict_from_memory(node_id, deployment.entries.pop(keys[0]))
                    break
        await asyncio.sleep(_MEMORY_SETTLE_SECONDS)

    def _least_recently_used_first(self) -> list[Deployment]:
        return sorted(self._serving.values(), key=lambda deployment: deployment.history.busy_at)

    def _awake(self) -> list[Deployment]:
        """Lists the models that are running and may sleep, the least recently used first."""
        return [
            deployment
            for deployment in self._least_recently_used_first()
            if deployment.options.may_sleep and any(replica.started for replica in deployment.replicas)
        ]

    def _awake_on(self, node_id: str) -> list[Deployment]:
        return [
            deployment
            for deployment in self._awake()
            if any(replica.started and node_id in replica.nodes() for replica in deployment.replicas)
        ]

    async def _put_one_to_sleep(self, candidates: list[Deployment], reason: str) -> bool:
        """Puts the first idle candidate to sleep, and tells whether there was one."""
        for deployment in candidates:
            if not self.demand[deployment.options.name] and not deployment.is_growing:
                logger.warning("%r is put to sleep, since %s", deployment.options.name, reason)
                await self._resize(deployment, 0)
                return True
        return False

    async def _run(self) -> None:
        while True:
            self._apply_policy()
            await asyncio.sleep(_TICK_SECONDS)

    def _apply_policy(self) -> None:
        for name, deployment in self._serving.items():
            options = deployment.options
            if not options.autoscales or deployment.is_growing:
                continue
            bounds = scaling_policy.Bounds(*options.replica_range, options.max_num_seqs, options.idle_timeout)
            current = len(deployment.replicas)
            wanted, deployment.history = scaling_policy.decide(
                bounds, deployment.history, current, self.demand[name], time.monotonic()
            )
            if wanted != current:
                logger.info("%r %s", name, _describe_change(current, wanted, self.demand[name], options.idle_timeout))
                self._resize(deployment, wanted)


def _describe_change(current: int, wanted: int, demand: int, idle_timeout: float) -> str:
    if not wanted:
        return f"goes to sleep, since it has had no request for {idle_timeout:g} s"
    if not current:
        return "wakes, since a request has come"
    if wanted > current:
        return f"grows to {wanted} replicas, since {demand} outputs are running or waiting"
    return f"shrinks to {wanted}, since that would have been enough for {idle_timeout:g} s"
