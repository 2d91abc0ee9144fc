"""The services as Ray actors. Each is named and detached, so it outlives whoever asked for it, and Ray restarts it."""

import asyncio
import contextlib
import functools
import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any

import ray

from quantmesh.mesh.admin import Endpoint
from quantmesh_infer.control import mesh_settings
from quantmesh_infer.control.ray import cluster, watchdog
from quantmesh_infer.worker import process
from quantmesh_infer.worker.process import Place, Remains, here
from quantmesh_protos.errors import QuantmeshError, UnavailableError
from quantmesh_protos.options import MeshOptions
from quantmesh_protos.runtime import channels, guards, tasks

_CONTROLLER, _GATEWAY = "controller", "gateway"
_GATEWAY_SECONDS = 5  # between looks for one, while the cluster has none


class _Service:
    """Starts serving as soon as the process does, also after a restart."""

    def __init__(self, *arguments: Any) -> None:
        process.prepare()
        self._held = contextlib.AsyncExitStack()  # until the process ends
        self._serving = asyncio.ensure_future(self._serve(*arguments))
        self._serving.add_done_callback(_log_failure)

    async def _serve(self, *arguments: Any) -> Any:
        raise NotImplementedError

    async def locate(self) -> tuple[Place, Any]:
        """Gives its place and its address. An error is returned: Ray would wrap a raised one in a traceback."""
        try:
            return here(), await asyncio.shield(self._serving)
        except QuantmeshError as error:
            return here(), error

    async def where(self) -> Place:
        """Answers its watchdog. A service that failed to start is of no use, and ends so that Ray starts another."""
        if self._serving.done() and self._serving.exception():
            os._exit(1)
        return here()

    async def examine(self, last_seen: Place) -> Remains:
        """What a dead process has left on this node."""
        return process.examine(last_seen)


def _log_failure(task: asyncio.Future[Any]) -> None:
    if not task.cancelled() and task.exception():
        logging.error("The service has failed", exc_info=task.exception())


class LoaderActor(_Service):
    async def _serve(self, *arguments: Any) -> str:
        from quantmesh_loader.service import serve_loader

        mesh, allow_remote_code = arguments
        self._store = os.environ.get("QUANTMESH_STORE") or mesh.store  # each node knows its own best
        serving = serve_loader(cluster.secret(), self._store, allow_remote_code, mesh.store_max_bytes, here().host)
        return await self._held.enter_async_context(serving)

    async def survey(self) -> tuple[Place, int]:
        from quantmesh_loader.entries.store import Store

        place, _ = await self.locate()
        with contextlib.suppress(OSError, QuantmeshError):  # a load says what is wrong with the store
            return place, Store(self._store).used_bytes()
        return place, 0

    async def evict_from_memory(self, path: str) -> None:
        from quantmesh_loader.entries.store import Store

        if (store := Store(self._store)).is_in_memory:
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


class ControllerActor(_Service):
    async def _serve(self, *arguments: Any) -> str:
        from quantmesh_infer.control.admin_service import AdminService
        from quantmesh_infer.control.controller import Controller
        from quantmesh_infer.control.controller_service import ControllerService
        from quantmesh_infer.control.ray.loaders import Loaders
        from quantmesh_protos.v1 import admin_pb2, admin_pb2_grpc, controller_pb2, controller_pb2_grpc

        mesh, allow_remote_code, reserves_cpus = arguments
        mesh_settings.record_controller(mesh, is_on_cluster=reserves_cpus)
        controller = Controller(Loaders(LoaderActor, mesh, allow_remote_code), reserves_cpus)
        admin = AdminService(controller, mesh.model_root or "")
        services = {
            controller_pb2.DESCRIPTOR: functools.partial(
                controller_pb2_grpc.add_ControllerServicer_to_server, ControllerService(controller)
            ),
            admin_pb2.DESCRIPTOR: functools.partial(admin_pb2_grpc.add_AdminServicer_to_server, admin),
        }
        port = cluster.get_json(_CONTROLLER).get("port", 0)  # gateways come back to the same one
        while not admin.address:
            try:
                serving = guards.serve_to_mesh(services, here().host, port, cluster.secret())
                admin.address = await self._held.enter_async_context(serving)
            except QuantmeshError:  # a connection has borrowed it
                await asyncio.sleep(0.2)
        port = int(admin.address.rpartition(":")[2])
        settled = mesh.model_dump(include=set(mesh_settings.CONTROLLER_OPTIONS))
        cluster.put_json(_CONTROLLER, {"port": port, "remote_code": allow_remote_code, **settled})
        self._watching = tasks.supervise("watches the gateway", _watch_gateway)
        return admin.address


