"""The REST routes. A handler's name and docstring appear in /openapi.json."""

import time
from datetime import UTC, datetime

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from quantmesh_gateway.api.anthropic.replies import MessagesReply
from quantmesh_gateway.api.anthropic.requests import CountRequest, MessagesRequest
from quantmesh_gateway.api.embeddings import EmbeddingRequest, RerankRequest, ScoreRequest
from quantmesh_gateway.api.generation_response import GenerationResponse
from quantmesh_gateway.api.http_middleware import json_response, speaks_anthropic
from quantmesh_gateway.api.infill import InfillReply, InfillRequest
from quantmesh_gateway.api.openai.chat_replies import ChatReply
from quantmesh_gateway.api.openai.completion_replies import CompletionReply
from quantmesh_gateway.api.openai.requests import ChatRequest, CompletionRequest, DetokenizeRequest, TokenizeRequest
from quantmesh_gateway.api.request_bodies import answer_pooling, describe_body, read_body
from quantmesh_gateway.api.responses.replies import ResponsesReply
from quantmesh_gateway.api.responses.requests import ResponsesRequest
from quantmesh_gateway.api.responses.resolved_request import WHY_NOT_STORED, ResolvedRequest
from quantmesh_gateway.api.responses.store import ResponseStore
from quantmesh_gateway.routing.dispatch import Dispatcher
from quantmesh_gateway.routing.router import Model
from quantmesh_gateway.text.conversation import Json
from quantmesh_protos.errors import NotFoundError, UnavailableError, invalid


def add_routes(app: FastAPI, dispatcher: Dispatcher) -> None:
    _add_openai_routes(app, dispatcher)
    _add_responses_routes(app, dispatcher)
    _add_anthropic_routes(app, dispatcher)
    _add_infill_route(app, dispatcher)
    _add_pooling_routes(app, dispatcher)
    _add_tokenizer_routes(app, dispatcher)
    _add_model_routes(app, dispatcher)
    _add_monitoring_routes(app, dispatcher)


def _add_openai_routes(app: FastAPI, dispatcher: Dispatcher) -> None:
    @app.post("/v1/chat/completions", openapi_extra=describe_body(ChatRequest))
    async def chat(request: Request) -> Response:
        """Answer a conversation."""
        body, size = await read_body(dispatcher, ChatRequest, request)
        return GenerationResponse(dispatcher, body, size, ChatReply)

    @app.post("/v1/completions", openapi_extra=describe_body(CompletionRequest))
    async def complete(request: Request) -> Response:
        """Continue one prompt or several."""
        body, size = await read_body(dispatcher, CompletionRequest, request)
        return GenerationResponse(dispatcher, body, size, CompletionReply)


def _add_responses_routes(app: FastAPI, dispatcher: Dispatcher) -> None:
    store = ResponseStore()

    @app.post("/v1/responses", openapi_extra=describe_body(ResponsesRequest))
    async def respond(request: Request) -> Response:
        """Answer a conversation, in OpenAI's Responses dialect."""
        body, size = await read_body(dispatcher, ResponsesRequest, request)
        resolved = await dispatcher.offload(size, ResolvedRequest, body, store, request.scope["record"].key_digest)
        return GenerationResponse(dispatcher, resolved, size, ResponsesReply, resolved.referenced_bytes)

    @app.get("/v1/responses/{response_id}")
    async def get_response(response_id: str, request: Request) -> Response:
        """A finished response that was made with the same API key."""
        if request.query_params.get("stream", "false").lower() != "false":
            raise invalid("stream", "it is not supported, since only the finished response is stored")
        if any("logprobs" in value for value in request.query_params.getlist("include[]")):
            raise invalid("include", "logprobs are not supported; use /v1/chat/completions")
        stored = store.find(request.scope["record"].key_digest, response_id)
        if not stored:
            raise _response_not_found(response_id)
        return Response(stored.body, media_type="application/json")

    @app.delete("/v1/responses/{response_id}")
    async def delete_response(response_id: str, request: Request) -> Response:
        """Forget a response. A later one that continued it keeps its own copy of the conversation."""
        if not store.delete(request.scope["record"].key_digest, response_id):
            raise _response_not_found(response_id)
        return json_response({"id": response_id, "object": "response", "deleted": True})


def _response_not_found(response_id: str) -> NotFoundError:
    return NotFoundError(f"the response {response_id!r:.80} is not found: {WHY_NOT_STORED}")


def _add_anthropic_routes(app: FastAPI, dispatcher: Dispatcher) -> None:
    @app.post("/v1/messages", openapi_extra=describe_body(MessagesRequest))
    async def message(request: Request) -> Response:
        """Answer a conversation, in Anthropic's dialect."""
        body, size = await read_body(dispatcher, MessagesRequest, request)
        return GenerationResponse(dispatcher, body, size, MessagesReply)

    @app.post("/v1/messages/count_tokens", openapi_extra=describe_body(CountRequest))
    async def count_tokens(request: Request) -> Response:
        """The tokens that the model would read for those messages."""
        body, size = await read_body(dispatcher, CountRequest, request)
        model = await dispatcher.router.open(body.model)
        prompt = await dispatcher.offload(size, lambda: model.text.encoder.prompt(body.conversation()))
        return json_response({"input_tokens": len(prompt.token_ids)})


