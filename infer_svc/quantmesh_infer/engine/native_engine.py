"""The native engine's step: schedule, run, sample, commit.

A GPU runs a step while the host goes on. Unless drafts are wanted, the next step is then scheduled and launched before
this one's tokens have been read, and the device fills them in. Only the sampling of a step waits for the tokens before
it, since penalties and grammars depend on them.
"""

import itertools
import time
from collections.abc import Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from quantmesh_infer.engine.cache.layout import pages_for
from quantmesh_infer.engine.cache.manager import CacheManager
from quantmesh_infer.engine.cache.sizing import LEAST_PROMPT_TOKENS
from quantmesh_infer.engine.interface import Announce, Capabilities, Result
from quantmesh_infer.engine.model_runner import ModelRunner
from quantmesh_infer.engine.request_group import RequestGroup
from quantmesh_infer.engine.sampling.logits_processor import LogitsProcessor, Row
from quantmesh_infer.engine.scheduler import Chunk, Request, Scheduler
from quantmesh_infer.engine.speculation.speculator import Speculator
from quantmesh_infer.model.decoder import rope_switches
from quantmesh_kernels.batch import make_batch
from quantmesh_kernels.draws import Draw
from quantmesh_kernels.ops import PAGE, Floats
from quantmesh_protos import sampling
from quantmesh_protos.errors import InvalidArgumentError, NotFoundError, QuantmeshError
from quantmesh_protos.failures import failed, is_last
from quantmesh_protos.options import ModelOptions
from quantmesh_protos.v1.worker_pb2 import Load, Output, Submit

if TYPE_CHECKING:
    from llguidance import LLMatcher

# While requests are decoding, a step takes as much of new prompts as fits this time, but enough to be efficient.
_PAUSE_SECONDS = 0.25
# NumPy lets go of the GIL over a row of logits. With fewer logits in a step, handing rows out costs more than it saves.
_PARALLEL_LOGITS = 1 << 19
_MOST_SAMPLERS = 8
_MOST_LOGIT_ROWS = 512  # In one step of `logits`.


class _Launched(NamedTuple):
    chunks: list[Chunk]
    tokens: int
    began: float


