"""Runs the gateway on its two public ports."""

import asyncio
import contextlib
import errno
import functools
import os
import socket
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

from grpc_health.v1 import health

from quantmesh_gateway.api import access
from quantmesh_gateway.api.admin_api import AdminProxy
from quantmesh_gateway.api.grpc_api import Inference, InferenceGuard
from quantmesh_gateway.api.http_server import serve_http
from quantmesh_gateway.api.rest_api import create_app
from quantmesh_gateway.routing.dispatch import Dispatcher
from quantmesh_gateway.routing.router import Router
from quantmesh_protos import limits
from quantmesh_protos.errors import InternalError, QuantmeshError
from quantmesh_protos.options import MeshOptions
from quantmesh_protos.runtime import channels, tasks
from quantmesh_protos.v1 import admin_pb2, admin_pb2_grpc, inference_pb2, inference_pb2_grpc


@dataclass(frozen=True)
class Gateway:
    """A gateway that is listening."""

    url: str
    grpc_address: str
    router: Router
    dispatcher: Dispatcher
    _http_task: asyncio.Task[None]

    async def watch(self) -> None:
        """Fails if the HTTP server stops by itself."""
        await asyncio.wait([self._http_task])
        raise InternalError(f"the HTTP server has stopped: {self._http_task.exception()!r}")


@contextlib.asynccontextmanager
async def serve_gateway(options: MeshOptions) -> AsyncIterator[Gateway]:
    """Opens both public ports. It serves no model until its router is told to follow a controller."""
    router = Router(options.api_key)
    dispatcher = Dispatcher(router, options.max_queue_length)
    tls = access.read_tls(options)
    async with contextlib.AsyncExitStack() as stack:
        listener = stack.enter_context(_listen(options.host, options.port, "--port"))
        grpc_address = await stack.enter_async_context(_serve_grpc(dispatcher, options, tls))
        app = create_app(dispatcher, options)
        http_task = await stack.enter_async_context(serve_http(app, listener, tls.http if tls else None))
        # The router closes before the ports do, so that every open request ends with an error that its client can read.
        stack.push_async_callback(router.close)
        scheme = "https" if tls else "http"
        http_address = channels.join_address(options.host, listener.getsockname()[1])
        yield Gateway(f"{scheme}://{http_address}", grpc_address, router, dispatcher, http_task)


@contextlib.asynccontextmanager
async def _serve_grpc(dispatcher: Dispatcher, options: MeshOptions, tls: access.Tls | None) -> AsyncIterator[str]:
    """Serves `Inference`, `Admin` and gRPC's health checks, and gives their address."""
    # gRPC would not say why it cannot bind a port, so the port is tried first.
    _listen(options.host, options.grpc_port, "--grpc-port").close()
    inference = Inference(dispatcher)
    admin = AdminProxy(dispatcher.router, options)
    services = {
        inference_pb2.DESCRIPTOR: functools.partial(inference_pb2_grpc.add_InferenceServicer_to_server, inference),
        admin_pb2.DESCRIPTOR: functools.partial(admin_pb2_grpc.add_AdminServicer_to_server, admin),
    }
    checks = health.aio.HealthServicer()
    async with channels.serve(
        services,
        options.host,
        options.grpc_port,
        InferenceGuard(dispatcher),
        tls=tls.grpc if tls else None,
        message_bytes=limits.BODY_BYTES,
        checks=checks,
    ) as address:
        _, admin.port = channels.split_address(address)
        reporting = tasks.supervise("reports health", lambda: _report_health(dispatcher.router, checks))
        try:
            yield address
        finally:
            reporting.cancel()


async def _report_health(router: Router, checks: Any) -> None:
    """Keeps gRPC's health checks in step with the router. The empty name stands for the whole server."""
    names = ["", *(service.full_name for service in inference_pb2.DESCRIPTOR.services_by_name.values())]
    reported = None

    def has_changed() -> bool:
        return router.healthy != reported

    while True:
        await router.until(has_changed)
        reported = router.healthy
        for name in names:
            await checks.set(name, "SERVING" if reported else "NOT_SERVING")


def _listen(host: str, port: int, flag: str) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=2048)
        # Connections inherit this timeout, so the kernel drops one whose client leaves the end of a reply unread.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, limits.STALL_SECONDS * 1000)
        return listener
    except (OSError, UnicodeError) as error:
        code = getattr(error, "errno", None) or 0
        if code == errno.EADDRINUSE:
            raise QuantmeshError(f"port {port} on {host} is in use; choose another with {flag}") from None
        reason = os.strerror(code) if code > 0 else "unknown host"
        raise QuantmeshError(f"cannot listen on {host}, port {port}: {reason}; check --host and {flag}") from None