def _add_infill_route(app: FastAPI, dispatcher: Dispatcher) -> None:
    @app.post("/infill", openapi_extra=describe_body(InfillRequest))
    async def infill(request: Request) -> Response:
        """Fill the gap between a prefix and a suffix, as llama-server does."""
        body, size = await read_body(dispatcher, InfillRequest, request)
        return GenerationResponse(dispatcher, body, size, InfillReply)


def _add_pooling_routes(app: FastAPI, dispatcher: Dispatcher) -> None:
    @app.post("/v1/embeddings", openapi_extra=describe_body(EmbeddingRequest))
    async def embed(request: Request) -> Response:
        """A vector for each input."""
        body, size = await read_body(dispatcher, EmbeddingRequest, request)
        return await answer_pooling(dispatcher, body, size, request)

    @app.post("/rerank", openapi_extra=describe_body(RerankRequest))
    @app.post("/v2/rerank", openapi_extra=describe_body(RerankRequest))
    @app.post("/v1/rerank", openapi_extra=describe_body(RerankRequest))
    async def rerank(request: Request) -> Response:
        """Order documents by how well they answer a query."""
        body, size = await read_body(dispatcher, RerankRequest, request)
        return await answer_pooling(dispatcher, body, size, request)

    @app.post("/score", openapi_extra=describe_body(ScoreRequest))
    @app.post("/v1/score", openapi_extra=describe_body(ScoreRequest))
    async def score(request: Request) -> Response:
        """A score for each pair of a query and a document, as vLLM gives it."""
        body, size = await read_body(dispatcher, ScoreRequest, request)
        return await answer_pooling(dispatcher, body, size, request)


def _add_tokenizer_routes(app: FastAPI, dispatcher: Dispatcher) -> None:
    @app.post("/tokenize", openapi_extra=describe_body(TokenizeRequest))
    async def tokenize(request: Request) -> Response:
        """The token ids that the model would read."""
        body, size = await read_body(dispatcher, TokenizeRequest, request)
        model = await dispatcher.router.open(body.model)
        return await dispatcher.offload(size, _tokenize, model, body)

    @app.post("/detokenize", openapi_extra=describe_body(DetokenizeRequest))
    async def detokenize(request: Request) -> Response:
        """The text of token ids, with the special tokens."""
        body, size = await read_body(dispatcher, DetokenizeRequest, request)
        model = await dispatcher.router.open(body.model)
        text = await dispatcher.offload(size, model.text.detokenize, body.tokens)
        return json_response({"prompt": text})


def _tokenize(model: Model, body: TokenizeRequest) -> Response:
    encoder = model.text.encoder
    token_ids = encoder.prompt(body.input(), body.add_special_tokens is not False).token_ids
    token_strings = list(map(encoder.tokenizer.id_to_token, token_ids)) if body.return_token_strs else None
    return json_response(
        {
            "count": len(token_ids),
            "max_model_len": model.text.max_model_len,
            "tokens": token_ids,
            "token_strs": token_strings,
        }
    )


def _add_model_routes(app: FastAPI, dispatcher: Dispatcher) -> None:
    # Both dialects give a model a time of creation. The gateway's start stands for it.
    created = int(time.time())

    def describe(model: Model, name: str, request: Request) -> Json:
        if speaks_anthropic(request.scope):
            return _anthropic_model(model, name, created)
        return _openai_model(model, name, created)

    @app.get("/v1/models")
    async def list_models(request: Request) -> Response:
        envelope = {"has_more": False} if speaks_anthropic(request.scope) else {"object": "list"}
        models = [describe(model, name, request) for model in dispatcher.router.offered for name in model.names]
        return json_response({**envelope, "data": models})

    @app.get("/v1/models/{name:path}")
    async def get_model(name: str, request: Request) -> Response:
        model = dispatcher.router.find(name)
        return json_response(describe(model, name or model.name, request))


def _openai_model(model: Model, name: str, created: int) -> Json:
    parent = {"parent": model.route.name} if model.adapter else {}
    return {
        "id": name,
        "object": "model",
        "created": created,
        "owned_by": "quantmesh",
        **parent,
        "max_model_len": model.route.max_model_len,
        "capabilities": model.capabilities,
    }


def _anthropic_model(model: Model, name: str, created: int) -> Json:
    return {
        "id": name,
        "type": "model",
        "display_name": name,
        "created_at": datetime.fromtimestamp(created, UTC).isoformat(),
        "max_input_tokens": model.route.max_model_len,
    }


def _add_monitoring_routes(app: FastAPI, dispatcher: Dispatcher) -> None:
    @app.get("/health")
    async def health() -> Response:
        """200 once the server has started, while at least one model can answer."""
        if not dispatcher.router.healthy:
            raise UnavailableError("the server is starting or stopping, or no model has a worker")
        return json_response({"status": "ok"})

    @app.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        """For Prometheus."""
        text = await dispatcher.metrics.scrape(dispatcher.router, dispatcher.open_outputs)
        return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)
