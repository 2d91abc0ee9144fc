"""A gateway without a mesh, on real sockets."""

import asyncio

import httpx

from quantmesh_gateway.api.server import serve_gateway
from quantmesh_protos import limits
from quantmesh_protos.options import MeshOptions
from tests.support.server import NO_CERTIFICATES

WHOLE_REQUEST = b"GET /v1/models HTTP/1.1\r\nHost: localhost\r\n\r\n"
UNFINISHED_REQUEST = WHOLE_REQUEST[:30]


def open_gateway(**options):
    return serve_gateway(MeshOptions(port=0, grpc_port=0, **options))


async def replies_until_dropped(address, parts):
    """Sends parts of requests and then nothing. Counts the replies that come before the server hangs up."""
    reader, writer = await asyncio.open_connection("127.0.0.1", address.rpartition(":")[2])
    for part in parts:
        writer.write(part)
        await asyncio.sleep(0.2)
    received = await reader.read()
    writer.close()
    return received.count(b"200 OK")


def test_a_connection_that_never_finishes_a_header_is_dropped(monkeypatch):
    monkeypatch.setattr(limits, "STALL_SECONDS", 1)

    async def stall():
        async with asyncio.timeout(30), open_gateway() as gateway:
            return await asyncio.gather(
                replies_until_dropped(gateway.url, []),
                replies_until_dropped(gateway.url, [UNFINISHED_REQUEST]),
                replies_until_dropped(gateway.url, [WHOLE_REQUEST, UNFINISHED_REQUEST]),
                replies_until_dropped(gateway.grpc_address, []),
            )

    assert asyncio.run(stall()) == [0, 0, 1, 0]


def test_a_listed_site_or_a_key_lets_a_proxys_name_in():
    headers = {"Host": "site.example", "Origin": "https://site.example", "Authorization": "Bearer k"}

    async def status_with(client, **options):
        async with open_gateway(**options) as gateway:
            response = await client.get(f"{gateway.url}/v1/models")
            return response.status_code

    async def ask():
        async with httpx.AsyncClient(headers=headers, timeout=30, verify=NO_CERTIFICATES) as client:
            return await asyncio.gather(
                status_with(client, allowed_origins="https://other.example"),
                status_with(client, allowed_origins="https://site.example"),
                status_with(client, allowed_origins="*"),
                status_with(client, api_key="k"),
            )

    assert asyncio.run(ask()) == [403, 200, 200, 200]
