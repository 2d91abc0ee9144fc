"""Sorts a model's declared caches into groups that draw on one pool of pages.

The layers of a group have one window, so they keep the same positions and share a page table. All groups have about
as many layers, so any page fits any group: a page is one page of every slab, and a group has one layer in each slab.

    Gemma 3, 12 layers     slab 0   slab 1
    group 0, full             5       11
    group 1, window           0        6
    ...
    group 5, window           4       10

Neighbouring layers share slabs, so a stage of a pipeline needs only its part of them.

Separate pools would fix the division between long and short sequences in advance, which on a GPU could never change.
"""

import bisect
import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from quantmesh_kernels.ops import PAGE, PagedCache, Placement

# The unused places in a kind's groups may be at most this fraction of its layers.
_MAX_PADDING = 1 / 8


@dataclass(frozen=True)
class CacheLayout:
    # The sliding window of each group. The full-attention groups come first, and have the window 0.
    windows: tuple[int, ...]
    # The group and the slab of each cache, by its key.
    placements: Mapping[Hashable, Placement]

    def page_bytes(self, caches: Sequence[PagedCache], dtype: str) -> int:
        """Gives the size of one page, for the whole model's caches or for one rank's."""
        slabs = {self.placements[cache.key].slab: cache.page_bytes(dtype) for cache in caches}
        return sum(slabs.values())


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def window_pages(window: int) -> int:
    """Counts the pages that the tokens of one page attend to, under a sliding window."""
    return pages_for(window - 1) + 1


def pages_needed(windows: Sequence[int], tokens: int) -> int:
    """Counts the fewest pages with which a sequence can reach that length."""
    blocks = pages_for(tokens)
    return sum(min(blocks, window_pages(window)) if window else blocks for window in windows)


def longest_sequence(windows: Sequence[int], pages: int, max_length: int) -> int:
    """Finds the greatest length, up to `max_length`, that so many pages allow."""
    return bisect.bisect_right(range(max_length + 1), pages, key=lambda tokens: pages_needed(windows, tokens)) - 1


def plan_layout(caches: Sequence[PagedCache], context: int, dtype: str) -> CacheLayout:
    """Groups the caches by window, unless one full group holds a whole context in no more memory."""
    single = CacheLayout((0,), {cache.key: Placement(0, slab) for slab, cache in enumerate(caches)})

    def context_bytes(layout: CacheLayout) -> int:
        return pages_needed(layout.windows, context) * layout.page_bytes(caches, dtype)

    return min(single, _group_by_window(caches), key=context_bytes)


def _group_by_window(caches: Sequence[PagedCache]) -> CacheLayout:
    layers_by_kind: dict[tuple[int, tuple[str, int, int]], list[Hashable]] = defaultdict(list)
    for cache in caches:
        layers_by_kind[cache.window, cache.shape].append(cache.key)
    group_size = _group_size([len(layers) for layers in layers_by_kind.values()])
    windows: list[int] = []
    slabs: dict[Hashable, int] = {}
    placements = {}
    for (window, shape), layers in sorted(layers_by_kind.items(), key=lambda item: item[0]):
        groups = math.ceil(len(layers) / group_size)
        for start in range(groups):
            group = len(windows)
            windows.append(window)
            for index, layer in enumerate(layers[start::groups]):
                # Only caches of one shape can share a slab.
                slab = slabs.setdefault((shape, index), len(slabs))
                placements[layer] = Placement(group, slab)
    return CacheLayout(tuple(windows), placements)


def _group_size(layer_counts: Sequence[int]) -> int:
    """Picks the largest size that leaves few places empty in each kind's groups. Every group costs a page table."""

    def pads_little(size: int) -> bool:
        return all(-count % size <= count * _MAX_PADDING for count in layer_counts)

    return max(filter(pads_little, range(1, max(layer_counts) + 1)))
