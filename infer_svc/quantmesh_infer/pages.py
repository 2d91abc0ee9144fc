"""Hands out the pages of the KV cache, and finds those that already hold a prefix."""

import heapq
from collections import Counter, OrderedDict
from collections.abc import Iterable


class PagePool:
    """A full page may be named by its prefix. Up to `retained` named pages outlive their requests."""

    def __init__(self, total: int, retained: int) -> None:
        self.total = total
        self._retained = retained
        self._free = list(range(total))  # a heap: reusing the lowest pages leaves the others untouched
        self._users: Counter[int] = Counter()
        self._idle: OrderedDict[int, None] = OrderedDict()  # named and unused, the stalest first
        self._names: dict[int, bytes] = {}
        self._named: dict[bytes, int] = {}

    @property
    def used(self) -> int:
        return len(self._users)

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

    def take(self, count: int) -> list[int] | None:
        if count > self.total - self.used:
            return None
        self.forget(len(self._idle) - max(0, count - len(self._free)))
        pages = [heapq.heappop(self._free) for _ in range(count)]
        self._users.update(pages)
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
            page = self._idle.popitem(last=False)[0]
            del self._named[self._names.pop(page)]
            heapq.heappush(self._free, page)