class NativeEngine:
    """An `Engine` on quantmesh's own scheduler and kernels."""

    def __init__(self, runner: ModelRunner, options: ModelOptions, draft: ModelRunner | None = None) -> None:
        self._runner = runner
        self._draft = draft
        self._ahead: _Launched | None = None  # The step that the device runs between two calls of `step`.
        self.vocab_size, self.max_model_len = runner.vocab_size, runner.max_model_len
        self.notices = runner.notices
        self.claim = runner.claim
        one_context = pages_for(self.max_model_len) * len(runner.windows)
        retained = one_context if options.enable_prefix_caching else 0
        self.cache = CacheManager(runner.pages, runner.windows, retained, runner.state_slots)
        switches = rope_switches(runner.shard.manifest.spec)
        self.scheduler = Scheduler(self.cache, options.max_num_seqs, runner.step_tokens, switches)
        self.scheduler.prefill_budget = LEAST_PROMPT_TOKENS
        self._requests: dict[Hashable, Request] = {}
        self._processors: dict[Request, LogitsProcessor] = {}
        speculates = options.speculation.method != "none"
        self._speculator = Speculator(options.speculation, runner, self.scheduler, draft) if speculates else None
        self._samplers = ThreadPoolExecutor(min(runner.threads, _MOST_SAMPLERS))
        self._adapters: dict[str, int] = {}  # their numbers, by id
        self._adapter_numbers = itertools.count(1)
        self._failures: list[Result] = []  # that the next step reports
        self._unannounced: set[Request] = set()
        self._progressed = False

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(self.logits, self.limit_cache, self.set_adapters)

    @property
    def kernels(self) -> str:
        return self._runner.kernels

    @property
    def busy(self) -> bool:
        return bool(self._requests or self._failures)

    @property
    def touched_pages(self) -> int:
        return self.cache.pool.touched

    def share_cores(self, ranks: int) -> None:
        self._runner.share_cores(ranks)

    def close(self) -> None:
        for runner in filter(None, (self._runner, self._draft)):
            runner.close()

    def take_progress(self) -> bool:
        progressed, self._progressed = self._progressed, False
        return self._runner.take_progress() or progressed

    def load(self) -> Load:
        return Load(
            running=len(self.scheduler.running),
            waiting=self.scheduler.waiting,
            used_pages=self.cache.pool.used,
            total_pages=self.cache.pool.limit,
            preemptions=self.scheduler.preemptions,
            draft_tokens=self._speculator.draft_tokens if self._speculator else 0,
            accepted_tokens=self._speculator.accepted_tokens if self._speculator else 0,
        )

    def add(
        self, request_id: Hashable, shared: RequestGroup, submit: Submit, matcher: "LLMatcher | None" = None
    ) -> None:
        if request_id in self._requests:
            raise InvalidArgumentError(f"the request id {submit.id} is in use")
        tokens, limit = shared.check_output(submit, self.max_model_len)
        processor = LogitsProcessor(shared, submit, matcher)
        is_scored = shared.params.prompt_logprobs is not None and not submit.resumed_token_ids
        request = Request(
            request_id,
            tokens,
            limit,
            unscored=range(len(tokens) - 1 if is_scored else 0),
            quarantined=submit.quarantined,
            group=shared,
            block_hashes=list(shared.prompts[submit.prompt].block_hashes) if self.cache.reuses_prefixes else [],
            salt=shared.salt,
            adapter=self._number_of(shared.adapter),
        )
        self._unannounced.add(request)
        self._requests[request_id], self._processors[request] = request, processor
        self.scheduler.add(request)

    def abort(self, request_id: Hashable) -> None:
        if request_id in self._requests:
            request = self._requests.pop(request_id)
            del self._processors[request]
            if self._speculator:
                self._speculator.forget(request)
            self._unannounced.discard(request)
            self.scheduler.remove(request)
            self._trim_cache()
            if not self._requests:
                self._ahead = None

    def step(self, announce: Announce = lambda *_: None) -> list[Result]:
        if self._failures:
            failures, self._failures = self._failures, []
            return failures
        entered = time.perf_counter()
        if self._ahead:
            current = self._ahead._replace(began=entered)
        else:
            chunks = self._schedule(announce)
            current = self._launch(self._speculator.extend(chunks, self._processors) if self._speculator else chunks)
        wait = self._runner.collect(lambda: self._draws(current.chunks))
        # A request may have ended since the step was launched ahead.
        chunks = [chunk for chunk in current.chunks if chunk.request in self._processors]
        runs_ahead = self._may_run_ahead(chunks)
        self._ahead = self._launch_ahead(current.chunks, announce) if runs_ahead else None

        waiting_since = time.perf_counter()
        rows, outputs = wait()
        finished = time.perf_counter()
        self._fit_prefill_budget(current.tokens, finished - current.began)
        sampled = self._sample_all(chunks, self._rows_by_chunk(current.chunks, rows))
        if self._speculator and chunks:
            self._speculator.observe(chunks, outputs, finished - current.began)
        results = self._commit(chunks, sampled, is_computed=runs_ahead)
        if self._speculator and self._runner.is_async and current.tokens < LEAST_PROMPT_TOKENS + len(chunks):
            self._speculator.note_host_time(waiting_since - entered + time.perf_counter() - finished)
        return results

    def limit_cache(self, pages: int) -> None:
        self.cache.limit(pages)
        self._trim_cache()

    def set_adapters(self, paths: Mapping[str, Sequence[str]]) -> None:
        wanted = {key: self._adapters.get(key) or next(self._adapter_numbers) for key in paths}
        self._adapters = {key: number for key, number in self._adapters.items() if key in paths}
        for request in [each for each in self._requests.values() if each.adapter not in (0, *wanted.values())]:
            self.abort(request.id)
            self._failures.append(Result(request.id, failed(NotFoundError("the request's adapter was unloaded"))))
        self._runner.set_adapters({wanted[key]: paths[key] for key in paths})
        self._adapters = wanted

    def _number_of(self, adapter: str) -> int:
        if adapter and adapter not in self._adapters:
            raise NotFoundError("the request's adapter was unloaded")
        return self._adapters.get(adapter, 0)

    def logits(self, tokens: Sequence[int], adapter: str = "") -> Floats:
        assert not self.busy
        if not 1 <= len(tokens) <= self.max_model_len:
            raise InvalidArgumentError(f"logits takes 1 to {self.max_model_len} tokens, not {len(tokens)}")
        sampling.check_token_ids(tokens, self.vocab_size)
        logits = np.empty((len(tokens), self.vocab_size), np.float32)
        own = self.cache.match([], 0, len(tokens))
        try:
            while (start := own.length) < len(tokens):
                stop = min(start + _MOST_LOGIT_ROWS, self.cache.longest_step(own, len(tokens)))
                self.cache.reserve(own, stop)
                batch = make_batch(
                    tokens[start:stop], [own.segment(stop, self._number_of(adapter))], range(stop - start)
                )
                logits[start:stop] = self._runner.run(batch)["logits"]
                self.cache.commit(own, stop)
        finally:
            self.cache.free(own)
        return logits

    def _schedule(self, announce: Announce) -> list[Chunk]:
        last_quarantined = self.scheduler.quarantined
        chunks = self.scheduler.schedule()
        self._announce(announce, last_quarantined)
        return chunks

    def _launch(self, chunks: list[Chunk]) -> _Launched:
        batch = self.scheduler.batch(chunks)
        began = time.perf_counter()
        self._runner.launch(batch)
        return _Launched(chunks, len(batch["tokens"]), time.perf_counter() if self._runner.is_async else began)

    def _may_run_ahead(self, chunks: list[Chunk]) -> bool:
        """A draft leaves the next positions open, and a request that may crash a worker needs steps of its own."""
        if not self._runner.is_async or any(chunk.draft for chunk in chunks):
            return False
        if any(request.quarantined for request in self._processors):
            return False
        return not (self._speculator and self._speculator.wants_to_draft(chunks, self._processors))

    def _launch_ahead(self, running: list[Chunk], announce: Announce) -> _Launched | None:
        """Counts a running step as computed, and launches the next. Its unknown tokens refer to their rows."""
        awaited = []
        rows = 0
        for request, _, stop, wanted, _ in running:
            rows += len(wanted)
            if request not in self._processors:
                continue
            self.scheduler.commit(request, stop)
            if stop + 1 == request.limit and stop == len(request.tokens):
                self.scheduler.remove(request)  # The token that is being sampled is its last.
            elif stop == len(request.tokens):
                request.append(-rows)
                awaited.append(request)
        try:
            chunks = self._schedule(announce)
            return self._launch(chunks) if chunks else None
        finally:
            for request in awaited:
                request.tokens.pop()

    def _draws(self, chunks: Sequence[Chunk]) -> list[Draw]:
        """Describes what a device is to do with each row of logits."""
        draws = []
        for request, _, _, wanted, draft in chunks:
            processor = self._processors.get(request)
            if processor is None:
                draws += [Draw()] * len(wanted)
                continue
            last = len(request.tokens) - 1
            draws += [processor.prompt_draw(request.tokens[position + 1]) for position in wanted if position < last]
            if wanted and wanted[-1] >= last:
                draws += processor.draws(draft)
        return draws

    def _fit_prefill_budget(self, tokens: int, seconds: float) -> None:
        if tokens >= LEAST_PROMPT_TOKENS:
            fitting = int(tokens * _PAUSE_SECONDS / seconds) // PAGE * PAGE
            self.scheduler.prefill_budget = max(LEAST_PROMPT_TOKENS, fitting)

    def _rows_by_chunk(self, chunks: Sequence[Chunk], rows: Sequence[Row]) -> list[Sequence[Row]]:
        """Gives the rows of each chunk whose request has not ended."""
        ends = itertools.accumulate(len(chunk.wanted) for chunk in chunks)
        pairs = zip(chunks, ends, strict=True)
        return [rows[end - len(chunk.wanted) : end] for chunk, end in pairs if chunk.request in self._processors]

    def _sample_all(self, chunks: Sequence[Chunk], rows: Sequence[Sequence[Row]]) -> list[list[Output]]:
        is_shared = self._runner.threads > 1 and len(chunks) * self.vocab_size >= _PARALLEL_LOGITS
        return list(self._samplers.map(self._sample, chunks, rows) if is_shared else map(self._sample, chunks, rows))

    def _sample(self, chunk: Chunk, rows: Sequence[Row]) -> list[Output]:
        """Scores a chunk's prompt tokens, and samples what follows it, for as long as that equals its draft."""
        request, processor = chunk.request, self._processors[chunk.request]
        outputs: list[Output] = []
        try:
            for position, row in zip(chunk.wanted, rows, strict=True):
                self._progressed = True
                if outputs and (outputs[-1].finish_reason or outputs[-1].token_id != chunk.draft[len(outputs) - 1]):
                    break
                if position < len(request.tokens) - 1:
                    processor.score_prompt(row, request.tokens[position + 1])
                else:
                    outputs.append(_accept(request, processor.choose(row)))
        except QuantmeshError as error:
            outputs.append(failed(error))
        return outputs

    def _commit(self, chunks: Sequence[Chunk], sampled: Sequence[Sequence[Output]], is_computed: bool) -> list[Result]:
        """Ends a step. If it `is_computed`, the scheduler has been told so already."""
        results = []
        for chunk, outputs in zip(chunks, sampled, strict=True):
            accepted = max(0, len(outputs) - 1)
            if not is_computed:
                self.scheduler.commit(chunk.request, chunk.stop + accepted, is_whole=accepted == len(chunk.draft))
            results += [Result(chunk.request.id, output) for output in outputs]
            if outputs and is_last(outputs[-1]):
                self.abort(chunk.request.id)
        return results

    def _announce(self, announce: Announce, previous: Request | None) -> None:
        """Says who runs, so that a crash is blamed only on them, and counted only against a quarantined one."""
        quarantined = self.scheduler.quarantined
        if previous and previous is not quarantined and previous.quarantined and previous.id in self._requests:
            announce(previous.id, False)
        for request in self._unannounced & self.scheduler.running.keys():
            self._unannounced.remove(request)
            announce(request.id, False)
        if quarantined and quarantined is not previous:
            announce(quarantined.id, True)

    def _trim_cache(self) -> None:
        if firsts := self.cache.shrink():
            self._runner.trim_cache(*firsts)


def _accept(request: Request, output: Output) -> Output:
    """Adds a sampled token to its request, and completes its output."""
    request.append(output.token_id)
    request.quarantined = False
    if request.cached_tokens:
        output.cached_tokens, request.cached_tokens = request.cached_tokens, 0  # they are reported once
    if not output.finish_reason and len(request.tokens) == request.limit:
        output.finish_reason = "length"
    return output
