"""A model that generates: schedule, run, sample. One thread at a time may use it."""

import contextlib
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from quantmesh_infer.engine import rendezvous
from quantmesh_infer.engine.cpu_backend import Cpu
from quantmesh_infer.engine.gpu_backend import Gpu
from quantmesh_infer.engine.logits_processor import LogitsProcessor
from quantmesh_infer.engine.request_group import RequestGroup
from quantmesh_infer.engine.scheduler import Request, Scheduler
from quantmesh_infer.engine.sizing import (
    LEAST_PROMPT_TOKENS,
    claim_memory,
    pages_for,
    size_cache,
    step_tokens,
    token_bytes,
)
from quantmesh_infer.model.decoder import Decoder
from quantmesh_infer.model.shard import map_shard
from quantmesh_kernels.communicator import Communicator
from quantmesh_kernels.ops import PAGE, Batch, Floats, Segment, StepConfig
from quantmesh_protos import memory, sampling
from quantmesh_protos.entry import Entry
from quantmesh_protos.errors import InternalError, InvalidArgumentError, QuantmeshError
from quantmesh_protos.failures import failed
from quantmesh_protos.options import ModelOptions
from quantmesh_protos.v1.worker_pb2 import Load, Output, Submit

if TYPE_CHECKING:
    from llguidance import LLMatcher

# While streams are running, a step takes as much of new prompts as fits this time, but enough to be efficient.
_PAUSE_SECONDS = 0.25

# Told, before a step, of a request that begins to run or goes in or out of a step of its own, and whether it is in one.
Announce = Callable[[Hashable, bool], None]


class Result(NamedTuple):
    """One request's share of a step."""

    id: Hashable
    output: Output


