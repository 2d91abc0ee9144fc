"""What every HTTP request passes through: its id and its line of log, the guards, the body's limit, and errors."""

import asyncio
import contextlib
import json
from collections.abc import Collection, Mapping
from typing import Any

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from quantmesh_gateway.api import access
from quantmesh_gateway.api.anthropic import replies as anthropic
from quantmesh_gateway.api.openai import replies as openai
from quantmesh_gateway.routing import access_log
from quantmesh_gateway.routing.dispatch import Dispatcher
from quantmesh_protos import limits
from quantmesh_protos.errors import InvalidArgumentError, QuantmeshError, TooLargeError
from quantmesh_protos.options import MeshOptions
from quantmesh_protos.runtime import tasks

_UNLOGGED_PATHS = ("/health", "/metrics", "/page/mesh", "/page/markdown")  # machines poll them
_RETRY = {"retry-after": "1"}
_ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: _RETRY, 503: _RETRY}


def json_response(body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(json.dumps(body), status, headers, "application/json")


def speaks_anthropic(scope: Scope) -> bool:
    return scope["path"].startswith("/v1/messages") or "anthropic-version" in Headers(scope=scope)


def error_response(scope: Scope, error: QuantmeshError, headers: Mapping[str, str] | None = None) -> Response:
    body = anthropic.error_body(error) if speaks_anthropic(scope) else openai.error_body(error)
    return json_response(body, error.http_status, headers or _ERROR_HEADERS.get(error.http_status))


def _authorizations(headers: Headers) -> tuple[str | None, str]:
    """The key as OpenAI's clients send it, and as Anthropic's do, both in the form "Bearer KEY"."""
    return headers.get("authorization"), f"Bearer {headers.get('x-api-key', '')}"


class Front:
    """Wraps the app in what every request passes through.

    The app finds the request's `record` and its whole `body` in the scope, and is cancelled if the client leaves.
    """

    def __init__(
        self,
        app: ASGIApp,
        paths: Collection[str],
        open_paths: Collection[str],
        dispatcher: Dispatcher,
        options: MeshOptions,
    ) -> None:
        self._app = app
        self._paths = paths
        self._open_paths = open_paths  # These need no API key.
        self._dispatcher = dispatcher
        self._options = options

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        headers, path = Headers(scope=scope), scope["path"]
        route = path if path in self._paths else "other"
        record = access_log.Record(access_log.request_id(headers.get(access_log.ID_HEADER)), route)
        status = 0

        async def send_marked(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                names = [access_log.ID_HEADER, "request-id"] if speaks_anthropic(scope) else [access_log.ID_HEADER]
                message["headers"] = [*message["headers"], *((name.encode(), record.id.encode()) for name in names)]
            elif not message.get("more_body") and record.status == access_log.LEFT:
                record.status = str(status)
            try:
                async with asyncio.timeout(limits.STALL_SECONDS):
                    await send(message)
            except TimeoutError:
                raise ConnectionAbortedError from None

        try:
            with contextlib.ExitStack() as held, contextlib.suppress(ConnectionError):
                try:
                    self._check_access(path, headers)
                    record.key_digest = access.key_digest(self._options, *_authorizations(headers))
                    body = await self._read(headers, receive, held)
                    await self._run({**scope, "record": record, "body": body}, receive, send_marked)
                except ConnectionError:
                    raise
                except Exception as error:
                    known = error if isinstance(error, QuantmeshError) else record.blame(error)
                    if not status:
                        await error_response(scope, known)(scope, receive, send_marked)
        finally:
            if path not in _UNLOGGED_PATHS:
                self._dispatcher.metrics.finish(record)

    def _check_access(self, path: str, headers: Headers) -> None:
        refusal: QuantmeshError | None = access.site_refusal(self._options, headers.get("host"), headers.get("origin"))
        if not refusal and path not in self._open_paths:
            key = self._options.api_key
            as_openai, as_anthropic = _authorizations(headers)
            refusal = access.api_refusal(key, as_anthropic) and access.api_refusal(key, as_openai)
        if refusal:
            raise refusal

    async def _read(self, headers: Headers, receive: Receive, held: contextlib.ExitStack) -> bytes:
        parts, size, more = [], 0, True
        while more:
            if max(size, int(headers.get("content-length", 0))) > limits.BODY_BYTES:
                break
            try:
                async with asyncio.timeout(limits.STALL_SECONDS):
                    message = await receive()
            except TimeoutError:
                raise InvalidArgumentError(f"no more of the body came for {limits.STALL_SECONDS} s") from None
            if message["type"] == "http.disconnect":
                raise ConnectionResetError
            parts.append(message.get("body", b""))
            size, more = size + len(parts[-1]), message.get("more_body", False)
            held.close()
            held.enter_context(self._dispatcher.holding(size))
        if more or size > limits.BODY_BYTES:
            raise TooLargeError(f"the body may have {limits.BODY_BYTES:,} bytes at most")
        return b"".join(parts)

    async def _run(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def until_disconnected() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        await tasks.first_of(self._app(scope, receive, send), until_disconnected())
