"""The one step loop, for CPUs and GPUs alike: schedule, run, sample, commit.

Tokens count as computed, and enter the prefix cache, only at the commit. Pages that were reserved beyond the committed
tokens are then rolled back.

A GPU runs a step while the host goes on. Unless drafts are wanted, the next step is then scheduled and launched before
this one's tokens have been read, and the device fills them in. Only the sampling of a step waits for the tokens before
it, since penalties and grammars depend on them.

A pipeline has as many steps on their way as it has stages. A chunk that leaves more of its prompt to do is committed as
it is launched, so that the next one can follow it.
"""

import collections
import time
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from quantmesh_infer.engine.adapter_numbers import UNLOADED, AdapterNumbers
from quantmesh_infer.engine.backends.interface import StepResults
from quantmesh_infer.engine.cache.layout import pages_needed
from quantmesh_infer.engine.cache.manager import CacheManager
from quantmesh_infer.engine.cache.sizing import MIN_PREFILL_TOKENS
from quantmesh_infer.engine.images.batches import with_images
from quantmesh_infer.engine.images.encoder import ImageEncoder
from quantmesh_infer.engine.interface import Announce, Capabilities, Result
from quantmesh_infer.engine.model_runner import ModelRunner
from quantmesh_infer.engine.request import Chunk, Request
from quantmesh_infer.engine.request_group import RequestGroup
from quantmesh_infer.engine.sampling.logits_processor import LogitsProcessor
from quantmesh_infer.engine.sampling.step_sampler import StepSampler
from quantmesh_infer.engine.scheduler import Scheduler
from quantmesh_infer.engine.speculation.speculator import Speculator
from quantmesh_infer.model.decoder import rope_switches
from quantmesh_kernels.batch import make_batch
from quantmesh_kernels.ops import PAGE, Floats
from quantmesh_protos import sampling
from quantmesh_protos.errors import InvalidArgumentError, NotFoundError, QuantmeshError
from quantmesh_protos.failures import failed, is_last
from quantmesh_protos.options import ModelOptions
from quantmesh_protos.runtime import memory
from quantmesh_protos.v1.worker_pb2 import Load, Output, Submit

if TYPE_CHECKING:
    from llguidance import LLMatcher

# While requests are decoding, a step takes only as many prompt tokens as fit this time, so that streams stay smooth.
_MAX_PREFILL_SECONDS = 0.25
# `logits` asks for at most this many rows in one step.
_MAX_LOGIT_ROWS = 512
# Each time that the cache on a CPU has grown by this share, it looks whether memory has become short.
_GROWTH_BETWEEN_CHECKS = 0.02


class _LaunchedStep(NamedTuple):
    chunks: list[Chunk]
    token_count: int
    start_time: float
    # This waits for its results. Outside a pipeline, it is made only when the step is the next to end.
    wait: Callable[[], StepResults] | None = None
    # The scheduler has already been told of these requests' chunks.
    committed: Collection[Request] = ()