class GatewayActor(_Service):
    async def _serve(self, *arguments: Any) -> tuple[str, str]:
        from quantmesh_gateway.api.server import serve_gateway
        from quantmesh_gateway.routing import access_log

        self._mesh, controller_address = arguments
        logging.basicConfig(format="%(asctime)s %(message)s")
        access_log.logger.setLevel(logging.INFO)
        self._gateway = await self._held.enter_async_context(serve_gateway(self._mesh))
        mesh_settings.record_gateway(self._mesh)
        self._gateway.router.follow(controller_address, cluster.secret())
        self._watching = tasks.supervise("watches the controller", watch_controller)
        self._failing = asyncio.create_task(self._gateway.watch())
        self._failing.add_done_callback(_log_failure)
        self._failing.add_done_callback(lambda _: os._exit(1))  # so that Ray starts another
        return self._gateway.url, self._gateway.grpc_address

    async def differences(self, mesh: MeshOptions) -> list[str]:
        """Names the options that `mesh` was given, and for which this gateway runs with other values."""
        # A port of 0 asks for any, and this gateway may have picked its ports in that way.
        bound = {"port": self._gateway.url, "grpc_port": self._gateway.grpc_address}
        running = dict(self._mesh)
        running |= {name: getattr(mesh, name) and channels.split_address(url)[1] for name, url in bound.items()}
        return _differences(mesh, running, mesh_settings.GATEWAY_OPTIONS)

    async def until_answering(self, name: str) -> None:
        await self._gateway.router.until_answering(name)


async def watch_controller() -> None:
    """Has the controller replaced when it stops answering. Returns if it is gone for good."""
    await watchdog.watch_service(_CONTROLLER)


async def _watch_gateway() -> None:
    while True:
        await watchdog.watch_service(_GATEWAY, is_new=True)
        await asyncio.sleep(_GATEWAY_SECONDS)


async def ensure_controller(
    mesh: MeshOptions, secret: str, allow_remote_code: bool, reserves_cpus: bool = True
) -> Endpoint:
    """Finds or starts the controller. It fails if a running one has other options than those that are given."""
    if cluster.find_actor(_CONTROLLER) is None:
        cluster.share_secret(secret)
    actor = cluster.service(ControllerActor, _CONTROLLER, _lasting_node()).remote(
        mesh, allow_remote_code, reserves_cpus
    )
    address: str = (await actor.locate.remote())[1]
    if allow_remote_code and not cluster.get_json(_CONTROLLER)["remote_code"]:
        raise QuantmeshError(
            "this cluster's controller was started without --trust-remote-code, and that cannot change"
        )
    differing = _differences(mesh, cluster.get_json(_CONTROLLER), mesh_settings.CONTROLLER_OPTIONS)
    if "store" in differing and mesh.store == os.environ.get("QUANTMESH_STORE"):
        differing.remove("store")  # That variable is each node's own, and every job inherits the head's.
    _refuse_differences(_CONTROLLER, differing)
    return Endpoint(address, cluster.secret(), is_controller=True)


async def find_controller() -> Endpoint:
    if (actor := cluster.find_actor(_CONTROLLER)) is None:
        raise UnavailableError("no mesh runs on this Ray cluster; start one with quantmesh deploy")
    return Endpoint((await actor.locate.remote())[1], cluster.secret(), is_controller=True)


async def ensure_gateway(mesh: MeshOptions, controller: Endpoint) -> tuple[Any, tuple[str, str]]:
    """Finds or starts the gateway, and gives its addresses too. It fails if a running one has other options."""
    actor = cluster.service(GatewayActor, _GATEWAY, _lasting_node()).remote(mesh, controller.address)
    if isinstance(result := (await actor.locate.remote())[1], QuantmeshError):
        ray.kill(actor)
        raise result
    _refuse_differences(_GATEWAY, await actor.differences.remote(mesh))
    return actor, result


def _differences(mesh: MeshOptions, running: Mapping[str, Any], names: Sequence[str]) -> list[str]:
    given = [name for name in names if name in mesh.model_fields_set and getattr(mesh, name) is not None]
    return [name for name in given if getattr(mesh, name) != running.get(name)]


def _refuse_differences(service: str, names: Sequence[str]) -> None:
    if flags := ", ".join(f"--{name.replace('_', '-')}" for name in names):
        raise QuantmeshError(
            f"this cluster's {service} was started without this {flags}, and that cannot change; "
            "leave it out, or restart the cluster"
        )


def _lasting_node() -> str:
    """Picks the node for a service: the head, since the cluster does not outlive that."""
    heads = [node["NodeID"] for node in ray.nodes() if node["Alive"] and "node:__internal_head__" in node["Resources"]]
    return str(heads[0] if heads else here().node_id)
