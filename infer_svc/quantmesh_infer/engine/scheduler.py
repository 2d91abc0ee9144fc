"""Decides which tokens each step computes, and in which pages of the KV cache. It does no tensor work.

There are no phases. A request has tokens that it knows and tokens that are computed, and a step closes the gap as far
as its budget goes.

The outputs of one API request are a group. Every group's first output has priority over any group's second, and so on;
among equals, the older one has. So a group takes slots and pages only as far as other groups leave them.
"""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field

from quantmesh_infer.engine.pages import PagePool
from quantmesh_infer.engine.sizing import pages_for
from quantmesh_kernels.ops import PAGE, Batch, Segment
from quantmesh_protos.block_hashes import extend_block_hashes

_SCORED_TOKENS = 128  # in one step, since each takes a row of logits


@dataclass(eq=False)
class Request:
    id: Hashable
    tokens: list[int]  # the prompt, then the output so far
    limit: int  # the length at which it ends
    unscored: range = range(0)  # positions before the last whose logits are still wanted
    alone: bool = False  # it may have crashed a worker: until its next token, it shares no step
    group: Hashable = field(default_factory=object)
    block_hashes: list[bytes] = field(default_factory=list)  # a name for each full page of `tokens`
    computed: int = 0  # tokens whose keys and values are in `pages`
    pages: list[int] = field(default_factory=list)
    named: int = 0  # pages that the pool knows by those names
    cached: int | None = None  # tokens that the prefix cache had when it first ran
    _owns_tokens: bool = False

    def append(self, token: int) -> None:
        """Until its first token, it shares its list with the other outputs of its prompt."""
        if not self._owns_tokens:
            self.tokens, self._owns_tokens = list(self.tokens), True
        self.tokens.append(token)

    @property
    def is_decoding(self) -> bool:
        return 0 < self.computed == len(self.tokens) - 1 and not self.unscored

    @property
    def reusable_pages(self) -> int:
        """A token whose logits are wanted is computed again, and the last one's always are."""
        return (self.unscored[0] if self.unscored else len(self.tokens) - 1) // PAGE


