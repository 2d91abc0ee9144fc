"""Adds drafts to a planned step: for each request it picks a drafter, and then it decides how much to draft."""

import itertools
import operator
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from quantmesh_infer.engine.model_runner import ModelRunner
from quantmesh_infer.engine.request import Chunk, Request
from quantmesh_infer.engine.sampling.logits_processor import LogitsProcessor
from quantmesh_infer.engine.scheduler import Scheduler
from quantmesh_infer.engine.speculation.draft_model import DraftModel
from quantmesh_infer.engine.speculation.drafter import Drafter
from quantmesh_infer.engine.speculation.forced import ForcedDrafter
from quantmesh_infer.engine.speculation.ngram import NgramDrafter
from quantmesh_infer.engine.speculation.planning import CPU_EXPONENTS, GPU_EXPONENTS, Offer, StepCost, choose_lengths
from quantmesh_infer.engine.speculation.prediction_head import PredictionHead
from quantmesh_infer.engine.speculation.sampled import SampledDrafter
from quantmesh_kernels.ops import Floats
from quantmesh_protos.speculation import MAX_DRAFT_TOKENS, SpeculativeConfig

# With more requests than this, a step's time is all arithmetic, and no draft pays.
_MAX_REQUESTS = 32
# After a wrong draft, a recurrent model computes the accepted tokens again. With more than this many, it gets no draft.
_MAX_RERUN_TOKENS = 4
_STALL_LEARNING_RATE = 0.05


class _DraftPlan(NamedTuple):
    chunk_index: int
    drafter: Drafter
    length: int


