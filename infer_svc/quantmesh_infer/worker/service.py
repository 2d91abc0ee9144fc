"""The `Worker` gRPC service. The engine has a thread of its own, which takes commands between steps."""

import asyncio
import contextlib
import functools
import logging
import queue
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Hashable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar, cast

import grpc

from quantmesh_infer.engine.interface import Engine, Result
from quantmesh_infer.engine.request_group import RequestGroup
from quantmesh_infer.engine.sampling.grammars import Grammars
from quantmesh_protos import errors
from quantmesh_protos.failures import failed, is_last
from quantmesh_protos.runtime import guards
from quantmesh_protos.v1 import worker_pb2_grpc
from quantmesh_protos.v1.worker_pb2 import (
    DESCRIPTOR,
    CachedCount,
    Command,
    GetLoadRequest,
    Group,
    Load,
    Output,
    Outputs,
    Submit,
)

if TYPE_CHECKING:
    from llguidance import LLMatcher

logger = logging.getLogger(__name__)

T = TypeVar("T")

# Before a quarantined request's step, the engine's thread waits this long for the notice to reach the gateway.
_NOTICE_SECONDS = 0.02

# A message takes a millisecond from the cores that the kernels use, so steps within this time share one.
# It is too short for a reader to notice.
_COALESCE_SECONDS = 0.025


@dataclass(eq=False)
class _Stream:
    """The state of one gateway's stream. The engine knows a request by the pair of its stream and its id."""

    # These messages wait to be sent to the gateway. None ends the stream.
    outbox: asyncio.Queue[Outputs | None] = field(default_factory=asyncio.Queue)
    grammars: Grammars | None = None
    groups: dict[int, RequestGroup] = field(default_factory=dict)
    # These tasks compile the grammars of requests that are not in the engine yet.
    compiling: dict[int, asyncio.Task[None]] = field(default_factory=dict)
    # Only the engine's thread may use the last two.
    in_engine: set[int] = field(default_factory=set)
    awaiting_first_output: set[int] = field(default_factory=set)


def _split_key(key: Hashable) -> tuple[_Stream, int]:
    return cast(tuple[_Stream, int], key)


def _is_urgent(result: Result) -> bool:
    """Tells whether an output is a request's first or last, which is sent without delay."""
    stream, request_id = _split_key(result.id)
    return request_id in stream.awaiting_first_output or is_last(result.output)


