"""Adds LoRA adapters to running deployments, and removes them.

An adapter gets its name only once every replica holds it. It loses its name first, and stays on the workers until no
gateway reports a request for it.
"""

import asyncio
import contextlib
import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

from quantmesh_infer.control.deployment import Adapter, Deployment
from quantmesh_infer.control.loading import EntryLoader, ignore
from quantmesh_infer.control.parts import NodePart
from quantmesh_infer.control.registry import ModelRegistry
from quantmesh_infer.control.replicas.manager import ReplicaManager
from quantmesh_protos.errors import NotFoundError, QuantmeshError
from quantmesh_protos.runtime import retry, tasks

# Within this time, every gateway learns that an adapter has gone, and reports its last requests.
_NOTICE_SECONDS = 1
_DRAIN_SECONDS = 600
_DRAIN_POLL_SECONDS = 0.1

# Requests for a failed adapter cause no more than one load in this time.
_RETRY_SECONDS = 2


def initial_adapters(new: Deployment, replaced: Deployment | None, dropped: Collection[str]) -> list[Adapter]:
    """Lists the adapters of a new deployment: those of the one that it replaces, and those in its options."""
    adapters = {}
    inherited = replaced.served_adapters if replaced else {}
    for name, adapter in inherited.items():
        if name not in dropped:
            adapters[name] = replace(adapter.unloaded_copy(), is_served=True, problem=adapter.problem)
    for name, path in (new.options.lora_modules or {}).items():
        adapters[name] = Adapter(name, path, new.model_root, is_served=True)
    return list(adapters.values())


class AdapterManager:
    def __init__(
        self,
        models: ModelRegistry,
        replicas: ReplicaManager,
        entry_loader: EntryLoader,
        controller_node: str,
        demand: Callable[[], Mapping[str, int]],
        publish: Callable[[], None],
    ) -> None:
        self._models = models
        self._replicas = replicas
        self._entry_loader = entry_loader
        self._controller_node = controller_node
        self._demand = demand
        self._publish = publish
        self._retry: asyncio.Task[None] | None = None
        # The event loop holds its tasks only weakly, so this keeps them alive.
        self._removals: set[asyncio.Task[None]] = set()

    async def load(self, model: str, adapter: Adapter, take_name: bool = False) -> None:
        async with self._models.lock(model):
            await self._load(self._models.find(model), adapter, take_name)

    async def unload(self, name: str) -> None:
        """Returns once no worker holds the adapter."""
        serving = self._models.serving
        model = next((model for model, deployment in serving.items() if name in deployment.served_adapters), None)
        if model is None:
            raise self._not_loaded(name)
        # Without the lock, a deploy over that model could bring the adapter back.
        async with self._models.lock(model):
            deployment = serving.get(model)
            if not deployment or name not in deployment.served_adapters:
                raise self._not_loaded(name)
            removal = self._stop_serving(deployment, deployment.served_adapters[name])
            self._publish()
        await asyncio.shield(removal)

    def take_names(self, taker: Deployment, names: Collection[str]) -> None:
        """Takes names away from failed deploys and from other models' aliases and adapters. The caller publishes."""
        for name in names:
            self._models.failures.forget(name)
            for deployment in self._models.serving.values():
                if deployment is not taker and name in deployment.served_adapters:
                    self._stop_serving(deployment, deployment.served_adapters[name])
                if deployment is not taker and name in deployment.options.aliases:
                    deployment.drop_alias(name)

    def retry_failed(self, requested_ids: Collection[str]) -> None:
        """Loads a failed adapter again when a request asks for it, in case its files are back."""
        # Only one adapter at a time is tried.
        if self._retry and not self._retry.done():
            return
        for deployment in self._models.serving.values():
            for adapter in deployment.served_adapters.values():
                if adapter.problem and adapter.id in requested_ids:
                    load_again = functools.partial(self._load_again, deployment, adapter)
                    self._retry = tasks.supervise(f"tries the adapter {adapter.name!r} again", load_again)
                    return

    async def _load_again(self, deployment: Deployment, failed: Adapter) -> None:
        model = deployment.options.name
        async with self._models.lock(model):
            if failed.is_served and self._models.serving.get(model) is deployment:
                with contextlib.suppress(QuantmeshError):
                    await self._load(deployment, failed.unloaded_copy())
        await asyncio.sleep(_RETRY_SECONDS)

    async def _load(self, deployment: Deployment, adapter: Adapter, take_name: bool = False) -> None:
        self._models.check_names(deployment.options.name, [*deployment.options.aliases, adapter.name], take_name)
        await self._add_to_replicas(deployment, adapter)
        replaced = deployment.served_adapters.get(adapter.name)
        adapter.is_served = True
        if replaced:
            self._stop_serving(deployment, replaced)
        self.take_names(deployment, [adapter.name])
        self._publish()

    async def _add_to_replicas(self, deployment: Deployment, adapter: Adapter) -> None:
        part = deployment.any_part() or NodePart(self._controller_node)
        async with contextlib.AsyncExitStack() as leases:
            # One node loads it first, so that a bad adapter never reaches a replica.
            await self._entry_loader.load(deployment, [adapter], part, ignore, leases)
            deployment.adapters.append(adapter)
            try:
                await self._replicas.update_adapters(deployment)
                if adapter.problem:
                    raise QuantmeshError(adapter.problem)
            except BaseException:
                deployment.adapters.remove(adapter)
                raise

    def _stop_serving(self, deployment: Deployment, adapter: Adapter) -> asyncio.Task[None]:
        """Takes an adapter's name from it, which the caller publishes. The task ends once no worker holds it."""
        adapter.is_served = False
        remove = functools.partial(self._remove_from_replicas, deployment, adapter)
        removal = tasks.supervise(f"removes the adapter {adapter.name!r}", remove)
        self._removals.add(removal)
        removal.add_done_callback(self._removals.discard)
        return removal

    async def _remove_from_replicas(self, deployment: Deployment, adapter: Adapter) -> None:
        await asyncio.sleep(_NOTICE_SECONDS)
        await retry.wait_until(
            lambda: adapter.id not in self._demand(), delay=_DRAIN_POLL_SECONDS, timeout=_DRAIN_SECONDS
        )
        deployment.adapters = [other for other in deployment.adapters if other is not adapter]
        await self._replicas.update_adapters(deployment)

    def _not_loaded(self, name: str) -> NotFoundError:
        loaded = [adapter for deployment in self._models.serving.values() for adapter in deployment.served_adapters]
        return NotFoundError(f"the adapter {name!r:.200} is not loaded; these are: {', '.join(loaded) or 'none'}")
