"""gRPC channels and servers, set up alike in every service."""

import contextlib
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any

import grpc
from google.protobuf.descriptor import FileDescriptor
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from quantmesh_protos.errors import QuantmeshError

# A large vocabulary's tokenizer takes tens of megabytes; gRPC's default limit is 4 MiB.
_MESSAGE_LIMIT = ("grpc.max_receive_message_length", 256 << 20)
# A proxy named in the environment is for the outside world.
_CHANNEL_OPTIONS = (
    _MESSAGE_LIMIT,
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    # A machine that vanishes closes no connection, so open streams are probed.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
)
# With SO_REUSEPORT, a second server on a port would silently take half of the calls.
_SERVER_OPTIONS = (_MESSAGE_LIMIT, ("grpc.so_reuseport", 0), ("grpc.http2.max_ping_strikes", 0))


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
    services: Mapping[FileDescriptor, Callable[[grpc.aio.Server], None]], host: str, port: int = 0
) -> AsyncIterator[str]:
    """Serve the services of some .proto files, each with its way to register, plus health checks and reflection."""
    server = grpc.aio.server(options=_SERVER_OPTIONS)
    checks = health.aio.HealthServicer()
    names = [service.full_name for file in services for service in file.services_by_name.values()]
    for register in services.values():
        register(server)
    for name in names:
        await checks.set(name, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    reflection.enable_server_reflection((*names, health.SERVICE_NAME, reflection.SERVICE_NAME), server)
    try:
        port = server.add_insecure_port(join_address(host, port))
    except RuntimeError:
        raise QuantmeshError(f"cannot listen on {join_address(host, port)}; choose another port") from None
    await server.start()
    try:
        yield join_address(host, port)
    finally:
        await server.stop(None)
