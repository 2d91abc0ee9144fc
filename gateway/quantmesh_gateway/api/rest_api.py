"""The REST routes, and their description at /docs."""

import json
import time
from datetime import UTC, datetime
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from quantmesh_gateway.api.answer import Answer
from quantmesh_gateway.api.anthropic.replies import MessagesReply
from quantmesh_gateway.api.anthropic.requests import CountRequest, MessagesRequest
from quantmesh_gateway.api.embeddings import EmbeddingRequest, RerankRequest
from quantmesh_gateway.api.http_front import Front, error_response, json_response, speaks_anthropic
from quantmesh_gateway.api.infill import InfillReply, InfillRequest
from quantmesh_gateway.api.openai.bodies import Body
from quantmesh_gateway.api.openai.replies import Reply
from quantmesh_gateway.api.openai.requests import ChatRequest, CompletionRequest, DetokenizeRequest, TokenizeRequest
from quantmesh_gateway.api.page.files import PAGE_FILES
from quantmesh_gateway.api.page.routes import add_page
from quantmesh_gateway.api.responses.replies import ResponsesReply
from quantmesh_gateway.api.responses.requests import ResponsesRequest
from quantmesh_gateway.api.responses.store import ResponseStore
from quantmesh_gateway.api.responses.turn import NOT_STORED, Turn
from quantmesh_gateway.routing import access_log
from quantmesh_gateway.routing.dispatch import Dispatcher
from quantmesh_gateway.routing.router import Model
from quantmesh_gateway.text.conversation import Json
from quantmesh_protos.errors import InvalidArgumentError, NotFoundError, QuantmeshError, UnavailableError, invalid
from quantmesh_protos.options import MeshOptions

B = TypeVar("B", bound=Body)

BODIES = (
    ChatRequest,
    CompletionRequest,
    ResponsesRequest,
    MessagesRequest,
    CountRequest,
    InfillRequest,
    EmbeddingRequest,
    RerankRequest,
    TokenizeRequest,
    DetokenizeRequest,
)
_OPEN_PATHS = ("/health", "/docs", "/openapi.json", *PAGE_FILES)
_SCHEMAS = "#/components/schemas/{model}"
_REFUSALS: dict[int | str, Json] = {
    "4XX": {"description": "The request is at fault, or the queue is full. The body has the dialect's `error` object."},
    503: {"description": "The model is loading or has no worker, or the server is stopping."},
}