class Scheduler:
    """The pool's total must be enough for any one request, so that the first in priority can always go on."""

    def __init__(self, pages: int, max_running: int, token_budget: int, retained: int = 0) -> None:
        self.pool = PagePool(pages, retained)
        self.solo: Request | None = None  # the request that has the last batch to itself
        self.running: dict[Request, None] = {}
        self.preemptions = 0
        self.prefill_budget = token_budget  # the most prompt tokens in a step that running streams wait for
        self._max_running = max_running
        self._token_budget, self._caching = token_budget, retained > 0
        self._arrivals: dict[Request, None] = {}  # running or waiting, the oldest first
        self._ranking: dict[Request, int] | None = None
        self._slots: Counter[Hashable] = Counter()  # the running requests of each group
        self._stops: dict[Request, int] = {}  # the step being planned: how far each request gets

    @property
    def used_pages(self) -> int:
        return self.pool.used

    @property
    def waiting(self) -> int:
        return len(self._arrivals) - len(self.running)

    def add(self, request: Request) -> None:
        if self._caching:
            extend_block_hashes(request.block_hashes, request.tokens, PAGE)
        self._arrivals[request], self._ranking = None, None

    def remove(self, request: Request) -> None:
        self._release(request)
        del self._arrivals[request]
        self._ranking = None

    def schedule(self) -> tuple[Batch, list[tuple[Request, int]]]:
        """The next batch, counted as computed, and the request and position of each of its selected tokens."""
        self._stops = {}
        suspects_turn, self.solo = self.solo is None, None  # they take turns with the others
        if suspects_turn:
            self._plan_solo()
        # A round that plans nothing has preempted every running request, so the first in priority runs in the next.
        while self._arrivals and not self._stops:
            self._plan_shared()
            if not self._stops:
                self._plan_solo()
        return self._assemble()

    def name_pages(self) -> None:
        """Once the batch has run, later requests may share the pages that it filled."""
        for request in self.running if self._caching else ():
            for index in range(request.named, request.computed // PAGE):
                self.pool.name(
                    request.pages[index], extend_block_hashes(request.block_hashes, request.tokens, PAGE)[index]
                )
            request.named = request.computed // PAGE

    @property
    def _priority(self) -> dict[Request, int]:
        """Every request with its place in the order, the first first."""
        if self._ranking is None:
            seen: Counter[Hashable] = Counter()
            turns = {}
            for request in self._arrivals:
                turns[request] = seen[request.group]
                seen[request.group] += 1
            self._ranking = {request: place for place, request in enumerate(sorted(turns, key=turns.__getitem__))}
        return self._ranking

    def _prompt_budget(self) -> int:
        streams = sum(request.is_decoding and not request.alone for request in self.running)
        return min(self.prefill_budget, self._token_budget - streams) if streams else self._token_budget

    def _plan_solo(self) -> None:
        for request in self._priority:
            if request.alone and self._extend(request, max(1, self._prompt_budget())):
                self.solo = request
                return

    def _plan_shared(self) -> None:
        """Every stream gets its token. Prompts get half of the rest in order, and half by who is nearest to done."""
        for request in sorted(self.running, key=self._priority.__getitem__):
            if request.is_decoding and not request.alone:
                self._extend(request, 1)
        prompts = [each for each in self._priority if not each.alone and each not in self._stops]
        prompts = list(filter(self._can_have_slot, prompts))
        budget = self._prompt_budget()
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
                admitting = admitting and request in self.running
        return budget - left

    def _uncomputed(self, request: Request) -> int:
        if request in self.running:
            return len(request.tokens) - self._stops.get(request, request.computed)
        return len(request.tokens) - PAGE * self.pool.count_known(request.block_hashes, request.reusable_pages)

    def _extend(self, request: Request, count: int) -> int:
        """Plans up to that many more of its tokens, and says how many."""
        if request not in self.running and not self._admit(request):
            return 0
        start = self._stops.get(request, request.computed)
        stop = min(len(request.tokens), start + count)
        if request.unscored:
            scorable = _SCORED_TOKENS - sum(_scored(each, end) for each, end in self._stops.items() if each != request)
            if len(request.unscored) > scorable:
                stop = min(stop, request.unscored[scorable])
        if stop <= start or not self._reserve(request, stop):
            return 0
        self._stops[request] = stop
        return stop - start

    def _can_have_slot(self, request: Request) -> bool:
        """A free one, or one from a group that would still have as many as this request's."""
        if request in self.running or len(self.running) < self._max_running:
            return True
        return len(self._slots) < self._max_running and max(self._slots.values()) >= self._slots[request.group] + 2

    def _admit(self, request: Request) -> bool:
        """Only if all of its tokens would fit, in the free pages and those of requests that it outranks."""
        if not self._can_have_slot(request):
            return False
        shared = self.pool.share(request.block_hashes[: request.reusable_pages])
        lacking = pages_for(len(request.tokens)) - len(shared) - self.pool.free
        if lacking > 0 and self._priority[request]:
            freeable = self.pool.count_freed([page for each in self._outranked_by(request) for page in each.pages])
            if lacking > freeable:
                self.pool.release(shared)
                return False
        if len(self.running) == self._max_running:
            [(largest, _)] = self._slots.most_common(1)
            self._preempt(max((each for each in self.running if each.group == largest), key=self._priority.__getitem__))
        request.pages, request.named, request.computed = shared, len(shared), len(shared) * PAGE
        request.cached = request.computed if request.cached is None else request.cached
        self.running[request] = None
        self._slots[request.group] += 1
        return True

    def _reserve(self, request: Request, tokens: int) -> bool:
        """When pages run out, the last in priority gives up its own, and is computed again later."""
        count = pages_for(tokens) - len(request.pages)
        while count > self.pool.free:
            if weaker := self._outranked_by(request):
                self._preempt(max(weaker, key=self._priority.__getitem__))
            elif self._priority[request]:
                self._preempt(request)
                return False
            else:
                break  # it is alone, and was admitted before the pool's limit fell
        request.pages += self.pool.take(count)
        return True

    def _outranked_by(self, request: Request) -> list[Request]:
        return [each for each in self.running if self._priority[each] > self._priority[request]]

    def _preempt(self, request: Request) -> None:
        self._release(request)
        self._stops.pop(request, None)
        self.preemptions += 1

    def _release(self, request: Request) -> None:
        if request in self.running:
            del self.running[request]
            self._slots -= Counter([request.group])
            self.pool.release(request.pages)
            request.pages, request.computed, request.named = [], 0, 0

    def _assemble(self) -> tuple[Batch, list[tuple[Request, int]]]:
        tokens: list[int] = []
        selected: list[int] = []
        segments, owners = [], []
        for request, stop in self._stops.items():
            start, scored = request.computed, _scored(request, stop)
            wanted, request.unscored = list(request.unscored[:scored]), request.unscored[scored:]
            if stop == len(request.tokens):
                wanted.append(stop - 1)
            selected += (len(tokens) + position - start for position in wanted)
            owners += [(request, position) for position in wanted]
            segments.append(Segment(start, stop - start, request.pages))
            tokens += request.tokens[start:stop]
            request.computed = stop
        return Batch(tokens, segments, selected), owners


def _scored(request: Request, stop: int) -> int:
    """How many of its unscored positions lie before `stop`."""
    return len(range(request.unscored.start, min(request.unscored.stop, stop)))
