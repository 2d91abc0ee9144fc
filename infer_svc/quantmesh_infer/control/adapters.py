"""Adds adapters to a running deployment, and removes them once their requests have finished."""

import asyncio
import contextlib
from collections.abc import Callable, Mapping

from quantmesh_infer.control.deployment import Adapter, Deployment
from quantmesh_infer.control.loading import Loading

_NOTICE_SECONDS = 1  # for every gateway to learn that an adapter has gone, and to report its last requests
_DRAIN_SECONDS = 600


async def bring(deployment: Deployment, adapter: Adapter, loading: Loading, own_node: str) -> None:
    """Has every replica hold an adapter, or none. It is not served yet."""
    node = next((node for replica in deployment.replicas for node in replica.nodes()), own_node)
    async with contextlib.AsyncExitStack() as held:
        await loading.load(deployment, [adapter], node, lambda _: None, held)  # a bad one never reaches a replica
        deployment.adapters.append(adapter)
        try:
            await _update(deployment)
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
