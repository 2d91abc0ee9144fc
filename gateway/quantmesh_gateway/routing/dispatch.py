"""Sends each request to a replica of its model, and to another if that one is lost."""

import asyncio
import contextlib
import dataclasses
import hashlib
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from quantmesh_gateway.routing.access_log import Record
from quantmesh_gateway.routing.connection import ReplicaConnection, ReplicaLostError
from quantmesh_gateway.routing.metrics import Metrics
from quantmesh_gateway.routing.router import Model, Router
from quantmesh_gateway.text.generation import Generation, GenerationRequest, plan
from quantmesh_gateway.text.pooling import Pooling, PoolingRequest, Vectors
from quantmesh_protos import limits
from quantmesh_protos.block_hashes import extend_block_hashes
from quantmesh_protos.errors import InternalError, OverloadedError, UnavailableError, invalid
from quantmesh_protos.v1.inference_pb2 import Completion
from quantmesh_protos.v1.worker_pb2 import Group, Submit

T = TypeVar("T")
Pieces = AsyncGenerator[Completion, None]

_WAIT_SECONDS = 120  # for a replica to come back
_PREFIX_TOKENS = 32
_PREFIX_BIAS = 4  # the extra requests that a replica may have, and still be preferred for a prefix
_FATAL_CRASHES = 2
# A worker can crash before it reports which request it was running. After this many such crashes, the request is
# quarantined: it runs in a step of its own, so that it cannot take others down.
_CRASHES_BEFORE_QUARANTINE = 3
_SMALL_BYTES, _LARGE_BYTES = 1 << 16, 1 << 20
_PREPARING_THREADS = 8
_GROUPS_AT_ONCE = 2  # of one request for vectors, for each replica


@dataclasses.dataclass(frozen=True)
class Running:
    """A request that has been checked and admitted. It is sent to a replica when its first piece is asked for."""

    pieces: Pieces
    prompt_tokens: int  # of its first prompt

    def __aiter__(self) -> "Running":
        return self

    def __anext__(self) -> Awaitable[Completion]:
        return anext(self.pieces)


