"""Sends each request to a replica of its model, and to another if that one is lost.

The gateway learns of a worker's death from its broken stream, and submits each output again with its tokens so far.
The gateway chooses the seed itself, and penalties and grammars follow from the tokens, so any worker continues the
same text. A thinking budget uses the same means: the output is submitted again with the closing tag's tokens.
"""

import asyncio
import contextlib
import dataclasses
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from quantmesh_gateway.routing import affinity
from quantmesh_gateway.routing.access_log import RequestRecord
from quantmesh_gateway.routing.affinity import RoutedPrompt
from quantmesh_gateway.routing.connection import ReplicaConnection, ReplicaLostError
from quantmesh_gateway.routing.crash_history import CrashHistory
from quantmesh_gateway.routing.metrics import Metrics
from quantmesh_gateway.routing.router import Model, Router
from quantmesh_gateway.text.generation import Generation, GenerationRequest, plan
from quantmesh_gateway.text.pooling import Pooling, PoolingRequest, Vectors
from quantmesh_protos import limits
from quantmesh_protos.errors import InternalError, OverloadedError, UnavailableError, invalid
from quantmesh_protos.runtime import retry, tasks
from quantmesh_protos.v1.inference_pb2 import Completion
from quantmesh_protos.v1.worker_pb2 import Group, Output, Submit

T = TypeVar("T")
Pieces = AsyncGenerator[Completion, None]

# A request waits this long for a lost replica to come back, and longer only while one is starting.
_REPLICA_WAIT_SECONDS = 120
_SMALL_REQUEST_BYTES = 1 << 16
_LARGE_REQUEST_BYTES = 1 << 20
_PREPARING_THREADS = 8
# A request for vectors has this many of its groups open at once, for each replica.
_POOLING_GROUPS_PER_REPLICA = 2
_POOLING_ATTEMPTS = 3
_DRAIN_POLL_SECONDS = 0.05


@dataclasses.dataclass(frozen=True)
class RunningRequest:
    """A request that has been checked and admitted. It is sent to a replica when its first piece is asked for."""

    pieces: Pieces
    # This is the length of the first prompt.
    prompt_tokens: int

    def __aiter__(self) -> "RunningRequest":
        return self

    def __anext__(self) -> Awaitable[Completion]:
        return anext(self.pieces)


class Pooled(NamedTuple):
    """A vector or a score for each input, and each input's token ids."""

    vectors: Vectors
    prompts: list[list[int]]


