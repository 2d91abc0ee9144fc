"""Decides which tokens each step computes. It does no tensor work, and leaves pages to the cache manager.

There are no phases. A request has tokens that it knows and tokens that are computed, and a step closes the gap as far
as its budget goes. `schedule` only plans and reserves: nothing counts as computed until `commit`.

The outputs of one API request are a group. Every group's first output has priority over any group's second, and so on;
among equals, the older one has. So a group takes slots and pages only as far as other groups leave them. When the cache
is full, the last request in priority is preempted: it gives up its pages, and is computed again later.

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
import math
import sys
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence

from quantmesh_infer.engine.cache.manager import CacheManager, SequenceCache
from quantmesh_infer.engine.request import Chunk, Request
from quantmesh_kernels.batch import Batch, make_batch
from quantmesh_kernels.ops import PAGE
from quantmesh_protos.block_hashes import extend_block_hashes
from quantmesh_protos.v1.vision_pb2 import Image

# Each prompt token that is scored takes a row of logits, so a step scores at most this many.
_MAX_SCORED_TOKENS = 128
# A pipeline's later stages idle until a prompt's first chunk reaches them, so its chunks are this many times shorter.
_PIPELINE_CHUNKS_PER_STEP = 4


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
        # This is an ordered set of the running and the waiting requests, with the oldest first.
        self._arrivals: dict[Request, None] = {}
        self._cached_priorities: dict[Request, int] | None = None
        self._running_by_group: Counter[Hashable] = Counter()
        # The cache itself had this many tokens of the request that is being read from the store.
        self._length_before_restore = 0
        # For the step that is being planned, this says how far each of its requests gets.
        self._stops: dict[Request, int] = {}

    @property
    def waiting(self) -> int:
        return len(self._arrivals) - len(self.running)

    def add(self, request: Request) -> None:
        self._hash_blocks(request, request.tokens)
        self._arrivals[request] = None
        self._cached_priorities = None

    def remove(self, request: Request) -> None:
        self._release(request)
        self._arrivals.pop(request, None)
        self.in_flight.discard(request)
        self._cached_priorities = None

    def schedule(self) -> list[Chunk]:
        """Plans the next step, and reserves its pages. It may be empty while requests are in flight."""
        self._stops = {}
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
        while self._arrivals and not self._stops:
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
        for request in self._arrivals:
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

    @property
    def _priorities(self) -> dict[Request, int]:
        """Every request with its place in the order, and in that order. Place 0 is served first."""
        if self._cached_priorities is None:
            group_sizes: Counter[Hashable] = Counter()
            index_in_group = {}
            for request in self._arrivals:
                index_in_group[request] = group_sizes[request.group]
                group_sizes[request.group] += 1
            ordered = sorted(self._arrivals, key=lambda request: index_in_group[request])
            self._cached_priorities = {request: place for place, request in enumerate(ordered)}
        return self._cached_priorities

    def _is_first(self, request: Request) -> bool:
        return self._priorities[request] == 0

    def _last_in_priority(self, requests: Iterable[Request]) -> Request:
        return max(requests, key=lambda request: self._priorities[request])

    def _running_after(self, request: Request) -> list[Request]:
        """Lists the running requests that come after this one in priority, which it may preempt."""
        return [other for other in self.running if self._priorities[other] > self._priorities[request]]

    # Dividing a step's tokens.

    def _plan_quarantined(self) -> None:
        """Gives the whole step to the first quarantined request that can run."""
        for request in self._priorities:
            if request.quarantined and self._plan_tokens(request, max(1, self._prompt_budget())):
                self.quarantined = request
                return

    def _plan_shared(self) -> None:
        """Gives each decoding request its token, and the rest of the step to prompts.

        Half of the prompts' budget goes in order of priority, so that a long prompt always moves on. The other half
        goes to the shortest first, so that a short prompt does not wait behind long ones.
        """
        share = len(self.running) if self._awaits_preemption else math.ceil(len(self.running) / self._stages)
        for request in sorted(self.running, key=self._priorities.__getitem__):
            if len(self._stops) == share:
                break
            if not self._is_decoding(request) or request in self.in_flight:
                continue
            last_page_has_room = self.running[request].length % PAGE != 0
            if last_page_has_room:
                self._stops[request] = len(request.tokens)
            else:
                self._plan_tokens(request, 1)
        if len(self._stops) == len(self._arrivals):
            return
        prompts = [
            request
            for request in self._priorities
            if not (request.quarantined or request in self.in_flight or self._is_decoding(request))
            and self._can_have_slot(request)
        ]
        budget = self._prompt_budget()
        budget -= self._plan_prompts(prompts, budget - budget // 2)
        self._plan_prompts(sorted(prompts, key=self._unplanned_tokens), budget)

    def _plan_prompts(self, prompts: list[Request], budget: int) -> int:
        """Hands out tokens in this order, and says how many. After one fails to start, only running ones get any."""
        remaining = budget
        is_admitting = True
        for request in prompts:
            if remaining <= 0:
                break
            if request in self.running or (is_admitting and self._can_have_slot(request)):
                remaining -= self._plan_tokens(request, remaining)
                if request not in self.running:
                    is_admitting = False
        return budget - remaining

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

    def _prompt_budget(self) -> int:
        """Counts the tokens of this step that prompts may have."""
        decoding = sum(map(self._is_decoding, self.running))
        budget = self._token_budget if self._stages == 1 else self._token_budget // _PIPELINE_CHUNKS_PER_STEP
        if not decoding:
            return budget
        return min(budget, self.prefill_budget, self._token_budget - decoding)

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
        """Looks for a free slot, or one from a group that would still have as many as this request's group."""
        if request in self.running or len(self.running) < self._max_running:
            return True
        every_group_has_one = len(self._running_by_group) == len(self.running)
        if every_group_has_one:
            return False
        return max(self._running_by_group.values()) >= self._running_by_group[request.group] + 2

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
        if stored_tokens > sequence.length and any(other.unread for other in self.running.values()):
            self.cache.free(sequence)
            return False
        if len(self.running) >= self._max_running:
            [(largest_group, _)] = self._running_by_group.most_common(1)
            self._preempt(self._last_in_priority(other for other in self.running if other.group == largest_group))
        if stored_tokens > sequence.length:
            self._length_before_restore = sequence.length
            self.cache.free(sequence)
            sequence = self.cache.match(
                request.block_hashes, request.reusable_blocks, len(request.tokens), use_store=True
            )
        self.cache.reserve_state(sequence)
        self.running[request] = sequence
        self._running_by_group[request.group] += 1
        return True

    def _restore(self, request: Request) -> bool:
        """Reads a part of a request's prefix, and tells whether that was the last. After a miss, it waits again."""
        sequence = self.running[request]
        if not self.cache.restore(sequence):
            self._release(request)
            return False
        if not sequence.unread:
            self.restored_tokens += max(0, sequence.length - self._length_before_restore)
        return not sequence.unread

    def _reserve(self, request: Request, stop: int) -> bool:
        """Gets a request's pages, and preempts others when they run out. Gives False if it cannot have them now."""
        sequence = self.running[request]
        while self.cache.pages_to_reserve(sequence, stop) > self.cache.pool.free:
            if self._must_wait_to_preempt():
                return False
            if preemptible := self._running_after(request):
                self._preempt(self._last_in_priority(preemptible))
            elif self._is_first(request):
                # It runs alone, and was admitted before the pool's limit fell. So it may go past that limit.
                break
            else:
                self._preempt(request)
                return False
        self.cache.reserve(sequence, stop)
        return True

    def _must_wait_to_preempt(self) -> bool:
        self._awaits_preemption |= bool(self.in_flight)
        return bool(self.in_flight)

    def _preempt(self, request: Request) -> None:
        self._release(request)
        self._stops.pop(request, None)
        self.preemptions += 1

    def _release(self, request: Request) -> None:
        if request in self.running:
            self.cache.free(self.running.pop(request))
            # Subtracting a Counter also drops a group whose count falls to zero.
            self._running_by_group -= Counter([request.group])