def create_app(dispatcher: Dispatcher, options: MeshOptions) -> ASGIApp:
    router, created = dispatcher.router, int(time.time())
    responses = ResponseStore()
    app = FastAPI(title="quantmesh", version="1", redoc_url=None, responses=_REFUSALS)

    async def read(kind: type[B], request: Request) -> tuple[B, int]:
        """Reads a request's body.

        Bodies are parsed here, not by FastAPI, so that a large one does not hold up the event loop.
        """
        data = request.scope["body"]
        media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        if not media_type.startswith("application/") or not media_type.endswith("json"):  # as a web form cannot be
            raise InvalidArgumentError("the body should be a JSON object, sent as application/json")
        return await dispatcher.offload(len(data), kind.read, data), len(data)

    async def pool(body: EmbeddingRequest | RerankRequest, size: int, request: Request) -> Response:
        model, record = await router.open(body.model, wake=True), request.scope["record"]
        vectors = await dispatcher.pool(model, await dispatcher.offload(size, body.pooling_request), size, record)
        reply = await dispatcher.offload(vectors.nbytes, lambda: json.dumps(body.reply(vectors, record)))
        return Response(reply, media_type="application/json")

    def describe(model: Model, request: Request) -> Json:
        if speaks_anthropic(request.scope):
            when, context = datetime.fromtimestamp(created, UTC).isoformat(), model.route.max_model_len
            return {
                "id": model.name,
                "type": "model",
                "display_name": model.name,
                "created_at": when,
                "max_input_tokens": context,
            }
        common = {"object": "model", "created": created, "owned_by": "quantmesh"}
        parent = {"parent": model.route.name} if model.adapter else {}
        abilities = {"max_model_len": model.route.max_model_len, "capabilities": model.capabilities}
        return {"id": model.name, **common, **parent, **abilities}

    @app.post("/v1/chat/completions", openapi_extra=_takes(ChatRequest))
    async def chat(request: Request) -> Response:
        """Answer a conversation."""
        return Answer(dispatcher, *await read(ChatRequest, request), Reply)

    @app.post("/v1/completions", openapi_extra=_takes(CompletionRequest))
    async def complete(request: Request) -> Response:
        """Continue one prompt or several."""
        return Answer(dispatcher, *await read(CompletionRequest, request), Reply)

    @app.post("/v1/responses", openapi_extra=_takes(ResponsesRequest))
    async def respond(request: Request) -> Response:
        """Answer a conversation, in OpenAI's Responses dialect."""
        body, size = await read(ResponsesRequest, request)
        turn = await dispatcher.offload(size, Turn, body, responses, request.scope["record"].key_digest)
        return Answer(dispatcher, turn, size, ResponsesReply, turn.recalled_bytes)

    @app.get("/v1/responses/{response_id}")
    async def get_response(response_id: str, request: Request) -> Response:
        """A finished response that was made with the same API key."""
        if request.query_params.get("stream", "false").lower() != "false":
            raise invalid("stream", "it is not supported, since only the finished response is stored")
        if any("logprobs" in value for value in request.query_params.getlist("include[]")):
            raise invalid("include", "logprobs are not supported; use /v1/chat/completions")
        if not (stored := responses.find(request.scope["record"].key_digest, response_id)):
            raise _no_response(response_id)
        return Response(stored.body, media_type="application/json")

    @app.delete("/v1/responses/{response_id}")
    async def delete_response(response_id: str, request: Request) -> Response:
        """Forget a response. A later one that continued it keeps its own copy of the conversation."""
        if not responses.delete(request.scope["record"].key_digest, response_id):
            raise _no_response(response_id)
        return json_response({"id": response_id, "object": "response", "deleted": True})

    @app.post("/v1/messages", openapi_extra=_takes(MessagesRequest))
    async def message(request: Request) -> Response:
        """Answer a conversation, in Anthropic's dialect."""
        return Answer(dispatcher, *await read(MessagesRequest, request), MessagesReply)

    @app.post("/v1/messages/count_tokens", openapi_extra=_takes(CountRequest))
    async def count_tokens(request: Request) -> Response:
        """The tokens that the model would read for those messages."""
        body, size = await read(CountRequest, request)
        encoder = (await router.open(body.model)).text.encoder
        prompt = await dispatcher.offload(size, lambda: encoder.prompt(body.conversation()))
        return json_response({"input_tokens": len(prompt.token_ids)})

    @app.post("/infill", openapi_extra=_takes(InfillRequest))
    async def infill(request: Request) -> Response:
        """Fill the gap between a prefix and a suffix, as llama-server does."""
        return Answer(dispatcher, *await read(InfillRequest, request), InfillReply)

    @app.post("/v1/embeddings", openapi_extra=_takes(EmbeddingRequest))
    async def embed(request: Request) -> Response:
        """A vector for each input."""
        return await pool(*await read(EmbeddingRequest, request), request)

    @app.post("/rerank", openapi_extra=_takes(RerankRequest))
    @app.post("/v2/rerank", openapi_extra=_takes(RerankRequest))
    @app.post("/v1/rerank", openapi_extra=_takes(RerankRequest))
    async def rerank(request: Request) -> Response:
        """Order documents by how well they answer a query."""
        return await pool(*await read(RerankRequest, request), request)

    @app.post("/tokenize", openapi_extra=_takes(TokenizeRequest))
    async def tokenize(request: Request) -> Response:
        """The token ids that the model would read."""
        body, size = await read(TokenizeRequest, request)
        text = (await router.open(body.model)).text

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
        text = (await router.open(body.model)).text
        return json_response({"prompt": await dispatcher.offload(size, text.detokenize, body.tokens)})

    @app.get("/v1/models")
    async def list_models(request: Request) -> Response:
        kind = {"has_more": False} if speaks_anthropic(request.scope) else {"object": "list"}
        return json_response({**kind, "data": [describe(model, request) for model in router.offered]})

    @app.get("/v1/models/{name:path}")
    async def get_model(name: str, request: Request) -> Response:
        return json_response(describe(router.find(name), request))

    @app.get("/health")
    async def health() -> Response:
        """200 once the server has started, while at least one model can answer."""
        if not router.healthy:
            raise UnavailableError("the server is starting or stopping, or no model has a worker")
        return json_response({"status": "ok"})

    @app.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        """For Prometheus."""
        return Response(await dispatcher.metrics.scrape(router, dispatcher.open), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.exception_handler(HTTPException)
    async def misdirected(request: Request, problem: HTTPException) -> Response:
        error = QuantmeshError(problem.detail)
        error.http_status = problem.status_code
        return error_response(request.scope, error, problem.headers)

    add_page(app, dispatcher)
    _complete_description(app.openapi(), bool(options.api_key))
    # Starlette's outermost layer would answer a fault in plain text, and `Front` takes its place.
    inner = app.build_middleware_stack().app  # type: ignore[attr-defined]
    paths = {getattr(route, "path", "") for route in app.routes}
    # Without "app", the router answers an unknown path or method itself, also in plain text.
    front = Front(lambda scope, *io: inner({**scope, "app": app}, *io), paths, _OPEN_PATHS, dispatcher, options)
    if not options.allowed_origins:
        return front
    return CORSMiddleware(
        front, options.allowed_origins, ["GET", "POST", "DELETE"], ["*"], expose_headers=[access_log.ID_HEADER]
    )


def _no_response(response_id: str) -> NotFoundError:
    return NotFoundError(f"the response {response_id!r:.80} is not found: {NOT_STORED}")


def _takes(body: type[Body]) -> Json:
    schema = {"$ref": _SCHEMAS.format(model=body.__name__)}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def _complete_description(description: Json, has_key: bool) -> None:
    bodies: list[Any] = [(body, "validation") for body in BODIES]
    description["components"] = {"schemas": models_json_schema(bodies, ref_template=_SCHEMAS)[1]["$defs"]}
    if has_key:
        description["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        description["security"] = [{"key": []}]
