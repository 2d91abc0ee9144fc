"""Adds drafts to a planned step. The engine samples every row as usual, so no draft can change the text."""

import itertools
import operator
import time
from collections.abc import Mapping, Sequence

from quantmesh_infer.engine.model_runner import ModelRunner
from quantmesh_infer.engine.sampling.logits_processor import LogitsProcessor
from quantmesh_infer.engine.scheduler import Chunk, Request, Scheduler
from quantmesh_infer.engine.speculation.draft_model import DraftModel
from quantmesh_infer.engine.speculation.drafter import Drafter
from quantmesh_infer.engine.speculation.forced import ForcedDrafter
from quantmesh_infer.engine.speculation.ngram import NgramDrafter
from quantmesh_infer.engine.speculation.planning import CPU_EXPONENTS, GPU_EXPONENTS, Offer, StepCost, choose_lengths
from quantmesh_infer.engine.speculation.prediction_head import PredictionHead
from quantmesh_infer.engine.speculation.sampled import SampledDrafter
from quantmesh_kernels.ops import Floats
from quantmesh_protos.speculation import MOST_DRAFT_TOKENS, SpeculativeConfig

_MOST_REQUESTS = 32  # beyond them, a step's time is all arithmetic, and no draft pays
_MOST_LAG = 4  # known tokens that a recurrent state has yet to take in, beside a draft
_NEW_STALL_WEIGHT = 0.05


class Speculator:
    def __init__(
        self, config: SpeculativeConfig, runner: ModelRunner, scheduler: Scheduler, draft: ModelRunner | None
    ) -> None:
        self.draft_tokens = self.accepted_tokens = 0
        self._scheduler, self._step_tokens = scheduler, runner.step_tokens
        self._most = config.num_speculative_tokens or MOST_DRAFT_TOKENS
        self._is_fixed = config.method != "auto" and bool(config.num_speculative_tokens)
        self._cost = StepCost(GPU_EXPONENTS if runner.is_async else CPU_EXPONENTS)
        self._stall = 0.0  # The host's seconds in a step, for which a GPU waits unless the step is launched ahead.
        self._drafting_seconds = 0.0  # In this step.
        self._head = PredictionHead(runner, scheduler) if config.method == "mtp" else None
        self._drafters: list[Drafter] = [ForcedDrafter()]
        if config.method in ("auto", "ngram"):
            self._drafters.append(NgramDrafter())
        if predictor := DraftModel(draft, runner.vocab_size, runner.max_model_len) if draft else self._head:
            self._drafters.append(SampledDrafter(predictor))
        self._drafted_by: dict[Request, Drafter] = {}  # in this step

    def extend(self, chunks: list[Chunk], processors: Mapping[Request, LogitsProcessor]) -> list[Chunk]:
        """Gives the chunks with their drafts."""
        self._drafted_by = {}
        plans = self._plan(chunks, processors, self._stall)
        began = time.perf_counter()
        extended = list(chunks)
        for index, drafter, length in plans:
            chunk = chunks[index]
            request = chunk.request
            if count := self._scheduler.cache.reserve_draft(self._scheduler.running[request], chunk.stop, length):
                self._drafted_by[request] = drafter
                extended[index] = chunk.with_draft(drafter.draft(request, processors[request], count))
        self._drafting_seconds = time.perf_counter() - began
        return extended

    def wants_to_draft(self, chunks: list[Chunk], processors: Mapping[Request, LogitsProcessor]) -> bool:
        """Tells whether the step after this running one should wait for its tokens, so that it can have drafts.

        It judges by the drafts that this one could have had. They must pay for the wait before them and after them.
        """
        return bool(self._head or self._plan(chunks, processors, 2 * self._stall))

    def note_host_time(self, seconds: float) -> None:
        """Learns how long the host has worked on a step of a GPU. One slow step, such as a capture, counts little."""
        seconds = max(0.0, seconds - self._drafting_seconds)
        self._drafting_seconds = 0.0
        if seconds < self._stall / 2 or not self._stall:
            self._stall = seconds
        self._stall += _NEW_STALL_WEIGHT * (min(seconds, 2 * self._stall) - self._stall)

    def _plan(
        self, chunks: list[Chunk], processors: Mapping[Request, LogitsProcessor], stall: float
    ) -> list[tuple[int, Drafter, int]]:
        """Gives the index, drafter and length of each draft that pays. A step that computes a prompt gets none."""
        if not chunks or not all(map(_is_decoding, chunks)):
            return []
        if len(chunks) > _MOST_REQUESTS and not self._is_fixed:
            return []
        tokens = sum(chunk.stop - chunk.start for chunk in chunks)
        plain = self._cost.seconds(tokens)
        # Half of the chance at which the first added token pays: the cost may grow more slowly further on.
        least = 0.0 if self._is_fixed else len(chunks) * (self._cost.seconds(tokens + 1) / plain - 1) / 2
        most = min(self._most, max(0, self._step_tokens - tokens) // len(chunks))
        found = [self._best_offer(each.request, processors[each.request], most, least, plain) for each in chunks]
        offers = [offer for _, offer in found]
        if self._is_fixed:
            lengths = [len(offer.chances) for offer in offers]
        else:
            lengths = choose_lengths(offers, tokens, self._cost, bool(self._scheduler.cache.states), stall)
        return [(index, found[index][0], length) for index, length in enumerate(lengths) if length]

    def observe(self, chunks: Sequence[Chunk], outputs: Mapping[str, Floats], seconds: float) -> None:
        """Learns from a step that has been sampled from, and not yet committed."""
        if self._head:
            self._head.follow(chunks, outputs["hidden"])
        if all(chunk.stop - chunk.start <= _MOST_LAG for chunk in chunks):
            self._cost.note(len(chunks), sum(each.stop - each.start + len(each.draft) for each in chunks), seconds)
        for chunk in chunks:
            if chunk.draft:
                accepted = max(0, len(chunk.request.tokens) - chunk.stop - 1)
                self._drafted_by[chunk.request].learn(chunk.request, len(chunk.draft), accepted)
                self.draft_tokens += len(chunk.draft)
                self.accepted_tokens += accepted

    def forget(self, request: Request) -> None:
        for drafter in self._drafters:
            drafter.forget(request)

    def _best_offer(
        self, request: Request, processor: LogitsProcessor, most: int, least: float, step_seconds: float
    ) -> tuple[Drafter, Offer]:
        most = min(most, self._scheduler.draft_room(request))
        if len(request.tokens) - self._scheduler.running[request].length > _MOST_LAG:
            most = 0
        best, best_worth = (self._drafters[0], Offer([], 0.0)), 0.0
        for drafter in self._drafters:
            price = 0.0 if self._is_fixed else least + drafter.token_seconds / step_seconds
            chances = itertools.accumulate(itertools.islice(drafter.chances(request, processor), most), operator.mul)
            paying = list(itertools.takewhile(price.__lt__, chances))
            if (worth := sum(paying) - price * len(paying)) > best_worth:
                best, best_worth = (drafter, Offer(paying, drafter.token_seconds)), worth
        return best


def _is_decoding(chunk: Chunk) -> bool:
    """Tells whether it ends in a sampled token, after no more tokens than a wrong draft leaves to run again."""
    is_short = chunk.stop - chunk.start <= 1 + MOST_DRAFT_TOKENS
    return is_short and not chunk.request.quarantined and chunk.wanted == [len(chunk.request.tokens) - 1]
