"""The loader, the controller and the gateway as Ray actors.

Each is named and detached, so it outlives whoever asked for it, and Ray restarts it when it dies. `services.py` finds
or starts them. An actor imports its service only when it starts, so that no process pays for the others' imports.
"""

import asyncio
import contextlib
import functools
import logging
import os
from collections.abc import Awaitable
from typing import Any, Generic, TypeVar

from quantmesh.mesh.gateways import GatewayAddresses, open_gateway
from quantmesh_infer.control import mesh_settings
from quantmesh_infer.control.ray import records, watchdog
from quantmesh_infer.control.ray.loaders import Loaders, StoreUsage
from quantmesh_infer.worker import process
from quantmesh_infer.worker.process import CrashReport, ProcessInfo
from quantmesh_protos import limits
from quantmesh_protos.errors import QuantmeshError
from quantmesh_protos.options import MeshOptions, StoreOptions
from quantmesh_protos.runtime import channels, guards, retry, tasks

Address = TypeVar("Address")

# These are the names of the actors. The controller also keeps a record of its port and options under its name.
CONTROLLER = "controller"
GATEWAY = "gateway"

# While the cluster has no gateway, the controller looks for one at this interval.
_GATEWAY_POLL_SECONDS = 5
_BIND_RETRY_SECONDS = 0.2


class _ServiceActor(Generic[Address]):
    """An actor that starts serving as soon as its process starts, and so also after a restart."""

    def __init__(self, starting: Awaitable[Address]) -> None:
        process.prepare()
        # This stack stays open until the process ends.
        self._resources = contextlib.AsyncExitStack()
        self._starting = asyncio.ensure_future(starting)
        self._starting.add_done_callback(_log_failure)

    async def address(self) -> Address | QuantmeshError:
        """Waits for the start. An error is returned, since Ray would wrap a raised one in a traceback."""
        try:
            return await asyncio.shield(self._starting)
        except QuantmeshError as error:
            return error

    async def ping(self) -> ProcessInfo:
        """Answers the watchdog. A service that has failed to start ends here, so that Ray starts another."""
        if self._starting.done() and self._starting.exception():
            os._exit(1)
        return process.current()

    async def read_crash_report(self, last_seen: ProcessInfo) -> CrashReport:
        """Finds out why a process on this node died."""
        return process.read_crash_report(last_seen)


class LoaderActor(_ServiceActor[str]):
    def __init__(self, mesh: MeshOptions, allow_remote_code: bool) -> None:
        super().__init__(self._start(mesh, allow_remote_code))

    async def _start(self, mesh: MeshOptions, allow_remote_code: bool) -> str:
        from quantmesh_loader.service import serve_loader

        # A node's own variable comes first, since the nodes of a cluster may keep their stores in different places.
        self._store = os.environ.get("QUANTMESH_STORE") or mesh.store
        self._prefix_cache_dir = mesh.prefix_cache_dir
        host = process.current().host
        serving = serve_loader(records.secret(), self._store, allow_remote_code, mesh.store_max_bytes, host)
        return await self._resources.enter_async_context(serving)

    async def store_usage(self) -> StoreUsage:
        from quantmesh_loader.entries.store import Store
        from quantmesh_protos.runtime.prefix_files import find_folders

        await self.address()
        entry_bytes = 0
        prefix_bytes = 0
        # If the store cannot be used, the next load says why.
        with contextlib.suppress(OSError, QuantmeshError):
            store = Store(self._store)
            entry_bytes = sum(part.used_bytes() for part in store.parts)
            prefix_bytes = sum(folder.used_bytes() for folder in find_folders(store.path, self._prefix_cache_dir))
        return StoreUsage(process.current(), entry_bytes, prefix_bytes)

    async def evict_from_memory(self, path: str) -> None:
        """Removes an entry, unless the store is on disk, where that would free no memory."""
        from quantmesh_loader.entries.store import Store

        store = Store(self._store)
        if store.is_in_memory:
            await asyncio.to_thread(store.prune, os.path.basename(path))

    async def list_statistics(self, digest: str) -> list[tuple[str, int]]:
        from quantmesh_loader.quant import statistics_cache

        return statistics_cache.list_pieces(digest)

    async def read_statistics(self, digest: str, name: str, offset: int) -> bytes:
        from quantmesh_loader.quant import statistics_cache

        return await asyncio.to_thread(statistics_cache.read_piece, digest, name, offset)

    async def write_statistics(self, digest: str, name: str, offset: int, data: bytes, is_last: bool) -> None:
        from quantmesh_loader.quant import statistics_cache

        await asyncio.to_thread(statistics_cache.write_piece, digest, name, offset, data, is_last)


