"""The controller's side of the loaders: one on each node that holds a rank."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Collection
from typing import Any

import grpc
import ray

from quantmesh_infer.control.ray import cluster, watchdog
from quantmesh_infer.worker.process import Place, Remains
from quantmesh_protos import errors
from quantmesh_protos.runtime import channels, keys, tasks
from quantmesh_protos.v1 import loader_pb2_grpc
from quantmesh_protos.v1.loader_pb2 import Loaded, LoadRequest, Progress

logger = logging.getLogger(__name__)

_PREFIX = "loader/"
_ATTEMPTS = 4
_STATUS_SECONDS = 1
_SILENT_SECONDS = 20  # in a load, which reports every two


class Loaders:
    """Keeps a loader on each node that needs one.

    `kind(*arguments)` is the loader's actor, whose `locate` gives its place and its address.
    """

    def __init__(self, kind: type, *arguments: Any) -> None:
        self._kind, self._arguments = kind, arguments
        self._watched: dict[str, tuple[Any, asyncio.Task[None]]] = {}  # by node: the actor, and its watchdog
        for name in cluster.actor_names(_PREFIX):
            self.on(name.removeprefix(_PREFIX), is_new=False)

    def on(self, node_id: str, is_new: bool = True) -> Any:
        """The node's loader, which is started if there is none."""
        if node_id not in self._watched or self._watched[node_id][1].done():
            actor = cluster.service(self._kind, _PREFIX + node_id, node_id).remote(*self._arguments)
            watching = tasks.supervise("watches a loader", lambda: watchdog.watch_service(_PREFIX + node_id, is_new))
            self._watched[node_id] = actor, watching
        return self._watched[node_id][0]

    def keep_only(self, node_ids: Collection[str]) -> None:
        """Ends the loaders of other nodes, since any actor keeps an autoscaler from removing its node."""
        for node_id in self._watched.keys() - set(node_ids):
            actor, watching = self._watched.pop(node_id)
            watching.cancel()
            ray.kill(actor)

    async def load(
        self, node_id: str, request: LoadRequest, report: Callable[[Progress], None], held: contextlib.AsyncExitStack
    ) -> Loaded:
        """Loads a model on a node.

        The entry cannot be evicted until `held` closes. If the loader or its child is lost, it tries again.
        """
        for _ in range(_ATTEMPTS - 1):
            try:
                return await self._load_once(node_id, request, report, held)
            except errors.InternalError as error:
                logger.warning("A load failed, and is tried again: %s", error)
            except errors.UnavailableError:
                pass
            await asyncio.sleep(0.2)
        return await self._load_once(node_id, request, report, held)

    async def _load_once(
        self, node_id: str, request: LoadRequest, report: Callable[[Progress], None], held: contextlib.AsyncExitStack
    ) -> Loaded:
        _, address = await self.on(node_id).locate.remote()
        channel = await held.enter_async_context(channels.open_mesh_channel(address, cluster.secret()))
        call = loader_pb2_grpc.LoaderStub(channel).Load(request, metadata=keys.bearing(cluster.secret()))
        events = aiter(call)
        try:
            while not (event := await tasks.within(_SILENT_SECONDS, anext(events))).HasField("loaded"):
                if event.HasField("progress"):
                    report(event.progress)
        except grpc.RpcError as error:
            raise errors.from_rpc(error) from None
        except TimeoutError:
            call.cancel()
            raise errors.InternalError(f"the loader said nothing for {_SILENT_SECONDS} s") from None
        held.callback(call.cancel)
        return event.loaded

    async def bring_statistics(self, node_id: str, digest: str) -> None:
        """Copies calibration's statistics to a node from any that has them: another processor would gather others."""
        target = self.on(node_id)
        for source in (target, *(actor for actor, _ in self._watched.values())):
            with contextlib.suppress(TimeoutError, ray.exceptions.RayError):
                pieces = await tasks.within(watchdog.START_SECONDS, source.list_statistics.remote(digest))
                if pieces and source is target:
                    return
                for piece in pieces:
                    data = source.read_statistics.remote(digest, *piece)
                    await tasks.within(
                        watchdog.START_SECONDS,
                        target.write_statistics.remote(digest, *piece, data, piece == pieces[-1]),
                    )
                if pieces:
                    return

    async def evict_from_memory(self, node_id: str, path: str) -> None:
        if node_id in self._watched:
            with contextlib.suppress(TimeoutError, ray.exceptions.RayError):
                await tasks.within(watchdog.START_SECONDS, self._watched[node_id][0].evict_from_memory.remote(path))

    async def examine(self, place: Place) -> Remains:
        """What a worker has left on its node. Nothing, if that has gone too."""
        if place.node_id in self._watched:
            with contextlib.suppress(TimeoutError, ray.exceptions.RayError):
                remains: Remains = await tasks.within(
                    watchdog.START_SECONDS, self._watched[place.node_id][0].examine.remote(place)
                )
                return remains
        return Remains()

    async def survey(self) -> list[tuple[Place, int]]:
        """The place of each that answers at once, and the bytes in its store."""
        found = []
        for asked in [actor.survey.remote() for actor, _ in self._watched.values()]:
            with contextlib.suppress(TimeoutError, ray.exceptions.RayError):
                async with asyncio.timeout(_STATUS_SECONDS):
                    found.append(await asked)
        return found
