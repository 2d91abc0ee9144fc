"""The routes of the OpenAI API."""

import asyncio
import contextlib
import json
import time
from collections.abc import Mapping

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from quantmesh_gateway.dispatch import Dispatcher, Pieces
from quantmesh_gateway.generation import join
from quantmesh_gateway.openai_replies import Json, Reply, error_body
from quantmesh_gateway.openai_requests import ChatRequest, CompletionRequest
from quantmesh_protos.errors import QuantmeshError


def create_app(dispatcher: Dispatcher) -> FastAPI:
    router = dispatcher.router
    app = FastAPI(title="quantmesh", openapi_url=None)
    created = int(time.time())

    async def answer(request: CompletionRequest | ChatRequest) -> Response:
        model = router.find(request.model)
        pieces = await dispatcher.start(model, request.make_prompt, request.sampling())
        return _Answer(request, Reply(model.name, chat=isinstance(request, ChatRequest)), pieces)

    @app.post("/v1/completions")
    async def complete(request: CompletionRequest) -> Response:
        return await answer(request)

    @app.post("/v1/chat/completions")
    async def chat(request: ChatRequest) -> Response:
        return await answer(request)

    @app.get("/v1/models")
    async def list_models() -> Response:
        common = {"object": "model", "created": created, "owned_by": "quantmesh"}
        data = [{"id": model.name, **common, "max_model_len": model.text.max_model_len} for model in router.models]
        return _json({"object": "list", "data": data})

    @app.get("/health")
    async def health() -> Response:
        return (
            _json({"status": "ok"})
            if router.healthy
            else _error(503, "a model is loading or has no worker, or the server is stopping")
        )

    @app.exception_handler(QuantmeshError)
    async def refused(_: Request, error: QuantmeshError) -> Response:
        return _error(error.http_status, str(error))

    @app.exception_handler(RequestValidationError)
    async def malformed(_: Request, error: RequestValidationError) -> Response:
        first = error.errors()[0]
        if first["type"] == "json_invalid" or len(first["loc"]) < 2:
            return _error(400, "the body should be a JSON object, sent as application/json")
        if first["loc"][1] == "prompt" and first["type"] != "missing":
            return _error(400, "prompt: give a string or a list of token ids")
        return _error(400, f"{first['loc'][1]}: {first['msg']}")

    @app.exception_handler(HTTPException)
    async def misdirected(_: Request, error: HTTPException) -> Response:
        return _error(error.status_code, error.detail, error.headers)

    return app


def _json(body: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(json.dumps(body), status, headers, "application/json")


def _error(status: int, message: str, headers: Mapping[str, str] | None = None) -> Response:
    return _json(error_body(status, message), status, headers)


class _Answer(Response):
    """Generates while it is being sent, and aborts the moment that the client leaves, streamed or not."""

    def __init__(self, request: CompletionRequest | ChatRequest, reply: Reply, pieces: Pieces) -> None:
        super().__init__()
        self._request = request
        self._reply = reply
        self._pieces = pieces

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with contextlib.aclosing(self._pieces), asyncio.TaskGroup() as tasks:
            sending = tasks.create_task(
                self._stream(send) if self._request.stream else self._send(scope, receive, send)
            )
            leaving = tasks.create_task(_until_disconnected(receive))
            sending.add_done_callback(lambda _: leaving.cancel())
            leaving.add_done_callback(lambda _: sending.cancel())

    async def _send(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            response = _json(self._reply.whole(join([piece async for piece in self._pieces])))
        except QuantmeshError as error:
            response = _error(error.http_status, str(error))
        await response(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        options = self._request.stream_options
        headers = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
        with contextlib.suppress(OSError):  # the client has left
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            async for event in self._reply.events(self._pieces, bool(options and options.include_usage)):
                await send({"type": "http.response.body", "body": event, "more_body": True})
            await send({"type": "http.response.body"})


async def _until_disconnected(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
