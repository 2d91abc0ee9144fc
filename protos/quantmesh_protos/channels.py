"""gRPC channels and servers, set up alike in every service."""

import contextlib
from collections.abc import AsyncIterator, Callable
from typing import Any

import grpc
from google.protobuf.descriptor import ServiceDescriptor
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from quantmesh_protos.errors import QuantmeshError

# A large vocabulary's tokenizer takes tens of megabytes; gRPC's default limit is 4 MiB.
_MESSAGE_LIMIT = ("grpc.max_receive_message_length", 256 << 20)
# A proxy named in the environment is for the outside world.
_CHANNEL_OPTIONS = (_MESSAGE_LIMIT, ("grpc.enable_http_proxy", 0), ("grpc.max_reconnect_backoff_ms", 1000))
# With SO_REUSEPORT, a second server on a port would silently take half of the calls.
_SERVER_OPTIONS = (_MESSAGE_LIMIT, ("grpc.so_reuseport", 0))


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def open_channel(address: str) -> grpc.Channel:
    return grpc.insecure_channel(address, _CHANNEL_OPTIONS)


def open_async_channel(address: str) -> grpc.aio.Channel:
    return grpc.aio.insecure_channel(address, _CHANNEL_OPTIONS)


@contextlib.asynccontextmanager
async def report_errors(context: grpc.aio.ServicerContext[Any, Any]) -> AsyncIterator[None]:
    """End the call with the status of any `QuantmeshError` raised inside."""
    try:
        yield
    except QuantmeshError as error:
        await context.abort(error.grpc_status, str(error))


@contextlib.asynccontextmanager
async def serve(
    service: ServiceDescriptor, register: Callable[[grpc.aio.Server], None], host: str = "127.0.0.1", port: int = 0
) -> AsyncIterator[str]:
    """Serve one service, with health checks and reflection. Gives its address."""
    server = grpc.aio.server(options=_SERVER_OPTIONS)
    register(server)
    checks = health.aio.HealthServicer()
    await checks.set(service.full_name, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    reflection.enable_server_reflection((service.full_name, health.SERVICE_NAME, reflection.SERVICE_NAME), server)
    try:
        port = server.add_insecure_port(join_address(host, port))
    except RuntimeError:
        raise QuantmeshError(f"cannot listen on {join_address(host, port)}; choose another port") from None
    await server.start()
    try:
        yield join_address(host, port)
    finally:
        await server.stop(None)
