"""Adds adapters to a running deployment, and removes them once their requests have finished."""

import asyncio
import contextlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

from quantmesh_infer.control.deployment import Adapter, Deployment
from quantmesh_infer.control.loading import Loading
from quantmesh_protos.errors import QuantmeshError

_NOTICE_SECONDS = 1  # for every gateway to learn that an adapter has gone, and to report its last requests
_DRAIN_SECONDS = 600


def inherit(new: Deployment, old: Deployment | None, dropped: Collection[str]) -> list[Adapter]:
    """Lists the adapters of a new deployment: those of its options, and those of the one that it replaces."""
    adapters = {}
    for name, earlier in (old.served_adapters if old else {}).items():
        if name not in dropped:
            adapters[name] = replace(earlier.to_load_again(), is_served=True, problem=earlier.problem)
    for name, path in (new.options.lora_modules or {}).items():
        adapters[name] = Adapter(name, path, new.model_root, is_served=True)
    return list(adapters.values())


async def bring(deployment: Deployment, adapter: Adapter, loading: Loading, controller_node: str) -> None:
    """Has every replica hold an adapter, or none. It is not served yet."""
    node = deployment.some_node() or controller_node
    async with contextlib.AsyncExitStack() as held:
        await loading.load(deployment, [adapter], node, lambda _: None, held)  # a bad one never reaches a replica
        deployment.adapters.append(adapter)
        try:
            await _update(deployment)
            if adapter.problem:
                raise QuantmeshError(adapter.problem)
        except BaseException:
            deployment.adapters.remove(adapter)
            raise


async def drop(deployment: Deployment, adapter: Adapter, demand: Callable[[], Mapping[str, int]]) -> None:
    """Takes an adapter that is no longer served from the replicas."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_DRAIN_SECONDS):
            await asyncio.sleep(_NOTICE_SECONDS)
            while adapter.id in demand():
                await asyncio.sleep(0.1)
    deployment.adapters = [each for each in deployment.adapters if each is not adapter]
    await _update(deployment)


async def _update(deployment: Deployment) -> None:
    await asyncio.gather(*(replica.update_adapters() for replica in deployment.replicas))
