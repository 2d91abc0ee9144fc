"""The native engine's step: schedule, run, sample, commit."""

import time
from collections.abc import Hashable, Sequence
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
from quantmesh_kernels.batch import make_batch
from quantmesh_kernels.ops import PAGE, Floats
from quantmesh_protos import sampling
from quantmesh_protos.errors import InvalidArgumentError, QuantmeshError
from quantmesh_protos.failures import failed
from quantmesh_protos.options import ModelOptions
from quantmesh_protos.v1.worker_pb2 import Load, Output, Submit

if TYPE_CHECKING:
    from llguidance import LLMatcher

# While requests are decoding, a step takes as much of new prompts as fits this time, but enough to be efficient.
_PAUSE_SECONDS = 0.25


class NativeEngine:
    """An `Engine` on quantmesh's own scheduler and kernels."""

    def __init__(self, runner: ModelRunner, options: ModelOptions) -> None:
        self._runner = runner
        self.vocab_size, self.max_model_len = runner.vocab_size, runner.max_model_len
        self.notices, self.claim = runner.notices, runner.claim
        one_context = pages_for(self.max_model_len) * len(runner.windows)
        retained = one_context if options.enable_prefix_caching else 0
        self.cache = CacheManager(runner.pages, runner.windows, retained, runner.state_slots)
        self.scheduler = Scheduler(self.cache, options.max_num_seqs, runner.step_tokens)
        self.scheduler.prefill_budget = LEAST_PROMPT_TOKENS
        self._requests: dict[Hashable, tuple[Request, LogitsProcessor]] = {}
        self._unannounced: set[Request] = set()
        self._progressed = False

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(self.logits, self.limit_cache)

    @property
    def kernels(self) -> str:
        return self._runner.kernels

    @property
    def busy(self) -> bool:
        return bool(self._requests)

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
        chunks = self.scheduler.schedule()
        self._announce(announce, last_solo)
        logits = self._run(chunks)
        results, row = [], 0
        for chunk in chunks:
            request = chunk.request
            outputs = self._sample(chunk, logits[row : row + len(chunk.wanted)])
            row += len(chunk.wanted)
            self.scheduler.commit(request, chunk.stop)
            results += [Result(request.id, output) for output in outputs]
            if outputs and (outputs[-1].finish_reason or outputs[-1].HasField("failure")):
                self.abort(request.id)
        return results

    def limit_cache(self, pages: int) -> None:
        self.cache.limit(pages)
        self._trim_cache()

    def logits(self, tokens: Sequence[int]) -> Floats:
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
                batch = make_batch(tokens[start:stop], [own.segment(stop)], range(stop - start))
                logits[start:stop] = self._runner.run(batch)["logits"]
                self.cache.commit(own, stop)
        finally:
            self.cache.free(own)
        return logits

    def _run(self, chunks: Sequence[Chunk]) -> Floats:
        """Runs the step, and fits the next steps' prefill budget to the time that it took."""
        batch = self.scheduler.batch(chunks)
        began = time.perf_counter()
        logits = self._runner.run(batch)["logits"]
        if (count := len(batch["tokens"])) >= LEAST_PROMPT_TOKENS:
            fitting = int(count * _PAUSE_SECONDS / (time.perf_counter() - began))
            self.scheduler.prefill_budget = max(LEAST_PROMPT_TOKENS, fitting // PAGE * PAGE)
        return logits

    def _sample(self, chunk: Chunk, logits: Floats) -> list[Output]:
        """Scores a chunk's prompt tokens, and samples the tokens that follow it."""
        request = chunk.request
        _, processor = self._requests[request.id]
        outputs = []
        try:
            for position, row in zip(chunk.wanted, logits, strict=True):
                self._progressed = True
                if position < len(request.tokens) - 1:
                    processor.score_prompt(row, request.tokens[position + 1])
                else:
                    outputs.append(_accept(request, processor.choose(row)))
        except QuantmeshError as error:
            outputs.append(failed(error))
        return outputs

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


def _accept(request: Request, output: Output) -> Output:
    """Adds a sampled token to its request, and completes its output."""
    request.append(output.token_id)
    request.alone = False
    output.cached_tokens = request.cached_tokens or 0
    request.cached_tokens = 0  # they are reported once
    if not output.finish_reason and len(request.tokens) == request.limit:
        output.finish_reason = "length"
    return output
