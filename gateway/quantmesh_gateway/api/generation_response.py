"""Runs a REST request that generates, and sends its reply, whole or as server-sent events, in any dialect."""

import functools
import json
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Protocol, TypeVar

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from quantmesh_gateway.api.keep_alive import KeepAlive
from quantmesh_gateway.routing.access_log import RequestRecord
from quantmesh_gateway.routing.dispatch import Dispatcher, RunningRequest
from quantmesh_gateway.routing.router import Model
from quantmesh_gateway.text.conversation import Json
from quantmesh_gateway.text.generation import GenerationRequest
from quantmesh_gateway.text.output.joiner import Joiner
from quantmesh_protos.errors import QuantmeshError
from quantmesh_protos.v1.inference_pb2 import Completion

_EVENT_STREAM = "text/event-stream; charset=utf-8"
_STREAM_HEADERS = [
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # By default, nginx holds events back until they fill a buffer.
]


class GenerationBody(Protocol):
    """The body of a request that generates, in any dialect."""

    model: str | None
    stream: bool | None

    def generation_request(self) -> GenerationRequest: ...


class ReplyWriter(Protocol):
    """Writes one request's reply in its dialect, either whole or as the events of a stream."""

    # This dialect's clients look for these refusals inside a stream, and not in its status.
    streamed_refusals: tuple[type[QuantmeshError], ...]

    def whole(self, results: Sequence[Completion]) -> Json: ...

    def first_events(self, prompt_tokens: int) -> str:
        """Opens the stream, before any token. `prompt_tokens` is 0 if it is not known yet."""

    def events(self, piece: Completion) -> str: ...

    def keep_alive_event(self, index: int) -> str:
        """Gives an event that adds nothing to that output. A comment would not do, since some clients ignore it."""

    def last_events(self, error: QuantmeshError | None) -> str: ...


BodyT = TypeVar("BodyT", bound=GenerationBody)


def server_sent_event(data: Json, name: str = "") -> str:
    name_line = f"event: {name}\n" if name else ""
    return f"{name_line}data: {json.dumps(data, separators=(',', ':'))}\n\n"


class GenerationResponse(Response):
    """A response that generates while it is being sent.

    `make_writer` takes the body, the request's id and the model. `referenced_bytes` is the size of anything stored
    to which the body refers. `stream_type` is the media type of the writer's events.
    """

    def __init__(
        self,
        dispatcher: Dispatcher,
        body: BodyT,
        body_bytes: int,
        make_writer: Callable[[BodyT, str, Model], ReplyWriter],
        referenced_bytes: int = 0,
        stream_type: str = _EVENT_STREAM,
    ) -> None:
        super().__init__()
        self._dispatcher = dispatcher
        self._request_body: GenerationBody = body
        self._request_bytes = body_bytes + referenced_bytes
        self._referenced_bytes = referenced_bytes
        self._stream_type = stream_type
        self._make_writer: Callable[[str, Model], ReplyWriter] = functools.partial(make_writer, body)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record = scope["record"]
        model = await self._dispatcher.router.open(self._request_body.model, wake=True)
        writer = self._make_writer(record.id, model)
        generating = self._generate(model, record)
        if self._request_body.stream:
            await _EventStream(self._dispatcher, writer, record, send, self._stream_type).run(generating)
            return
        # The request stays open until its reply is sent, so that a gateway that drains waits for that.
        async with generating as running:
            reply = await self._whole_reply(running, writer)
            await Response(reply, media_type="application/json")(scope, receive, send)

    async def _whole_reply(self, running: RunningRequest, writer: ReplyWriter) -> str:
        joiner = Joiner()
        reply_bytes = 0
        async for piece in running:
            joiner.add(piece)
            reply_bytes += piece.ByteSize()
        return await self._dispatcher.offload(reply_bytes, lambda: json.dumps(writer.whole(joiner.finish())))

    @asynccontextmanager
    async def _generate(self, model: Model, record: RequestRecord) -> AsyncIterator[RunningRequest]:
        # The middleware already counts the body's own bytes.
        with self._dispatcher.holding(self._referenced_bytes):
            request = await self._dispatcher.offload(self._request_bytes, self._request_body.generation_request)
            async with self._dispatcher.generate(model, request, self._request_bytes, record) as running:
                yield running


class _EventStream:
    """Sends a reply as a stream of its dialect's events.

    The stream opens as soon as the request has been checked, so that a bad one still gets its status. If the check
    itself takes as long as a stream may be silent, the stream opens then, and a refusal comes as an event.
    """

    def __init__(
        self, dispatcher: Dispatcher, writer: ReplyWriter, record: RequestRecord, send: Send, media_type: str
    ) -> None:
        self._dispatcher = dispatcher
        self._writer = writer
        self._record = record
        self._send = send
        self._headers = [(b"content-type", media_type.encode()), *_STREAM_HEADERS]
        self._is_open = False
        self._has_sent_headers = False
        self._keep_alive = KeepAlive(self._send_events, self._filler)

    async def run(self, generating: AbstractAsyncContextManager[RunningRequest]) -> None:
        failure = None
        try:
            await self._keep_alive.during(self._relay(generating))
        except ConnectionError:
            raise
        except Exception as error:
            if not self._is_open and not isinstance(error, self._writer.streamed_refusals):
                raise
            failure = self._record.error_for_client(error)
            self._record.status = str(failure.http_status)
        await self._send_events(self._opening_events() + self._writer.last_events(failure), more=False)

    async def _relay(self, generating: AbstractAsyncContextManager[RunningRequest]) -> None:
        async with generating as running:
            if opening := self._opening_events(running.prompt_tokens):
                await self._keep_alive.write(opening)
            async for piece in running:
                # A whole prompt's log-probabilities take too long to write on the event loop.
                if piece.prompt_logprobs:
                    events = await self._dispatcher.offload(piece.ByteSize(), self._writer.events, piece)
                else:
                    events = self._writer.events(piece)
                if events:
                    await self._keep_alive.write(events, piece)

    def _filler(self, index: int) -> str:
        return self._opening_events() or self._writer.keep_alive_event(index)

    def _opening_events(self, prompt_tokens: int = 0) -> str:
        """Gives the events that open the stream, or nothing if they have been given."""
        if self._is_open:
            return ""
        self._is_open = True
        return self._writer.first_events(prompt_tokens)

    async def _send_events(self, events: str, more: bool = True) -> None:
        if not self._has_sent_headers:
            self._has_sent_headers = True
            await self._send({"type": "http.response.start", "status": 200, "headers": self._headers})
        await self._send({"type": "http.response.body", "body": events.encode(), "more_body": more})
