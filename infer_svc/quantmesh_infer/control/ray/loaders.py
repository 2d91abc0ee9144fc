"""The controller's side of the loaders. There is one on each node that holds a rank."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import grpc
import ray

from quantmesh_infer.control.ray import cluster, records
from quantmesh_infer.control.ray.watchdog import START_SECONDS, watch_service
from quantmesh_infer.control.waiting import within
from quantmesh_infer.worker.process import CrashReport, ProcessInfo
from quantmesh_protos import errors
from quantmesh_protos.runtime import channels, keys, retry, tasks
from quantmesh_protos.v1 import loader_pb2_grpc
from quantmesh_protos.v1.loader_pb2 import Loaded, LoadRequest, Progress

logger = logging.getLogger(__name__)

_NAME_PREFIX = "loader/"
_LOAD_ATTEMPTS = 4
_RETRY_SECONDS = 0.2
_STATUS_SECONDS = 1

# A load reports every two seconds, so a loader that is silent for this long is lost.
_SILENCE_SECONDS = 20

# A call to a loader that has died or frozen raises one of these.
_LOST = (TimeoutError, ray.exceptions.RayError)


@dataclass(frozen=True)
class StoreUsage:
    """What a node's loader reports of its store."""

    loader: ProcessInfo
    entry_bytes: int
    prefix_bytes: int


@dataclass(frozen=True)
class _Loader:
    actor: Any
    watchdog: asyncio.Task[None]


class Loaders:
    """Keeps a loader on each node that needs one.

    A loader's actor is `actor_class(*args)`. The caller passes it in, since this package does not import the loader.
    """

    def __init__(self, actor_class: type, *args: Any) -> None:
        self._actor_class = actor_class
        self._args = args
        self._by_node: dict[str, _Loader] = {}
        # An earlier controller may have left loaders running.
        for name in cluster.actor_names(_NAME_PREFIX):
            self.ensure_on(name.removeprefix(_NAME_PREFIX), is_new=False)

    def ensure_on(self, node_id: str, is_new: bool = True) -> Any:
        """Returns the node's loader, which is started if there is none."""
        if node_id not in self._by_node or self._by_node[node_id].watchdog.done():
            name = _NAME_PREFIX + node_id
            actor = cluster.ensure_actor(self._actor_class, name, node_id, *self._args, restarts=True)
            watchdog = tasks.supervise("watches a loader", lambda: watch_service(name, is_new))
            self._by_node[node_id] = _Loader(actor, watchdog)
        return self._by_node[node_id].actor

    def keep_only(self, node_ids: Collection[str]) -> None:
        """Ends the loaders of other nodes, since any actor keeps an autoscaler from removing its node."""
        for node_id in self._by_node.keys() - set(node_ids):
            loader = self._by_node.pop(node_id)
            loader.watchdog.cancel()
            ray.kill(loader.actor)

    async def load(
        self, node_id: str, request: LoadRequest, report: Callable[[Progress], None], leases: contextlib.AsyncExitStack
    ) -> Loaded:
        """Loads a model on a node, and tries again if the loader or its child process is lost.

        The entry cannot be evicted until `leases` closes.
        """
        return await retry.until_success(
            lambda: self._load_once(node_id, request, report, leases),
            retry_on=(errors.InternalError, errors.UnavailableError),
            delay=_RETRY_SECONDS,
            attempts=_LOAD_ATTEMPTS,
            on_retry=_log_retry,
        )

    async def _load_once(
        self, node_id: str, request: LoadRequest, report: Callable[[Progress], None], leases: contextlib.AsyncExitStack
    ) -> Loaded:
        address = await self.ensure_on(node_id).address.remote()
        secret = records.secret()
        channel = await leases.enter_async_context(channels.open_mesh_channel(address, secret))
        call = loader_pb2_grpc.LoaderStub(channel).Load(request, metadata=keys.bearing(secret))
        events = aiter(call)
        try:
            while True:
                event = await within(_SILENCE_SECONDS, anext(events))
                if event.HasField("loaded"):
                    # The loader holds the entry for as long as the call stays open.
                    leases.callback(call.cancel)
                    return event.loaded
                if event.HasField("progress"):
                    report(event.progress)
        except grpc.RpcError as error:
            raise errors.from_rpc(error) from None
        except TimeoutError:
            call.cancel()
            raise errors.InternalError(f"the loader said nothing for {_SILENCE_SECONDS} s") from None

    async def copy_statistics(self, node_id: str, digest: str) -> None:
        """Copies calibration statistics to a node from any that has them. Another processor would gather other ones."""
        target = self.ensure_on(node_id)
        for source in (target, *(loader.actor for loader in self._by_node.values())):
            with contextlib.suppress(*_LOST):
                pieces = await within(START_SECONDS, source.list_statistics.remote(digest))
                if pieces:
                    if source is not target:
                        await _copy_pieces(source, target, digest, pieces)
                    return

    async def evict_from_memory(self, node_id: str, path: str) -> None:
        if loader := self._by_node.get(node_id):
            with contextlib.suppress(*_LOST):
                await within(START_SECONDS, loader.actor.evict_from_memory.remote(path))

    async def read_crash_report(self, process: ProcessInfo) -> CrashReport:
        """Asks the loader on a dead worker's node why that died. The report is empty if the node has gone too."""
        crash = CrashReport()
        if loader := self._by_node.get(process.node_id):
            with contextlib.suppress(*_LOST):
                crash = await within(START_SECONDS, loader.actor.read_crash_report.remote(process))
        return crash

    async def store_usage(self) -> list[StoreUsage]:
        """Returns the report of each loader that answers at once."""
        calls = [loader.actor.store_usage.remote() for loader in self._by_node.values()]
        answers = []
        for call in calls:
            with contextlib.suppress(*_LOST):
                async with asyncio.timeout(_STATUS_SECONDS):
                    answers.append(await call)
        return answers


def _log_retry(error: Exception, delay: float) -> None:
    # An unavailable loader is restarting, which its watchdog logs.
    if isinstance(error, errors.InternalError):
        logger.warning("A load failed, and is tried again: %s", error)


async def _copy_pieces(source: Any, target: Any, digest: str, pieces: list[tuple[str, int]]) -> None:
    for piece in pieces:
        # The target gets a reference to the data, so that the data does not pass through the controller.
        data = source.read_statistics.remote(digest, *piece)
        is_last = piece == pieces[-1]
        await within(START_SECONDS, target.write_statistics.remote(digest, *piece, data, is_last))
