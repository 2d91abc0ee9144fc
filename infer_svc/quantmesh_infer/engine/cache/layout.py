"""Sorts a model's declared caches into groups that draw on one pool of pages.

The layers of a group have one window, so they keep the same positions and share a page table. All groups have about
as many layers, so any page fits any group: a page is one page of every slab, and a group has one layer in each slab.

    Gemma 3, 12 layers     slab 0   slab 1
    group 0, full             5       11
    group 1, window           0        1
    ...
    group 5, window           9       10
"""

import bisect
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from quantmesh_kernels.ops import PAGE, KvCache, Placement

_MOST_PADDING = 1 / 8  # of the layers of one kind


@dataclass(frozen=True)
class CacheLayout:
    windows: tuple[int, ...]  # of each group, with any full ones, which are 0, first
    placements: Mapping[int, Placement]  # by layer

    def page_bytes(self, caches: Sequence[KvCache], dtype: str) -> int:
        """Gives the size of one page, for the whole model's caches or for one rank's."""
        slabs = {self.placements[cache.layer].slab: cache.page_bytes(dtype) for cache in caches}
        return sum(slabs.values())


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def window_pages(window: int) -> int:
    """Counts the pages that the tokens of one page see."""
    return pages_for(window - 1) + 1


def pages_needed(windows: Sequence[int], tokens: int) -> int:
    """Counts the fewest pages with which a sequence can reach that length."""
    whole = pages_for(tokens)
    return sum(min(whole, window_pages(window)) if window else whole for window in windows)


def longest_sequence(windows: Sequence[int], pages: int, most: int) -> int:
    """Finds the greatest length, up to `most`, that so many pages allow."""
    return bisect.bisect_right(range(most + 1), pages, key=lambda tokens: pages_needed(windows, tokens)) - 1


def plan_layout(caches: Sequence[KvCache], context: int, dtype: str) -> CacheLayout:
    """Groups the caches by window, unless one full group holds a whole context in no more memory."""
    single = CacheLayout((0,), {cache.layer: Placement(0, slab) for slab, cache in enumerate(caches)})

    def context_bytes(layout: CacheLayout) -> int:
        return pages_needed(layout.windows, context) * layout.page_bytes(caches, dtype)

    return min(single, _by_window(caches), key=context_bytes)


def _by_window(caches: Sequence[KvCache]) -> CacheLayout:
    kinds: dict[tuple[int, int, int], list[int]] = defaultdict(list)
    for cache in caches:
        kinds[cache.window, cache.heads, cache.head_size].append(cache.layer)
    size = _group_size([len(layers) for layers in kinds.values()])
    windows: list[int] = []
    slabs: dict[tuple[int, int, int], int] = {}  # only caches of one shape share a slab
    placements = {}
    for (window, heads, head_size), layers in sorted(kinds.items()):
        for start in range(0, len(layers), size):
            for index, layer in enumerate(layers[start : start + size]):
                placements[layer] = Placement(len(windows), slabs.setdefault((heads, head_size, index), len(slabs)))
            windows.append(window)
    return CacheLayout(tuple(windows), placements)


def _group_size(counts: Sequence[int]) -> int:
    """Picks the largest size that leaves few places empty in each kind's last group. Every group costs a page table."""
    sizes = range(1, max(counts) + 1)
    return max(size for size in sizes if all(-count % size <= count * _MOST_PADDING for count in counts))
