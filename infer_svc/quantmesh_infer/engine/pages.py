"""Hands out the pages of the KV cache, and finds those that already hold a prefix."""

import bisect
import heapq
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence


class PagePool:
    """A full page may be named by its prefix. Up to `retained` named pages outlive their requests."""

    def __init__(self, total: int, retained: int) -> None:
        self.total = total
        self.limit = total  # the pages that it should stay within
        self.touched = 0  # the pages that take memory: one more than the highest that was handed out
        self._retained = retained
        self._free = list(range(total))  # a heap: reusing the lowest pages leaves the others untouched
        self._users: Counter[int] = Counter()
        self._idle: OrderedDict[int, None] = OrderedDict()  # named and unused, the stalest first
        self._names: dict[int, bytes] = {}
        self._named: dict[bytes, int] = {}

    @property
    def used(self) -> int:
        return len(self._users)

    @property
    def free(self) -> int:
        return max(0, self.limit - self.used)

    def count_known(self, names: Sequence[bytes], most: int) -> int:
        """About how many pages `share` would find. It assumes that no name outlives the one before it."""
        return bisect.bisect_left(names, True, hi=min(most, len(names)), key=lambda name: name not in self._named)

    def count_freed(self, pages: Iterable[int]) -> int:
        """How many pages releasing these would free."""
        return sum(count == self._users[page] for page, count in Counter(pages).items())

    def share(self, names: Iterable[bytes]) -> list[int]:
        """The pages of the leading names, as far as they are here."""
        pages = []
        for name in names:
            if (page := self._named.get(name)) is None:
                break
            self._idle.pop(page, None)
            pages.append(page)
        self._users.update(pages)
        return pages

    def take(self, count: int) -> list[int]:
        """It goes past the limit if it must, but the total has to be enough."""
        self.forget(max(0, self.free - count))
        pages = [heapq.heappop(self._free) for _ in range(count)]
        self._users.update(pages)
        self.touched = max(self.touched, pages[-1] + 1 if pages else 0)
        return pages

    def name(self, page: int, name: bytes) -> None:
        if self._retained and self._named.setdefault(name, page) == page:
            self._names[page] = name

    def release(self, pages: list[int]) -> None:
        for page in reversed(pages):  # a prefix's end is forgotten before its start
            self._users[page] -= 1
            if not self._users[page]:
                del self._users[page]
                if page in self._names:
                    self._idle[page] = None
                else:
                    heapq.heappush(self._free, page)
        self.forget(self._retained)

    def forget(self, keep: int = 0) -> None:
        """Free the stalest idle pages."""
        while len(self._idle) > keep:
            self._forget(next(iter(self._idle)))

    def shrink(self) -> bool:
        """Empties the pages beyond the limit, as far as no request uses them. Tells whether `touched` has fallen."""
        if self.touched <= self.limit or (end := max(self.limit, max(self._users, default=0) + 1)) == self.touched:
            return False
        for page in [page for page in self._idle if page >= end]:
            self._forget(page)
        self.touched = end
        return True

    def _forget(self, page: int) -> None:
        del self._idle[page], self._named[self._names.pop(page)]
        heapq.heappush(self._free, page)