class Dispatcher:
    """Admits requests, and runs each output on a replica."""

    def __init__(self, router: Router, max_queue_length: int) -> None:
        self.router = router
        self.metrics = Metrics()
        # These outputs are being prepared, waiting or running.
        self.open_outputs = 0
        self._max_open_outputs = max_queue_length
        self._held_bytes = 0
        self._executor = ThreadPoolExecutor(_PREPARING_THREADS)
        self._large_request_executor = ThreadPoolExecutor(1)

    async def offload(self, size: int, work: Callable[..., T], *arguments: Any) -> T:
        """Works on a request of `size` bytes beside the event loop. Large ones queue apart, one at a time."""
        executor = self._large_request_executor if size > _LARGE_REQUEST_BYTES else self._executor
        return await asyncio.get_running_loop().run_in_executor(executor, work, *arguments)

    @contextlib.contextmanager
    def holding(self, size: int) -> Iterator[None]:
        """Counts the bytes of a request for as long as they are kept. A small one is never refused for others' size."""
        if self._held_bytes + size > limits.HELD_BYTES and size > _SMALL_REQUEST_BYTES:
            raise OverloadedError("this server is holding too many large requests; try again shortly")
        self._held_bytes += size
        try:
            yield
        finally:
            self._held_bytes -= size

    @contextlib.asynccontextmanager
    async def generate(
        self, model: Model, request: GenerationRequest, size: int, record: RequestRecord
    ) -> AsyncIterator[RunningRequest]:
        """Starts a request, and gives its pieces.

        A bad request fails on entry, before any piece. Leaving aborts whatever has not finished.
        """
        with self._admitted(model, request.outputs, record):
            generations, prompts = await self.offload(size, _prepare, model, request, record.key_digest)
            streams = [
                self._run_output(model, generation, prompts[generation.prompt_index], record)
                for generation in generations
            ]
            merged = _merge(streams) if len(streams) > 1 else streams[0]
            async with contextlib.aclosing(merged) as pieces:
                yield RunningRequest(pieces, len(generations[0].prompt.token_ids))

    async def pool(self, model: Model, request: PoolingRequest, size: int, record: RequestRecord) -> Pooled:
        """Gives a request's vectors or scores. It counts as one output."""
        with self._admitted(model, 1, record):
            pooling = await self.offload(size, Pooling, model.text, request, record.key_digest)
            slots = asyncio.Semaphore(_POOLING_GROUPS_PER_REPLICA * max(1, model.route.wanted))
            group_tasks = [asyncio.create_task(self._pool_group(model, group, slots)) for group in pooling.groups]
            await tasks.all_of(*group_tasks)
            self.metrics.count_prompt(record, pooling.prompt_tokens)
            vectors = await self.offload(size, pooling.finish, [task.result() for task in group_tasks])
            return Pooled(vectors, pooling.prompts)

    async def wake(self, model: Model, record: RequestRecord) -> None:
        """Returns once a model has a replica that is ready."""
        with self._admitted(model, 1, record):
            await self._wait_for_replicas(model)

    async def drain(self) -> None:
        """Refuses new requests, and returns when the open ones have finished."""
        self.router.stop()
        # Even with no open output, a reply may still be on its way out.
        await asyncio.sleep(_DRAIN_POLL_SECONDS)
        await retry.wait_until(lambda: not self.open_outputs, delay=_DRAIN_POLL_SECONDS)

    @contextlib.contextmanager
    def _admitted(self, model: Model, outputs: int, record: RequestRecord) -> Iterator[None]:
        """Refuses a request that cannot be served now. Otherwise it counts in the queue and in the demand."""
        if self.router.stopping:
            raise UnavailableError("this server is stopping")
        _check_servable(model)
        record.model = model.name
        # The series of removed models must go even if nothing scrapes the metrics.
        self.metrics.keep_only(offered.name for offered in self.router.offered)
        self._check_queue(outputs)
        demand = self.router.demand
        adapter_demand = demand.counting(model.adapter_id, 1) if model.adapter else contextlib.nullcontext()
        self.open_outputs += outputs
        try:
            with demand.counting(model.route.name, outputs), adapter_demand:
                yield
        finally:
            self.open_outputs -= outputs

    def _check_queue(self, new_outputs: int) -> None:
        limit = self._max_open_outputs
        if new_outputs > limit:
            raise invalid("n", f"this server takes {limit} outputs at a time; see --max-queue-length")
        if self.open_outputs + new_outputs > limit:
            raise OverloadedError(f"this server's queue of {limit} is full; try again shortly")

    async def _pool_group(self, model: Model, group: Group, slots: asyncio.Semaphore) -> bytes:
        async def attempt() -> bytes:
            replica = min(await self._wait_for_replicas(model), key=lambda replica: replica.load)
            async with contextlib.aclosing(replica.run(group, Submit(group=group.id), model.text)) as outputs:
                output = await anext(outputs)
                return output.vectors

        async with slots:
            try:
                return await retry.until_success(
                    attempt, retry_on=ReplicaLostError, delay=0, attempts=_POOLING_ATTEMPTS
                )
            except ReplicaLostError:
                message = f"this request lost its worker {_POOLING_ATTEMPTS} times, so it is not tried again"
                raise InternalError(message) from None

    async def _run_output(
        self, model: Model, generation: Generation, prompt: RoutedPrompt, record: RequestRecord
    ) -> Pieces:
        """Runs one output, on another replica whenever one is lost."""
        meter = self.metrics.meter(record, len(generation.prompt.token_ids))
        history = CrashHistory(self.router.losses)
        while history.may_retry:
            replica = await self._choose_replica(model, prompt)
            submit = generation.to_submit(quarantined=history.begin_attempt())
            try:
                async with contextlib.aclosing(replica.run(generation.group, submit, model.text)) as outputs:
                    async for output in outputs:
                        if output.running:
                            history.note_running(output.quarantined)
                            record.note_running()
                            continue
                        for cause in output.preemptions:
                            record.note_preemption(cause)
                        history.note_token()
                        meter.count_token(output.cached_tokens)
                        piece = await self._advance(generation, output)
                        yield piece
                        if piece.finish_reason:
                            return
                        if generation.needs_resubmit:
                            break
            except ReplicaLostError:
                history.note_crash()
        crashes = history.crashes_in_quarantine
        raise InternalError(f"this request's worker crashed {crashes} times while it ran alone, so it is given up")

    async def _advance(self, generation: Generation, output: Output) -> Completion:
        # A whole prompt's log-probabilities take too long to decode on the event loop.
        if output.prompt_logprobs:
            return await self.offload(output.ByteSize(), generation.advance, output)
        return generation.advance(output)

    async def _choose_replica(self, model: Model, prompt: RoutedPrompt) -> ReplicaConnection:
        replicas = await self._wait_for_replicas(model)
        if tokens_by_node := await affinity.ask_nodes(replicas, prompt):
            # A replica may have come or gone meanwhile.
            replicas = await self._wait_for_replicas(model)
        return affinity.choose(replicas, prompt, tokens_by_node)

    async def _wait_for_replicas(self, model: Model) -> list[ReplicaConnection]:
        """Waits for a model's replicas: for as long as one takes to load, but not for ever after a failure."""
        while True:
            try:
                async with asyncio.timeout(_REPLICA_WAIT_SECONDS):
                    return await self.router.until(lambda: self._as_routed_now(model).ready)
            except TimeoutError:
                if not self._as_routed_now(model).route.starting:
                    message = f"the model {model.name!r} has no running worker; see quantmesh status"
                    raise UnavailableError(message) from None

    def _as_routed_now(self, model: Model) -> Model:
        """Looks up the base of a model that a request began with. It fails if the request cannot go on there."""
        current = next((routed for routed in self.router.models if routed.name == model.route.name), None)
        if current is None or current.route.text_id != model.route.text_id:
            raise UnavailableError(f"the worker stopped, and {model.name!r} is no longer served as it was; try again")
        self.router.check_adapter(model)
        _check_servable(current)
        return current


