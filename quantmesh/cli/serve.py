"""The commands that stay in the foreground until a signal ends them: `serve`, `gateway` and `loader`."""

import asyncio
import contextlib
import json
import logging
import os
import shlex
import signal
import sys
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING

from quantmesh.mesh import admin, discovery
from quantmesh_infer.control.ray.embedded import embedded_ray
from quantmesh_protos.errors import QuantmeshError, UnavailableError
from quantmesh_protos.mesh_digests import digest_options
from quantmesh_protos.options import DeployOptions, MeshOptions
from quantmesh_protos.runtime import keys, tasks
from quantmesh_protos.runtime.local_users import is_loopback

if TYPE_CHECKING:
    from quantmesh_gateway.api.server import Gateway
    from quantmesh_gateway.text.model_text import Task

_DRAIN_SECONDS = 60
_EXAMPLES: dict["Task", tuple[str, dict[str, object]]] = {
    "generate": ("chat/completions", {"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 64}),
    "embed": ("embeddings", {"input": "Hello!"}),
    "score": ("rerank", {"query": "What is a llama?", "documents": ["Paris is in France.", "Llamas are camelids."]}),
}

_Watch = Callable[[], Awaitable[None]]  # fails if something stops that the command cannot do without


class _Services(contextlib.AsyncExitStack):
    """What a command has started."""

    def __init__(self) -> None:
        super().__init__()
        self.gateway: Gateway | None = None
        self.failure: asyncio.Future[None] = asyncio.Future()

    def depend_on(self, watch: _Watch) -> None:
        """Keeps a watch running. The command ends with the error of the first watch that fails."""

        async def run() -> None:
            try:
                await watch()
            except Exception as error:
                if not self.failure.done():
                    self.failure.set_exception(error)

        self.callback(asyncio.create_task(run()).cancel)


async def serve(models: Sequence[DeployOptions], mesh: MeshOptions, written: MeshOptions | None = None) -> None:
    """Runs a mesh. A model that does not load is left out, unless all of them fail.

    `written` has the options of the mesh file, which `apply` compares later versions of that file with.
    """

    async def start(stack: _Services) -> None:
        gateway_stack, secret = contextlib.AsyncExitStack(), keys.mesh_secret()
        starting = asyncio.create_task(_start_controller(stack, models, mesh, secret))
        try:
            await asyncio.sleep(0)  # Ray starts while the gateway is imported
            gateway = await _open_gateway(gateway_stack, mesh)
            controller = await starting
        finally:
            starting.cancel()
            await asyncio.gather(starting, return_exceptions=True)
            stack.push_async_exit(gateway_stack)  # it closes first, while its workers can still be hung up on
        stack.depend_on(gateway.watch)
        _record_settings(mesh, written or MeshOptions())
        gateway.router.expect({model.name for model in models})
        gateway.router.follow(controller.address or "", controller.key or "")
        async with admin.connect(controller) as mesh_admin:
            names = await _deploy_all(mesh_admin, gateway, models)
            status = await mesh_admin.status()
        gateway.router.expect(set())
        for served in status.models:
            if served.name in names:
                context = gateway.router.find(served.name).route.max_model_len
                print(f"Serving {served.name}, with a context of {context:,} tokens")
                for replica in served.replicas:
                    print(f"  Replica:     pid {', '.join(str(rank.pid) for rank in replica.ranks)}, {replica.kernels}")
        print_addresses(
            gateway.url, gateway.grpc_address, names[0], mesh, (await gateway.router.open(names[0])).text.task
        )
        stack.gateway = gateway

    await _until_signalled(start)


def _record_settings(mesh: MeshOptions, written: MeshOptions) -> None:
    from quantmesh_infer.control import mesh_settings  # It imports Ray, whose settings have to be made first.

    mesh_settings.record_gateway(mesh, is_in_serve=True)
    mesh_settings.record_mesh_file(digest_options(written, written.model_fields_set))


async def _open_gateway(stack: contextlib.AsyncExitStack, mesh: MeshOptions) -> "Gateway":
    from quantmesh_gateway.api.server import serve_gateway
    from quantmesh_gateway.routing import access_log

    access_log.logger.setLevel(logging.INFO)
    return await stack.enter_async_context(serve_gateway(mesh))


async def _deploy_all(mesh_admin: admin.MeshAdmin, gateway: "Gateway", models: Sequence[DeployOptions]) -> list[str]:
    """Gives the names of those that answer."""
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
            print(f"Warning: {model.name} is left out: {error}", file=sys.stderr)
            if is_deployed:  # Only its tokenizer is at fault, which the gateway found out.
                await mesh_admin.undeploy(model.name, cause=str(error))
    return names


async def _start_controller(
    stack: _Services, models: Sequence[DeployOptions], mesh: MeshOptions, secret: str
) -> admin.Endpoint:
    allow_remote_code = any(model.trust_remote_code for model in models)
    if mesh.ray_address:
        await stack.enter_async_context(discovery.ray_cluster(mesh.ray_address))
    else:
        if mesh.store:
            os.environ["QUANTMESH_STORE"] = os.path.abspath(os.path.expanduser(mesh.store))
        stack.depend_on(await stack.enter_async_context(embedded_ray()))
    from quantmesh.mesh import actors  # after Ray's settings are made

    controller = await actors.ensure_controller(mesh, secret, allow_remote_code, reserves_cpus=bool(mesh.ray_address))

    async def watch_controller() -> None:
        await actors.watch_controller()
        raise UnavailableError("the controller is gone, and Ray cannot restart it; start the mesh again")

    stack.depend_on(watch_controller)

    async def undeploy() -> None:
        if stack.failure.done():
            return
        async with admin.connect(controller) as mesh_admin:
            for model in models:
                with contextlib.suppress(QuantmeshError):  # it never started, or is already gone
                    await mesh_admin.undeploy(model.name)

    if mesh.ray_address:
        stack.push_async_callback(undeploy)
    return controller


async def gateway(mesh: MeshOptions, endpoint: admin.Endpoint) -> None:
    async def start(stack: _Services) -> None:
        async with discovery.find_mesh(endpoint, mesh.ray_address) as (mesh_admin, secret):
            controller = (await mesh_admin.status()).controller_address
        secret = secret or keys.mesh_secret()
        async with admin.connect(admin.Endpoint(controller, secret, is_controller=True)) as mesh_admin:
            await mesh_admin.status()  # a wrong secret shows now
        opened = await _open_gateway(stack, mesh)
        stack.depend_on(opened.watch)
        opened.router.follow(controller, secret)
        print_addresses(opened.url, opened.grpc_address, None, mesh)
        stack.gateway = opened

    await _until_signalled(start)


async def loader(mesh: MeshOptions, allow_remote_code: bool) -> None:
    from quantmesh_loader.service import serve_loader

    async def start(stack: _Services) -> None:
        serving = serve_loader(
            keys.mesh_secret(), mesh.store, allow_remote_code, mesh.store_max_bytes, mesh.host, mesh.grpc_port
        )
        print(f"Loader: {await stack.enter_async_context(serving)}", flush=True)

    await _until_signalled(start)


def print_addresses(
    url: str, grpc_address: str, name: str | None, mesh: MeshOptions, task: "Task" = "generate"
) -> None:
    if not mesh.api_key and not is_loopback(mesh.host):
        print(f"Warning: whoever reaches {mesh.host} can use the API; guard it with --api-key", file=sys.stderr)
    print(f"  Chat page:   {url}/\n  OpenAI API:  {url}/v1\n  gRPC:        {grpc_address}")
    route, fields = _EXAMPLES[task]
    example = [f"{url}/v1/{route}", "-H", "Content-Type: application/json", "-d", json.dumps({"model": name, **fields})]
    key = ' -H "Authorization: Bearer $QUANTMESH_API_KEY"' if mesh.api_key else ""
    print(f"Try it:\n  curl {shlex.join(example if name else [f'{url}/v1/models'])}{key}", flush=True)


async def _until_signalled(start: Callable[[_Services], Awaitable[None]]) -> None:
    """Runs the services until a signal comes.

    A first SIGTERM lets open requests finish. Any other signal stops at once.
    """
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # respect nohup
            asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)

    async with _Services() as stack:
        signalled = asyncio.ensure_future(signals.get())

        async def run() -> None:
            await start(stack)
            await asyncio.Future()

        await tasks.first_of(run(), asyncio.shield(stack.failure), asyncio.shield(signalled))
        if signalled.result() == signal.SIGTERM and stack.gateway:
            await tasks.first_of(stack.gateway.dispatcher.drain(), signals.get(), timeout=_DRAIN_SECONDS)
