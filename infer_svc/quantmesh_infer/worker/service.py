"""The `Worker` gRPC service. The engine has a thread of its own, which takes commands between steps."""

import asyncio
import contextlib
import functools
import logging
import queue
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, cast

import grpc

from quantmesh_infer.engine.interface import Engine, Result
from quantmesh_infer.engine.request_group import RequestGroup
from quantmesh_infer.engine.sampling.grammars import Grammars
from quantmesh_protos import errors
from quantmesh_protos.failures import failed, is_last
from quantmesh_protos.runtime import guards
from quantmesh_protos.v1 import worker_pb2_grpc
from quantmesh_protos.v1.worker_pb2 import DESCRIPTOR, Command, GetLoadRequest, Load, Output, Outputs, Submit

if TYPE_CHECKING:
    from llguidance import LLMatcher

logger = logging.getLogger(__name__)

_SEND_SECONDS = 0.02
# A message costs a millisecond of the cores that the kernels use, so quick steps share one. A reader cannot tell.
_HOLD_SECONDS = 0.025


@dataclass(eq=False)
class _Stream:
    steps: asyncio.Queue[Outputs | None] = field(default_factory=asyncio.Queue)  # None ends it
    live: set[int] = field(default_factory=set)  # its requests in the engine; for the engine's thread alone
    fresh: set[int] = field(default_factory=set)  # those of them that have no token yet
    grammars: Grammars | None = None
    groups: dict[int, RequestGroup] = field(default_factory=dict)
    preparing: dict[int, asyncio.Task[None]] = field(default_factory=dict)


def _is_awaited(result: Result) -> bool:
    """A request's first output, or its last."""
    stream, request_id = cast(tuple[_Stream, int], result.id)
    return request_id in stream.fresh or is_last(result.output)


