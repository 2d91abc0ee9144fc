"""Refuses gRPC calls that lack a key."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any

import grpc

from quantmesh_protos.errors import QuantmeshError, UnauthenticatedError
from quantmesh_protos.runtime import channels
from quantmesh_protos.runtime.keys import SECRET_VARIABLE, matches
from quantmesh_protos.runtime.local_users import is_loopback

_OPEN_SERVICES = ("/grpc.health.", "/grpc.reflection.")


class Guard(grpc.aio.ServerInterceptor):
    """Refuses a call before reading its request, if `check(method, authorization)` returns an error.

    Health checks and reflection are open to everyone.
    """

    def __init__(self, check: Callable[[str, str | bytes | None], QuantmeshError | None]) -> None:
        self._check = check

    async def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]], details: grpc.HandlerCallDetails
    ) -> Any:
        if details.method.startswith(_OPEN_SERVICES):
            return await continuation(details)
        authorization = dict(details.invocation_metadata).get("authorization")
        error = self._check(details.method, authorization)
        if error is None:
            return await continuation(details)

        async def refuse(_: Any, context: Any) -> None:
            await self.refuse(context, details.method, error)

        return grpc.stream_stream_rpc_method_handler(refuse)

    async def refuse(self, context: grpc.aio.ServicerContext[Any, Any], method: str, error: QuantmeshError) -> None:
        async with channels.report_errors(context):
            raise error


def serve_to_mesh(services: channels.Services, host: str, port: int, secret: str) -> AbstractAsyncContextManager[str]:
    """Serves only callers that know the mesh's secret, and gives the address. They use `open_mesh_channel`."""

    def check_secret(method: str, authorization: str | bytes | None) -> QuantmeshError | None:
        if matches(authorization, secret):
            return None
        return UnauthenticatedError(
            f"this port takes calls from its own mesh only; give every part of the mesh the same {SECRET_VARIABLE}"
        )

    guard = Guard(check_secret)
    if is_loopback(host):
        return channels.serve(services, host, port, guard)
    from quantmesh_protos.runtime import mesh_tls  # A mesh on one machine starts sooner without this import.

    return channels.serve(services, host, port, guard, tls=mesh_tls.server_credentials(secret))
