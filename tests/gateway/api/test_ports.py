"""A gateway without a mesh, on real sockets."""

import asyncio

import httpx
import pytest

from quantmesh_gateway.api.server import serve_gateway
from quantmesh_protos import limits
from quantmesh_protos.options import MeshOptions

WHOLE = b"GET /v1/models HTTP/1.1\r\nHost: localhost\r\n\r\n"


def with_gateway(use, **options):
    async def run():
        async with asyncio.timeout(30), serve_gateway(MeshOptions(port=0, grpc_port=0, **options)) as gateway:
            return await use(gateway)

    return asyncio.run(run())


@pytest.mark.parametrize(
    ("port", "parts"), [("url", []), ("url", [WHOLE[:30]]), ("url", [WHOLE, WHOLE[:30]]), ("grpc_address", [])]
)
def test_a_connection_that_never_finishes_a_header_is_dropped(monkeypatch, port, parts):
    monkeypatch.setattr(limits, "STALL_SECONDS", 1)

    async def stall(gateway):
        reader, writer = await asyncio.open_connection("127.0.0.1", getattr(gateway, port).rpartition(":")[2])
        for part in parts:
            writer.write(part)
            await asyncio.sleep(0.2)
        received = await reader.read()  # to its end
        writer.close()
        return received

    assert with_gateway(stall).count(b"200 OK") == parts.count(WHOLE)


@pytest.mark.parametrize(
    ("options", "status"),
    [
        ({"allowed_origins": "https://other.example"}, 403),
        ({"allowed_origins": "https://site.example"}, 200),
        ({"allowed_origins": "*"}, 200),
        ({"api_key": "k"}, 200),
    ],
)
def test_a_listed_site_or_a_key_lets_a_proxys_name_in(options, status):
    async def ask(gateway):
        headers = {"Host": "site.example", "Origin": "https://site.example", "Authorization": "Bearer k"}
        async with httpx.AsyncClient(headers=headers) as client:
            return (await client.get(f"{gateway.url}/v1/models")).status_code

    assert with_gateway(ask, **options) == status
