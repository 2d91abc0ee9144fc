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

# Programs poll these paths, which would fill the log.
_UNLOGGED_PATHS = ("/health", "/metrics", "/page/mesh", "/page/markdown")
_RETRY = {"retry-after": "1"}
_ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: _RETRY, 503: _RETRY}


def json_response(body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(json.dumps(body), status, headers, "application/json")


def speaks_anthropic(scope: Scope) -> bool:
    return scope["path"].startswith("/v1/messages") or "anthropic-version" in Headers(scope=scope)


def speaks_ollama(scope: Scope) -> bool:
    return bool(scope["path"].startswith("/api/"))


def error_response(scope: Scope, error: QuantmeshError, headers: Mapping[str, str] | None = None) -> Response:
    if speaks_ollama(scope):
        body: Any = {"error": str(error)}
    else:
        body = anthropic.error_body(error) if speaks_anthropic(scope) else openai.error_body(error)
    return json_response(body, error.http_status, headers or _ERROR_HEADERS.get(error.http_status))


def _authorizations(headers: Headers) -> tuple[str | None, str]:
    """Gives the key as OpenAI's clients send it, and as Anthropic's do, both in the form "Bearer KEY"."""
    return headers.get("authorization"), f"Bearer {headers.get('x-api-key', '')}"


class _Sender:
    """Sends one response. It adds the request's id, notes the status, and gives up on a client that does not read."""

    def __init__(self, scope: Scope, send: Send, record: access_log.RequestRecord) -> None:
        self._scope = scope
        self._send = send
        self._record = record
        # This is 0 until the response has begun.
        self.status = 0

    async def __call__(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            message["headers"] = [*message["headers"], *self._id_headers()]
        elif not message.get("more_body") and self._record.status == access_log.CLIENT_LEFT:
            # A stream that failed has already recorded the status of its error.
            self._record.status = str(self.status)
        try:
            async with asyncio.timeout(limits.STALL_SECONDS):
                await self._send(message)
        except TimeoutError:
            raise ConnectionAbortedError from None

    def _id_headers(self) -> list[tuple[bytes, bytes]]:
        names = [access_log.ID_HEADER, "request-id"] if speaks_anthropic(self._scope) else [access_log.ID_HEADER]
        return [(name.encode(), self._record.id.encode()) for name in names]


class RequestMiddleware:
    """Wraps the app in what every request passes through.

    The app finds the request's `record` and its whole `body` in the scope, and is cancelled if the client leaves.
    """

    def __init__(
        self,
        app: ASGIApp,
        paths: Collection[str],
        paths_without_key: Collection[str],
        dispatcher: Dispatcher,
        options: MeshOptions,
    ) -> None:
        self._app = app
        self._paths = paths
        self._paths_without_key = paths_without_key
        self._dispatcher = dispatcher
        self._api_keys = dispatcher.router.api_keys
        self._options = options

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        path = scope["path"]
        headers = Headers(scope=scope)
        # The route becomes a label of the metrics, so a caller must not be able to make up new ones.
        route = path if path in self._paths else "other"
        record = access_log.RequestRecord(access_log.request_id(headers.get(access_log.ID_HEADER)), route)
        record.path = "" if path == route else path
        try:
            with contextlib.suppress(ConnectionError):
                await self._respond(scope, headers, record, receive, _Sender(scope, send, record))
        finally:
            if path not in _UNLOGGED_PATHS:
                self._dispatcher.metrics.finish(record)

    async def _respond(
        self, scope: Scope, headers: Headers, record: access_log.RequestRecord, receive: Receive, send: _Sender
    ) -> None:
        with contextlib.ExitStack() as held_bytes:
            try:
                self._check_access(scope["path"], headers)
                self._api_keys.identify(record, *_authorizations(headers))
                body = await self._read_body(headers, receive, held_bytes)
                app_scope = {**scope, "record": record, "body": body}
                await tasks.first_of(self._app(app_scope, receive, send), _until_disconnected(receive))
            except ConnectionError:
                raise
            except Exception as error:
                client_error = record.error_for_client(error)
                if not send.status:
                    await error_response(scope, client_error)(scope, receive, send)

    def _check_access(self, path: str, headers: Headers) -> None:
        has_api_key = self._api_keys.are_required
        if site_refusal := access.site_refusal(self._options, has_api_key, headers.get("host"), headers.get("origin")):
            raise site_refusal
        if path in self._paths_without_key:
            return
        # The right key in either header admits the caller.
        if key_refusal := self._api_keys.refusal(*_authorizations(headers)):
            raise key_refusal

    async def _read_body(self, headers: Headers, receive: Receive, held_bytes: contextlib.ExitStack) -> bytes:
        """Reads the whole body. The dispatcher counts its bytes as they arrive, and until `held_bytes` closes."""
        _check_body_size(int(headers.get("content-length", 0)))
        chunks = []
        size = 0
        while True:
            message = await _receive_body_chunk(receive)
            chunks.append(message.get("body", b""))
            size += len(chunks[-1])
            # The count so far is replaced, since the dispatcher judges a request by its whole size.
            held_bytes.close()
            held_bytes.enter_context(self._dispatcher.holding(size))
            _check_body_size(size)
            if not message.get("more_body"):
                return b"".join(chunks)


def _check_body_size(size: int) -> None:
    if size > limits.BODY_BYTES:
        raise TooLargeError(f"the body may have {limits.BODY_BYTES:,} bytes at most")


async def _receive_body_chunk(receive: Receive) -> Message:
    try:
        async with asyncio.timeout(limits.STALL_SECONDS):
            message = await receive()
    except TimeoutError:
        raise InvalidArgumentError(f"no more of the body came for {limits.STALL_SECONDS} s") from None
    if message["type"] == "http.disconnect":
        raise ConnectionResetError
    return message


async def _until_disconnected(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