class Dispatcher:
    """Admits requests, and runs each output on a replica."""

    def __init__(self, router: Router, max_queue_length: int) -> None:
        self.router = router
        self.metrics = Metrics()
        self.open = 0  # outputs that are being prepared, waiting or running
        self._max_open, self._held = max_queue_length, 0
        self._usual, self._large = ThreadPoolExecutor(_PREPARING_THREADS), ThreadPoolExecutor(1)

    async def offload(self, size: int, work: Callable[..., T], *arguments: Any) -> T:
        """Works on a request of `size` bytes beside the event loop. Large ones queue apart, one at a time."""
        lane = self._large if size > _LARGE_BYTES else self._usual
        return await asyncio.get_running_loop().run_in_executor(lane, work, *arguments)

    @contextlib.contextmanager
    def holding(self, size: int) -> Iterator[None]:
        """Counts the bytes of a request for as long as they are kept. A small one is never refused for others' size."""
        if self._held + size > limits.HELD_BYTES and size > _SMALL_BYTES:
            raise OverloadedError("this server is holding too many large requests; try again shortly")
        self._held += size
        try:
            yield
        finally:
            self._held -= size

    @contextlib.asynccontextmanager
    async def generate(
        self, model: Model, request: GenerationRequest, size: int, record: Record
    ) -> AsyncIterator[Running]:
        """Starts a request, and gives its pieces.

        A bad request fails on entry, before any piece. Leaving aborts whatever has not finished.
        """

        def prepare() -> list[tuple[Generation, list[bytes]]]:
            cache_salt = _salt_for_key(record.key_digest, request.cache_salt)
            generations = plan(model.text, dataclasses.replace(request, cache_salt=cache_salt))
            salt = (cache_salt + model.adapter_id).encode()
            prompts = {each.prompt_index: each.prompt.token_ids for each in generations}
            block_hashes = {
                index: extend_block_hashes([], tokens, _PREFIX_TOKENS, salt) for index, tokens in prompts.items()
            }
            return [(each, block_hashes[each.prompt_index]) for each in generations]

        with self._admitted(model, request.outputs, record):
            prepared = await self.offload(size, prepare)
            first, _ = prepared[0]
            streams = [self._generate(model, *each, record) for each in prepared]
            async with contextlib.aclosing(_merge(streams) if len(streams) > 1 else streams[0]) as pieces:
                yield Running(pieces, len(first.prompt.token_ids))

    async def pool(self, model: Model, request: PoolingRequest, size: int, record: Record) -> Vectors:
        """Gives a request's vectors or scores. It counts as one output."""
        with self._admitted(model, 1, record):
            pooling = await self.offload(size, Pooling, model.text, request)
            turns = asyncio.Semaphore(_GROUPS_AT_ONCE * max(1, model.route.wanted))
            parts = [asyncio.create_task(self._pool(model, group, turns)) for group in pooling.groups]
            try:
                results = await asyncio.gather(*parts)
            finally:
                for part in parts:
                    part.cancel()
            self.metrics.count_prompt(record, pooling.prompt_tokens)
            return await self.offload(size, pooling.finish, results)

    @contextlib.contextmanager
    def _admitted(self, model: Model, outputs: int, record: Record) -> Iterator[None]:
        if self.router.stopping:
            raise UnavailableError("this server is stopping")
        record.model = _check_servable(model).name
        self.metrics.keep_only(each.name for each in self.router.offered)  # even if nothing scrapes them
        if self.open + outputs > self._max_open:
            if outputs > self._max_open:
                raise invalid("n", f"this server takes {self._max_open} outputs at a time; see --max-queue-length")
            raise OverloadedError(f"this server's queue of {self._max_open} is full; try again shortly")
        demand = self.router.demand
        adapter = demand.counting(model.adapter_id, 1) if model.adapter else contextlib.nullcontext()
        self.open += outputs
        try:
            with demand.counting(model.route.name, outputs), adapter:
                yield
        finally:
            self.open -= outputs

    async def _pool(self, model: Model, group: Group, turns: asyncio.Semaphore) -> bytes:
        async with turns:
            for _ in range(_CRASHES_BEFORE_QUARANTINE):
                running = (await self._choose(model, ())).run(group, Submit(group=group.id), model.text)
                with contextlib.suppress(ReplicaLostError):
                    async with contextlib.aclosing(running) as outputs:
                        return (await anext(outputs)).vectors
        raise InternalError(
            f"this request lost its worker {_CRASHES_BEFORE_QUARANTINE} times, so it is not tried again"
        )

    async def drain(self) -> None:
        """Refuses new requests, and returns when the open ones have finished."""
        self.router.stop()
        while True:
            await asyncio.sleep(0.05)  # also for a reply that is still on its way out
            if not self.open:
                return

    async def _generate(
        self, model: Model, generation: Generation, block_hashes: Sequence[bytes], record: Record
    ) -> Pieces:
        """Runs one output, on another replica whenever one is lost.

        A request that was running on a lost replica, and got no token from it, may have killed it.

        It is then quarantined, and only crashes in its own steps count against it.
        """
        quarantined, meter = False, self.metrics.meter(record, len(generation.prompt.token_ids))
        crashes = fruitless = 0
        while crashes < _FATAL_CRASHES:
            replica = await self._choose(model, block_hashes)
            submit, ran_in_quarantine = generation.to_submit(quarantined=quarantined), False
            fruitless += 1
            quarantined = quarantined or fruitless >= _CRASHES_BEFORE_QUARANTINE
            with contextlib.suppress(ReplicaLostError):
                async with contextlib.aclosing(replica.run(generation.group, submit, model.text)) as outputs:
                    async for output in outputs:
                        quarantined, ran_in_quarantine = output.running, output.quarantined
                        if output.running:
                            continue
                        crashes = fruitless = 0
                        meter.token(output.cached_tokens)
                        if output.prompt_logprobs:
                            yield (piece := await self.offload(output.ByteSize(), generation.advance, output))
                        else:
                            yield (piece := generation.advance(output))
                        if piece.finish_reason:
                            return
                        if generation.needs_resubmit:
                            break
            crashes += ran_in_quarantine
        raise InternalError("this request crashed its worker twice while it ran alone, so it is not tried again")

    async def _until_ready(self, began: Model) -> list[ReplicaConnection]:
        """Waits for a model's replicas: for as long as one takes to load, but not for ever after a failure."""

        def current() -> Model:
            model = next((model for model in self.router.models if model.name == began.route.name), None)
            if model is None or model.route.text_id != began.route.text_id:
                raise UnavailableError(
                    f"the worker stopped, and {began.name!r} is no longer served as it was; try again"
                )
            self.router.check_adapter(began)
            return _check_servable(model)

        while True:
            try:
                async with asyncio.timeout(_WAIT_SECONDS):
                    return await self.router.until(lambda: current().ready)
            except TimeoutError:
                if not current().route.starting:
                    raise UnavailableError(
                        f"the model {began.name!r} has no running worker; see quantmesh status"
                    ) from None

    async def _choose(self, began: Model, block_hashes: Sequence[bytes]) -> ReplicaConnection:
        replicas = await self._until_ready(began)
        lightest = min(replica.load for replica in replicas)
        near = [replica for replica in replicas if replica.load <= lightest + _PREFIX_BIAS]
        # Half of the prompt at least, or a shared system prompt would send everything to one replica.
        chosen = min(near, key=lambda each: (-_most_of(each.held(block_hashes), len(block_hashes)), each.load))
        chosen.remember(block_hashes)
        return chosen


def _salt_for_key(key_digest: str, cache_salt: str) -> str:
    """Keeps each API key's prefixes apart. A digest has no colon, so no `cache_salt` can pass for another key."""
    return hashlib.sha256(f"{key_digest}:{cache_salt}".encode()).hexdigest()


def _most_of(part: int, whole: int) -> int:
    return part if 2 * part >= whole else 0


def _check_servable(model: Model) -> Model:
    if not model.route.wanted and not model.route.may_sleep:
        raise UnavailableError(f"the model {model.name!r} is scaled to zero replicas")
    if model.route.problem:
        raise UnavailableError(f"the model {model.name!r} cannot be restarted: {model.route.problem}")
    return model


async def _merge(streams: Sequence[Pieces]) -> Pieces:
    """Yields the pieces of several outputs as they come. The first failure ends them all."""
    arrivals: asyncio.Queue[Completion | Exception | None] = asyncio.Queue(len(streams))

    async def relay(stream: Pieces) -> None:
        try:
            async with contextlib.aclosing(stream):
                async for piece in stream:
                    await arrivals.put(piece)
            await arrivals.put(None)
        except Exception as error:
            await arrivals.put(error)

    tasks = [asyncio.create_task(relay(stream)) for stream in streams]
    try:
        for _ in streams:
            while (arrival := await arrivals.get()) is not None:
                if isinstance(arrival, Exception):
                    raise arrival
                yield arrival
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
