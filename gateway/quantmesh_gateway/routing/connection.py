"""The gateway's one stream to a replica, which carries all of its requests. No token passes through Ray.

What the outputs of a request share is sent once, as their group, and the worker holds it once.
"""

import asyncio
import functools
import itertools
from collections import Counter, OrderedDict
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from typing import TypeVar

import grpc

from quantmesh_gateway.routing.crash_history import RecentLosses
from quantmesh_gateway.text.model_text import ModelText
from quantmesh_protos.failures import check_output, is_last
from quantmesh_protos.runtime import channels, keys, retry, tasks
from quantmesh_protos.v1 import worker_pb2_grpc
from quantmesh_protos.v1.worker_pb2 import Command, GetLoadRequest, Group, Load, Output, Submit

_RETRY_SECONDS = 0.2
_REMEMBERED_BLOCKS = 4096

T = TypeVar("T")


class ReplicaLostError(Exception):
    """The stream to a replica broke while it had the request."""


async def _answer_if_any(call: Awaitable[T]) -> T | None:
    try:
        return await call
    except grpc.RpcError:
        return None
    except asyncio.CancelledError:
        # gRPC cancels a call when its channel closes, as a retired replica's does. That must not end the caller.
        caller = asyncio.current_task()
        if caller and caller.cancelling():
            raise
        return None


class _StreamState:
    """The commands for one stream, and what its worker has been told. A new stream starts from nothing."""

    def __init__(self) -> None:
        # None ends the stream.
        self.commands: asyncio.Queue[Command | None] = asyncio.Queue()
        self._open_outputs_by_group: Counter[int] = Counter()
        self._vocabulary_end_tokens: tuple[int, ...] | None = None

    def submit(self, group: Group, submit: Submit, text: ModelText) -> None:
        """Submits an output, after its vocabulary and its group if the worker lacks them."""
        # An adapter has its base's tokenizer, but may have another end token.
        if group.grammar and self._vocabulary_end_tokens != text.encoder.end_token_ids:
            self.commands.put_nowait(Command(vocabulary=text.vocabulary()))
            self._vocabulary_end_tokens = text.encoder.end_token_ids
        if not self._open_outputs_by_group[group.id]:
            self.commands.put_nowait(Command(group=group))
        self._open_outputs_by_group[group.id] += 1
        self.commands.put_nowait(Command(submit=submit))

    def abort(self, request_id: int) -> None:
        self.commands.put_nowait(Command(abort=request_id))

    def release(self, group: Group) -> None:
        """Notes that an output has ended. The worker forgets a group with its last open output."""
        self._open_outputs_by_group[group.id] -= 1
        if not self._open_outputs_by_group[group.id]:
            del self._open_outputs_by_group[group.id]
            self.commands.put_nowait(Command(forget=group.id))

    async def outgoing(self) -> AsyncIterator[Command]:
        while (command := await self.commands.get()) is not None:
            yield command


class ReplicaConnection:
    """Keeps one stream open to a replica. `changed` is called whenever `ready` changes."""

    def __init__(self, address: str, secret: str, changed: Callable[[], None], losses: RecentLosses) -> None:
        self.ready = False
        self.node, _ = channels.split_address(address)
        self._address = address
        self._secret = secret
        self._changed = changed
        self._losses = losses
        self._worker: worker_pb2_grpc.WorkerAsyncStub | None = None
        self._retired = False
        self._request_ids = itertools.count()
        self._stream = _StreamState()
        # Each open request has a queue of its outputs, in which None says that the stream has broken.
        self._requests: dict[int, asyncio.Queue[Output | None]] = {}
        # These are the hashes of the blocks that the replica was sent lately, with the stalest first.
        self._recent_blocks: OrderedDict[bytes, None] = OrderedDict()
        # Cancelling this task hangs up.
        self.task = tasks.supervise("carries requests to a replica", self._stay_connected)

    @property
    def load(self) -> int:
        return len(self._requests)

    def cached_blocks(self, block_hashes: Sequence[bytes]) -> int:
        """Estimates how many of a prompt's first blocks the replica has cached, from what it was sent lately."""
        return sum(1 for _ in itertools.takewhile(self._recent_blocks.__contains__, block_hashes))

    def remember_blocks(self, block_hashes: Sequence[bytes]) -> None:
        # A prompt's first blocks are made the freshest, since the later ones are of no use without them.
        for block_hash in reversed(block_hashes):
            self._recent_blocks[block_hash] = None
            self._recent_blocks.move_to_end(block_hash)
        while len(self._recent_blocks) > _REMEMBERED_BLOCKS:
            self._recent_blocks.popitem(last=False)

    def retire(self) -> None:
        """Hangs up once the open requests have finished. A replica is drained when every gateway has hung up."""
        self._retired = True
        if not self._requests or not self.ready:
            self.task.cancel()

    async def run(self, group: Group, submit: Submit, text: ModelText) -> AsyncGenerator[Output, None]:
        """Submits one output, and yields its tokens. Closing the generator aborts the request."""
        request_id = next(self._request_ids)
        submit.id = request_id
        outputs: asyncio.Queue[Output | None] = asyncio.Queue()
        self._requests[request_id] = outputs
        # The request keeps to this stream, even if a new one has replaced it by the time that the request ends.
        stream = self._stream
        stream.submit(group, submit, text)
        is_running = True
        try:
            while is_running:
                output = await outputs.get()
                if output is None:
                    raise ReplicaLostError
                is_running = not is_last(output)
                yield check_output(output)
        finally:
            del self._requests[request_id]
            if is_running:
                stream.abort(request_id)
            stream.release(group)
            if self._retired:
                self.retire()

    async def ask_load(self, seconds: float) -> Load | None:
        if not self._worker or not self.ready:
            return None
        call = self._worker.GetLoad(GetLoadRequest(), timeout=seconds, metadata=keys.bearing(self._secret))
        return await _answer_if_any(call)

    async def ask_cached(self, group: Group, seconds: float) -> int:
        """Asks how many tokens of a prompt the replica or its node has. With no answer in time, there are none."""
        if not self._worker or not self.ready:
            return 0
        call = self._worker.CountCached(group, timeout=seconds, metadata=keys.bearing(self._secret))
        count = await _answer_if_any(call)
        return count.tokens if count else 0

    async def _stay_connected(self) -> None:
        async with channels.open_mesh_channel(self._address, self._secret) as channel:
            self._worker = worker_pb2_grpc.WorkerStub(channel)
            relay = functools.partial(self._relay, self._worker)
            await retry.repeat(relay, delay=_RETRY_SECONDS, ignore=(grpc.RpcError,), until=lambda: self._retired)

    async def _relay(self, worker: "worker_pb2_grpc.WorkerAsyncStub") -> None:
        """Opens a stream, and hands its outputs to their requests until it breaks."""
        stream = _StreamState()
        self._stream = stream
        call = worker.Run(stream.outgoing(), wait_for_ready=True, metadata=keys.bearing(self._secret))
        try:
            await call.wait_for_connection()
            self.ready = True
            self._changed()
            async for step in call:
                for output in step.outputs:
                    if outputs := self._requests.get(output.id):
                        outputs.put_nowait(output)
        except grpc.RpcError:
            if self.ready:
                self._losses.note()
            raise
        finally:
            self.ready = False
            self._changed()
            call.cancel()
            # Without this, gRPC's task that reads the commands would be left waiting.
            stream.commands.put_nowait(None)
            for outputs in self._requests.values():
                outputs.put_nowait(None)
