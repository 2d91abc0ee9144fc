"""Refuses gRPC calls that lack a key."""

from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from quantmesh_protos.channels import report_errors
from quantmesh_protos.errors import QuantmeshError, UnauthenticatedError
from quantmesh_protos.keys import SECRET_VARIABLE, matches

_OPEN_SERVICES = ("/grpc.health.", "/grpc.reflection.")


class Guard(grpc.aio.ServerInterceptor):
    """Refuses a call to a service of ours before reading it, if `check(method, authorization)` gives an error."""

    def __init__(self, check: Callable[[str, str | bytes | None], QuantmeshError | None]) -> None:
        self._check = check

    async def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]], details: grpc.HandlerCallDetails
    ) -> Any:
        authorization = dict(details.invocation_metadata).get("authorization")
        if details.method.startswith(_OPEN_SERVICES) or not (error := self._check(details.method, authorization)):
            return await continuation(details)

        async def refuse(_: Any, context: Any) -> None:
            await self.refuse(context, details.method, error)

        return grpc.stream_stream_rpc_method_handler(refuse)

    async def refuse(self, context: grpc.aio.ServicerContext[Any, Any], method: str, error: QuantmeshError) -> None:
        async with report_errors(context):
            raise error


def require(secret: str) -> Guard:
    problem = f"this port takes calls from its own mesh only; give every part of the mesh the same {SECRET_VARIABLE}"
    return Guard(lambda _, authorization: None if matches(authorization, secret) else UnauthenticatedError(problem))
