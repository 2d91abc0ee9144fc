"""Decides which tokens each step computes. It does no tensor work, and leaves pages to the cache manager.

There are no phases. A request has tokens that it knows and tokens that are computed, and a step closes the gap as far
as its budget goes. `schedule` only plans and reserves: nothing counts as computed until `commit`.

`queue_order.py` puts the requests in order, by their priority, their caller and their group. When the slots or the
cache are full, the last running request in that order is preempted: it gives up its pages, and is computed again later.

A prompt does not start while another is computing a prefix that they share. It finds that in the cache a step later.

A request whose prefix is in the store is admitted first, and then read in parts between the others' steps. One is read
at a time, so that the next with the same prefix finds it in the cache.

In some models an image's tokens see each other both ways. No chunk then ends inside an image, even if the step gets
longer than its budget, by at most one image.

In a pipeline, a step is planned while earlier ones are still running. Each gets its share of the decoding requests, and
a short chunk of the prompts. A request that waits for a running step's token is left out, and nobody is preempted until
all of those steps have ended.

LongRoPE rotates all of a sequence's keys differently once the sequence is longer than a switch. A request that passes
one is therefore computed again, and its blocks get other hashes.
"""

import bisect
import itertools
import math
import sys
from collections.abc import Sequence

from quantmesh_infer.engine.cache.manager import CacheManager, SequenceCache
from quantmesh_infer.engine.queue_order import QueueOrder
from quantmesh_infer.engine.request import Chunk, Request
from quantmesh_kernels.batch import Batch, make_batch
from quantmesh_kernels.ops import PAGE
from quantmesh_protos.block_hashes import extend_block_hashes
from quantmesh_protos.v1.vision_pb2 import Image

# Each prompt token that is scored takes a row of logits, so a step scores at most this many.
_MAX_SCORED_TOKENS = 128
# A pipeline's later stages idle until a prompt's first chunk reaches them, so its chunks are this many times shorter.
_PIPELINE_CHUNKS_PER_STEP = 4
# Waiting a step for another prompt pays if that saves this many blocks.
_BLOCKS_WORTH_WAITING_FOR = 4
_CACHE_FULL = "the KV cache was full"


def _salt_after(switches_passed: int, salt: bytes) -> bytes:
    return salt + b"\xff" * switches_passed


