"""The gateway's one stream to a replica, which carries all of its requests."""

import asyncio
import contextlib
import itertools
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence

import grpc

from quantmesh_gateway.text.model_text import ModelText
from quantmesh_protos.failures import check_output, is_last
from quantmesh_protos.runtime import channels, keys, tasks
from quantmesh_protos.v1 import worker_pb2_grpc
from quantmesh_protos.v1.worker_pb2 import Command, GetLoadRequest, Group, Load, Output, Submit

_RETRY_SECONDS = 0.2
_REMEMBERED_PREFIXES = 4096


class ReplicaLostError(Exception):
    pass


class ReplicaConnection:
    """Keeps one stream open to a replica. `changed` is called whenever `ready` does."""

    def __init__(self, address: str, secret: str, changed: Callable[[], None]) -> None:
        self.ready = False
        self._address, self._secret, self._changed = address, secret, changed
        self._worker: worker_pb2_grpc.WorkerAsyncStub | None = None
        self._vocabulary_ends: tuple[int, ...] | None = None  # the end tokens of the last vocabulary that was sent
        self._retired = False
        self._ids = itertools.count()
        self._commands: asyncio.Queue[Command | None] = asyncio.Queue()  # None ends the stream
        self._requests: dict[int, asyncio.Queue[Output | None]] = {}  # None: the stream has broken
        self._open_outputs: Counter[int] = Counter()  # by the id of each group that this stream has sent
        self._block_hashes: dict[bytes, None] = {}  # the stalest first
        self.task = tasks.supervise("carries requests to a replica", self._stay_connected)  # cancel it to hang up

    @property
    def load(self) -> int:
        return len(self._requests)

    def held(self, block_hashes: Sequence[bytes]) -> int:
        """Counts how many of a prompt's blocks it was sent lately."""
        return sum(1 for _ in itertools.takewhile(self._block_hashes.__contains__, block_hashes))

    def remember(self, block_hashes: Sequence[bytes]) -> None:
        for prefix in reversed(block_hashes):
            self._block_hashes[prefix] = self._block_hashes.pop(prefix, None)
        for stale in list(itertools.islice(self._block_hashes, max(0, len(self._block_hashes) - _REMEMBERED_PREFIXES))):
            del self._block_hashes[stale]

    def retire(self) -> None:
        """Hang up once its requests have finished, which tells the replica that it is drained."""
        self._retired = True
        if not self._requests or not self.ready:
            self.task.cancel()

    async def run(self, group: Group, submit: Submit, text: ModelText) -> AsyncGenerator[Output, None]:
        """Submits one output, and yields its tokens.

        Closing the generator aborts the request. Its group is sent once, for all of its outputs that are open.
        """
        request_id = submit.id = next(self._ids)
        outputs = self._requests[request_id] = asyncio.Queue()
        commands, open_outputs = self._commands, self._open_outputs
        # An adapter has its base's tokenizer, but may have another end token.
        if group.grammar and self._vocabulary_ends != text.encoder.end_token_ids:
            commands.put_nowait(Command(vocabulary=text.vocabulary()))
            self._vocabulary_ends = text.encoder.end_token_ids
        if not open_outputs[group.id]:
            commands.put_nowait(Command(group=group))
        open_outputs[group.id] += 1
        commands.put_nowait(Command(submit=submit))
        running = True
        try:
            while running:
                if (output := await outputs.get()) is None:
                    raise ReplicaLostError
                running = not is_last(output)
                yield check_output(output)
        finally:
            del self._requests[request_id]
            if running:
                commands.put_nowait(Command(abort=request_id))
            open_outputs[group.id] -= 1
            if not open_outputs[group.id]:
                del open_outputs[group.id]
                commands.put_nowait(Command(forget=group.id))
            if self._retired:
                self.retire()

    async def ask_load(self, seconds: float) -> Load | None:
        if self._worker and self.ready:
            with contextlib.suppress(grpc.RpcError):
                return await self._worker.GetLoad(
                    GetLoadRequest(), timeout=seconds, metadata=keys.bearing(self._secret)
                )
        return None

    async def _stay_connected(self) -> None:
        async with channels.open_mesh_channel(self._address, self._secret) as channel:
            self._worker = worker = worker_pb2_grpc.WorkerStub(channel)
            while not self._retired:
                with contextlib.suppress(grpc.RpcError):
                    await self._relay(worker)
                await asyncio.sleep(_RETRY_SECONDS)

    async def _relay(self, worker: "worker_pb2_grpc.WorkerAsyncStub") -> None:
        commands = self._commands = asyncio.Queue()
        self._vocabulary_ends = None
        self._open_outputs = Counter()

        async def send() -> AsyncIterator[Command]:
            while (command := await commands.get()) is not None:
                yield command

        call = worker.Run(send(), wait_for_ready=True, metadata=keys.bearing(self._secret))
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
            commands.put_nowait(None)  # or gRPC's task that reads them would be left waiting
            for outputs in self._requests.values():
                outputs.put_nowait(None)
