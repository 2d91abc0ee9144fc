"""Runs a REST request and sends its reply, whole or as server-sent events, in any dialect."""

import json
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Protocol, TypeVar

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from quantmesh_gateway.api.keep_alive import KeepAlive
from quantmesh_gateway.routing.access_log import Record
from quantmesh_gateway.routing.dispatch import Dispatcher, Running
from quantmesh_gateway.routing.router import Model
from quantmesh_gateway.text.conversation import Json
from quantmesh_gateway.text.generation import GenerationRequest
from quantmesh_gateway.text.output.joiner import Joiner
from quantmesh_protos.errors import QuantmeshError
from quantmesh_protos.v1.inference_pb2 import Completion

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # By default, nginx holds events back until they fill a buffer.
]


class Question(Protocol):
    """A request's body."""

    model: str | None
    stream: bool | None

    def generation_request(self) -> GenerationRequest: ...


class Reply(Protocol):
    """Words one request's reply."""

    # The refusals that this dialect's clients look for inside a stream, and not in its status.
    streamed_refusals: tuple[type[QuantmeshError], ...]

    def whole(self, results: Sequence[Completion]) -> Json: ...

    def first_events(self, prompt_tokens: int) -> str:
        """Opens the stream, before any token. `prompt_tokens` is 0 if it is not known yet."""

    def events(self, piece: Completion) -> str: ...

    def keep_alive_event(self, index: int) -> str:
        """An event that adds nothing to that output. A comment would not do, since some clients do not count it."""

    def last_events(self, error: QuantmeshError | None) -> str: ...


Q = TypeVar("Q", bound=Question)


def event(data: Json, name: str = "") -> str:
    return (f"event: {name}\n" if name else "") + f"data: {json.dumps(data, separators=(',', ':'))}\n\n"


class Answer(Response):
    """A response that generates while it is being sent. `reply` takes the question, the request's id and the model.

    `size` is that of the body, and `recalled_bytes` that of anything stored which the question refers to.
    """

    def __init__(
        self,
        dispatcher: Dispatcher,
        question: Q,
        size: int,
        reply: Callable[[Q, str, Model], Reply],
        recalled_bytes: int = 0,
    ) -> None:
        super().__init__()
        self._dispatcher = dispatcher
        self._size = size + recalled_bytes
        self._recalled_bytes = recalled_bytes
        self._question: Question = question
        self._start_reply: Callable[[str, Model], Reply] = lambda request_id, model: reply(question, request_id, model)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record = scope["record"]
        model = await self._dispatcher.router.open(self._question.model, wake=True)
        reply = self._start_reply(record.id, model)
        generating = self._generate(model, record)
        if self._question.stream:
            return await _EventStream(self._dispatcher, reply, record, send).run(generating)
        joiner = Joiner()
        size = 0
        async with generating as running:
            async for piece in running:
                joiner.add(piece)
                size += piece.ByteSize()
            body = await self._dispatcher.offload(size, lambda: json.dumps(reply.whole(joiner.finish())))
            await Response(body, media_type="application/json")(scope, receive, send)

    @asynccontextmanager
    async def _generate(self, model: Model, record: Record) -> AsyncIterator[Running]:
        with self._dispatcher.holding(self._recalled_bytes):
            request = await self._dispatcher.offload(self._size, self._question.generation_request)
            async with self._dispatcher.generate(model, request, self._size, record) as running:
                yield running


class _EventStream:
    """Opens as soon as the request has been checked, so that a bad one still gets its status.

    If the check itself takes as long as a stream may be silent, it opens then, and a refusal comes as an event.
    """

    def __init__(self, dispatcher: Dispatcher, reply: Reply, record: Record, send: Send) -> None:
        self._dispatcher = dispatcher
        self._reply = reply
        self._record = record
        self._send = send
        self._is_open = False
        self._has_headers = False
        self._keep_alive = KeepAlive(self._send_events, lambda index: self._open(0) or reply.keep_alive_event(index))

    async def run(self, generating: AbstractAsyncContextManager[Running]) -> None:
        failure = None
        try:
            await self._keep_alive.during(self._relay(generating))
        except ConnectionError:
            raise
        except Exception as error:
            if not self._is_open and not isinstance(error, self._reply.streamed_refusals):
                raise
            failure = error if isinstance(error, QuantmeshError) else self._record.blame(error)
            self._record.status = str(failure.http_status)
        await self._send_events(self._open(0) + self._reply.last_events(failure), more=False)

    async def _relay(self, generating: AbstractAsyncContextManager[Running]) -> None:
        async with generating as running:
            if opening := self._open(running.prompt_tokens):
                await self._keep_alive.write(opening)
            async for piece in running:
                if piece.prompt_logprobs:
                    events = await self._dispatcher.offload(piece.ByteSize(), self._reply.events, piece)
                else:
                    events = self._reply.events(piece)
                if events:
                    await self._keep_alive.write(events, piece)

    def _open(self, prompt_tokens: int) -> str:
        """Gives the opening events, unless they have been given."""
        was_open = self._is_open
        self._is_open = True
        return "" if was_open else self._reply.first_events(prompt_tokens)

    async def _send_events(self, events: str, more: bool = True) -> None:
        if not self._has_headers:
            self._has_headers = True
            await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await self._send({"type": "http.response.body", "body": events.encode(), "more_body": more})
