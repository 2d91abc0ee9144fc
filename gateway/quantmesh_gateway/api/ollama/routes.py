"""Ollama's routes. A handler's name and docstring appear in /openapi.json."""

import functools
from datetime import UTC, datetime
from typing import TypeVar

import grpc
from fastapi import FastAPI, Request, Response

from quantmesh_gateway.api.generation_response import GenerationResponse
from quantmesh_gateway.api.http_middleware import json_response
from quantmesh_gateway.api.ollama import models
from quantmesh_gateway.api.ollama.replies import STREAM_TYPE, OllamaReply
from quantmesh_gateway.api.ollama.requests import (
    OllamaChat,
    OllamaEmbed,
    OllamaEmbeddings,
    OllamaGenerate,
    OllamaGeneration,
    OllamaShow,
)
from quantmesh_gateway.api.openai.bodies import Body
from quantmesh_gateway.api.request_bodies import answer_pooling, describe_body, read_body
from quantmesh_gateway.routing.dispatch import Dispatcher
from quantmesh_gateway.routing.router import Router
from quantmesh_protos.errors import UnavailableError, invalid
from quantmesh_protos.v1.controller_pb2 import Stats

BodyT = TypeVar("BodyT", bound=Body)

OLLAMA_BODIES = (OllamaChat, OllamaGenerate, OllamaEmbed, OllamaEmbeddings, OllamaShow)
# Clients choose features by Ollama's version, so this is the one whose API these routes follow.
_API_VERSION = "0.12.0"
_STATS_SECONDS = 10


def add_ollama_routes(app: FastAPI, dispatcher: Dispatcher) -> None:
    _add_model_routes(app, dispatcher)
    _add_generation_routes(app, dispatcher)

    @app.post("/api/embed", openapi_extra=describe_body(OllamaEmbed))
    async def ollama_embed(request: Request) -> Response:
        """A vector of length 1 for each input."""
        body, size = await _read(dispatcher, OllamaEmbed, request)
        return await answer_pooling(dispatcher, body, size, request)

    @app.post("/api/embeddings", openapi_extra=describe_body(OllamaEmbeddings))
    async def ollama_embeddings(request: Request) -> Response:
        """One text's vector, not normalized."""
        body, size = await _read(dispatcher, OllamaEmbeddings, request)
        return await answer_pooling(dispatcher, body, size, request)


async def _read(dispatcher: Dispatcher, body_class: type[BodyT], request: Request) -> tuple[BodyT, int]:
    """Reads a body. To Ollama's clients, NAME:latest is the same model as NAME."""
    body, size = await read_body(dispatcher, body_class, request)
    if body.model and not dispatcher.router.knows(body.model):
        other = body.model.removesuffix(":latest") if body.model.endswith(":latest") else f"{body.model}:latest"
        body.model = other if dispatcher.router.knows(other) else body.model
    return body, size


def _add_generation_routes(app: FastAPI, dispatcher: Dispatcher) -> None:
    async def generate(body: OllamaGeneration, size: int, request: Request) -> Response:
        record = request.scope["record"]
        make_writer = functools.partial(OllamaReply, record)
        if body.asks_to_unload:
            raise invalid("keep_alive", "a request cannot unload a model; it sleeps after its --idle-timeout")
        if body.only_loads:
            model = await dispatcher.router.open(body.model, wake=True)
            await dispatcher.wake(model, record)
            return json_response(make_writer(body, record.id, model).loaded())
        return GenerationResponse(dispatcher, body, size, make_writer, stream_type=STREAM_TYPE)

    @app.post("/api/chat", openapi_extra=describe_body(OllamaChat))
    async def ollama_chat(request: Request) -> Response:
        """Answer a conversation, in Ollama's dialect."""
        body, size = await _read(dispatcher, OllamaChat, request)
        return await generate(body, size, request)

    @app.post("/api/generate", openapi_extra=describe_body(OllamaGenerate))
    async def ollama_generate(request: Request) -> Response:
        """Answer one message, continue a text or fill a gap, in Ollama's dialect."""
        body, size = await _read(dispatcher, OllamaGenerate, request)
        is_base_model = "chat" not in dispatcher.router.find(body.model).capabilities
        if is_base_model and not (body.system or body.images):
            body.raw = True
        return await generate(body, size, request)


def _add_model_routes(app: FastAPI, dispatcher: Dispatcher) -> None:
    router = dispatcher.router
    # The gateway's start stands for the time at which a model was modified.
    started = datetime.now(UTC).isoformat()

    @app.get("/api/version")
    async def ollama_version() -> Response:
        return json_response({"version": _API_VERSION})

    @app.get("/api/tags")
    async def ollama_tags() -> Response:
        """Every model that a request may name."""
        weights = (await _ask_stats(router)).weights
        listed = [
            models.describe_listed(model, name, weights[model.route.name], started)
            for model in router.offered
            for name in model.names
            # Clients take the short form for the same model, and would show it twice.
            if f"{name}:latest" not in model.names
        ]
        return json_response({"models": listed})

    @app.get("/api/ps")
    async def ollama_ps() -> Response:
        """The models that are awake."""
        weights = (await _ask_stats(router)).weights
        running = [models.describe_running(model, weights[model.name]) for model in router.models if model.ready]
        return json_response({"models": running})

    @app.post("/api/show", openapi_extra=describe_body(OllamaShow))
    async def ollama_show(request: Request) -> Response:
        """A model's capabilities, context, template and defaults."""
        body, size = await _read(dispatcher, OllamaShow, request)
        model = await router.open(body.model)
        weights = (await _ask_stats(router)).weights[model.route.name]
        return json_response(await dispatcher.offload(size, models.describe_fully, model, weights, started))


async def _ask_stats(router: Router) -> Stats:
    try:
        return await router.ask_stats(_STATS_SECONDS)
    except grpc.RpcError:
        raise UnavailableError("the controller does not answer; try again shortly") from None
