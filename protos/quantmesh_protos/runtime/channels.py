"""gRPC channels and servers, set up alike in every service."""

import contextlib
import os
from collections.abc import AsyncIterator, Callable, Mapping
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.descriptor import FileDescriptor
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from quantmesh_protos import limits
from quantmesh_protos.errors import QuantmeshError, invalid
from quantmesh_protos.runtime.local_users import is_loopback

# This maps each .proto file to the function that adds its services to a server.
Services = Mapping[FileDescriptor, Callable[[grpc.aio.Server], None]]

# A large vocabulary's tokenizer takes tens of megabytes; gRPC's default limit is 4 MiB.
_MESSAGE_BYTES = 256 << 20
# An error's message travels in metadata, where percent-encoding can triple its size. A client may drop metadata
# beyond 8 KiB, and would then report that in place of the error.
_DETAIL_BYTES = 2500
CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", _MESSAGE_BYTES),
    # A proxy that the environment names is meant for the outside world.
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    # A machine that vanishes closes no connection, so open streams are probed.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
)
SERVER_OPTIONS = (
    # With SO_REUSEPORT, a second server on a port would silently take half of the calls.
    ("grpc.so_reuseport", 0),
    ("grpc.http2.max_ping_strikes", 0),
    # By default, gRPC cancels calls at random once a thousand are waiting to be accepted.
    ("grpc.server.max_pending_requests", 16384),
    ("grpc.server.max_pending_requests_hard_limit", 32768),
)
_TLS_SCHEME = "https://"
_STATUSES = {status.value[0]: status for status in grpc.StatusCode}


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_address(address: str) -> tuple[str, int]:
    """Gives the host and the port of a gRPC address. Without a port, gRPC takes 443."""
    address = address.removeprefix(_TLS_SCHEME)
    host, _, port = address.rpartition(":")
    if not port.isdecimal():
        return address, 443
    return host.strip("[]"), int(port)


def open_channel(address: str, ca_file: str | None = None) -> grpc.Channel:
    """Opens a blocking channel.

    It uses TLS if the address begins with https://, or if there is a file of certificates to trust.
    """
    if tls := _credentials(address, ca_file):
        return grpc.secure_channel(address.removeprefix(_TLS_SCHEME), tls, CHANNEL_OPTIONS)
    return grpc.insecure_channel(address, CHANNEL_OPTIONS)


def open_async_channel(address: str, ca_file: str | None = None) -> grpc.aio.Channel:
    """Opens a channel for asyncio, by the same rules as `open_channel`."""
    if tls := _credentials(address, ca_file):
        return grpc.aio.secure_channel(address.removeprefix(_TLS_SCHEME), tls, CHANNEL_OPTIONS)
    return grpc.aio.insecure_channel(address, CHANNEL_OPTIONS)


def open_mesh_channel(address: str, secret: str) -> grpc.aio.Channel:
    """Opens a channel to a controller, a loader or a worker. Unless it stays on loopback, it has mutual TLS."""
    if is_loopback(split_address(address)[0]):
        return open_async_channel(address)
    from quantmesh_protos.runtime import mesh_tls  # A mesh on one machine starts sooner without this import.

    options = (*CHANNEL_OPTIONS, *mesh_tls.CHANNEL_OPTIONS)
    return grpc.aio.secure_channel(address, mesh_tls.channel_credentials(secret), options)


def _credentials(address: str, ca_file: str | None) -> grpc.ChannelCredentials | None:
    if ca_file is None:
        return grpc.ssl_channel_credentials() if address.startswith(_TLS_SCHEME) else None
    try:
        return grpc.ssl_channel_credentials(Path(os.path.expanduser(ca_file)).read_bytes())
    except OSError as error:
        raise invalid("ssl_ca_certs", f"{ca_file} cannot be read: {error.strerror}") from None


@contextlib.asynccontextmanager
async def report_errors(context: grpc.aio.ServicerContext[Any, Any]) -> AsyncIterator[None]:
    """Ends the call with the status of any `QuantmeshError` raised inside."""
    try:
        yield
    except QuantmeshError as error:
        details = str(error).encode(errors="replace")[:_DETAIL_BYTES].decode(errors="ignore")
        await context.abort(_STATUSES[error.grpc_code], details)


@contextlib.asynccontextmanager
async def serve(
    services: Services,
    host: str,
    port: int,
    guard: grpc.aio.ServerInterceptor | None,
    *,
    tls: grpc.ServerCredentials | None = None,
    message_bytes: int = _MESSAGE_BYTES,
    checks: Any = None,
) -> AsyncIterator[str]:
    """Serves the services with health checks and reflection, and yields the address that it listens on.

    `checks` is a health servicer that the caller keeps up to date.
    """
    options = (
        *SERVER_OPTIONS,
        ("grpc.max_receive_message_length", message_bytes),
        ("grpc.server_handshake_timeout_ms", limits.STALL_SECONDS * 1000),
    )
    server = grpc.aio.server(options=options, interceptors=[guard] if guard else None)
    checks = checks or health.aio.HealthServicer()
    names = [service.full_name for file in services for service in file.services_by_name.values()]
    for register in services.values():
        register(server)
    for name in names:
        await checks.set(name, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    reflection.enable_server_reflection((*names, health.SERVICE_NAME, reflection.SERVICE_NAME), server)
    address = join_address(host, port)
    try:
        port = server.add_secure_port(address, tls) if tls else server.add_insecure_port(address)
    except RuntimeError:
        raise QuantmeshError(f"cannot listen on {address}; choose another port") from None
    await server.start()
    try:
        yield join_address(host, port)
    finally:
        await server.stop(None)