class Worker(worker_pb2_grpc.WorkerServicer):
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.open_streams = 0
        self.busy = False
        self._progressed = False
        self._loop = asyncio.get_running_loop()
        # The engine's thread runs these between steps. None ends it.
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        # This future fails if the engine does.
        self.engine_thread = asyncio.ensure_future(asyncio.to_thread(self._run_engine))

    async def Run(
        self, request_iterator: AsyncIterator[Command], context: grpc.aio.ServicerContext[Any, Any]
    ) -> AsyncIterator[Outputs]:
        stream = _Stream()

        async def receive() -> None:
            try:
                async for command in request_iterator:
                    self._handle_command(stream, command)
            except Exception:
                # Ending the stream makes the gateway submit its requests again.
                logger.exception("A gateway's commands cannot be read")
                stream.outbox.put_nowait(None)

        def close(_: object) -> None:
            self.open_streams -= 1
            for task in (receiving, *stream.compiling.values()):
                task.cancel()
            self.run_between_steps(functools.partial(self._abort_all, stream))

        self.open_streams += 1
        receiving = asyncio.create_task(receive())
        context.add_done_callback(close)  # type: ignore[arg-type]
        await context.send_initial_metadata(())
        while (message := await stream.outbox.get()) is not None:
            yield message

    async def GetLoad(self, request: GetLoadRequest, context: grpc.aio.ServicerContext[Any, Any]) -> Load:
        return self.engine.load()

    async def CountCached(self, request: Group, context: grpc.aio.ServicerContext[Any, Any]) -> CachedCount:
        count_cached = self.engine.capabilities.count_cached
        if not count_cached or not request.prompts:
            return CachedCount()
        tokens = await asyncio.to_thread(lambda: count_cached(RequestGroup(request, self.engine.vocab_size)))
        return CachedCount(tokens=tokens)

    async def call_between_steps(self, work: Callable[[], T]) -> T:
        """Has the engine's thread do some work, and waits for its result."""
        outcome = Future[T]()
        self.run_between_steps(lambda: outcome.set_result(work()))
        return await asyncio.shield(asyncio.wrap_future(outcome))

    def run_between_steps(self, work: Callable[[], None]) -> None:
        """Queues work for the engine's thread, which is the only one that may change the engine."""
        self._inbox.put(work)

    def take_progress(self) -> bool:
        """Tells whether the engine's thread has finished a step or taken a command since the last call."""
        progressed = self._progressed
        self._progressed = False
        return progressed

    async def stop(self) -> None:
        self._inbox.put(None)
        await asyncio.wait([self.engine_thread])

    def _handle_command(self, stream: _Stream, command: Command) -> None:
        match command.WhichOneof("command"):
            case "vocabulary":
                stream.grammars = Grammars(command.vocabulary)
            case "group":
                stream.groups[command.group.id] = RequestGroup(command.group, self.engine.vocab_size)
            case "forget":
                del stream.groups[command.forget]
            case "submit":
                self._submit(stream, command.submit)
            case "abort" if command.abort in stream.compiling:
                stream.compiling.pop(command.abort).cancel()
            case "abort":
                self.run_between_steps(functools.partial(self._abort, stream, command.abort))

    def _submit(self, stream: _Stream, submit: Submit) -> None:
        group = stream.groups[submit.group]
        if group.grammar and stream.grammars:
            compiling = self._compile_and_add(stream, stream.grammars, group, submit)
            stream.compiling[submit.id] = asyncio.create_task(compiling)
        else:
            self.run_between_steps(functools.partial(self._add, stream, group, submit, None))

    async def _compile_and_add(self, stream: _Stream, grammars: Grammars, group: RequestGroup, submit: Submit) -> None:
        """Compiles a request's grammar on another thread than the engine's, so that running requests do not wait."""
        try:
            matcher = await asyncio.to_thread(grammars.start, group.grammar, submit.resumed_token_ids)
            self.run_between_steps(functools.partial(self._add, stream, group, submit, matcher))
        except asyncio.CancelledError:
            raise
        except BaseException as error:  # A panic in llguidance is not an `Exception`.
            if not isinstance(error, errors.QuantmeshError):
                logger.exception("A grammar could not be compiled")
                error = errors.InternalError(f"the grammar could not be compiled: {type(error).__name__}")
            self.run_between_steps(functools.partial(self._send, [Result((stream, submit.id), failed(error))]))
        del stream.compiling[submit.id]

    # The methods below run on the engine's thread.

    def _run_engine(self) -> None:
        unsent: list[Result] = []
        last_sent = 0.0
        while True:
            # Commands come before the next step, and an idle engine waits for one.
            while not self.engine.busy or not self._inbox.empty():
                self._send(unsent)
                unsent = []
                self.busy = False
                work = self._inbox.get()
                if work is None:
                    return
                self.busy = True
                self._progressed = True
                work()
            results = self.engine.step(self._announce_running)
            unsent += results
            self._progressed = True
            if time.monotonic() > last_sent + _COALESCE_SECONDS or any(map(_is_urgent, results)):
                self._send(unsent)
                unsent = []
                last_sent = time.monotonic()

    def _announce_running(self, key: Hashable, quarantined: bool) -> None:
        """Tells the gateway that a request is about to run, so that it knows which to blame if this process dies."""
        stream, request_id = _split_key(key)
        notice = Output(id=request_id, running=True, quarantined=quarantined)
        self._loop.call_soon_threadsafe(stream.outbox.put_nowait, Outputs(outputs=[notice]))
        if quarantined:
            time.sleep(_NOTICE_SECONDS)

    def _add(self, stream: _Stream, group: RequestGroup, submit: Submit, matcher: "LLMatcher | None") -> None:
        try:
            self.engine.add((stream, submit.id), group, submit, matcher)
            stream.in_engine.add(submit.id)
            stream.awaiting_first_output.add(submit.id)
        except errors.QuantmeshError as error:
            self._abort(stream, submit.id)
            self._send([Result((stream, submit.id), failed(error))])

    def _abort(self, stream: _Stream, request_id: int) -> None:
        stream.in_engine.discard(request_id)
        stream.awaiting_first_output.discard(request_id)
        self.engine.abort((stream, request_id))

    def _abort_all(self, stream: _Stream) -> None:
        while stream.in_engine:
            self.engine.abort((stream, stream.in_engine.pop()))

    def _send(self, results: list[Result]) -> None:
        """Sends each gateway its results in one message."""
        messages: defaultdict[_Stream, Outputs] = defaultdict(Outputs)
        for key, output in results:
            stream, request_id = _split_key(key)
            output.id = request_id
            messages[stream].outputs.append(output)
            stream.awaiting_first_output.discard(request_id)
            if is_last(output):
                stream.in_engine.discard(request_id)
        for stream, message in messages.items():
            self._loop.call_soon_threadsafe(stream.outbox.put_nowait, message)


@contextlib.asynccontextmanager
async def serve_worker(engine: Engine, host: str, secret: str) -> AsyncIterator[tuple[str, Worker]]:
    """Serves an engine on a free port, and yields the address and the service."""
    worker = Worker(engine)
    try:
        register = functools.partial(worker_pb2_grpc.add_WorkerServicer_to_server, worker)
        async with guards.serve_to_mesh({DESCRIPTOR: register}, host, 0, secret) as address:
            yield address, worker
    finally:
        await worker.stop()
