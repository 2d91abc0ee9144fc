"""Finds the longest prefix that a sequence can go on from, given which pages and snapshots there are."""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from quantmesh_infer.engine.cache.blocks import STATE, Key
from quantmesh_kernels.ops import PAGE


def first_visible_block(window: int, block: int) -> int:
    """Finds the first block that the first token of `block` attends to."""
    return max(0, block * PAGE + 1 - window) // PAGE if window else 0


@dataclass(frozen=True)
class PrefixSearch:
    """A search among one sequence's blocks. All lengths are in blocks."""

    hashes: Sequence[bytes]
    windows: Sequence[int]
    is_recurrent: bool
    has: Callable[[Key], bool]

    def estimate(self, max_blocks: int) -> int:
        """Guesses quickly what `longest` would find, from the first group alone."""
        end = min(max_blocks, len(self.hashes))
        if self.windows[0]:
            return self._window_match(0, end)
        # A prefix's end is evicted before its start, so the cached blocks come first and a binary search finds them.
        return bisect.bisect_left(self.hashes, True, hi=end, key=lambda block_hash: not self.has((0, block_hash)))

    def longest(self, max_blocks: int) -> tuple[int, int]:
        """Gives the longest prefix that every group can go on from, and the longest in the full-attention groups."""
        blocks = min(max_blocks, len(self.hashes))
        for group, window in enumerate(self.windows):
            if not window:
                blocks = self._first_missing(group, range(blocks))
        blocks_in_full_groups = blocks
        # A prefix that is cut short for one window or for the state may then be unusable for another.
        while (shorter := self._shortest_partial_match(blocks)) < blocks:
            blocks = shorter
        return blocks, blocks_in_full_groups

    def page_keys(self, blocks: int) -> list[list[Key]]:
        """Lists for each group the pages that the token after a prefix sees."""
        return [
            [(group, block_hash) for block_hash in self.hashes[first_visible_block(window, blocks) : blocks]]
            for group, window in enumerate(self.windows)
        ]

    def _shortest_partial_match(self, end: int) -> int:
        """Asks each window group, and the state, for the longest prefix up to `end` that it can go on from."""
        ends = [self._window_match(group, end) for group, window in enumerate(self.windows) if window]
        if self.is_recurrent:
            ends.append(next((block for block in range(end, 0, -1) if self.has((STATE, self.hashes[block - 1]))), 0))
        return min(ends, default=end)

    def _window_match(self, group: int, end: int) -> int:
        """Finds the longest prefix, up to `end`, whose last window a window group has in full."""
        while True:
            missing = self._first_missing(group, range(first_visible_block(self.windows[group], end), end))
            if missing == end:
                return end
            end = missing

    def _first_missing(self, group: int, blocks: range) -> int:
        """Finds the first of these blocks that a group lacks. If it has them all, gives their end."""
        return next((block for block in blocks if not self.has((group, self.hashes[block]))), blocks.stop)
