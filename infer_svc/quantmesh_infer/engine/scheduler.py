"""Decides which tokens each step computes. It does no tensor work, and leaves pages to the cache manager.

There are no phases. A request has tokens that it knows and tokens that are computed, and a step closes the gap as far
as its budget goes. `schedule` only plans and reserves: nothing counts as computed until `commit`.

The outputs of one API request are a group. Every group's first output has priority over any group's second, and so on;
among equals, the older one has. So a group takes slots and pages only as far as other groups leave them.

LongRoPE rotates all of a sequence's keys differently once the sequence is longer than a switch. A request that passes
one is therefore computed again, and its blocks get other hashes.
"""

import bisect
import sys
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from quantmesh_infer.engine.cache.manager import CacheManager, SequenceCache
from quantmesh_kernels.batch import Batch, make_batch
from quantmesh_kernels.ops import PAGE
from quantmesh_protos.block_hashes import extend_block_hashes

_SCORED_TOKENS = 128  # in one step, since each takes a row of logits


@dataclass(eq=False)
class Request:
    """One output, from its arrival to its last token."""

    id: Hashable
    tokens: list[int]  # the prompt, then the output so far
    limit: int  # the length at which it ends
    unscored: range = range(0)  # positions before the last whose logits are still wanted
    # A quarantined request may have crashed a worker, so it shares no step until its next token.
    quarantined: bool = False
    group: Hashable = field(default_factory=object)
    block_hashes: list[bytes] = field(default_factory=list)  # of the whole blocks of `tokens`
    salt: bytes = b""  # of those hashes
    adapter: int = 0  # its number, if it has one
    cached_tokens: int | None = None  # that the prefix cache had when it first ran
    switches_passed: int = 0  # Of LongRoPE's, by the tokens that its cache and its hashes are for.
    _owns_tokens: bool = False

    def append(self, token: int) -> None:
        """Adds a sampled token. Until the first, it shares its list with the other outputs of its prompt."""
        if not self._owns_tokens:
            self.tokens = list(self.tokens)
            self._owns_tokens = True
        self.tokens.append(token)

    @property
    def reusable_blocks(self) -> int:
        """The blocks that may come from the prefix cache: those before any token whose logits are wanted."""
        first_wanted = self.unscored[0] if self.unscored else len(self.tokens) - 1
        return first_wanted // PAGE

    def unscored_before(self, stop: int) -> range:
        return range(self.unscored.start, min(self.unscored.stop, stop))


class Chunk(NamedTuple):
    """One request's part of a step."""

    request: Request
    start: int
    stop: int
    wanted: list[int]  # the positions whose logits are wanted
    draft: Sequence[int] = ()  # guesses at the tokens from `stop` on, which the step computes too

    def with_draft(self, draft: Sequence[int]) -> "Chunk":
        return self._replace(wanted=[*self.wanted, *range(self.stop, self.stop + len(draft))], draft=draft)


