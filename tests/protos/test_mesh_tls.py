"""The links between a mesh's nodes. Loopback stands in for the network, with a relay that records what passes."""

import asyncio

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub

from quantmesh_protos.runtime import channels, guards, keys, mesh_tls

SECRET = "the mesh's secret"
PROMPT = "a private prompt"


@pytest.fixture
def between_nodes(monkeypatch):
    for module in (channels, guards):
        monkeypatch.setattr(module, "is_loopback", lambda host: False)


def call_through_relay(open_channel):
    """Gives the status of a call that carries a prompt and the secret, and the bytes that were on the wire."""
    recorded = bytearray()

    async def copy(reader, writer):
        try:
            while data := await reader.read(65536):
                recorded.extend(data)
                writer.write(data)
        finally:
            writer.close()

    async def run():
        async with guards.serve_to_mesh({}, "127.0.0.1", 0, SECRET) as address:

            async def relay(reader, writer):
                far_reader, far_writer = await asyncio.open_connection(*channels.split_address(address))
                await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer), return_exceptions=True)

            server = await asyncio.start_server(relay, "127.0.0.1", 0)
            async with server, open_channel(f"127.0.0.1:{server.sockets[0].getsockname()[1]}") as channel:
                request = HealthCheckRequest(service=PROMPT)
                return await HealthStub(channel).Check(request, metadata=keys.bearing(SECRET)).code()

    return asyncio.run(run()), bytes(recorded)


def test_between_nodes_neither_a_prompt_nor_the_secret_is_on_the_wire(between_nodes):
    status, wire = call_through_relay(lambda address: channels.open_mesh_channel(address, SECRET))
    assert status == grpc.StatusCode.NOT_FOUND  # The server has read the request, and knows no such service.
    assert PROMPT.encode() not in wire
    assert SECRET.encode() not in wire


def test_on_loopback_there_is_no_tls_and_the_relay_sees_the_prompt():
    status, wire = call_through_relay(lambda address: channels.open_mesh_channel(address, SECRET))
    assert (status, PROMPT.encode() in wire) == (grpc.StatusCode.NOT_FOUND, True)


def without_a_certificate(address):
    credentials = grpc.ssl_channel_credentials(mesh_tls._derive_identity(SECRET).authority)
    return grpc.aio.secure_channel(address, credentials, (*channels.CHANNEL_OPTIONS, *mesh_tls.CHANNEL_OPTIONS))


@pytest.mark.parametrize(
    "open_channel",
    [channels.open_async_channel, lambda address: channels.open_mesh_channel(address, "other"), without_a_certificate],
    ids=["plain", "of another mesh", "without a certificate"],
)
def test_between_nodes_a_stranger_gets_no_connection(between_nodes, open_channel):
    assert call_through_relay(open_channel)[0] == grpc.StatusCode.UNAVAILABLE
