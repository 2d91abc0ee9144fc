"""Decides which tokens each step computes, and in which pages of the KV cache. It does no tensor work.

There are no phases. A request has tokens that it knows and tokens that are computed, and a step closes the gap as far
as its budget goes.
"""

import heapq
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field

from quantmesh_infer.sizing import pages_for
from quantmesh_kernels.ops import Batch, Segment
from quantmesh_protos.sampling import SamplingParams


@dataclass(eq=False)
class Request:
    id: Hashable
    tokens: list[int]  # the prompt, then the output so far
    limit: int  # the length at which it ends
    sampling: SamplingParams
    seed: int = 0
    end_token_ids: frozenset[int] = frozenset()
    computed: int = 0  # tokens whose keys and values are in `pages`
    pages: list[int] = field(default_factory=list)


class Scheduler:
    """The cache must be large enough for any one request, so that the oldest can always go on."""

    def __init__(self, pages: int, max_running: int, token_budget: int) -> None:
        self.total_pages = pages
        self.running: list[Request] = []  # oldest first
        self.waiting: deque[Request] = deque()
        self.preemptions = 0
        self._max_running = max_running
        self._token_budget = token_budget
        self._free = list(range(pages))  # a heap: reusing the lowest pages leaves the others untouched

    @property
    def used_pages(self) -> int:
        return self.total_pages - len(self._free)

    def add(self, request: Request) -> None:
        self.waiting.append(request)

    def remove(self, request: Request) -> None:
        (self.running if request.pages else self.waiting).remove(request)
        self._release(request)

    def schedule(self) -> tuple[Batch, list[Request]]:
        """The next batch, counted as computed, and the request that each of its selected tokens ends."""
        self._grow_running()
        self._admit()
        tokens: list[int] = []
        segments, selected, ready = [], [], []
        for request in self.running:
            new = request.tokens[request.computed : request.computed + self._token_budget - len(tokens)]
            if not new:
                break
            segments.append(Segment(request.computed, len(new), request.pages))
            tokens += new
            request.computed += len(new)
            if request.computed == len(request.tokens):
                selected.append(len(tokens) - 1)
                ready.append(request)
        return Batch(tokens, segments, selected), ready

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
            if not self._reserve(self.waiting[0]):
                return
            wanted += len(self.waiting[0].tokens)
            self.running.append(self.waiting.popleft())

    def _reserve(self, request: Request) -> bool:
        needed = pages_for(len(request.tokens)) - len(request.pages)
        if needed > len(self._free):
            return False
        request.pages += [heapq.heappop(self._free) for _ in range(needed)]
        return True

    def _release(self, request: Request) -> None:
        for page in request.pages:
            heapq.heappush(self._free, page)
        request.pages, request.computed = [], 0
