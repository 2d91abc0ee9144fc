"""Hands out the pages of the KV cache, and finds those that already hold a block."""

import heapq
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterable


class PagePool:
    """Counts the references to each page.

    A full page may be registered under a key. When its last reference ends it becomes idle: it can still be found, but
    counts as free. Up to `retained` pages stay idle, and the least recently used one is evicted first.
    `on_evict` is told of each registered page that is emptied.
    """

    def __init__(self, total: int, retained: int, on_evict: Callable[[int], None] = lambda _: None) -> None:
        self.total = total
        self.retained = retained
        # The pool tries to stay within this many pages.
        self.limit = total
        # This many pages take memory. It is one more than the highest page that was handed out.
        self.touched = 0
        self._on_evict = on_evict
        # This is a heap, because reusing the lowest pages leaves the others untouched.
        self._empty_pages: list[int] = []
        # These pages are empty too, and have never been used.
        self._new_pages = iter(range(total))
        self._ref_counts: Counter[int] = Counter()
        self._idle_pages: OrderedDict[int, None] = OrderedDict()
        self._key_by_page: dict[int, Hashable] = {}
        self._page_by_key: dict[Hashable, int] = {}

    @property
    def used(self) -> int:
        return len(self._ref_counts)

    @property
    def free(self) -> int:
        return max(0, self.limit - self.used)

    def __contains__(self, key: Hashable) -> bool:
        return key in self._page_by_key

    def find(self, key: Hashable) -> int | None:
        return self._page_by_key.get(key)

    def is_in_use(self, key: Hashable) -> bool:
        return self._page_by_key.get(key) in self._ref_counts

    def count_freed(self, pages: Iterable[int]) -> int:
        """Counts the pages that would be free if these references ended."""
        return sum(count == self._ref_counts[page] for page, count in Counter(pages).items())

    def share(self, keys: Iterable[Hashable]) -> list[int]:
        """Adds a reference to the pages that have these keys."""
        pages = [self._page_by_key[key] for key in keys]
        for page in pages:
            self._idle_pages.pop(page, None)
        self._ref_counts.update(pages)
        return pages

    def take(self, count: int) -> list[int]:
        """Hands out empty pages. It goes past the limit if it must, but the total has to be enough."""
        self._evict_down_to(max(0, self.free - count))
        pages = [heapq.heappop(self._empty_pages) if self._empty_pages else next(self._new_pages) for _ in range(count)]
        self._ref_counts.update(pages)
        if pages:
            self.touched = max(self.touched, pages[-1] + 1)
        return pages

    def register(self, page: int, key: Hashable) -> None:
        """Lets others find a full page, unless another page already has that key."""
        if self._page_by_key.setdefault(key, page) == page:
            self._key_by_page[page] = key

    def release(self, pages: Iterable[int], retain: bool = True) -> None:
        """Ends one reference to each page. Those that come first are evicted first, and without `retain` at once."""
        for page in pages:
            self._ref_counts[page] -= 1
            if self._ref_counts[page]:
                continue
            del self._ref_counts[page]
            if retain and page in self._key_by_page:
                self._idle_pages[page] = None
            else:
                self._clear(page)
        self._evict_down_to(self.retained)

    def evict(self, key: Hashable) -> None:
        """Empties the page that has a key, unless it is in use."""
        if self._page_by_key.get(key) in self._idle_pages:
            self._clear(self._page_by_key[key])

    def shrink(self) -> bool:
        """Empties the pages beyond the limit, as far as no request uses them. Tells whether `touched` has fallen."""
        if self.touched <= self.limit:
            return False
        highest_used = max(self._ref_counts, default=0)
        end = max(self.limit, highest_used + 1)
        if end == self.touched:
            return False
        for page in list(self._idle_pages):
            if page >= end:
                self._clear(page)
        self.touched = end
        return True

    def _evict_down_to(self, count: int) -> None:
        while len(self._idle_pages) > count:
            self._clear(next(iter(self._idle_pages)))

    def _clear(self, page: int) -> None:
        self._idle_pages.pop(page, None)
        if page in self._key_by_page:
            del self._page_by_key[self._key_by_page.pop(page)]
            self._on_evict(page)
        heapq.heappush(self._empty_pages, page)