class NativeEngine:
    """An `Engine` on quantmesh's own scheduler and kernels."""

    def __init__(self, runner: ModelRunner, options: ModelOptions, draft_runner: ModelRunner | None = None) -> None:
        self.vocab_size = runner.vocab_size
        self.max_model_len = runner.max_model_len
        self.notices = runner.notices
        self.claim = runner.claim
        self._runner = runner
        self._draft_runner = draft_runner

        retained_pages = runner.pages if options.enable_prefix_caching else 0
        self.cache = CacheManager(runner.pages, runner.windows, retained_pages, runner.state_slots, runner.prefixes)
        # The cache had touched this many pages when the machine's memory was last measured.
        self._checked_pages = 0
        self._spec = runner.shard.manifest.spec
        switches = rope_switches(self._spec)
        has_spans = bool(self._spec.vision.two_way)
        self.scheduler = Scheduler(
            self.cache, options.max_num_seqs, runner.step_tokens, switches, has_spans, runner.stages
        )
        self.image_encoder = ImageEncoder(runner)
        # The tower took this long for the step that was planned last.
        self._encoding_seconds = 0.0
        self.scheduler.prefill_budget = MIN_PREFILL_TOKENS
        self._sampler = StepSampler(self.vocab_size, runner.threads)
        self._speculator = None
        if options.speculation.method != "none":
            self._speculator = Speculator(
                options.speculation, runner, self.scheduler, self._sampler.processors, draft_runner
            )

        self._requests: dict[Hashable, Request] = {}
        self._unannounced: set[Request] = set()
        # These requests have failed between two steps, and the next step reports them.
        self._pending_failures: list[Result] = []
        # These steps run between two calls of `step`. The oldest comes first.
        self._launched: collections.deque[_LaunchedStep] = collections.deque()
        self._adapters = AdapterNumbers(runner)

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(
            logits=self.logits,
            limit_cache=self.limit_cache,
            set_adapters=self.set_adapters,
            count_cached=self.count_cached,
            release_idle_pages=None if self._runner.gpu_bytes else self.release_idle_pages,
            finish_saving=self.finish_saving,
        )

    @property
    def kernels(self) -> str:
        return self._runner.kernels

    @property
    def busy(self) -> bool:
        return bool(self._requests or self._pending_failures)

    @property
    def touched_pages(self) -> int:
        return self.cache.pool.touched

    def share_cores(self, ranks: int) -> None:
        self._runner.share_cores(ranks)

    def close(self) -> None:
        self._runner.close()
        if self._draft_runner:
            self._draft_runner.close()

    def take_progress(self) -> bool:
        has_sampled = self._sampler.take_progress()
        has_computed = self._runner.take_progress()
        return has_sampled or has_computed

    def load(self) -> Load:
        return Load(
            running=len(self.scheduler.running),
            waiting=self.scheduler.waiting,
            used_pages=self.cache.pool.used,
            total_pages=self.cache.pool.limit,
            preemptions=self.scheduler.preemptions,
            restored_tokens=self.scheduler.restored_tokens,
            draft_tokens=self._speculator.draft_tokens if self._speculator else 0,
            accepted_tokens=self._speculator.accepted_tokens if self._speculator else 0,
        )

    def add(
        self, request_id: Hashable, group: RequestGroup, submit: Submit, matcher: "LLMatcher | None" = None
    ) -> None:
        if request_id in self._requests:
            raise InvalidArgumentError(f"the request id {submit.id} is in use")
        tokens, max_length = group.check_output(submit, self.max_model_len)
        processor = LogitsProcessor(group, submit, matcher)
        scores_prompt = group.params.prompt_logprobs is not None and not submit.resumed_token_ids
        adapter = self._adapters.find(group.adapter)
        salt = self._adapters.salt(group)
        images = group.prompts[submit.prompt].placed_images
        self.image_encoder.check(images, len(tokens))
        request = Request(
            request_id,
            tokens,
            max_length,
            unscored=range(len(tokens) - 1 if scores_prompt else 0),
            quarantined=submit.quarantined,
            group=group,
            priority=group.priority,
            caller=group.caller,
            block_hashes=list(group.prompts[submit.prompt].block_hashes(salt)) if self.cache.reuses_prefixes else [],
            salt=salt,
            adapter=adapter,
            images=images,
        )
        self._requests[request_id] = request
        self._sampler.processors[request] = processor
        self._unannounced.add(request)
        self.scheduler.add(request)

    def abort(self, request_id: Hashable) -> None:
        request = self._requests.pop(request_id, None)
        if request is None:
            return
        del self._sampler.processors[request]
        if self._speculator:
            self._speculator.forget(request)
        self._unannounced.discard(request)
        self.scheduler.remove(request)
        self._trim_cache()
        self._check_memory()
        self._runner.send_saves()
        if not self._requests:
            self._launched.clear()
            self._runner.drain()

    def step(self, announce: Announce = lambda *_: None) -> list[Result]:
        if self._pending_failures:
            failures = self._pending_failures
            self._pending_failures = []
            return failures
        entry_time = time.perf_counter()
        if self._runner.stages > 1:
            self._fill_pipeline(announce)
        elif self._launched:
            self._launched[0] = self._launched[0]._replace(start_time=entry_time)
        elif planned := self._schedule(announce):
            self._launched.append(self._launch(self._speculator.add_drafts(planned) if self._speculator else planned))
        if not self._launched:
            return []
        current = self._launched.popleft()
        wait = current.wait or self._collect(current.chunks)
        # A request may have ended since the step was launched ahead.
        chunks = [chunk for chunk in current.chunks if self._is_live(chunk.request)]
        if self._may_run_ahead(chunks):
            current = current._replace(committed={chunk.request for chunk in chunks})
            self._launch_ahead(current.chunks, announce)
        if self._pending_failures:
            chunks = [chunk for chunk in chunks if self._is_live(chunk.request)]

        wait_time = time.perf_counter()
        rows, outputs = wait()
        end_time = time.perf_counter()
        step_seconds = end_time - current.start_time
        if self._runner.stages > 1:
            # Most of that time went to other steps, so this stage's time stands for each stage's.
            step_seconds = self._runner.stages * (end_time - self._runner.arrival_time)
        self._fit_prefill_budget(current.token_count, step_seconds + self._encoding_seconds)

        rows_by_chunk = self._sampler.rows_by_chunk(current.chunks, rows)
        sampled = self._sampler.sample(chunks, rows_by_chunk, use_threads=self._runner.threads > 1)
        if self._speculator and chunks:
            self._speculator.observe_outputs(current.chunks, outputs)
            self._speculator.observe(chunks, rows_by_chunk, step_seconds)
        results = self._commit(chunks, sampled, current.committed)
        self._runner.send_saves()
        has_no_prefill = current.token_count < MIN_PREFILL_TOKENS + len(chunks)
        if self._speculator and self._runner.is_async and self._runner.stages == 1 and has_no_prefill:
            self._speculator.note_host_time(wait_time - entry_time + time.perf_counter() - end_time)
        return results

    def limit_cache(self, pages: int) -> None:
        self.cache.limit(pages)
        self._trim_cache()

    def release_idle_pages(self) -> None:
        limit = self.cache.pool.limit
        self.limit_cache(min(limit, pages_needed(self._runner.windows, self.max_model_len)))
        self.cache.limit(limit)
        self._checked_pages = self.touched_pages

    def count_cached(self, group: RequestGroup) -> int:
        prompt = group.prompts[0]
        return self.scheduler.count_cached(prompt.tokens, self._adapters.salt(group), prompt.images)

    def finish_saving(self) -> None:
        # Another thread may be in the middle of a step when the program ends, and only one may talk to the ranks.
        for runner in (self._runner, self._draft_runner):
            if runner and runner.prefixes:
                runner.prefixes.finish_saving(on_all_ranks=not self.busy)

    def set_adapters(self, paths: Mapping[str, Sequence[str]]) -> None:
        def end_others(kept_numbers: Collection[int]) -> None:
            for request in list(self._requests.values()):
                if request.adapter not in kept_numbers:
                    self._fail(request, NotFoundError(UNLOADED))

        self._adapters.replace(paths, end_others)

    def logits(self, tokens: Sequence[int], adapter: str = "") -> Floats:
        """Gives a row of logits for every position. It borrows the cache, so no request may be running."""
        assert not self.busy
        if not 1 <= len(tokens) <= self.max_model_len:
            raise InvalidArgumentError(f"logits takes 1 to {self.max_model_len} tokens, not {len(tokens)}")
        sampling.check_token_ids(tokens, self.vocab_size)
        adapter_number = self._adapters.find(adapter)
        logits = np.empty((len(tokens), self.vocab_size), np.float32)
        sequence = self.cache.match([], 0, len(tokens))
        try:
            while (start := sequence.length) < len(tokens):
                stop = min(start + _MAX_LOGIT_ROWS, self.cache.max_stop(sequence, len(tokens)))
                self.cache.reserve(sequence, stop)
                batch = make_batch(tokens[start:stop], [sequence.segment(stop, adapter_number)], range(stop - start))
                logits[start:stop] = self._runner.run(batch)["logits"]
                self.cache.commit(sequence, stop)
        finally:
            self.cache.free(sequence)
        return logits

    def _fail(self, request: Request, error: QuantmeshError) -> None:
        self.abort(request.id)
        self._pending_failures.append(Result(request.id, failed(error)))

    def _is_live(self, request: Request) -> bool:
        return request in self._sampler.processors

    def _schedule(self, announce: Announce) -> list[Chunk]:
        """Plans a step, and announces who runs in it.

        So a crash is blamed only on requests that were running, and counted only against one that ran by itself.
        """
        previous = self.scheduler.quarantined
        chunks = self.scheduler.schedule()
        current = self.scheduler.quarantined
        if previous and previous is not current and previous.quarantined and previous.id in self._requests:
            announce(previous.id, False)
        for request in self._unannounced & self.scheduler.running.keys():
            self._unannounced.remove(request)
            announce(request.id, False)
        if current and current is not previous:
            announce(current.id, True)
        began = time.perf_counter()
        chunks = [chunk for chunk in chunks if not chunk.request.images.tiles or self._encode_tiles(chunk)]
        self._encoding_seconds = time.perf_counter() - began
        return chunks

    def _encode_tiles(self, chunk: Chunk) -> bool:
        """Gives a request the tower's results that its chunk needs. If that fails, the request does."""
        request = chunk.request
        assert isinstance(request.group, RequestGroup)
        try:
            request.features = {
                tile: request.features.get(tile)
                or self.image_encoder.features(request.images, tile, request.group.salt)
                for tile in request.images.tiles_between(chunk.start, chunk.stop)
            }
        except MemoryError:
            self._fail(request, QuantmeshError("there is no memory for so large an image; see --image-max-tokens"))
        except QuantmeshError as error:
            self._fail(request, error)
        return self._is_live(request)

    def _launch(self, chunks: list[Chunk]) -> _LaunchedStep:
        batch = self.scheduler.batch(chunks)
        if any(chunk.request.images.tiles for chunk in chunks):
            batch = with_images(batch, chunks, self._spec)
        start_time = time.perf_counter()
        self._runner.launch(batch)
        if self._runner.is_async:
            # The time in `launch` was the host's, and is no part of the step's cost.
            start_time = time.perf_counter()
        return _LaunchedStep(chunks, len(batch["tokens"]), start_time)

    def _collect(self, chunks: list[Chunk]) -> Callable[[], StepResults]:
        return self._runner.collect(lambda: self._sampler.draws(chunks))

    def _fill_pipeline(self, announce: Announce) -> None:
        """Launches steps until every stage has one, or no request is ready for another."""
        # A request that may crash a worker must be the only one in the pipeline.
        depth = 1 if any(request.quarantined for request in self._requests.values()) else self._runner.stages
        while len(self._launched) < depth and (chunks := self._schedule(announce)):
            # The speculator follows only one step of each request at a time.
            earlier = {request for step in self._launched for request in step.committed}
            if self._speculator and earlier.isdisjoint(chunk.request for chunk in chunks):
                chunks = self._speculator.add_drafts(chunks)
            launched = self._launch(chunks)._replace(wait=self._collect(chunks))
            # A head that reads the prompt adds to a chunk's pages before they are committed.
            may_commit = not (self._speculator and self._speculator.head_follows_steps)
            committed = set()
            for request, _, stop, _, _ in chunks:
                if may_commit and stop < len(request.tokens):
                    self.scheduler.commit(request, stop)
                    committed.add(request)
                else:
                    self.scheduler.in_flight.add(request)
            self._launched.append(launched._replace(committed=committed))

    def _may_run_ahead(self, chunks: list[Chunk]) -> bool:
        """Tells whether the next step may be launched before the tokens of these chunks are known."""
        # After a draft, the next positions depend on how much of it is accepted.
        if not self._runner.is_async or self._runner.stages > 1 or any(chunk.draft.tokens for chunk in chunks):
            return False
        # A request that may crash the worker must be the only one on the device.
        if any(request.quarantined for request in self._requests.values()):
            return False
        return not (self._speculator and self._speculator.wants_to_draft(chunks))

    def _launch_ahead(self, running: list[Chunk], announce: Announce) -> None:
        """Commits a step that is still running, and launches the next.

        While that is planned, a token that is still being sampled is a negative placeholder, which names its row.
        """
        with_placeholder = []
        row_count = 0
        for request, _, stop, logit_positions, _ in running:
            row_count += len(logit_positions)
            if not self._is_live(request):
                continue
            self.scheduler.commit(request, stop)
            if stop != len(request.tokens):
                continue
            if stop + 1 == request.max_length:
                # The token that is being sampled is its last.
                self.scheduler.remove(request)
            else:
                request.append(-row_count)
                with_placeholder.append(request)
        try:
            if chunks := self._schedule(announce):
                self._launched.append(self._launch(chunks))
        finally:
            for request in with_placeholder:
                request.tokens.pop()

    def _fit_prefill_budget(self, token_count: int, seconds: float) -> None:
        """Learns from a step how many prompt tokens fit `_MAX_PREFILL_SECONDS`. Too few would be inefficient."""
        if token_count >= MIN_PREFILL_TOKENS:
            fitting = int(token_count * _MAX_PREFILL_SECONDS / seconds) // PAGE * PAGE
            self.scheduler.prefill_budget = max(MIN_PREFILL_TOKENS, fitting)

    def _commit(
        self, chunks: Sequence[Chunk], sampled: Sequence[Sequence[Output]], committed: Collection[Request]
    ) -> list[Result]:
        """Ends a step, and the requests that it has finished. The scheduler knows already of those `committed`."""
        results = []
        for chunk, outputs in zip(chunks, sampled, strict=True):
            if chunk.request not in committed:
                accepted = chunk.draft.accepted([output.token_id for output in outputs])
                # The keys and values of accepted guesses off the trunk are in the wrong places, so those run again.
                computed = sum(guess < chunk.draft.trunk_length for guess in accepted)
                self.scheduler.commit(chunk.request, chunk.stop + computed)
            if outputs and chunk.request.preemptions:
                outputs[0].preemptions.extend(chunk.request.preemptions)
                chunk.request.preemptions.clear()
            results += [Result(chunk.request.id, output) for output in outputs]
            if outputs and is_last(outputs[-1]):
                self.abort(chunk.request.id)
        return results

    def _check_memory(self) -> None:
        if not self._runner.gpu_bytes and self.touched_pages > (1 + _GROWTH_BETWEEN_CHECKS) * self._checked_pages:
            self._checked_pages = self.touched_pages
            if memory.measure().is_short:
                self.release_idle_pages()

    def _trim_cache(self) -> None:
        if unused := self.cache.shrink():
            first_page, first_slot = unused
            self._runner.trim_cache(first_page, first_slot)