class Worker(worker_pb2_grpc.WorkerServicer):
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._loop = asyncio.get_running_loop()
        self.inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self.streams = 0
        self.busy = self._progressed = False
        self.driving = asyncio.ensure_future(asyncio.to_thread(self._drive))  # fails if the engine does

    async def Run(
        self, request_iterator: AsyncIterator[Command], context: grpc.aio.ServicerContext[Any, Any]
    ) -> AsyncIterator[Outputs]:
        stream = _Stream()

        async def receive() -> None:
            """If it fails, so does the stream, and the gateway submits its requests again."""
            try:
                async for command in request_iterator:
                    self._take(stream, command)
            except Exception:
                logger.exception("A gateway's commands cannot be read")
                stream.steps.put_nowait(None)

        def close(_: object) -> None:
            self.streams -= 1
            for task in (receiving, *stream.preparing.values()):
                task.cancel()
            self.inbox.put(functools.partial(self._abort_all, stream))

        self.streams += 1
        receiving = asyncio.create_task(receive())
        context.add_done_callback(close)  # type: ignore[arg-type]
        await context.send_initial_metadata(())
        while (step := await stream.steps.get()) is not None:
            yield step

    async def GetLoad(self, request: GetLoadRequest, context: grpc.aio.ServicerContext[Any, Any]) -> Load:
        return self.engine.load()

    def take_progress(self) -> bool:
        """Whether the engine's thread has finished a step or a command since the last call."""
        progressed, self._progressed = self._progressed, False
        return progressed

    def _drive(self) -> None:
        """Until the inbox holds None."""
        held: list[Result] = []
        sent = 0.0
        while True:
            while not (self.engine.busy and self.inbox.empty()):
                self._send(held)
                held, self.busy = [], False
                if (work := self.inbox.get()) is None:
                    return
                self.busy = self._progressed = True
                work()
            held += (results := self.engine.step(self._announce))
            self._progressed = True
            if time.monotonic() > sent + _HOLD_SECONDS or any(map(_is_awaited, results)):
                self._send(held)
                held, sent = [], time.monotonic()

    def _announce(self, key: Hashable, quarantined: bool) -> None:
        stream, request_id = cast(tuple[_Stream, int], key)
        notice = Output(id=request_id, running=True, quarantined=quarantined)
        self._loop.call_soon_threadsafe(stream.steps.put_nowait, Outputs(outputs=[notice]))
        if quarantined:
            time.sleep(_SEND_SECONDS)  # so that the gateway has heard of it, should the step kill this process

    async def _prepare(self, stream: _Stream, grammars: Grammars, shared: RequestGroup, submit: Submit) -> None:
        """A grammar is compiled beside the engine's thread, so that running requests do not wait for it."""
        try:
            matcher = await asyncio.to_thread(grammars.start, shared.grammar, submit.resumed_token_ids)
            self.inbox.put(functools.partial(self._add, stream, shared, submit, matcher))
        except asyncio.CancelledError:
            raise
        except BaseException as error:  # a panic in llguidance is no `Exception`
            if not isinstance(error, errors.QuantmeshError):
                logger.exception("A grammar could not be compiled")
                error = errors.InternalError(f"the grammar could not be compiled: {type(error).__name__}")
            self.inbox.put(functools.partial(self._send, [Result((stream, submit.id), failed(error))]))
        del stream.preparing[submit.id]

    def _take(self, stream: _Stream, command: Command) -> None:
        match command.WhichOneof("command"):
            case "vocabulary":
                stream.grammars = Grammars(command.vocabulary)
            case "group":
                stream.groups[command.group.id] = RequestGroup(command.group, self.engine.vocab_size)
            case "forget":
                del stream.groups[command.forget]
            case "submit":
                submit, shared = command.submit, stream.groups[command.submit.group]
                if shared.grammar and stream.grammars:
                    stream.preparing[submit.id] = asyncio.create_task(
                        self._prepare(stream, stream.grammars, shared, submit)
                    )
                else:
                    self.inbox.put(functools.partial(self._add, stream, shared, submit, None))
            case "abort" if command.abort in stream.preparing:
                stream.preparing.pop(command.abort).cancel()
            case "abort":
                self.inbox.put(functools.partial(self._abort, stream, command.abort))

    def _add(self, stream: _Stream, shared: RequestGroup, submit: Submit, matcher: "LLMatcher | None") -> None:
        try:
            self.engine.add((stream, submit.id), shared, submit, matcher)
            stream.live.add(submit.id)
            stream.fresh.add(submit.id)
        except errors.QuantmeshError as error:
            self._abort(stream, submit.id)
            self._send([Result((stream, submit.id), failed(error))])

    def _abort(self, stream: _Stream, request_id: int) -> None:
        stream.live.discard(request_id)
        stream.fresh.discard(request_id)
        self.engine.abort((stream, request_id))

    def _abort_all(self, stream: _Stream) -> None:
        while stream.live:
            self.engine.abort((stream, stream.live.pop()))

    def _send(self, results: list[Result]) -> None:
        steps: defaultdict[_Stream, Outputs] = defaultdict(Outputs)
        for key, output in results:
            stream, output.id = cast(tuple[_Stream, int], key)
            steps[stream].outputs.append(output)
            stream.fresh.discard(output.id)
            if is_last(output):
                stream.live.discard(output.id)
        for stream, step in steps.items():
            self._loop.call_soon_threadsafe(stream.steps.put_nowait, step)


@contextlib.asynccontextmanager
async def serve_worker(engine: Engine, host: str, secret: str) -> AsyncIterator[tuple[str, Worker]]:
    """Serves on a free port, and gives its address."""
    worker = Worker(engine)
    try:
        register = functools.partial(worker_pb2_grpc.add_WorkerServicer_to_server, worker)
        async with guards.serve_to_mesh({DESCRIPTOR: register}, host, 0, secret) as address:
            yield address, worker
    finally:
        worker.inbox.put(None)
        await asyncio.wait([worker.driving])
