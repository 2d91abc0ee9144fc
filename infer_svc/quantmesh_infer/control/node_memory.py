"""Divides a node's memory among the KV caches of its replicas.

The room is what the node has available within its control groups, plus what the caches already hold. So the store and
other programs count against it. Caches of a fixed size come first, and the others share half of the rest.
"""

import bisect
from collections.abc import Sequence

from quantmesh_infer.engine.cache.sizing import Claim

# A smaller relative change in the room is noise, and must not change any model's context.
_TOLERANCE = 0.1


def settle_room(old_room: int | None, measured: int, is_starting: bool) -> int:
    """Decides a node's room from a new measurement.

    Room shrinks only when a worker starts, so that another program's passing need cuts no running model's context.
    """
    if old_room is None:
        return measured
    has_grown = measured > old_room * (1 + _TOLERANCE)
    has_shrunk = measured < old_room * (1 - _TOLERANCE)
    return measured if has_grown or (has_shrunk and is_starting) else old_room


def divide(room: int, claims: Sequence[Claim]) -> list[int]:
    """Returns the pages of each claim. Every cache gets enough for its whole context before any gets more."""
    fixed_bytes = sum(claim.most * claim.page_bytes for claim in claims if claim.fixed)
    budget = fixed_bytes + max(0, room - fixed_bytes) // 2
    contexts_fit = sum(max(claim.least, claim.context) * claim.page_bytes for claim in claims) <= budget

    def pages_at(claim: Claim, share: int) -> int:
        """Returns a cache's pages when every cache is offered `share` bytes."""
        low = claim.context if contexts_fit else claim.least
        high = claim.most if contexts_fit else claim.context
        return max(claim.least, low, min(high, share // claim.page_bytes))

    def total_bytes_at(share: int) -> int:
        return sum(pages_at(claim, share) * claim.page_bytes for claim in claims)

    first_share_over_budget = bisect.bisect_right(range(budget + 1), budget, key=total_bytes_at)
    largest_share = max(0, first_share_over_budget - 1)
    return [pages_at(claim, largest_share) for claim in claims]
