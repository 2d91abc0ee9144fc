"""The `Worker` gRPC service. The engine has a thread of its own, which takes commands between steps."""

import asyncio
import contextlib
import functools
import queue
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, cast

import grpc

from quantmesh_infer.engine import Engine, Result
from quantmesh_protos import channels, errors
from quantmesh_protos.v1 import worker_pb2_grpc
from quantmesh_protos.v1.worker_pb2 import DESCRIPTOR, Command, Failure, GetLoadRequest, Load, Output, Step

_SEND_SECONDS = 0.02


@dataclass(eq=False)
class _Stream:
    steps: asyncio.Queue[Step] = field(default_factory=asyncio.Queue)
    live: set[int] = field(default_factory=set)  # its requests in the engine; for the engine's thread alone


class Worker(worker_pb2_grpc.WorkerServicer):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._loop = asyncio.get_running_loop()
        self.inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self.streams = 0
        self.driving = asyncio.ensure_future(asyncio.to_thread(self._drive))  # fails if the engine does

    async def Run(
        self, request_iterator: AsyncIterator[Command], context: grpc.aio.ServicerContext[Any, Any]
    ) -> AsyncIterator[Step]:
        stream = _Stream()

        async def receive() -> None:
            async for command in request_iterator:
                self.inbox.put(functools.partial(self._obey, stream, command))

        def close(_: object) -> None:
            self.streams -= 1
            receiving.cancel()
            self.inbox.put(functools.partial(self._abort_all, stream))

        self.streams += 1
        receiving = asyncio.create_task(receive())
        context.add_done_callback(close)  # type: ignore[arg-type]
        await context.send_initial_metadata(())
        while True:
            yield await stream.steps.get()

    async def GetLoad(self, request: GetLoadRequest, context: grpc.aio.ServicerContext[Any, Any]) -> Load:
        scheduler = self._engine.scheduler
        return Load(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            used_pages=scheduler.used_pages,
            total_pages=scheduler.pool.total,
            preemptions=scheduler.preemptions,
        )

    def _drive(self) -> None:
        """Until the inbox holds None."""
        while True:
            while not (self._engine.busy and self.inbox.empty()):
                if (work := self.inbox.get()) is None:
                    return
                work()
            self._send(self._engine.step(self._announce))

    def _announce(self, key: Hashable) -> None:
        stream, request_id = cast(tuple[_Stream, int], key)
        self._loop.call_soon_threadsafe(stream.steps.put_nowait, Step(outputs=[Output(id=request_id, alone=True)]))
        time.sleep(_SEND_SECONDS)  # so that the gateway has heard of it, should the step kill this process

    def _obey(self, stream: _Stream, command: Command) -> None:
        if not command.HasField("submit"):
            stream.live.discard(command.abort)
            self._engine.abort((stream, command.abort))
            return
        try:
            self._engine.add((stream, command.submit.id), command.submit)
            stream.live.add(command.submit.id)
        except errors.QuantmeshError as error:
            self._engine.abort((stream, command.submit.id))
            self._send([Result((stream, command.submit.id), error=error)])

    def _abort_all(self, stream: _Stream) -> None:
        while stream.live:
            self._engine.abort((stream, stream.live.pop()))

    def _send(self, results: list[Result]) -> None:
        steps: defaultdict[_Stream, Step] = defaultdict(Step)
        for result in results:
            stream, request_id = cast(tuple[_Stream, int], result.id)
            failure = Failure(code=errors.code_of(result.error), message=str(result.error)) if result.error else None
            steps[stream].outputs.append(
                Output(id=request_id, token_id=result.token_id, finish_reason=result.finish_reason, failure=failure)
            )
            if result.finish_reason or result.error:
                stream.live.discard(request_id)
        for stream, step in steps.items():
            self._loop.call_soon_threadsafe(stream.steps.put_nowait, step)


@contextlib.asynccontextmanager
async def serve_worker(engine: Engine, host: str) -> AsyncIterator[tuple[str, Worker]]:
    """Serves on a free port, and gives its address."""
    worker = Worker(engine)
    try:
        register = functools.partial(worker_pb2_grpc.add_WorkerServicer_to_server, worker)
        async with channels.serve({DESCRIPTOR: register}, host) as address:
            yield address, worker
    finally:
        worker.inbox.put(None)
        await asyncio.wait([worker.driving])
