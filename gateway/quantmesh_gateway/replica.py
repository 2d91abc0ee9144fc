"""The gateway's one stream to a replica, which carries all of its requests."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncGenerator, AsyncIterator

import grpc

from quantmesh_gateway.generation import Generation
from quantmesh_protos import channels, errors
from quantmesh_protos.v1 import worker_pb2_grpc
from quantmesh_protos.v1.inference_pb2 import Completion
from quantmesh_protos.v1.worker_pb2 import Command, Failure, Output

_RETRY_SECONDS = 0.2
_LOST = Failure(code=grpc.StatusCode.UNAVAILABLE.value[0], message="the worker stopped during this request; try again")


class Replica:
    def __init__(self, address: str) -> None:
        self.ready = False
        self._address = address
        self._ids = itertools.count()
        self._commands: asyncio.Queue[Command] = asyncio.Queue()
        self._requests: dict[int, asyncio.Queue[Output]] = {}
        self.task = asyncio.create_task(self._stay_connected())  # cancel it to hang up

    @property
    def load(self) -> int:
        return len(self._requests)

    async def generate(self, generation: Generation) -> AsyncGenerator[Completion, None]:
        """Closing the generator aborts the request."""
        if not self.ready:
            raise errors.from_code(_LOST.code, _LOST.message)
        request_id = generation.submit.id = next(self._ids)
        outputs = self._requests[request_id] = asyncio.Queue()
        self._commands.put_nowait(Command(submit=generation.submit))
        running = True
        try:
            while True:
                output = await outputs.get()
                running = not (output.finish_reason or output.HasField("failure"))
                if output.HasField("failure"):
                    raise errors.from_code(output.failure.code, output.failure.message)
                piece = generation.advance(output.token_id, output.finish_reason)
                yield piece
                if piece.finish_reason:
                    return
        finally:
            del self._requests[request_id]
            if running:
                self._commands.put_nowait(Command(abort=request_id))

    async def _stay_connected(self) -> None:
        async with channels.open_async_channel(self._address) as channel:
            while True:
                with contextlib.suppress(grpc.RpcError):
                    await self._relay(worker_pb2_grpc.WorkerStub(channel))
                await asyncio.sleep(_RETRY_SECONDS)

    async def _relay(self, worker: "worker_pb2_grpc.WorkerAsyncStub") -> None:
        commands = self._commands = asyncio.Queue()

        async def send() -> AsyncIterator[Command]:
            while True:
                yield await commands.get()

        call = worker.Run(send(), wait_for_ready=True)
        try:
            await call.wait_for_connection()
            self.ready = True
            async for step in call:
                for output in step.outputs:
                    if outputs := self._requests.get(output.id):
                        outputs.put_nowait(output)
        finally:
            self.ready = False
            call.cancel()
            for outputs in self._requests.values():
                outputs.put_nowait(Output(failure=_LOST))
