"""Decides which tokens each step computes, and in which pages of the KV cache. It does no tensor work.

There are no phases. A request has tokens that it knows and tokens that are computed, and a step closes the gap as far
as its budget goes.
"""

from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field

from quantmesh_infer.pages import PagePool
from quantmesh_infer.sizing import pages_for
from quantmesh_kernels.ops import PAGE, Batch, Segment
from quantmesh_protos.prefixes import name_prefixes

_SCORED_TOKENS = 128  # in one step, since each takes a row of logits


@dataclass(eq=False)
class Request:
    id: Hashable
    tokens: list[int]  # the prompt, then the output so far
    limit: int  # the length at which it ends
    unscored: range = range(0)  # positions before the last whose logits are still wanted
    alone: bool = False  # until its next token, it has steps to itself
    computed: int = 0  # tokens whose keys and values are in `pages`
    pages: list[int] = field(default_factory=list)
    prefixes: list[bytes] = field(default_factory=list)  # a name for each full page of `tokens`
    named: int = 0  # pages that the pool knows by those names
    cached: int | None = None  # tokens that the prefix cache had when it first ran

    @property
    def is_streaming(self) -> bool:
        return 0 < self.computed == len(self.tokens) - 1


class Scheduler:
    """The cache must be large enough for any one request, so that the oldest can always go on."""

    def __init__(self, pages: int, max_running: int, token_budget: int, retained: int = 0) -> None:
        self.pool = PagePool(pages, retained)
        self.solo: Request | None = None  # the request that has the last batch to itself
        self.running: list[Request] = []  # oldest first
        self.waiting: deque[Request] = deque()
        self.preemptions = 0
        self.prompt_share = token_budget  # the most prompt tokens in a step that running streams wait for
        self._max_running = max_running
        self._token_budget, self._caching = token_budget, retained > 0

    @property
    def used_pages(self) -> int:
        return self.pool.used

    def add(self, request: Request) -> None:
        (self.waiting.appendleft if request.alone else self.waiting.append)(request)

    def remove(self, request: Request) -> None:
        (self.running if request.pages else self.waiting).remove(request)
        self._release(request)

    def schedule(self) -> tuple[Batch, list[tuple[Request, int]]]:
        """The next batch, counted as computed, and the request and position of each of its selected tokens."""
        self._grow_running()
        self._admit()
        tokens: list[int] = []
        selected: list[int] = []
        segments, owners, scorable = [], [], _SCORED_TOKENS
        self.solo = next((request for request in self.running if request.alone), None)
        requests = [self.solo] if self.solo else self.running
        streams = sum(request.is_streaming for request in requests)
        room = min(self.prompt_share, self._token_budget - streams) if streams else self._token_budget
        for request in requests:
            start, streaming = request.computed, request.is_streaming
            stop = start + 1 if streaming else min(len(request.tokens), start + room)
            if len(request.unscored) > scorable:
                stop = min(stop, request.unscored[scorable])
            if stop <= start:
                continue
            wanted = list(range(request.unscored.start, min(request.unscored.stop, stop)))
            request.unscored, scorable = request.unscored[len(wanted) :], scorable - len(wanted)
            wanted += [stop - 1] * (stop == len(request.tokens))
            selected += (len(tokens) + position - start for position in wanted)
            owners += [(request, position) for position in wanted]
            segments.append(Segment(start, stop - start, request.pages))
            tokens += request.tokens[start:stop]
            request.computed, room = stop, room - (0 if streaming else stop - start)
        return Batch(tokens, segments, selected), owners

    def name_pages(self) -> None:
        """Once the batch has run, later requests may share the pages that it filled."""
        for request in self.running if self._caching else ():
            for index in range(request.named, request.computed // PAGE):
                self.pool.name(request.pages[index], name_prefixes(request.tokens, PAGE, request.prefixes)[index])
            request.named = request.computed // PAGE

    def _grow_running(self) -> None:
        """When pages run out, the youngest request gives up its own, and is computed again later."""
        index = 0
        while index < len(self.running):
            if self._reserve(self.running[index]):
                index += 1
            else:
                self._release(youngest := self.running.pop())
                self.waiting.appendleft(youngest)
                self.preemptions += 1

    def _admit(self) -> None:
        wanted = sum(len(request.tokens) - request.computed for request in self.running)
        while self.waiting and wanted < self._token_budget and len(self.running) < self._max_running:
            request = self.waiting[0]
            # A token whose logits are wanted is computed again, and the last one's always are.
            reusable = (request.unscored[0] if request.unscored else len(request.tokens) - 1) // PAGE
            names = name_prefixes(request.tokens, PAGE, request.prefixes) if self._caching else []
            request.pages = self.pool.share(names[:reusable])
            request.named, request.computed = len(request.pages), len(request.pages) * PAGE
            if not self._reserve(request):
                self._release(request)
                return
            request.cached = request.computed if request.cached is None else request.cached
            wanted += len(request.tokens) - request.computed
            self.running.append(self.waiting.popleft())

    def _reserve(self, request: Request) -> bool:
        added = self.pool.take(pages_for(len(request.tokens)) - len(request.pages))
        request.pages += added or []
        return added is not None

    def _release(self, request: Request) -> None:
        self.pool.release(request.pages)
        request.pages, request.computed, request.named = [], 0, 0