class ControllerActor(_ServiceActor[str]):
    def __init__(self, mesh: MeshOptions, allow_remote_code: bool, is_on_cluster: bool) -> None:
        super().__init__(self._start(mesh, allow_remote_code, is_on_cluster))

    async def _start(self, mesh: MeshOptions, allow_remote_code: bool, is_on_cluster: bool) -> str:
        from quantmesh_infer.control.admin_service import AdminService
        from quantmesh_infer.control.controller import Controller
        from quantmesh_infer.control.controller_service import ControllerService
        from quantmesh_protos.v1 import admin_pb2, admin_pb2_grpc, controller_pb2, controller_pb2_grpc

        mesh_settings.record_controller(mesh, is_on_cluster)
        loaders = Loaders(LoaderActor, mesh, allow_remote_code)
        controller = Controller(loaders, mesh.only(StoreOptions), reserves_cpus=is_on_cluster)
        admin = AdminService(controller, mesh.model_root or "")
        services = {
            controller_pb2.DESCRIPTOR: functools.partial(
                controller_pb2_grpc.add_ControllerServicer_to_server, ControllerService(controller)
            ),
            admin_pb2.DESCRIPTOR: functools.partial(admin_pb2_grpc.add_AdminServicer_to_server, admin),
        }
        # A restarted controller binds the same port, because the gateways come back to it.
        port = records.get_json(CONTROLLER).get("port", 0)

        async def bind() -> str:
            serving = guards.serve_to_mesh(services, process.current().host, port, records.secret())
            return await self._resources.enter_async_context(serving)

        # An outgoing connection may hold that port for a moment.
        admin.address = await retry.until_success(bind, retry_on=QuantmeshError, delay=_BIND_RETRY_SECONDS)
        _, bound_port = channels.split_address(admin.address)
        options = mesh.model_dump(include=set(mesh_settings.CONTROLLER_OPTIONS))
        records.put_json(CONTROLLER, {"port": bound_port, "remote_code": allow_remote_code, **options})
        self._gateway_watchdog = tasks.supervise("watches the gateway", _watch_gateway)
        return admin.address


class GatewayActor(_ServiceActor[GatewayAddresses]):
    def __init__(self, mesh: MeshOptions, controller_address: str) -> None:
        self._mesh = mesh
        super().__init__(self._start(controller_address))

    async def _start(self, controller_address: str) -> GatewayAddresses:
        self._gateway = await open_gateway(self._resources, self._mesh)
        mesh_settings.record_gateway(self._mesh)
        self._gateway.router.follow(controller_address, records.secret())
        self._controller_watchdog = tasks.supervise("watches the controller", watch_controller)
        # If the gateway fails, the process ends, so that Ray starts another.
        self._failure = asyncio.create_task(self._gateway.watch())
        self._failure.add_done_callback(_log_failure)
        self._failure.add_done_callback(lambda _: os._exit(1))
        return GatewayAddresses.of(self._gateway)

    async def conflicting_options(self, given: MeshOptions) -> list[str]:
        """Names the options that a command was given, and for which this gateway runs with other values."""
        # A port of 0 matches any. Another is compared with the bound port, which this gateway may have picked freely.
        ports = {}
        for name, address in (("port", self._gateway.url), ("grpc_port", self._gateway.grpc_address)):
            _, bound_port = channels.split_address(address)
            ports[name] = bound_port if getattr(given, name) else 0
        running = self._mesh.model_copy(update=ports)
        return mesh_settings.conflicting(given, running, mesh_settings.GATEWAY_OPTIONS)

    async def drain(self) -> None:
        if not isinstance(await self.address(), QuantmeshError):
            await tasks.first_of(self._gateway.dispatcher.drain(), timeout=limits.STALL_SECONDS)

    async def until_answering(self, name: str) -> None:
        await self._gateway.router.until_answering(name)


async def watch_controller() -> None:
    """Has the controller replaced when it stops answering. Returns if it is gone for good."""
    await watchdog.watch_service(CONTROLLER)


async def _watch_gateway() -> None:
    await retry.repeat(lambda: watchdog.watch_service(GATEWAY, is_new=True), delay=_GATEWAY_POLL_SECONDS)


def _log_failure(task: asyncio.Future[Any]) -> None:
    if not task.cancelled() and task.exception():
        logging.error("The service has failed", exc_info=task.exception())