class Scheduler:
    """Shares each step among the requests. The cache must have room for any one of them, so the first can go on."""

    def __init__(
        self, cache: CacheManager, max_running: int, token_budget: int, rope_switches: Sequence[int] = ()
    ) -> None:
        self.cache = cache
        self._rope_switches = rope_switches
        self.running: dict[Request, SequenceCache] = {}
        # This is the quarantined request that had the last step to itself, if one did.
        self.quarantined: Request | None = None
        self.preemptions = 0
        self.prefill_budget = token_budget  # the most prompt tokens in a step that decoding requests wait for
        self._max_num_seqs = max_running
        self._token_budget = token_budget
        self._arrivals: dict[Request, None] = {}  # running or waiting, the oldest first
        self._ranking: dict[Request, int] | None = None
        self._slots: Counter[Hashable] = Counter()  # the running requests of each group
        self._stops: dict[Request, int] = {}  # the step being planned: how far each request gets

    @property
    def waiting(self) -> int:
        return len(self._arrivals) - len(self.running)

    def add(self, request: Request) -> None:
        self._hash_blocks(request, request.tokens)
        self._arrivals[request] = None
        self._ranking = None

    def remove(self, request: Request) -> None:
        self._release(request)
        self._arrivals.pop(request, None)
        self._ranking = None

    def schedule(self) -> list[Chunk]:
        """Plans the next step, and reserves its pages."""
        self._stops = {}
        if self._rope_switches:
            self._restart_switched()
        last_was_shared = self.quarantined is None
        self.quarantined = None
        # Quarantined requests get every other step.
        if last_was_shared:
            self._plan_quarantined()
        # A round that plans nothing has preempted every running request, so the first in priority runs in the next.
        while self._arrivals and not self._stops:
            self._plan_shared()
            if not self._stops:
                self._plan_quarantined()
        return [self._chunk(request, stop) for request, stop in self._stops.items()]

    def batch(self, chunks: Sequence[Chunk]) -> Batch:
        """Lays a step out for the model. Its rows of logits are those that the chunks want, in order."""
        tokens: list[int] = []
        selected: list[int] = []
        segments = []
        for request, start, stop, wanted, draft in chunks:
            for position in wanted:
                selected.append(len(tokens) + position - start)
            segments.append(self.running[request].segment(stop + len(draft), request.adapter))
            tokens += request.tokens[start:stop]
            tokens += draft
        return make_batch(tokens, segments, selected)

    def commit(self, request: Request, computed: int, is_whole: bool = True) -> None:
        """Counts a request's tokens as computed up to there, once they are sampled from. Any after that run again.

        A recurrent state cannot stop short of the step's end, so unless that `is_whole`, all of its tokens run again.
        """
        if self.cache.states and not is_whole:
            self.cache.roll_back(self.running[request])
            return
        if request.unscored:
            request.unscored = request.unscored[len(request.unscored_before(computed)) :]
        if len(request.block_hashes) < computed // PAGE:
            self._hash_blocks(request, request.tokens)
        self.cache.commit(self.running[request], computed, request.block_hashes)

    def draft_room(self, request: Request) -> int:
        """Counts the guessed tokens that a request's step may have. None may be its last, or lie beyond a switch."""
        next_switch = (*self._rope_switches, sys.maxsize)[request.switches_passed]
        return min(request.limit - 1, next_switch) - len(request.tokens)

    def _restart_switched(self) -> None:
        for request in self._arrivals:
            passed = bisect.bisect_left(self._rope_switches, len(request.tokens))
            if passed > request.switches_passed:
                self._release(request)
                request.switches_passed = passed
                request.block_hashes = []
                self._hash_blocks(request, request.tokens[:-1])  # A device may still be sampling the last token.

    @property
    def _max_running(self) -> int:
        return min(self._max_num_seqs, self.cache.most_sequences or self._max_num_seqs)

    def _hash_blocks(self, request: Request, tokens: Sequence[int]) -> None:
        if self.cache.reuses_prefixes:
            salt = request.salt + b"\xff" * request.switches_passed
            extend_block_hashes(request.block_hashes, tokens, PAGE, salt)

    @property
    def _priority(self) -> dict[Request, int]:
        """Every request with its place in the order, the first first."""
        if self._ranking is None:
            seen: Counter[Hashable] = Counter()
            index_in_group = {}
            for request in self._arrivals:
                index_in_group[request] = seen[request.group]
                seen[request.group] += 1
            ordered = sorted(self._arrivals, key=lambda request: index_in_group[request])
            self._ranking = {request: place for place, request in enumerate(ordered)}
        return self._ranking

    def _is_first(self, request: Request) -> bool:
        return self._priority[request] == 0

    def _last_of(self, requests: Sequence[Request]) -> Request:
        return max(requests, key=lambda request: self._priority[request])

    def _outranked_by(self, request: Request) -> list[Request]:
        return [other for other in self.running if self._priority[other] > self._priority[request]]

    def _is_decoding(self, request: Request) -> bool:
        """Tells whether it runs, shares its steps, and lacks only its last token."""
        if request not in self.running or request.quarantined or request.unscored:
            return False
        return 0 < self.running[request].length == len(request.tokens) - 1

    def _prompt_tokens(self) -> int:
        """Counts the tokens of this step that prompts may have."""
        decoding = sum(map(self._is_decoding, self.running))
        if not decoding:
            return self._token_budget
        return min(self.prefill_budget, self._token_budget - decoding)

    def _plan_quarantined(self) -> None:
        for request in self._priority:
            if request.quarantined and self._extend(request, max(1, self._prompt_tokens())):
                self.quarantined = request
                return

    def _plan_shared(self) -> None:
        """Gives each decoding request its token. Prompts get half of the rest in order, and half shortest first."""
        for request in sorted(self.running, key=self._priority.__getitem__):
            if not self._is_decoding(request):
                continue
            if self.running[request].length % PAGE:  # the usual case: its last page has room
                self._stops[request] = len(request.tokens)
            else:
                self._extend(request, 1)
        if len(self._stops) == len(self._arrivals):
            return
        prompts = [
            request
            for request in self._priority
            if not request.quarantined and request not in self._stops and self._can_have_slot(request)
        ]
        budget = self._prompt_tokens()
        budget -= self._give(prompts, budget - budget // 2)
        self._give(sorted(prompts, key=self._uncomputed), budget)

    def _give(self, prompts: list[Request], budget: int) -> int:
        """Hands out tokens in this order, and says how many. After one fails to fit, only running ones get any."""
        left, admitting = budget, True
        for request in prompts:
            if left <= 0:
                break
            if request in self.running or (admitting and self._can_have_slot(request)):
                left -= self._extend(request, left)
                if request not in self.running:
                    admitting = False
        return budget - left

    def _planned(self, request: Request) -> int:
        """Says how far a running request gets in the step so far."""
        return self._stops.get(request, self.running[request].length)

    def _uncomputed(self, request: Request) -> int:
        if request in self.running:
            return len(request.tokens) - self._planned(request)
        return len(request.tokens) - self.cache.estimate_match(request.block_hashes, request.reusable_blocks)

    def _extend(self, request: Request, count: int) -> int:
        """Plans up to that many more of its tokens, and says how many."""
        if request not in self.running and not self._admit(request):
            return 0
        start = self._planned(request)
        stop = min(start + count, self.cache.longest_step(self.running[request], len(request.tokens)))
        if request.unscored:
            taken = sum(len(other.unscored_before(end)) for other, end in self._stops.items() if other is not request)
            if len(request.unscored) > _SCORED_TOKENS - taken:
                stop = min(stop, request.unscored[_SCORED_TOKENS - taken])
        if stop < len(request.tokens):
            stop = self.cache.best_stop(start, stop)
        if stop <= start or not self._reserve(request, stop):
            return 0
        self._stops[request] = stop
        return stop - start

    def _can_have_slot(self, request: Request) -> bool:
        """Looks for a free slot, or one from a group that would still have as many as this request's."""
        if request in self.running or len(self.running) < self._max_running:
            return True
        if len(self._slots) == len(self.running):  # each group has just one
            return False
        return max(self._slots.values()) >= self._slots[request.group] + 2

    def _admit(self, request: Request) -> bool:
        """Starts it if all of its tokens would fit, in the free pages and those of requests that it outranks."""
        if not self._can_have_slot(request) or not self.cache.can_start:
            return False
        own = self.cache.match(request.block_hashes, request.reusable_blocks, len(request.tokens))
        lacking = self.cache.pages_to_reach(own, len(request.tokens)) - self.cache.pool.free
        if lacking > 0 and not self._is_first(request):
            freeable = self.cache.count_freed(self.running[other] for other in self._outranked_by(request))
            if lacking > freeable:
                self.cache.free(own)
                return False
        if len(self.running) >= self._max_running:
            [(largest, _)] = self._slots.most_common(1)
            self._preempt(self._last_of([other for other in self.running if other.group == largest]))
        if request.cached_tokens is None:
            request.cached_tokens = own.length
        self.cache.reserve(own, own.length)  # its state slot
        self.running[request] = own
        self._slots[request.group] += 1
        return True

    def _reserve(self, request: Request, stop: int) -> bool:
        """Gets its pages. When they run out, the last in priority gives up its own, and is computed again later."""
        own = self.running[request]
        while self.cache.pages_to_reserve(own, stop) > self.cache.pool.free:
            if weaker := self._outranked_by(request):
                self._preempt(self._last_of(weaker))
            elif self._is_first(request):
                break  # it runs alone, and was admitted before the pool's limit fell
            else:
                self._preempt(request)
                return False
        self.cache.reserve(own, stop)
        return True

    def _preempt(self, request: Request) -> None:
        self._release(request)
        self._stops.pop(request, None)
        self.preemptions += 1

    def _release(self, request: Request) -> None:
        if request in self.running:
            self.cache.free(self.running.pop(request))
            self._slots -= Counter([request.group])

    def _chunk(self, request: Request, stop: int) -> Chunk:
        wanted = list(request.unscored_before(stop)) if request.unscored else []
        if stop == len(request.tokens):
            wanted.append(stop - 1)
        return Chunk(request, self.running[request].length, stop, wanted)
