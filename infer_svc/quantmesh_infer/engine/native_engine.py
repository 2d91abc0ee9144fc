"""The native engine's step: schedule, run, sample, commit."""

import itertools
import time
from collections.abc import Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import numpy as np

from quantmesh_infer.engine.cache_layout import pages_for
from quantmesh_infer.engine.cache_manager import CacheManager
from quantmesh_infer.engine.interface import Announce, Capabilities, Result
from quantmesh_infer.engine.logits_processor import LogitsProcessor
from quantmesh_infer.engine.model_runner import ModelRunner
from quantmesh_infer.engine.request_group import RequestGroup
from quantmesh_infer.engine.scheduler import Chunk, Request, Scheduler
from quantmesh_infer.engine.sizing import LEAST_PROMPT_TOKENS
from quantmesh_infer.engine.speculation.speculator import Speculator
from quantmesh_kernels.batch import Batch, make_batch
from quantmesh_kernels.ops import PAGE, Floats, Sampled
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


class NativeEngine:
    """An `Engine` on quantmesh's own scheduler and kernels."""

    def __init__(self, runner: ModelRunner, options: ModelOptions, draft: ModelRunner | None = None) -> None:
        self._runner = runner
        self.vocab_size, self.max_model_len = runner.vocab_size, runner.max_model_len
        self.notices, self.claim = runner.notices, runner.claim
        one_context = pages_for(self.max_model_len) * len(runner.windows)
        retained = one_context if options.enable_prefix_caching else 0
        self.cache = CacheManager(runner.pages, runner.windows, retained, runner.state_slots)
        self.scheduler = Scheduler(self.cache, options.max_num_seqs, runner.step_tokens)
        self.scheduler.prefill_budget = LEAST_PROMPT_TOKENS
        self._requests: dict[Hashable, Request] = {}
        self._processors: dict[Request, LogitsProcessor] = {}
        speculates = options.speculation.method != "none" and options.device != "cuda"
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

    def share(self, ranks: int) -> None:
        self._runner.share(ranks)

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
            alone=submit.alone,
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

    def step(self, announce: Announce = lambda *_: None) -> list[Result]:
        if self._failures:
            failures, self._failures = self._failures, []
            return failures
        chunks = self._schedule(announce)
        if self._speculator:
            chunks = self._speculator.extend(chunks, self._processors)
        batch, began = self.scheduler.batch(chunks), time.perf_counter()
        outputs = self._runner.run(batch)
        seconds = time.perf_counter() - began
        self._fit_prefill_budget(batch, seconds)
        sampled = self._sample_all(chunks, list(outputs["logits"]))
        if self._speculator:
            self._speculator.observe(chunks, outputs, seconds)
        return self._commit(chunks, sampled)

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
                stop = min(start + self._runner.step_tokens, self.cache.longest_step(own, len(tokens)))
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
        last_solo = self.scheduler.solo
        chunks = self.scheduler.schedule()
        self._announce(announce, last_solo)
        return chunks

    def _fit_prefill_budget(self, batch: Batch, seconds: float) -> None:
        if (count := len(batch["tokens"])) >= LEAST_PROMPT_TOKENS:
            self.scheduler.prefill_budget = max(
                LEAST_PROMPT_TOKENS, int(count * _PAUSE_SECONDS / seconds) // PAGE * PAGE
            )

    def _sample_all(self, chunks: Sequence[Chunk], rows: Sampled) -> list[list[Output]]:
        ends = itertools.accumulate(len(chunk.wanted) for chunk in chunks)
        own_rows = [rows[end - len(chunk.wanted) : end] for chunk, end in zip(chunks, ends, strict=True)]
        is_shared = self._runner.threads > 1 and len(chunks) * self.vocab_size >= _PARALLEL_LOGITS
        return list(
            self._samplers.map(self._sample, chunks, own_rows) if is_shared else map(self._sample, chunks, own_rows)
        )

    def _sample(self, chunk: Chunk, rows: Sampled) -> list[Output]:
        """Scores a chunk's prompt tokens, and samples what follows it, for as long as that equals its draft."""
        request, processor = chunk.request, self._processors[chunk.request]
        outputs: list[Output] = []
        try:
            for position, row in zip(chunk.wanted, rows, strict=True):
                self._progressed = True
                if outputs and (outputs[-1].finish_reason or outputs[-1].token_id != chunk.draft[len(outputs) - 1]):
                    break
                if isinstance(row, int):
                    outputs.append(accept(request, processor.accept(row)))
                elif position < len(request.tokens) - 1:
                    processor.score_prompt(row, request.tokens[position + 1])
                else:
                    outputs.append(accept(request, processor.choose(row)))
        except QuantmeshError as error:
            outputs.append(failed(error))
        return outputs

    def _commit(self, chunks: Sequence[Chunk], sampled: Sequence[Sequence[Output]]) -> list[Result]:
        results = []
        for chunk, outputs in zip(chunks, sampled, strict=True):
            accepted = max(0, len(outputs) - 1)
            self.scheduler.commit(chunk.request, chunk.stop + accepted, is_whole=accepted == len(chunk.draft))
            results += [Result(chunk.request.id, output) for output in outputs]
            if outputs and is_last(outputs[-1]):
                self.abort(chunk.request.id)
        return results

    def _announce(self, announce: Announce, last_solo: Request | None) -> None:
        """Says who runs, so that a crash is blamed only on them, and counted only against one that ran alone."""
        solo = self.scheduler.solo
        if last_solo and last_solo is not solo and last_solo.alone and last_solo.id in self._requests:
            announce(last_solo.id, False)
        for request in self._unannounced & self.scheduler.running.keys():
            self._unannounced.remove(request)
            announce(request.id, False)
        if solo and solo is not last_solo:
            announce(solo.id, True)

    def _trim_cache(self) -> None:
        if firsts := self.cache.shrink():
            self._runner.trim_cache(*firsts)


def accept(request: Request, output: Output) -> Output:
    """Adds a sampled token to its request, and completes its output."""
    request.append(output.token_id)
    request.alone = False
    if request.cached_tokens:
        output.cached_tokens, request.cached_tokens = request.cached_tokens, 0  # they are reported once
    if not output.finish_reason and len(request.tokens) == request.limit:
        output.finish_reason = "length"
    return output
