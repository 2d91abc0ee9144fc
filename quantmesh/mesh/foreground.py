"""Starts the services that last only as long as the command that runs them: `serve`, `gateway` or `loader`."""

import asyncio
import contextlib
import logging
import os
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from quantmesh.mesh import admin, discovery
from quantmesh.mesh.gateways import open_gateway
from quantmesh_infer.control import api_key_changes, mesh_settings
from quantmesh_infer.control.ray.embedded import embedded_ray
from quantmesh_protos.api_keys import labels_by_digest
from quantmesh_protos.errors import QuantmeshError, UnavailableError
from quantmesh_protos.mesh_digests import digest_options
from quantmesh_protos.options import DeployOptions, MeshOptions
from quantmesh_protos.runtime import keys, tasks
from quantmesh_protos.v1.admin_pb2 import StatusResponse

if TYPE_CHECKING:
    from quantmesh_gateway.api.server import Gateway

logger = logging.getLogger(__name__)

# This gives the command's own models, which may change while it runs.
WantedModels = Callable[[], Sequence[DeployOptions]]


class ServiceStack(contextlib.AsyncExitStack):
    """Holds what a command has started, and stops it all in reverse order."""

    def __init__(self) -> None:
        super().__init__()
        # This fails when something stops that the command cannot do without.
        self.failure: asyncio.Future[None] = asyncio.Future()

    def depend_on(self, watch: Callable[[], Awaitable[None]]) -> None:
        """Keeps `watch` running. The first one to raise an error sets `failure`."""

        async def run() -> None:
            try:
                await watch()
            except Exception as error:
                if not self.failure.done():
                    self.failure.set_exception(error)

        self.callback(asyncio.create_task(run()).cancel)

    def run_in_background(self, job: str, run: Callable[[], Awaitable[None]]) -> None:
        """Keeps a task running that the command could do without. If it fails, it starts again."""
        self.callback(tasks.supervise(job, run).cancel)


@dataclass(frozen=True)
class RunningMesh:
    gateway: "Gateway"
    admin: admin.MeshAdmin
    # These models have started, and answer requests.
    model_names: list[str]
    status: StatusResponse


async def start_mesh(stack: ServiceStack, wanted: WantedModels, mesh: MeshOptions, written: MeshOptions) -> RunningMesh:
    """Starts a controller, a gateway in this process, and the models.

    A model that does not load is left out, unless all of them fail. `written` has the options of the mesh file, which
    `apply` compares later versions of that file with.
    """
    models = wanted()
    controller, gateway = await _start_controller_and_gateway(stack, wanted, mesh)
    stack.depend_on(gateway.watch)
    _record_settings(mesh, written)
    gateway.router.expect({model.name for model in models})
    gateway.router.follow(controller.address or "", controller.key or "")
    mesh_admin = await stack.enter_async_context(admin.connect(controller))
    model_names = await _deploy_all(mesh_admin, gateway, models)
    status = await mesh_admin.status()
    gateway.router.expect(set())
    return RunningMesh(gateway, mesh_admin, model_names, status)


async def start_gateway(stack: ServiceStack, mesh: MeshOptions, endpoint: admin.Endpoint) -> "Gateway":
    """Opens a further gateway for a mesh that is already running."""
    async with discovery.find_mesh(endpoint, mesh.ray_address) as (mesh_admin, secret):
        controller_address = (await mesh_admin.status()).controller_address
    secret = secret or keys.mesh_secret()
    # One call to the controller shows a wrong secret before any port opens.
    async with admin.connect(admin.Endpoint(controller_address, secret, is_controller=True)) as mesh_admin:
        await mesh_admin.status()
    gateway = await open_gateway(stack, mesh)
    stack.depend_on(gateway.watch)
    gateway.router.follow(controller_address, secret)
    return gateway


async def start_loader(stack: ServiceStack, mesh: MeshOptions, allow_remote_code: bool) -> str:
    """Starts a loader without Ray, and returns its address."""
    from quantmesh_loader.service import serve_loader

    secret = keys.mesh_secret()
    serving = serve_loader(secret, mesh.store, allow_remote_code, mesh.store_max_bytes, mesh.host, mesh.grpc_port)
    return await stack.enter_async_context(serving)


async def _start_controller_and_gateway(
    stack: ServiceStack, wanted: WantedModels, mesh: MeshOptions
) -> tuple[admin.Endpoint, "Gateway"]:
    gateway_stack = contextlib.AsyncExitStack()
    starting_controller = asyncio.create_task(_start_controller(stack, wanted, mesh, keys.mesh_secret()))
    try:
        # Yielding once lets that task launch Ray, whose processes then start while the gateway is imported.
        await asyncio.sleep(0)
        gateway = await open_gateway(gateway_stack, mesh)
        return await starting_controller, gateway
    finally:
        starting_controller.cancel()
        await asyncio.gather(starting_controller, return_exceptions=True)
        # The gateway goes on top of the stack, so that it closes its streams while the workers are still there.
        stack.push_async_exit(gateway_stack)


async def _start_controller(
    stack: ServiceStack, wanted: WantedModels, mesh: MeshOptions, secret: str
) -> admin.Endpoint:
    if mesh.ray_address:
        await stack.enter_async_context(discovery.ray_cluster(mesh.ray_address))
    else:
        if mesh.store_path:
            os.environ["QUANTMESH_STORE"] = mesh.store_path
        watch_ray = await stack.enter_async_context(embedded_ray())
        stack.depend_on(watch_ray)
    # These import Ray, whose settings have only now been made.
    from quantmesh.mesh import actors, services

    allow_remote_code = any(model.trust_remote_code for model in wanted())
    controller = await services.ensure_controller(mesh, secret, allow_remote_code, is_on_cluster=bool(mesh.ray_address))

    async def watch_controller() -> None:
        await actors.watch_controller()
        raise UnavailableError("the controller is gone, and Ray cannot restart it; start the mesh again")

    stack.depend_on(watch_controller)
    if mesh.ray_address:
        stack.push_async_callback(_undeploy_all, stack, controller, wanted)
    return controller


def _record_settings(mesh: MeshOptions, written: MeshOptions) -> None:
    api_key_changes.start_with(labels_by_digest(mesh.api_key))
    mesh_settings.record_gateway(mesh, is_in_serve=True)
    mesh_settings.record_mesh_file(digest_options(written, written.model_fields_set))


async def _deploy_all(mesh_admin: admin.MeshAdmin, gateway: "Gateway", models: Sequence[DeployOptions]) -> list[str]:
    """Deploys the models in turn, and returns the names of those that answer."""
    names: list[str] = []
    for model in models:
        is_deployed = False
        try:
            await mesh_admin.deploy(model)
            is_deployed = True
            await gateway.router.until_answering(model.name)
            names.append(model.name)
        except QuantmeshError as error:
            if model is models[-1] and not names:
                raise
            logger.warning("Warning: %s is left out: %s", model.name, error)
            if is_deployed:
                # The workers run, but the gateway has found that the tokenizer does not work.
                await mesh_admin.undeploy(model.name, cause=str(error))
    return names


async def _undeploy_all(stack: ServiceStack, controller: admin.Endpoint, wanted: WantedModels) -> None:
    """Removes the command's models from a cluster, which outlives the command. After a failure, they stay."""
    if stack.failure.done():
        return
    async with admin.connect(controller) as mesh_admin:
        for model in wanted():
            # The model may never have started, or may already be gone.
            with contextlib.suppress(QuantmeshError):
                await mesh_admin.undeploy(model.name)
