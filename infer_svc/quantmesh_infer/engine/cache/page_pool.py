"""Hands out the pages of the KV cache, and finds those that already hold a block."""

import heapq
from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterable


class PagePool:
    """Counts each page's users. A full page may be given a key, and up to `retained` of those outlive their users."""

    def __init__(self, total: int, retained: int) -> None:
        self.total = total
        self.limit = total  # the pages that it should stay within
        self.touched = 0  # the pages that take memory: one more than the highest that was handed out
        self.retained = retained
        self._free = list(range(total))  # a heap: reusing the lowest pages leaves the others untouched
        self._users: Counter[int] = Counter()
        self._idle: OrderedDict[int, None] = OrderedDict()  # keyed and unused, the stalest first
        self._keys: dict[int, Hashable] = {}
        self._by_key: dict[Hashable, int] = {}

    @property
    def used(self) -> int:
        return len(self._users)

    @property
    def free(self) -> int:
        return max(0, self.limit - self.used)

    def __contains__(self, key: Hashable) -> bool:
        return key in self._by_key

    def count_freed(self, pages: Iterable[int]) -> int:
        """Counts the pages that would be free if these uses ended."""
        return sum(count == self._users[page] for page, count in Counter(pages).items())

    def share(self, keys: Iterable[Hashable]) -> list[int]:
        """Adds a user to the pages that have these keys."""
        pages = [self._by_key[key] for key in keys]
        for page in pages:
            self._idle.pop(page, None)
        self._users.update(pages)
        return pages

    def take(self, count: int) -> list[int]:
        """Hands out empty pages. It goes past the limit if it must, but the total has to be enough."""
        self._evict_down_to(max(0, self.free - count))
        pages = [heapq.heappop(self._free) for _ in range(count)]
        self._users.update(pages)
        if pages:
            self.touched = max(self.touched, pages[-1] + 1)
        return pages

    def remember(self, page: int, key: Hashable) -> None:
        """Lets others find a full page, unless another page already has that key."""
        if self._by_key.setdefault(key, page) == page:
            self._keys[page] = key

    def release(self, pages: Iterable[int], retain: bool = True) -> None:
        """Ends one use of each page. Those that come first are evicted first, and without `retain` at once."""
        for page in pages:
            self._users[page] -= 1
            if self._users[page]:
                continue
            del self._users[page]
            if retain and page in self._keys:
                self._idle[page] = None
            else:
                self._empty(page)
        self._evict_down_to(self.retained)

    def evict(self, key: Hashable) -> None:
        """Empties the page that has a key, unless it is in use."""
        if self._by_key.get(key) in self._idle:
            self._empty(self._by_key[key])

    def shrink(self) -> bool:
        """Empties the pages beyond the limit, as far as no request uses them. Tells whether `touched` has fallen."""
        if self.touched <= self.limit:
            return False
        end = max(self.limit, max(self._users, default=0) + 1)
        if end == self.touched:
            return False
        for page in [page for page in self._idle if page >= end]:
            self._empty(page)
        self.touched = end
        return True

    def _evict_down_to(self, count: int) -> None:
        while len(self._idle) > count:
            self._empty(next(iter(self._idle)))

    def _empty(self, page: int) -> None:
        self._idle.pop(page, None)
        if page in self._keys:
            del self._by_key[self._keys.pop(page)]
        heapq.heappush(self._free, page)