def _prepare(
    model: Model, request: GenerationRequest, key_digest: str
) -> tuple[list[Generation], dict[int, RoutedPrompt]]:
    """Plans a request's outputs, and hashes each prompt, by the prompt's index."""
    request = dataclasses.replace(request, key_digest=key_digest)
    generations = plan(model.text, request)
    prompts = {generation.prompt_index: generation.prompt for generation in generations}
    return generations, {
        index: RoutedPrompt.create(prompt.token_ids, request.worker_salt, model.adapter_id, prompt.images)
        for index, prompt in prompts.items()
    }


def _check_servable(model: Model) -> None:
    if not model.route.wanted and not model.route.may_sleep:
        raise UnavailableError(f"the model {model.name!r} is scaled to zero replicas")
    if model.route.problem:
        raise UnavailableError(f"the model {model.name!r} cannot be restarted: {model.route.problem}")


async def _merge(streams: Sequence[Pieces]) -> Pieces:
    """Yields the pieces of several outputs as they come. The first failure ends them all."""
    # In this queue, None says that one output has finished.
    arrivals: asyncio.Queue[Completion | Exception | None] = asyncio.Queue(len(streams))

    async def relay(stream: Pieces) -> None:
        try:
            async with contextlib.aclosing(stream):
                async for piece in stream:
                    await arrivals.put(piece)
            await arrivals.put(None)
        except Exception as error:
            await arrivals.put(error)

    relays = [asyncio.create_task(relay(stream)) for stream in streams]
    try:
        for _ in streams:
            while (arrival := await arrivals.get()) is not None:
                if isinstance(arrival, Exception):
                    raise arrival
                yield arrival
    finally:
        for task in relays:
            task.cancel()
        await asyncio.wait(relays)
