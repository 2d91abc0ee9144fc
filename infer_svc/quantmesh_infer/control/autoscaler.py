"""Follows the gateways' demand: it wakes models, grows and shrinks them, and puts idle ones to sleep."""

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
_RELIEF_SECONDS = 2  # for memory to show what the last step has freed


class Autoscaler:
    """`resize` sets a deployment's count at once, and gives what waits until the surplus has drained."""

    def __init__(
        self,
        serving: Mapping[str, Deployment],
        resize: Callable[[Deployment, int], Awaitable[object]],
        loaders: Loaders,
    ) -> None:
        self._serving, self._resize, self._loaders = serving, resize, loaders
        self._reports: dict[object, Mapping[str, int]] = {}  # by gateway
        self.demand: collections.Counter[str] = collections.Counter()  # by model
        self._relieving: dict[str, asyncio.Task[None]] = {}  # by node
        self._task = tasks.supervise("scales the models", self._run)

    def report(self, gateway: object, outputs: Mapping[str, int]) -> None:
        self._follow()  # the demand so far has lasted until now
        self._reports = {key: each for key, each in (self._reports | {gateway: outputs}).items() if each}
        self.demand = sum(map(collections.Counter, self._reports.values()), collections.Counter())
        self._follow()

    async def free_an_entry(self, node_id: str, asking: Deployment) -> bool:
        """Puts a model on that node to sleep, once one is idle, so that its entry can go. False if none may sleep."""
        while awake := [each for each in self._awake_on(node_id) if each is not asking]:
            if await self._put_to_sleep(awake, "the store is full"):
                return True
            await asyncio.sleep(_TICK_SECONDS)
        return False

    async def free_a_gpu(self, asking: Deployment) -> bool:
        """Puts an idle model on a GPU to sleep, if there is one. False if no model that holds a GPU may ever sleep."""
        awake = [
            each
            for each in self._by_last_use()
            if each.options.device == "cuda"
            and each.options.may_sleep
            and each is not asking
            and any(replica.started for replica in each.replicas)
        ]
        await self._put_to_sleep(awake, f"{asking.options.name!r} needs its GPU")
        return bool(awake)

    def relieve(self, node_id: str) -> None:
        """Frees some of a node's memory: an idle model sleeps, or else a sleeping one loses its entry."""

        async def run() -> None:
            if not await self._put_to_sleep(self._awake_on(node_id), "memory is short"):
                asleep = [each for each in self._by_last_use() if each.is_asleep and node_id in each.entries]
                if asleep:
                    await self._loaders.evict_from_memory(node_id, asleep[0].entries.pop(node_id))
            await asyncio.sleep(_RELIEF_SECONDS)

        if node_id not in self._relieving or self._relieving[node_id].done():
            self._relieving[node_id] = tasks.supervise("frees memory", run)

    def _by_last_use(self) -> list[Deployment]:
        return sorted(self._serving.values(), key=lambda each: each.history.busy_at)

    def _awake_on(self, node_id: str) -> list[Deployment]:
        """Lists the models that run there and may sleep, the least recently used first."""
        return [
            each
            for each in self._by_last_use()
            if each.options.may_sleep
            and any(replica.started and node_id in replica.nodes() for replica in each.replicas)
        ]

    async def _put_to_sleep(self, awake: list[Deployment], reason: str) -> bool:
        for deployment in awake:
            if not self.demand[deployment.options.name] and not deployment.is_growing:
                logger.warning("%r is put to sleep, since %s", deployment.options.name, reason)
                await self._resize(deployment, 0)
                return True
        return False

    async def _run(self) -> None:
        while True:
            self._follow()
            await asyncio.sleep(_TICK_SECONDS)

    def _follow(self) -> None:
        for name, deployment in self._serving.items():
            options, replicas = deployment.options, len(deployment.replicas)
            if options.autoscales and not deployment.is_growing:
                bounds = scaling_policy.Bounds(*options.replica_range, options.max_num_seqs, options.idle_timeout)
                count, deployment.history = scaling_policy.decide(
                    bounds, deployment.history, replicas, self.demand[name], time.monotonic()
                )
                if count != replicas:
                    self._resize(deployment, count)
