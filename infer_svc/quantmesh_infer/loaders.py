"""The controller's side of the loaders: one on each node that holds a rank."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any

import grpc
import ray

from quantmesh_infer import cluster
from quantmesh_infer.actor import Place
from quantmesh_protos import channels, errors, keys
from quantmesh_protos.v1 import loader_pb2_grpc
from quantmesh_protos.v1.loader_pb2 import Loaded, LoadRequest, Progress

_PREFIX = "loader/"
_ATTEMPTS = 4
_STATUS_SECONDS = 1


class Loaders:
    """`kind(*arguments)` is the loader's actor, whose `locate` gives its place and its address."""

    def __init__(self, kind: type, *arguments: Any) -> None:
        self._kind, self._arguments = kind, arguments

    def on(self, node_id: str) -> Any:
        return cluster.service(self._kind, _PREFIX + node_id, node_id).remote(*self._arguments)

    async def load(
        self, node_id: str, request: LoadRequest, report: Callable[[Progress], None], held: contextlib.AsyncExitStack
    ) -> Loaded:
        """The entry cannot be evicted until `held` closes. If the loader dies, its successor is asked."""
        for attempt in range(1, _ATTEMPTS + 1):
            _, address = await self.on(node_id).locate.remote()
            channel = await held.enter_async_context(channels.open_async_channel(address))
            events = aiter(loader_pb2_grpc.LoaderStub(channel).Load(request, metadata=keys.bearing(cluster.secret())))
            try:
                while not (event := await anext(events)).HasField("loaded"):
                    report(event.progress)
                break
            except grpc.RpcError as error:
                if error.code() not in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.INTERNAL) or attempt == _ATTEMPTS:
                    raise errors.from_rpc(error) from None
                await asyncio.sleep(0.2)
        return event.loaded

    async def survey(self) -> list[tuple[Place, int]]:
        """The place of each that answers at once, and the bytes in its store."""
        actors = filter(None, map(cluster.find_actor, cluster.actor_names(_PREFIX)))
        found = []
        for asked in [actor.survey.remote() for actor in actors]:
            with contextlib.suppress(TimeoutError, ray.exceptions.RayError):
                async with asyncio.timeout(_STATUS_SECONDS):
                    found.append(await asked)
        return found
