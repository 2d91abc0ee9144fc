"""Runs the gateway on its two public ports."""

import asyncio
import contextlib
import errno
import functools
import os
import socket
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass

import uvicorn

from quantmesh_gateway.admin_api import Admin
from quantmesh_gateway.dispatch import Dispatcher
from quantmesh_gateway.grpc_api import Inference
from quantmesh_gateway.rest_api import create_app
from quantmesh_gateway.router import Router
from quantmesh_protos import channels
from quantmesh_protos.errors import QuantmeshError
from quantmesh_protos.options import MeshOptions
from quantmesh_protos.v1 import admin_pb2, admin_pb2_grpc, inference_pb2, inference_pb2_grpc


@dataclass(frozen=True)
class Gateway:
    url: str
    grpc_address: str
    router: Router
    dispatcher: Dispatcher


class _HttpServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # signals belong to whoever runs the gateway


@contextlib.asynccontextmanager
async def serve_gateway(options: MeshOptions) -> AsyncIterator[Gateway]:
    """It serves no model until its router is told to follow a controller."""
    router = Router()
    dispatcher = Dispatcher(router)
    services = {
        inference_pb2.DESCRIPTOR: functools.partial(
            inference_pb2_grpc.add_InferenceServicer_to_server, Inference(dispatcher)
        ),
        admin_pb2.DESCRIPTOR: functools.partial(admin_pb2_grpc.add_AdminServicer_to_server, Admin(router)),
    }
    async with contextlib.AsyncExitStack() as stack:
        listener = stack.enter_context(_listen(options.host, options.port, "--port"))
        _listen(options.host, options.grpc_port, "--grpc-port").close()  # gRPC would not say why it cannot bind
        grpc_address = await stack.enter_async_context(channels.serve(services, options.host, options.grpc_port))
        await stack.enter_async_context(_serve_http(dispatcher, listener))
        # Last in, first out: hanging up on the workers ends every open request with an error that the client can read.
        stack.push_async_callback(router.close)
        yield Gateway(
            f"http://{channels.join_address(options.host, listener.getsockname()[1])}", grpc_address, router, dispatcher
        )


@contextlib.asynccontextmanager
async def _serve_http(dispatcher: Dispatcher, listener: socket.socket) -> AsyncIterator[None]:
    config = uvicorn.Config(
        create_app(dispatcher), lifespan="off", log_config=None, access_log=False, timeout_graceful_shutdown=2
    )
    server = _HttpServer(config)
    serving = asyncio.create_task(server.serve([listener]))
    try:
        yield
    finally:
        server.should_exit = True
        await serving


def _listen(host: str, port: int, flag: str) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        code = getattr(error, "errno", None) or 0
        if code == errno.EADDRINUSE:
            raise QuantmeshError(f"port {port} on {host} is in use; choose another with {flag}") from None
        reason = os.strerror(code) if code > 0 else "unknown host"
        raise QuantmeshError(f"cannot listen on {host}, port {port}: {reason}; check --host and {flag}") from None
