"""The gateway's one stream to a replica, which carries all of its requests."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence

import grpc

from quantmesh_protos import channels, errors
from quantmesh_protos.v1 import worker_pb2_grpc
from quantmesh_protos.v1.worker_pb2 import Command, Output, Submit

_RETRY_SECONDS = 0.2
_REMEMBERED_PREFIXES = 4096


class ReplicaLostError(Exception):
    pass


class Replica:
    """`changed` is called whenever `ready` does."""

    def __init__(self, address: str, changed: Callable[[], None]) -> None:
        self.ready = False
        self._address, self._changed = address, changed
        self._retired = False
        self._ids = itertools.count()
        self._commands: asyncio.Queue[Command] = asyncio.Queue()
        self._requests: dict[int, asyncio.Queue[Output | None]] = {}  # None: the stream has broken
        self._prefixes: dict[bytes, None] = {}  # the stalest first
        self.task = asyncio.create_task(self._stay_connected())  # cancel it to hang up

    @property
    def load(self) -> int:
        return len(self._requests)

    def held(self, prefixes: Sequence[bytes]) -> int:
        """How many of a prompt's prefixes it was sent lately."""
        return sum(1 for _ in itertools.takewhile(self._prefixes.__contains__, prefixes))

    def remember(self, prefixes: Sequence[bytes]) -> None:
        for prefix in reversed(prefixes):
            self._prefixes[prefix] = self._prefixes.pop(prefix, None)
        for stale in list(itertools.islice(self._prefixes, max(0, len(self._prefixes) - _REMEMBERED_PREFIXES))):
            del self._prefixes[stale]

    def retire(self) -> None:
        """Hang up once its requests have finished, which tells the replica that it is drained."""
        self._retired = True
        if not self._requests or not self.ready:
            self.task.cancel()

    async def run(self, submit: Submit) -> AsyncGenerator[Output, None]:
        """Closing the generator aborts the request."""
        request_id = submit.id = next(self._ids)
        outputs = self._requests[request_id] = asyncio.Queue()
        commands = self._commands
        commands.put_nowait(Command(submit=submit))
        running = True
        try:
            while running:
                if (output := await outputs.get()) is None:
                    raise ReplicaLostError
                running = not (output.finish_reason or output.HasField("failure"))
                if output.HasField("failure"):
                    raise errors.from_code(output.failure.code, output.failure.message)
                yield output
        finally:
            del self._requests[request_id]
            if running:
                commands.put_nowait(Command(abort=request_id))
            if self._retired:
                self.retire()

    async def _stay_connected(self) -> None:
        async with channels.open_async_channel(self._address) as channel:
            while not self._retired:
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
            self._changed()
            async for step in call:
                for output in step.outputs:
                    if outputs := self._requests.get(output.id):
                        outputs.put_nowait(output)
        finally:
            self.ready = False
            self._changed()
            call.cancel()
            for outputs in self._requests.values():
                outputs.put_nowait(None)
