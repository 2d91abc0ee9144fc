"""Keys on the wire, and the secret by which the mesh's own services know each other."""

import contextlib
import hmac
import os
import secrets
import tempfile
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import grpc

from quantmesh_protos.errors import QuantmeshError, UnauthenticatedError, invalid

Metadata = tuple[tuple[str, str], ...]

SECRET_VARIABLE = "QUANTMESH_MESH_SECRET"
FORWARDED = ("x-forwarded-by", "gateway")
_OPEN_SERVICES = ("/grpc.health.", "/grpc.reflection.")


def bearing(key: str | None) -> Metadata:
    if key and not (key.isascii() and key.isprintable()):
        raise invalid("key", "it may hold only printable ASCII characters")
    return (("authorization", f"Bearer {key}"),) if key else ()


def matches(authorization: str | bytes | None, key: str) -> bool:
    given = authorization.encode() if isinstance(authorization, str) else authorization or b""
    scheme, _, token = given.partition(b" ")
    return scheme.lower() == b"bearer" and hmac.compare_digest(token.strip(), key.encode())


def mesh_secret() -> str:
    """From the environment, or from a file that only this user can read, which is made when it is first needed."""
    if given := os.environ.get(SECRET_VARIABLE, "").strip():
        return given
    path = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "quantmesh", "mesh-secret")
    fresh = secrets.token_hex(32)
    with contextlib.suppress(OSError):  # without a home folder, the secret lasts as long as this mesh
        if not path.exists():
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", dir=path.parent) as file, contextlib.suppress(FileExistsError):
                print(fresh, file=file, flush=True)
                os.link(file.name, path)  # whole or not at all, and the first writer wins
        return path.read_text().strip() or fresh
    return fresh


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
        await context.abort(error.grpc_status, str(error))


def require(secret: str) -> Guard:
    problem = f"this port takes calls from its own mesh only; give every part of the mesh the same {SECRET_VARIABLE}"
    return Guard(lambda _, authorization: None if matches(authorization, secret) else UnauthenticatedError(problem))
