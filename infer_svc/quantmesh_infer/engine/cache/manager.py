"""Keeps each sequence's pages in every cache group: it matches, reserves, commits, rolls back and frees.

A window group gives up a page once no later token can see it. A prefix can be reused only where every group still has
what the next token sees. So the pages that slide out are kept, as idle ones, at the places where another request is
likely to branch off, and the rest are free at once. A recurrent state gets its snapshots at the same places,
and one more that follows the sequence, so that a request which is given up and sent again goes on from there.
"""

import bisect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from quantmesh_infer.engine.cache.layout import pages_for, pages_needed
from quantmesh_infer.engine.cache.page_pool import PagePool
from quantmesh_infer.engine.cache.state_slots import SequenceState, StateSlots
from quantmesh_kernels.batch import PageTable, Segment
from quantmesh_kernels.ops import PAGE

# A template may rewrite this many tokens at a prompt's end, such as an opened thought, when the next turn comes.
_REWRITTEN_TOKENS = 8
_LEAST_SLOTS = 3  # a sequence, its snapshot, and one to go on in


@dataclass(eq=False)
class SequenceCache:
    """One sequence's part of the cache. A block is `PAGE` of its tokens, and takes a page in each group that has it."""

    tables: list[PageTable]  # by group; all end at the same block
    length: int  # the tokens that are committed
    blocks: int  # that are committed or reserved
    branches: tuple[int, ...]  # in blocks: where it left the prefixes that were cached when it began
    prompt_length: int
    state: SequenceState | None = None

    @property
    def prompt_blocks(self) -> int:
        """Those that the same prompt could reuse: its last token is always computed."""
        return (self.prompt_length - 1) // PAGE

    @property
    def snapshot_blocks(self) -> set[int]:
        return {*self.branches, (self.prompt_length - _REWRITTEN_TOKENS) // PAGE}

    def segment(self, stop: int, adapter: int = 0) -> Segment:
        """Describes its next step, which has been reserved."""
        state = (self.state.source, self.state.slot) if self.state else None
        return Segment(self.length, stop - self.length, self.tables, state, adapter, self.prompt_length)

    @property
    def pages(self) -> list[int]:
        return [page for table in self.tables for page in table.pages]

    @property
    def page_count(self) -> int:
        return sum(len(table.pages) for table in self.tables)


class CacheManager:
    """`windows` are those of the layout's groups. With `retained` pages, sequences share the prefixes that they can."""

    def __init__(self, pages: int, windows: Sequence[int] = (0,), retained: int = 0, state_slots: int = 0) -> None:
        self.pool = PagePool(pages, retained)
        self.reuses_prefixes = retained > 0
        self.states = StateSlots(state_slots, self.reuses_prefixes) if state_slots else None
        self._windows = windows

    @property
    def can_start(self) -> bool:
        """Whether another sequence could have a state slot, if it needs one."""
        return not self.states or self.states.pool.free > 0

    @property
    def most_sequences(self) -> int | None:
        """How many should run at once, if their states set a limit. One slot is left for snapshots."""
        return max(1, self.states.pool.limit - 1) if self.states else None

    def limit(self, pages: int) -> None:
        """Has it stay within some of its pages, and the same share of its state slots."""
        self.pool.limit = min(pages, self.pool.total)
        if slots := self.states and self.states.pool:
            slots.limit = max(min(_LEAST_SLOTS, slots.total), slots.total * self.pool.limit // self.pool.total)

    def shrink(self) -> tuple[int, int] | None:
        """Empties what lies beyond the limit. If that frees memory, gives the first page and the first slot to go."""
        shrunk = [self.pool.shrink(), bool(self.states and self.states.pool.shrink())]
        return (self.pool.touched, self.states.pool.touched if self.states else 0) if any(shrunk) else None

    def estimate_match(self, hashes: Sequence[bytes], most: int) -> int:
        """Guesses quickly how many tokens `match` would find, from the first group alone."""
        most = min(most, len(hashes))
        if self._windows[0]:
            return PAGE * self._last_window(0, hashes, most)
        # A prefix's end is evicted before its start, so the blocks that are here come first.
        return PAGE * bisect.bisect_left(hashes, True, hi=most, key=lambda each: (0, each) not in self.pool)

    def match(self, hashes: Sequence[bytes], most: int, prompt_length: int) -> SequenceCache:
        """Starts a sequence on the longest prefix, of at most `most` blocks, that every group can go on from."""
        found = min(most, len(hashes))
        for group, window in enumerate(self._windows):
            if not window:
                found = next((block for block in range(found) if (group, hashes[block]) not in self.pool), found)
        in_full_groups = found
        while (shorter := self._last_in_any(hashes, found)) < found:
            found = shorter

        tables = []
        for group, window in enumerate(self._windows):
            first = _first_seen(window, found)
            tables.append(PageTable(self.pool.share((group, each) for each in hashes[first:found]), first))
        state = self.states.share(hashes, found) if self.states else None
        return SequenceCache(tables, found * PAGE, found, (found, in_full_groups), prompt_length, state)

    def pages_to_reach(self, cache: SequenceCache, length: int) -> int:
        """Counts the further pages that a sequence needs to reach a length, if it goes there in small steps."""
        return max(0, pages_needed(self._windows, length) - cache.page_count)

    def longest_step(self, cache: SequenceCache, length: int) -> int:
        """Finds how far a sequence may get in one step, with the free pages or with those that it needs in any case.

        Window groups can hold it back, since they keep all of a step's pages until it is committed. So can a snapshot,
        which is of the state at a step's end.
        """
        pages = max(self.pool.free, self.pages_to_reach(cache, length))
        ends = [cache.blocks + pages // len(self._windows)]
        if self.states and self.reuses_prefixes:
            ends += (block for block in cache.snapshot_blocks if block * PAGE > cache.length)
        return min(length, min(ends) * PAGE)

    def best_stop(self, start: int, stop: int) -> int:
        """Moves a stop within a prompt back to the end of a block, if a recurrent state can get a snapshot there."""
        aligned = stop - stop % PAGE
        return aligned if self.states and self.reuses_prefixes and aligned > start else stop

    def pages_to_reserve(self, cache: SequenceCache, length: int) -> int:
        return max(0, pages_for(length) - cache.blocks) * len(self._windows)

    def reserve(self, cache: SequenceCache, length: int) -> None:
        """Gives a sequence the pages to compute that many tokens in its next step."""
        if self.states and cache.state:
            self.states.reserve(cache.state)
        if (count := pages_for(length) - cache.blocks) > 0:
            cache.tables = [PageTable([*pages, *self.pool.take(count)], skipped) for pages, skipped in cache.tables]
            cache.blocks += count

    def reserve_draft(self, cache: SequenceCache, length: int, count: int) -> int:
        """Reserves up to `count` positions after a length, which may be rolled back. Says how many fit."""
        count = min(count, (cache.blocks + self.pool.free // len(self._windows)) * PAGE - length)
        if self.states and cache.state:
            count = min(count, -length % PAGE)  # a snapshot needs a step that ends with its block
            if count <= 0 or not self.states.keep_source(cache.state):
                return 0
        self.reserve(cache, length + count)
        return max(0, count)

    def commit(self, cache: SequenceCache, length: int, hashes: Sequence[bytes] = ()) -> None:
        """Accepts the step's tokens up to a length, and rolls back the rest. Others may now share its full blocks.

        A recurrent state cannot be rolled back, so with one, the length must be the step's end.
        """
        before, cache.length = cache.length // PAGE, length
        self.roll_back(cache)
        self._commit_state(cache, hashes)
        if (whole := length // PAGE) == before:
            return
        for group, (pages, skipped) in enumerate(cache.tables):
            for block in range(before, min(whole, len(hashes))):
                self.pool.remember(pages[block - skipped], (group, hashes[block]))
            self._slide(cache, group)

    def roll_back(self, cache: SequenceCache) -> None:
        """Gives up the pages that were reserved beyond the committed tokens."""
        if extra := cache.blocks - pages_for(cache.length):
            self.pool.release(page for pages, _ in cache.tables for page in pages[-extra:])
            cache.tables = [PageTable(pages[:-extra], skipped) for pages, skipped in cache.tables]
            cache.blocks -= extra

    def free(self, cache: SequenceCache) -> None:
        """Ends a sequence. Its last blocks will be evicted first, in all groups alike."""
        by_block = [pair for pages, skipped in cache.tables for pair in enumerate(pages, skipped)]
        self.pool.release(page for _, page in sorted(by_block, reverse=True))
        if self.states and cache.state:
            self.states.free(cache.state)

    def count_freed(self, caches: Iterable[SequenceCache]) -> int:
        """Counts the pages that ending these sequences would free."""
        return self.pool.count_freed(page for cache in caches for page in cache.pages)

    def _commit_state(self, cache: SequenceCache, hashes: Sequence[bytes]) -> None:
        if not self.states or not cache.state:
            return
        self.states.commit(cache.state)
        block, within = divmod(cache.length, PAGE)
        if not within and block <= len(hashes):
            self.states.snapshot(cache.state, hashes[block - 1], rolling=block not in cache.snapshot_blocks)

    def _last_in_any(self, hashes: Sequence[bytes], end: int) -> int:
        """Finds the least of the last blocks, up to `end`, from which each window group and the state can go on."""
        ends = [self._last_window(group, hashes, end) for group, window in enumerate(self._windows) if window]
        if self.states:
            ends.append(self.states.last_snapshot(hashes, end))
        return min(ends, default=end)

    def _slide(self, cache: SequenceCache, group: int) -> None:
        """Releases the pages that no token of the current block, or of a later one, can see."""
        window, (pages, skipped) = self._windows[group], cache.tables[group]
        first = _first_seen(window, cache.length // PAGE)
        if first == skipped:
            return
        # The next turn of a chat, or another question about one text, may differ a little before this prompt's end.
        near_the_end = cache.prompt_blocks - max(1, window // 2 // PAGE)
        useful = [range(_first_seen(window, end), end) for end in cache.branches]
        useful.append(range(_first_seen(window, near_the_end), cache.prompt_blocks))
        if all(self._windows):  # only a full group can show where requests branch off
            useful.append(range(first))
        for block in range(skipped, first):
            self.pool.release([pages[block - skipped]], retain=any(block in each for each in useful))
        cache.tables[group] = PageTable(pages[first - skipped :], first)

    def _last_window(self, group: int, hashes: Sequence[bytes], end: int) -> int:
        """Finds the last block, up to `end`, from which a window group can go on."""
        while True:
            seen = range(_first_seen(self._windows[group], end), end)
            missing = next((block for block in seen if (group, hashes[block]) not in self.pool), None)
            if missing is None:
                return end
            end = missing


def _first_seen(window: int, block: int) -> int:
    """Finds the first block that the first token of a block sees."""
    return max(0, block * PAGE + 1 - window) // PAGE if window else 0