class Engine:
    """With a communicator, it is one rank of several. Rank 0 takes the requests, and the others `follow`.

    If it `shares_memory`, a CPU's KV cache is laid out for the most that its machine could ever give it. Whoever
    divides that memory then answers its `claim` with `limit_cache`, and admits only requests that fit.
    """

    def __init__(
        self, entry: Entry, options: ModelOptions, comm: Communicator | None = None, shares_memory: bool = False
    ) -> None:
        shard = map_shard(entry, comm.rank if comm else 0)
        backend = self._backend = (Gpu if options.device == "cuda" else Cpu)(shard, options, comm)
        claims = shares_memory and options.device != "cuda"
        cache = size_cache(entry.manifest, options, memory.measure().total // 2 if claims else backend.cache_bytes)
        self.notices = [*backend.notices, *filter(None, [cache.notice])]
        self.vocab_size = entry.manifest.spec.vocab_size
        self._comm, self._budget = comm, step_tokens(options)
        with self._together():  # ranks may have different memory, and must agree
            sizes = np.array([cache.pages, cache.max_model_len], np.int32)
            pages, self.max_model_len = (comm.all_gather(sizes).min(axis=0) if comm else sizes).tolist()
        self.claim = None
        if claims:
            spec = entry.manifest.spec
            own_heads = shard.matrices["layers.0.key"].shape[0] // spec.head_size
            page_bytes = PAGE * token_bytes(spec, cache.dtype) // spec.kv_heads * own_heads
            self.claim = claim_memory(
                options, replace(cache, pages=pages, max_model_len=self.max_model_len), page_bytes
            )
        retained = pages_for(self.max_model_len) if options.enable_prefix_caching else 0
        self.scheduler = Scheduler(pages, options.max_num_seqs, self._budget, retained)
        self.scheduler.prefill_budget = LEAST_PROMPT_TOKENS
        self._requests: dict[Hashable, tuple[Request, LogitsProcessor]] = {}
        self._unannounced: set[Request] = set()
        self._progressed = False
        decoder = Decoder(entry.manifest.spec, shard, self.max_model_len, comm)
        self._step = backend.compile(decoder, StepConfig(self._budget, pages, cache.dtype))

    @property
    def kernels(self) -> str:
        return self._backend.kernels

    def share(self, ranks: int) -> None:
        """How many ranks compute on this machine's cores. Any thread may call it."""
        self._backend.share(ranks)

    @property
    def touched_pages(self) -> int:
        return self.scheduler.pool.touched

    def limit_cache(self, pages: int) -> None:
        self.scheduler.pool.limit = min(pages, self.scheduler.pool.total)
        self._trim_cache()

    def take_progress(self) -> bool:
        """Whether a step has moved on since the last call. Any thread may call it."""
        progressed, self._progressed = self._progressed, False
        return self._backend.take_progress() or progressed

    def follow(self) -> None:
        assert self._comm
        while True:
            if (batch := rendezvous.receive_batch(self._comm)).tokens:
                self._step(batch)
            else:
                self._backend.trim_cache(batch.selected[0])

    def _trim_cache(self) -> None:
        """The other ranks hear of it between two batches, as one without tokens that selects the first page to go."""
        pool = self.scheduler.pool
        if pool.shrink():
            if self._comm:
                with self._together():
                    rendezvous.send_batch(self._comm, Batch([], [], [pool.touched]))
            self._backend.trim_cache(pool.touched)

    def _run(self, batch: Batch) -> Floats:
        with self._together():
            if self._comm:
                rendezvous.send_batch(self._comm, batch)
            return self._step(batch)

    @contextlib.contextmanager
    def _together(self) -> Iterator[None]:
        """Once one rank has left an exchange early, the ranks can never be in step again."""
        try:
            yield
        except BaseException as error:
            if self._comm:
                self._comm.abort()
                if isinstance(error, RuntimeError):
                    raise InternalError("one of the model's ranks has stopped; load the model again") from error
            raise

    @property
    def busy(self) -> bool:
        return bool(self._requests)

    def add(
        self, request_id: Hashable, shared: RequestGroup, submit: Submit, matcher: "LLMatcher | None" = None
    ) -> None:
        """`matcher` is for the request's grammar, if it has one."""
        if request_id in self._requests:
            raise InvalidArgumentError(f"the request id {submit.id} is in use")
        tokens, limit = shared.tokens_of(submit), shared.length_limit(submit, self.max_model_len)
        sampling.check_prompt(tokens, self.vocab_size, limit)
        processor = LogitsProcessor(shared, submit, matcher)
        scored = shared.params.prompt_logprobs is not None and not submit.resumed_token_ids
        block_hashes = list(shared.prompts[submit.prompt].block_hashes)
        request = Request(
            request_id, tokens, limit, range(len(tokens) - 1 if scored else 0), submit.alone, shared, block_hashes
        )
        self._unannounced.add(request)
        self._requests[request_id] = request, processor
        self.scheduler.add(request)

    def abort(self, request_id: Hashable) -> None:
        if request_id in self._requests:
            request, _ = self._requests.pop(request_id)
            self._unannounced.discard(request)
            self.scheduler.remove(request)
            self._trim_cache()

    def step(self, announce: Announce = lambda *_: None) -> list[Result]:
        last_solo = self.scheduler.solo
        batch, owners = self.scheduler.schedule()
        self._announce(announce, last_solo)
        start = time.perf_counter()
        logits = self._run(batch)
        if len(batch.tokens) >= LEAST_PROMPT_TOKENS:
            share = len(batch.tokens) * _PAUSE_SECONDS / (time.perf_counter() - start)
            self.scheduler.prefill_budget = max(LEAST_PROMPT_TOKENS, int(share) // PAGE * PAGE)
        self.scheduler.name_pages()
        results = []
        for (request, position), row in zip(owners, logits, strict=True):
            self._progressed = True
            if request.id in self._requests and (output := self._read(request, position, row)):
                results.append(Result(request.id, output))
                if output.finish_reason or output.HasField("failure"):
                    self.abort(request.id)
        return results

    def _announce(self, announce: Announce, last_solo: Request | None) -> None:
        """So that a crash is blamed only on requests that were running, and counted only against one that ran alone."""
        solo = self.scheduler.solo
        if last_solo and last_solo is not solo and last_solo.alone and last_solo.id in self._requests:
            announce(last_solo.id, False)
        for request in self._unannounced & self.scheduler.running.keys():
            self._unannounced.remove(request)
            announce(request.id, False)
        if solo and solo is not last_solo:
            announce(solo.id, True)

    def _read(self, request: Request, position: int, logits: Floats) -> Output | None:
        processor = self._requests[request.id][1]
        try:
            if position < len(request.tokens) - 1:
                processor.score_prompt(logits, request.tokens[position + 1])
                return None
            output = processor.choose(logits)
        except QuantmeshError as error:
            return failed(error)
        request.append(output.token_id)
        output.cached_tokens, request.cached, request.alone = request.cached or 0, 0, False
        if not output.finish_reason and len(request.tokens) == request.limit:
            output.finish_reason = "length"
        return output

    def load(self) -> Load:
        scheduler = self.scheduler
        return Load(
            running=len(scheduler.running),
            waiting=scheduler.waiting,
            used_pages=scheduler.used_pages,
            total_pages=scheduler.pool.limit,
            preemptions=scheduler.preemptions,
        )

    def logits(self, tokens: Sequence[int]) -> Floats:
        """For every position. It borrows the cache, so no request may be running."""
        assert not self.busy
        if not 1 <= len(tokens) <= self.max_model_len:
            raise InvalidArgumentError(f"logits takes 1 to {self.max_model_len} tokens, not {len(tokens)}")
        sampling.check_token_ids(tokens, self.vocab_size)
        self.scheduler.pool.forget()
        logits = np.empty((len(tokens), self.vocab_size), np.float32)
        pages = range(pages_for(len(tokens)))
        for start in range(0, len(tokens), self._budget):
            chunk = tokens[start : start + self._budget]
            batch = Batch(chunk, [Segment(start, len(chunk), pages)], range(len(chunk)))
            logits[start : start + len(chunk)] = self._run(batch)
        return logits