class Speculator:
    """Drafts for the requests of one engine. `processors` is the engine's own mapping, which it keeps up to date."""

    def __init__(
        self,
        config: SpeculativeConfig,
        runner: ModelRunner,
        scheduler: Scheduler,
        processors: Mapping[Request, LogitsProcessor],
        draft_runner: ModelRunner | None,
    ) -> None:
        self.draft_tokens = 0
        self.accepted_tokens = 0
        self._scheduler = scheduler
        self._processors = processors
        self._step_tokens = runner.step_tokens
        self._max_length = config.num_speculative_tokens or MAX_DRAFT_TOKENS
        # A user who names a method and a length gets drafts of that length, whether or not they pay.
        self._has_fixed_length = config.method != "auto" and bool(config.num_speculative_tokens)
        self._cost = StepCost(GPU_EXPONENTS if runner.is_async else CPU_EXPONENTS)
        # A GPU waits for this long while the host works on a step, unless the step is launched ahead.
        self._stall_seconds = 0.0

        self._head = PredictionHead(runner, scheduler) if config.method == "mtp" else None
        self._drafters: list[Drafter] = [ForcedDrafter()]
        if config.method in ("auto", "ngram"):
            self._drafters.append(NgramDrafter())
        if draft_runner:
            self._drafters.append(SampledDrafter(DraftModel(draft_runner, runner.vocab_size, runner.max_model_len)))
        elif self._head:
            self._drafters.append(SampledDrafter(self._head))

        # These two describe the current step.
        self._drafted_by: dict[Request, Drafter] = {}
        self._drafting_seconds = 0.0

    def add_drafts(self, chunks: list[Chunk]) -> list[Chunk]:
        """Gives the chunks with their drafts, for which it has reserved the pages."""
        self._drafted_by = {}
        plans = self._plan(chunks, self._stall_seconds)
        start_time = time.perf_counter()
        extended = list(chunks)
        for index, drafter, length in plans:
            chunk = chunks[index]
            request = chunk.request
            if count := self._scheduler.cache.reserve_draft(self._scheduler.running[request], chunk.stop, length):
                self._drafted_by[request] = drafter
                extended[index] = chunk.with_draft(drafter.draft(request, self._processors[request], count))
        self._drafting_seconds = time.perf_counter() - start_time
        return extended

    def wants_to_draft(self, chunks: list[Chunk]) -> bool:
        """Tells whether the step after this running one should wait for its tokens, so that it can have drafts.

        It judges by the drafts that this one could have had. They must pay for the wait before them and after them.
        """
        return bool(self._head or self._plan(chunks, 2 * self._stall_seconds))

    def observe(self, chunks: Sequence[Chunk], outputs: Mapping[str, Floats], seconds: float) -> None:
        """Learns from a step that has been sampled from, and not yet committed."""
        if self._head:
            self._head.update_cache(chunks, outputs["hidden"])
        if all(chunk.known_tokens <= _MAX_RERUN_TOKENS for chunk in chunks):
            tokens = sum(chunk.known_tokens + len(chunk.draft) for chunk in chunks)
            self._cost.record(len(chunks), tokens, seconds)
        for chunk in chunks:
            if chunk.draft:
                accepted = max(0, len(chunk.request.tokens) - chunk.stop - 1)
                self._drafted_by[chunk.request].learn(chunk.request, len(chunk.draft), accepted)
                self.draft_tokens += len(chunk.draft)
                self.accepted_tokens += accepted

    def note_host_time(self, seconds: float) -> None:
        """Learns how long the host has worked on a GPU's step. One slow step, such as a capture, counts little."""
        seconds = max(0.0, seconds - self._drafting_seconds)
        self._drafting_seconds = 0.0
        if seconds < self._stall_seconds / 2 or not self._stall_seconds:
            self._stall_seconds = seconds
        capped = min(seconds, 2 * self._stall_seconds)
        self._stall_seconds += _STALL_LEARNING_RATE * (capped - self._stall_seconds)

    def forget(self, request: Request) -> None:
        for drafter in self._drafters:
            drafter.forget(request)

    def _plan(self, chunks: list[Chunk], stall_seconds: float) -> list[_DraftPlan]:
        """Lists the drafts that pay. A step that computes a prompt gets none."""
        if not chunks or not all(map(_is_decoding, chunks)):
            return []
        if len(chunks) > _MAX_REQUESTS and not self._has_fixed_length:
            return []
        tokens = sum(chunk.known_tokens for chunk in chunks)
        step_seconds = self._cost.seconds(tokens)
        # The first added token pays from this chance on. Half of it is enough to be considered, since the cost may
        # grow more slowly further on.
        break_even_chance = len(chunks) * (self._cost.seconds(tokens + 1) / step_seconds - 1)
        max_length = min(self._max_length, max(0, self._step_tokens - tokens) // len(chunks))
        drafters = []
        offers = []
        for chunk in chunks:
            drafter, offer = self._best_offer(chunk.request, max_length, break_even_chance / 2, step_seconds)
            drafters.append(drafter)
            offers.append(offer)
        if self._has_fixed_length:
            lengths = [len(offer.chances) for offer in offers]
        else:
            is_recurrent = self._scheduler.cache.states is not None
            lengths = choose_lengths(offers, tokens, self._cost, reruns=is_recurrent, stall=stall_seconds)
        return [_DraftPlan(index, drafters[index], length) for index, length in enumerate(lengths) if length]

    def _best_offer(
        self, request: Request, max_length: int, min_chance: float, step_seconds: float
    ) -> tuple[Drafter, Offer]:
        """Picks the drafter whose guesses promise the most accepted tokens beyond their cost."""
        max_length = min(max_length, self._scheduler.max_draft_length(request))
        if len(request.tokens) - self._scheduler.running[request].length > _MAX_RERUN_TOKENS:
            max_length = 0
        best = self._drafters[0], Offer([], 0.0)
        best_gain = 0.0
        for drafter in self._drafters:
            # A guess is worth making only if its chance is above this.
            threshold = 0.0 if self._has_fixed_length else min_chance + drafter.seconds_per_token / step_seconds
            conditional_chances = itertools.islice(drafter.chances(request, self._processors[request]), max_length)
            chances = []
            for chance in itertools.accumulate(conditional_chances, operator.mul):
                if chance <= threshold:
                    break
                chances.append(chance)
            gain = sum(chances) - threshold * len(chances)
            if gain > best_gain:
                best = drafter, Offer(chances, drafter.seconds_per_token)
                best_gain = gain
        return best


def _is_decoding(chunk: Chunk) -> bool:
    """Tells whether a chunk ends in a sampled token, after no more tokens than a wrong draft leaves to run again."""
    request = chunk.request
    is_short = chunk.known_tokens <= 1 + MAX_DRAFT_TOKENS
    return is_short and not request.quarantined and chunk.logit_positions == [len(request.tokens) - 1]