class Scheduler:
    """Shares each step among the requests. The cache must have room for any one of them, so the first can go on."""

    def __init__(
        self,
        cache: CacheManager,
        max_running: int,
        token_budget: int,
        rope_switches: Sequence[int] = (),
        keeps_images_whole: bool = False,
        stages: int = 1,
    ) -> None:
        self.cache = cache
        self.running: dict[Request, SequenceCache] = {}
        # These have a chunk in the pipeline that is not committed yet.
        self.in_flight: set[Request] = set()
        # This is the quarantined request that had the last step to itself, if one did.
        self.quarantined: Request | None = None
        self.preemptions = 0
        # This counts the prompt tokens that came from the store.
        self.restored_tokens = 0
        # While any request is decoding, a step has at most this many prompt tokens.
        self.prefill_budget = token_budget
        self._max_num_seqs = max_running
        self._token_budget = token_budget
        self._rope_switches = rope_switches
        self._keeps_images_whole = keeps_images_whole
        self._stages = stages
        # A request needs what others have, and waits for the pipeline to empty.
        self._awaits_preemption = False
        self._order = QueueOrder[Request]()
        self._cached_last_running: Request | None = None
        # For the step that is being planned, this says how far each of its requests gets.
        self._stops: dict[Request, int] = {}

    @property
    def waiting(self) -> int:
        return len(self._order) - len(self.running)

    def add(self, request: Request) -> None:
        self._hash_blocks(request, request.tokens)
        self._order.add(request)

    def remove(self, request: Request) -> None:
        self._release(request)
        self._order.remove(request)
        self.in_flight.discard(request)

    def schedule(self) -> list[Chunk]:
        """Plans the next step, and reserves its pages. It may be empty while requests are in flight."""
        self._stops = {}
        self._cached_last_running = None
        if self._awaits_preemption and self.in_flight:
            return []
        if self._rope_switches:
            self._restart_after_rope_switch()
        last_was_shared = self.quarantined is None
        self.quarantined = None
        # Quarantined requests get every other step.
        if last_was_shared:
            self._plan_quarantined()
        # A round that plans nothing has read a part of a prefix, or has preempted every running request. Then the first
        # in priority runs in the next.
        while self._order and not self._stops:
            self._plan_shared()
            if not self._stops:
                self._plan_quarantined()
            if self.in_flight:
                break
        self._awaits_preemption &= bool(self.in_flight)
        return [self._chunk(request, stop) for request, stop in self._stops.items()]

    def batch(self, chunks: Sequence[Chunk]) -> Batch:
        """Lays a step out for the model. Its rows of logits are those of the chunks' `logit_positions`, in order."""
        tokens: list[int] = []
        selected: list[int] = []
        segments = []
        for request, start, stop, logit_positions, draft in chunks:
            for position in logit_positions:
                selected.append(len(tokens) + position - start)
            segment = self.running[request].segment(stop + len(draft.tokens), request.adapter)
            segments.append(segment._replace(parents=draft.segment_parents(stop - start)) if draft.tokens else segment)
            tokens += request.tokens[start:stop]
            tokens += draft.tokens
        return make_batch(tokens, segments, selected)

    def commit(self, request: Request, computed: int) -> None:
        """Counts a request's first `computed` tokens as done, once they are sampled from. Any later ones run again."""
        self.in_flight.discard(request)
        if request.unscored:
            scored = len(request.unscored_before(computed))
            request.unscored = request.unscored[scored:]
        if len(request.block_hashes) < computed // PAGE:
            self._hash_blocks(request, request.tokens)
        self.cache.commit(self.running[request], computed, request.block_hashes)

    def count_cached(self, tokens: Sequence[int], salt: bytes, images: Sequence[Image] = ()) -> int:
        """Estimates how many of a prompt's tokens are in the cache or the store. Any thread may call it."""
        switches_passed = bisect.bisect_left(self._rope_switches, len(tokens))
        hashes = extend_block_hashes([], tokens, PAGE, _salt_after(switches_passed, salt), images)
        return self.cache.estimate_match(hashes, len(hashes), use_store=True)

    def max_draft_length(self, request: Request) -> int:
        """Counts the draft tokens that a request's step may have. None may be its last, or lie beyond a switch."""
        next_switch = (*self._rope_switches, sys.maxsize)[request.switches_passed]
        return min(request.max_length - 1, next_switch) - len(request.tokens)

    def _restart_after_rope_switch(self) -> None:
        for request in self._order:
            passed = bisect.bisect_left(self._rope_switches, len(request.tokens))
            if passed > request.switches_passed:
                self._release(request)
                request.switches_passed = passed
                request.block_hashes = []
                # The last token is left out, because a GPU may still be sampling it.
                self._hash_blocks(request, request.tokens[:-1])

    def _hash_blocks(self, request: Request, tokens: Sequence[int]) -> None:
        if self.cache.reuses_prefixes:
            salt = _salt_after(request.switches_passed, request.salt)
            extend_block_hashes(request.block_hashes, tokens, PAGE, salt, request.images.images)

    # The order of priority.

    def _is_first(self, request: Request) -> bool:
        return self._order.place(request) == 0

    @property
    def _last_running(self) -> Request:
        if self._cached_last_running is None:
            self._cached_last_running = max(self.running, key=self._order.place)
        return self._cached_last_running

    def _running_after(self, request: Request) -> list[Request]:
        """Lists the running requests that come after this one in priority, which it may preempt."""
        return [other for other in self.running if self._order.place(other) > self._order.place(request)]

    # Dividing a step's tokens.

    def _plan_quarantined(self) -> None:
        """Gives the whole step to the first quarantined request that can run."""
        for request in self._order:
            if request.quarantined and self._plan_tokens(request, max(1, self._prompt_budget(request.priority))):
                self.quarantined = request
                return

    def _plan_shared(self) -> None:
        """Gives each decoding request its token, and the rest of the step to the most urgent prompts.

        Half of the prompts' budget goes in order of priority, so that a long prompt always moves on. The other half
        goes to the shortest first, so that a short prompt does not wait behind long ones.
        """
        share = len(self.running) if self._awaits_preemption else math.ceil(len(self.running) / self._stages)
        for request in sorted(self.running, key=self._order.place):
            if len(self._stops) == share:
                break
            if not self._is_decoding(request) or request in self.in_flight:
                continue
            last_page_has_room = self.running[request].length % PAGE != 0
            if last_page_has_room:
                self._stops[request] = len(request.tokens)
            else:
                self._plan_tokens(request, 1)
        if len(self._stops) == len(self._order):
            return
        prompts = [
            request
            for request in self._order
            if not (request.quarantined or request in self.in_flight or self._is_decoding(request))
            and self._can_have_slot(request)
        ]
        may_admit = True
        for priority, level in itertools.groupby(prompts, key=lambda request: request.priority):
            equals = [request for request in level if may_admit or request in self.running]
            budget = self._prompt_budget(priority)
            planned = self._plan_prompts(equals, budget - budget // 2)
            planned += self._plan_prompts(sorted(equals, key=self._unplanned_tokens), budget - planned)
            if planned:
                return
            may_admit = False

    def _plan_prompts(self, prompts: list[Request], budget: int) -> int:
        """Hands out tokens in this order, and says how many. After one fails to start, only running ones get any."""
        remaining = budget
        is_admitting = True
        for request in prompts:
            if remaining <= 0:
                break
            may_start = is_admitting and self._can_have_slot(request)
            if request in self.running or (may_start and not self._shares_prefix_in_progress(request)):
                remaining -= self._plan_tokens(request, remaining)
                if request not in self.running:
                    is_admitting = False
        return budget - remaining

    def _shares_prefix_in_progress(self, request: Request) -> bool:
        """Tells whether this step is already computing blocks that a waiting request needs too."""
        for other in self._stops:
            index = self.running[other].length // PAGE + _BLOCKS_WORTH_WAITING_FOR - 1
            both_have_it = index < min(len(other.block_hashes), len(request.block_hashes), request.reusable_blocks)
            if both_have_it and other.block_hashes[index] == request.block_hashes[index]:
                return True
        return False

    def _plan_tokens(self, request: Request, count: int) -> int:
        """Plans up to `count` more of a request's tokens, and says how many."""
        if request not in self.running and not self._admit(request):
            return 0
        if self.running[request].unread and not self._restore(request):
            return 0
        if request.cached_tokens is None:
            request.cached_tokens = self.running[request].length
        start = self._planned_stop(request)
        stop = min(start + count, self.cache.max_stop(self.running[request], len(request.tokens)))
        if request.unscored:
            scored_by_others = sum(
                len(other.unscored_before(end)) for other, end in self._stops.items() if other is not request
            )
            scoring_budget = max(0, _MAX_SCORED_TOKENS - scored_by_others)
            if len(request.unscored) > scoring_budget:
                stop = min(stop, request.unscored[scoring_budget])
        if stop < len(request.tokens):
            stop = self.cache.align_stop(start, stop)
        if self._keeps_images_whole and stop > start and (span := request.images.span_around(stop)):
            stop = span.start if span.start > start else span.stop
        if stop <= start or not self._reserve(request, stop):
            return 0
        self._stops[request] = stop
        return stop - start

    def _is_decoding(self, request: Request) -> bool:
        """Tells whether it runs, shares its steps, and lacks only its last token."""
        if request not in self.running or request.quarantined or request.unscored:
            return False
        return 0 < self.running[request].length == len(request.tokens) - 1

    def _prompt_budget(self, priority: int) -> int:
        """Counts the tokens of this step that prompts may have. They do not hold back for less urgent streams."""
        decoding = [request for request in self.running if self._is_decoding(request)]
        budget = self._token_budget if self._stages == 1 else self._token_budget // _PIPELINE_CHUNKS_PER_STEP
        if any(request.priority <= priority for request in decoding):
            budget = min(budget, self.prefill_budget)
        return min(budget, self._token_budget - len(decoding))

    def _planned_stop(self, request: Request) -> int:
        """Says how far a running request gets in the step, as it is planned so far."""
        return self._stops.get(request, self.running[request].length)

    def _unplanned_tokens(self, request: Request) -> int:
        if request in self.running:
            return len(request.tokens) - self._planned_stop(request)
        return len(request.tokens) - self.cache.estimate_match(request.block_hashes, request.reusable_blocks)

    def _chunk(self, request: Request, stop: int) -> Chunk:
        logit_positions = list(request.unscored_before(stop)) if request.unscored else []
        if stop == len(request.tokens):
            logit_positions.append(stop - 1)
        return Chunk(request, self.running[request].length, stop, logit_positions)

    # Admission and preemption. A running request holds one of `_max_running` slots, and its pages.

    @property
    def _max_running(self) -> int:
        return min(self._max_num_seqs, self.cache.max_sequences or self._max_num_seqs)

    def _can_have_slot(self, request: Request) -> bool:
        """Looks for a free slot, or one that the last running request must give up."""
        if request in self.running or len(self.running) < self._max_running:
            return True
        return bool(self._order.reason_to_displace(request, self._last_running))

    def _admit(self, request: Request) -> bool:
        """Starts a request if all of its tokens would fit in the free pages and those that it may preempt."""
        if not self._can_have_slot(request) or not self.cache.can_start:
            return False
        if len(self.running) >= self._max_running and self._must_wait_to_preempt():
            return False
        sequence = self.cache.match(request.block_hashes, request.reusable_blocks, len(request.tokens))
        missing_pages = self.cache.pages_to_reach(sequence, len(request.tokens)) - self.cache.pool.free
        if missing_pages > 0 and not self._is_first(request):
            freeable_pages = self.cache.count_freed(self.running[other] for other in self._running_after(request))
            if missing_pages > freeable_pages:
                self.cache.free(sequence)
                return False
        stored_tokens = self.cache.stored_match(request.block_hashes, request.reusable_blocks)
        restoring = [other for other, cache in self.running.items() if cache.unread]
        if stored_tokens > sequence.length and any(other.priority <= request.priority for other in restoring):
            self.cache.free(sequence)
            return False
        if len(self.running) >= self._max_running:
            self._preempt(self._last_running, self._order.reason_to_displace(request, self._last_running))
        if stored_tokens > sequence.length:
            request.length_before_restore = sequence.length
            self.cache.free(sequence)
            sequence = self.cache.match(
                request.block_hashes, request.reusable_blocks, len(request.tokens), use_store=True
            )
        self.cache.reserve_state(sequence)
        self.running[request] = sequence
        self._cached_last_running = None
        return True

    def _restore(self, request: Request) -> bool:
        """Reads a part of a request's prefix, and tells whether that was the last. After a miss, it waits again."""
        sequence = self.running[request]
        if not self.cache.restore(sequence):
            self._release(request)
            return False
        if not sequence.unread:
            self.restored_tokens += max(0, sequence.length - request.length_before_restore)
        return not sequence.unread

    def _reserve(self, request: Request, stop: int) -> bool:
        """Gets a request's pages, and preempts others when they run out. Gives False if it cannot have them now."""
        sequence = self.running[request]
        while self.cache.pages_to_reserve(sequence, stop) > self.cache.pool.free:
            if self._must_wait_to_preempt():
                return False
            if self._last_running is not request:
                self._preempt(self._last_running, _CACHE_FULL)
            elif self._is_first(request):
                # It runs alone, and was admitted before the pool's limit fell. So it may go past that limit.
                break
            else:
                self._preempt(request, _CACHE_FULL)
                return False
        self.cache.reserve(sequence, stop)
        return True

    def _must_wait_to_preempt(self) -> bool:
        self._awaits_preemption |= bool(self.in_flight)
        return bool(self.in_flight)

    def _preempt(self, request: Request, cause: str) -> None:
        request.preemptions.append(cause)
        self._release(request)
        self._stops.pop(request, None)
        self.preemptions += 1

    def _release(self, request: Request) -> None:
        if request in self.running:
            self.cache.free(self.running.pop(request))
            self._cached_last_running = None
