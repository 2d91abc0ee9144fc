"""The routes of the OpenAI API, and their description at /docs."""

import json
import time
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from quantmesh_gateway.api.http_front import Front, error_response, json_response
from quantmesh_gateway.api.openai.replies import Reply, error_body
from quantmesh_gateway.api.openai.requests import (
    Body,
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    TokenizeRequest,
)
from quantmesh_gateway.routing import access_log
from quantmesh_gateway.routing.dispatch import Dispatcher, Pieces
from quantmesh_gateway.routing.router import Model
from quantmesh_gateway.text.conversation import Json
from quantmesh_gateway.text.joiner import Joiner
from quantmesh_protos.errors import InvalidArgumentError, QuantmeshError, UnavailableError
from quantmesh_protos.options import MeshOptions
from quantmesh_protos.v1.inference_pb2 import Completion

B = TypeVar("B", bound=Body)

_SCHEMAS = "#/components/schemas/{model}"
_REFUSALS: dict[int | str, Json] = {
    "4XX": {"description": "The request is at fault, or the queue is full. The body has OpenAI's `error` object."},
    503: {"description": "The model is loading or has no worker, or the server is stopping."},
}


def create_app(dispatcher: Dispatcher, options: MeshOptions) -> ASGIApp:
    router, created = dispatcher.router, int(time.time())
    app = FastAPI(title="quantmesh", version="1", redoc_url=None, responses=_REFUSALS)

    async def read(kind: type[B], request: Request) -> tuple[B, int]:
        """Reads a request's body.

        Bodies are parsed here, not by FastAPI, so that a large one does not hold up the event loop.
        """
        media_type, data = (
            request.headers.get("content-type", "").partition(";")[0].strip().lower(),
            request.scope["body"],
        )
        if not media_type.startswith("application/") or not media_type.endswith("json"):  # as a web form cannot be
            raise InvalidArgumentError("the body should be a JSON object, sent as application/json")
        return await dispatcher.offload(len(data), kind.read, data), len(data)

    def describe(model: Model) -> Json:
        common = {"object": "model", "created": created, "owned_by": "quantmesh"}
        return {"id": model.name, **common, "max_model_len": model.text.max_model_len}

    @app.post("/v1/chat/completions", openapi_extra=_takes(ChatRequest))
    async def chat(request: Request) -> Response:
        """Answer a conversation."""
        return _Answer(dispatcher, *await read(ChatRequest, request))

    @app.post("/v1/completions", openapi_extra=_takes(CompletionRequest))
    async def complete(request: Request) -> Response:
        """Continue one prompt or several."""
        return _Answer(dispatcher, *await read(CompletionRequest, request))

    @app.post("/tokenize", openapi_extra=_takes(TokenizeRequest))
    async def tokenize(request: Request) -> Response:
        """The token ids that the model would read."""
        body, size = await read(TokenizeRequest, request)
        text = router.find(body.model).text

        def answer() -> Response:
            ids = text.encoder.prompt(body.input(), body.add_special_tokens is not False).token_ids
            pieces = list(map(text.encoder.tokenizer.id_to_token, ids)) if body.return_token_strs else None
            return json_response(
                {"count": len(ids), "max_model_len": text.max_model_len, "tokens": ids, "token_strs": pieces}
            )

        return await dispatcher.offload(size, answer)

    @app.post("/detokenize", openapi_extra=_takes(DetokenizeRequest))
    async def detokenize(request: Request) -> Response:
        """The text of token ids, with the special tokens."""
        body, size = await read(DetokenizeRequest, request)
        return json_response(
            {"prompt": await dispatcher.offload(size, router.find(body.model).text.detokenize, body.tokens)}
        )

    @app.get("/v1/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": list(map(describe, router.models))})

    @app.get("/v1/models/{name:path}")
    async def get_model(name: str) -> Response:
        return json_response(describe(router.find(name)))

    @app.get("/health")
    async def health() -> Response:
        """200 once every model can answer."""
        if not router.healthy:
            raise UnavailableError("a model is loading or has no worker, or the server is stopping")
        return json_response({"status": "ok"})

    @app.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        """For Prometheus."""
        return Response(await dispatcher.metrics.scrape(router, dispatcher.open), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.exception_handler(HTTPException)
    async def misdirected(_: Request, problem: HTTPException) -> Response:
        error = QuantmeshError(problem.detail)
        error.http_status = problem.status_code
        return error_response(error, problem.headers)

    _complete_description(app.openapi(), bool(options.api_key))
    # Starlette's outermost layer would answer a fault in plain text, and `Front` takes its place.
    inner = app.build_middleware_stack().app  # type: ignore[attr-defined]
    paths = {getattr(route, "path", "") for route in app.routes}
    # Without "app", the router answers an unknown path or method itself, also in plain text.
    front = Front(lambda scope, *io: inner({**scope, "app": app}, *io), paths, dispatcher, options)
    if not options.allowed_origins:
        return front
    return CORSMiddleware(front, options.allowed_origins, ["GET", "POST"], ["*"], expose_headers=[access_log.ID_HEADER])


def _takes(body: type[Body]) -> Json:
    schema = {"$ref": _SCHEMAS.format(model=body.__name__)}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def _complete_description(description: Json, has_key: bool) -> None:
    bodies: list[Any] = [
        (b, "validation") for b in (ChatRequest, CompletionRequest, TokenizeRequest, DetokenizeRequest)
    ]
    description["components"] = {"schemas": models_json_schema(bodies, ref_template=_SCHEMAS)[1]["$defs"]}
    if has_key:
        description["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        description["security"] = [{"key": []}]


class _Answer(Response):
    """A response that generates while it is being sent."""

    def __init__(self, dispatcher: Dispatcher, request: CompletionRequest | ChatRequest, size: int) -> None:
        super().__init__()
        self._dispatcher, self._request, self._size = dispatcher, request, size

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        dispatcher, request, record = self._dispatcher, self._request, scope["record"]
        model = dispatcher.router.find(request.model)
        reply, joiner = Reply(request, record.id, model.name, model.text.encoder), Joiner()
        async with dispatcher.generate(model, request.generation_request(), self._size, record) as pieces:
            if request.stream:
                return await self._stream(reply, pieces, record, send)
            size = 0
            async for piece in pieces:
                joiner.add(piece)
                size += piece.ByteSize()
            response = await dispatcher.offload(size, lambda: json_response(reply.whole(joiner.finish())))
            await response(scope, receive, send)

    async def _stream(self, reply: Reply, pieces: Pieces, record: access_log.Record, send: Send) -> None:
        def encode(chunk: Json | None) -> bytes:
            return f"data: {json.dumps(chunk, separators=(',', ':'))}\n\n".encode() if chunk else b""

        def event(piece: Completion) -> bytes:
            return encode(reply.chunk(piece))

        headers = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        try:
            async for piece in pieces:
                data = (
                    await self._dispatcher.offload(piece.ByteSize(), event, piece)
                    if piece.prompt_logprobs
                    else event(piece)
                )
                if data:
                    await send({"type": "http.response.body", "body": data, "more_body": True})
            last = reply.last_chunk()
        except QuantmeshError as error:
            last, record.status = error_body(error), str(error.http_status)
        await send({"type": "http.response.body", "body": encode(last) + b"data: [DONE]\n\n"})
