"""Runs a REST request and sends its reply, whole or as server-sent events, in any dialect."""

import json
from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from quantmesh_gateway.routing.access_log import Record
from quantmesh_gateway.routing.dispatch import Dispatcher, Pieces
from quantmesh_gateway.routing.router import Model
from quantmesh_gateway.text.conversation import Json
from quantmesh_gateway.text.generation import GenerationRequest
from quantmesh_gateway.text.joiner import Joiner
from quantmesh_protos.errors import QuantmeshError
from quantmesh_protos.v1.inference_pb2 import Completion


class Question(Protocol):
    """A request's body."""

    model: str | None
    stream: bool | None

    def generation_request(self) -> GenerationRequest: ...


class Reply(Protocol):
    """Words one request's reply."""

    def whole(self, results: Sequence[Completion]) -> Json: ...

    def events(self, piece: Completion) -> str: ...

    def last_events(self, error: QuantmeshError | None) -> str: ...


Q = TypeVar("Q", bound=Question)


def event(data: Json, name: str = "") -> str:
    return (f"event: {name}\n" if name else "") + f"data: {json.dumps(data, separators=(',', ':'))}\n\n"


class Answer(Response):
    """A response that generates while it is being sent. `reply` takes the question, the request's id and the model."""

    def __init__(self, dispatcher: Dispatcher, question: Q, size: int, reply: Callable[[Q, str, Model], Reply]) -> None:
        super().__init__()
        self._dispatcher, self._size = dispatcher, size
        self._question: Question = question
        self._start_reply: Callable[[str, Model], Reply] = lambda request_id, model: reply(question, request_id, model)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        dispatcher, question, record = self._dispatcher, self._question, scope["record"]
        model = await dispatcher.router.open(question.model, wake=True)
        reply, joiner = self._start_reply(record.id, model), Joiner()
        request = await dispatcher.offload(self._size, question.generation_request)
        async with dispatcher.generate(model, request, self._size, record) as pieces:
            if question.stream:
                return await self._stream(reply, pieces, record, send)
            size = 0
            async for piece in pieces:
                joiner.add(piece)
                size += piece.ByteSize()
            body = await dispatcher.offload(size, lambda: json.dumps(reply.whole(joiner.finish())))
            await Response(body, media_type="application/json")(scope, receive, send)

    async def _stream(self, reply: Reply, pieces: Pieces, record: Record, send: Send) -> None:
        headers = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        failure = None
        try:
            async for piece in pieces:
                if piece.prompt_logprobs:
                    data = await self._dispatcher.offload(piece.ByteSize(), reply.events, piece)
                else:
                    data = reply.events(piece)
                if data:
                    await send({"type": "http.response.body", "body": data.encode(), "more_body": True})
        except QuantmeshError as error:
            failure, record.status = error, str(error.http_status)
        await send({"type": "http.response.body", "body": reply.last_events(failure).encode()})
