"""Divides a node's memory among the KV caches of its replicas.

The room is what the node has available within its control groups, plus what the caches already hold. So the store and
other programs count against it. Caches of a fixed size come first, and the others share half of the rest.
"""

import bisect
from collections.abc import Sequence

from quantmesh_infer.engine.cache.sizing import Claim

_TOLERANCE = 0.1  # a smaller change in the room is noise, and moves no context


def settle_room(before: int | None, measured: int, starting: bool) -> int:
    """Decides a node's room from a new measurement.

    Room shrinks only when a worker starts: another program's passing need must not cut a running model's context.
    """
    if before is None or measured > before * (1 + _TOLERANCE) or (starting and measured < before * (1 - _TOLERANCE)):
        return measured
    return before


def divide(room: int, claims: Sequence[Claim]) -> list[int]:
    """Gives each claim its pages. Whole contexts are served before any cache gets more."""
    fixed = sum(claim.most * claim.page_bytes for claim in claims if claim.fixed)
    budget = fixed + max(0, room - fixed) // 2
    contexts_fit = sum(max(claim.least, claim.context) * claim.page_bytes for claim in claims) <= budget

    def pages_at(share: int) -> list[int]:
        """Gives each cache's pages when it may have that many bytes."""
        pages = []
        for claim in claims:
            low, high = (claim.context, claim.most) if contexts_fit else (claim.least, claim.context)
            pages.append(max(claim.least, low, min(high, share // claim.page_bytes)))
        return pages

    def bytes_at(share: int) -> int:
        return sum(pages * claim.page_bytes for pages, claim in zip(pages_at(share), claims, strict=True))

    return pages_at(max(0, bisect.bisect_right(range(budget + 1), budget, key=bytes_at) - 1))
