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
    url: str
    grpc_address: str
    router: Router
    dispatcher: Dispatcher
    _http: asyncio.Task[None]

    async def watch(self) -> None:
        """Fails if the HTTP server stops by itself."""
        await asyncio.wait([self._http])
        raise InternalError(f"the HTTP server has stopped: {self._http.exception()!r}")


@contextlib.asynccontextmanager
async def serve_gateway(options: MeshOptions) -> AsyncIterator[Gateway]:
    """Opens both public ports. It serves no model until its router is told to follow a controller."""
    router, checks, tls = Router(), health.aio.HealthServicer(), access.read_tls(options)
    dispatcher = Dispatcher(router, options.max_queue_length)
    admin = AdminProxy(router, options)
    services = {
        inference_pb2.DESCRIPTOR: functools.partial(
            inference_pb2_grpc.add_InferenceServicer_to_server, Inference(dispatcher, options)
        ),
        admin_pb2.DESCRIPTOR: functools.partial(admin_pb2_grpc.add_AdminServicer_to_server, admin),
    }
    async with contextlib.AsyncExitStack() as stack:
        listener = stack.enter_context(_listen(options.host, options.port, "--port"))
        _listen(options.host, options.grpc_port, "--grpc-port").close()  # gRPC would not say why it cannot bind
        guard = InferenceGuard(dispatcher, options.api_key)
        settings: dict[str, Any] = {"tls": tls and tls.grpc, "message_bytes": limits.BODY_BYTES, "checks": checks}
        serving = channels.serve(services, options.host, options.grpc_port, guard, **settings)
        grpc_address = await stack.enter_async_context(serving)
        admin.port = channels.split_address(grpc_address)[1]
        stack.callback(tasks.supervise("reports health", lambda: _report_health(router, checks)).cancel)
        app = create_app(dispatcher, options)
        http = await stack.enter_async_context(serve_http(app, listener, tls.http if tls else None))
        # Last in, first out: hanging up on the workers ends every open request with an error that the client can read.
        stack.push_async_callback(router.close)
        address = channels.join_address(options.host, listener.getsockname()[1])
        yield Gateway(f"{'https' if tls else 'http'}://{address}", grpc_address, router, dispatcher, http)


async def _report_health(router: Router, checks: Any) -> None:
    while True:
        healthy = router.healthy
        for name in ("", *(service.full_name for service in inference_pb2.DESCRIPTOR.services_by_name.values())):
            await checks.set(name, "SERVING" if healthy else "NOT_SERVING")
        await router.until(lambda was=healthy: router.healthy != was)  # type: ignore[misc]


def _listen(host: str, port: int, flag: str) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=2048)
        # Connections inherit it, so the kernel drops one whose client leaves the end of a reply unread.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, limits.STALL_SECONDS * 1000)
        return listener
    except (OSError, UnicodeError) as error:
        code = getattr(error, "errno", None) or 0
        if code == errno.EADDRINUSE:
            raise QuantmeshError(f"port {port} on {host} is in use; choose another with {flag}") from None
        reason = os.strerror(code) if code > 0 else "unknown host"
        raise QuantmeshError(f"cannot listen on {host}, port {port}: {reason}; check --host and {flag}") from None
