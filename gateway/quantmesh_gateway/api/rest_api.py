"""Assembles the REST app: its routes, its description at /docs, and the middleware around it."""

from typing import Any

from fastapi import FastAPI, Request, Response
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from quantmesh_gateway.api import rest_routes
from quantmesh_gateway.api.anthropic.requests import CountRequest, MessagesRequest
from quantmesh_gateway.api.embeddings import EmbeddingRequest, RerankRequest, ScoreRequest
from quantmesh_gateway.api.http_middleware import RequestMiddleware, error_response
from quantmesh_gateway.api.infill import InfillRequest
from quantmesh_gateway.api.ollama.routes import OLLAMA_BODIES, add_ollama_routes
from quantmesh_gateway.api.openai.requests import ChatRequest, CompletionRequest, DetokenizeRequest, TokenizeRequest
from quantmesh_gateway.api.page.files import PAGE_FILES
from quantmesh_gateway.api.page.routes import add_page
from quantmesh_gateway.api.request_bodies import SCHEMA_REFERENCE
from quantmesh_gateway.api.responses.requests import ResponsesRequest
from quantmesh_gateway.api.server_info import add_info_routes
from quantmesh_gateway.routing import access_log
from quantmesh_gateway.routing.dispatch import Dispatcher
from quantmesh_gateway.text.conversation import Json
from quantmesh_protos.errors import QuantmeshError
from quantmesh_protos.options import MeshOptions

BODIES = (
    ChatRequest,
    CompletionRequest,
    ResponsesRequest,
    MessagesRequest,
    CountRequest,
    InfillRequest,
    EmbeddingRequest,
    RerankRequest,
    ScoreRequest,
    TokenizeRequest,
    DetokenizeRequest,
    *OLLAMA_BODIES,
)
_PATHS_WITHOUT_KEY = ("/health", "/docs", "/openapi.json", *PAGE_FILES)
_ERROR_RESPONSES: dict[int | str, Json] = {
    "4XX": {"description": "The request is at fault, or the queue is full. The body has the dialect's `error` object."},
    503: {"description": "The model is loading or has no worker, or the server is stopping."},
}


def create_app(dispatcher: Dispatcher, options: MeshOptions) -> ASGIApp:
    app = FastAPI(title="quantmesh", version="1", redoc_url=None, responses=_ERROR_RESPONSES)
    rest_routes.add_routes(app, dispatcher)
    add_ollama_routes(app, dispatcher)
    add_info_routes(app, dispatcher)
    add_page(app, dispatcher)
    app.exception_handler(HTTPException)(_answer_routing_error)
    _complete_description(app.openapi(), has_key=bool(options.api_key))

    paths = {getattr(route, "path", "") for route in app.routes}
    guarded = RequestMiddleware(_without_plain_text_errors(app), paths, _PATHS_WITHOUT_KEY, dispatcher, options)
    if not options.allowed_origins:
        return guarded
    return CORSMiddleware(
        guarded,
        allow_origins=options.allowed_origins,
        allow_methods=["GET", "POST", "DELETE"],
        allow_headers=["*"],
        expose_headers=[access_log.ID_HEADER],
    )


async def _answer_routing_error(request: Request, problem: HTTPException) -> Response:
    """Answers an unknown path or method with an error in the caller's dialect."""
    error = QuantmeshError(problem.detail)
    error.http_status = problem.status_code
    return error_response(request.scope, error, problem.headers)


def _without_plain_text_errors(app: FastAPI) -> ASGIApp:
    """Strips Starlette's outermost layer, which answers a fault in plain text. `RequestMiddleware` takes its place."""
    inner = app.build_middleware_stack().app  # type: ignore[attr-defined]

    async def call(scope: Scope, receive: Receive, send: Send) -> None:
        # Without "app" in the scope, the router answers an unknown path or method itself, also in plain text.
        await inner({**scope, "app": app}, receive, send)

    return call


def _complete_description(description: Json, has_key: bool) -> None:
    """Adds what FastAPI cannot know, since the routes read their bodies and the middleware checks the key."""
    bodies: list[Any] = [(body, "validation") for body in BODIES]
    _, schemas = models_json_schema(bodies, ref_template=SCHEMA_REFERENCE)
    description["components"] = {"schemas": schemas["$defs"]}
    if has_key:
        description["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        description["security"] = [{"key": []}]
