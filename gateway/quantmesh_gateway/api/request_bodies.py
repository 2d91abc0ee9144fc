"""What the routes of every dialect do with a body: read it, describe it, and for vectors or scores also answer it."""

import dataclasses
import json
from typing import TypeVar

from fastapi import Request, Response

from quantmesh_gateway.api.embeddings import PoolingBody
from quantmesh_gateway.api.http_middleware import speaks_ollama
from quantmesh_gateway.api.openai.bodies import Body
from quantmesh_gateway.routing.dispatch import Dispatcher
from quantmesh_gateway.text.conversation import Json
from quantmesh_protos.errors import InvalidArgumentError

BodyT = TypeVar("BodyT", bound=Body)

SCHEMA_REFERENCE = "#/components/schemas/{model}"


async def read_body(dispatcher: Dispatcher, body_class: type[BodyT], request: Request) -> tuple[BodyT, int]:
    """Gives a request's body, and its size in bytes.

    Bodies are parsed here, not by FastAPI, so that a large one does not hold up the event loop.
    """
    data = request.scope["body"]
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    # A form on another site's page can be posted here, but not with this media type, and never without an Origin.
    is_json = media_type.startswith("application/") and media_type.endswith("json")
    # Ollama takes any type, and its manual's `curl` lines name none.
    if not is_json and not (speaks_ollama(request.scope) and "origin" not in request.headers):
        raise InvalidArgumentError("the body should be a JSON object, sent as application/json")
    body = await dispatcher.offload(len(data), body_class.read, data)
    return body, len(data)


def describe_body(body_class: type[Body]) -> Json:
    schema = {"$ref": SCHEMA_REFERENCE.format(model=body_class.__name__)}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


async def answer_pooling(dispatcher: Dispatcher, body: PoolingBody, size: int, request: Request) -> Response:
    record = request.scope["record"]
    model = await dispatcher.router.open(body.model, wake=True)
    pooling_request = await dispatcher.offload(size, body.pooling_request, model.text.task)
    pooling_request = dataclasses.replace(pooling_request, priority=body.priority or 0)
    vectors, _ = await dispatcher.pool(model, pooling_request, size, record)
    reply = await dispatcher.offload(vectors.nbytes, lambda: json.dumps(body.reply(vectors, record)))
    return Response(reply, media_type="application/json")
