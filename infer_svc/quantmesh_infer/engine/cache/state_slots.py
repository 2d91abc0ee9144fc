"""Keeps each sequence's recurrent state in a slot, and snapshots of states from which later requests can go on.

A state cannot be rewound, so a prefix can be reused only where there is a snapshot. A step reads a state from one slot
and may write it to another, so taking a snapshot, or starting from one, copies nothing by itself.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from quantmesh_infer.engine.cache.page_pool import PagePool

SNAPSHOTS = 32  # that are kept, as far as running sequences leave room
_NO_STATE = -1


@dataclass(eq=False)
class SequenceState:
    source: int  # the slot that holds its committed state; if that is not `slot`, the next step leaves it as it is
    slot: int  # where its next step writes
    rolling: bytes | None = None  # The hash of the snapshot that follows the sequence.


class StateSlots:
    """The slots are the pages of a pool, and a snapshot's key is the hash of the block that it follows."""

    def __init__(self, slots: int, keeps_snapshots: bool) -> None:
        self.pool = PagePool(slots, SNAPSHOTS if keeps_snapshots else 0)

    def last_snapshot(self, hashes: Sequence[bytes], end: int) -> int:
        """Finds the last block, up to `end`, from which a new sequence can go on. That takes a second slot."""
        if self.pool.free < 2:
            return 0
        return next((block for block in range(end, 0, -1) if hashes[block - 1] in self.pool), 0)

    def share(self, hashes: Sequence[bytes], block: int) -> SequenceState:
        """Starts a sequence at a block that `last_snapshot` gave. It has no slot of its own until `reserve`."""
        return SequenceState(self.pool.share([hashes[block - 1]])[0] if block else _NO_STATE, _NO_STATE)

    def reserve(self, state: SequenceState) -> None:
        if state.slot == _NO_STATE:
            [state.slot] = self.pool.take(1)

    def keep_source(self, state: SequenceState) -> bool:
        """Has the next step write to another slot than it reads, so that it can be undone. False if none is free."""
        if state.source == state.slot and self.pool.free:
            [state.slot] = self.pool.take(1)
        return state.source != state.slot

    def commit(self, state: SequenceState) -> None:
        if state.source not in (_NO_STATE, state.slot):
            self.pool.release([state.source])
        state.source = state.slot

    def snapshot(self, state: SequenceState, block_hash: bytes, rolling: bool) -> None:
        """Leaves a committed state where it is, if there is another slot to go on in.

        A `rolling` snapshot replaces the sequence's last such one, so that a long sequence does not evict all others.
        """
        if not self.pool.free or block_hash in self.pool:
            return
        if rolling:
            if state.rolling:
                self.pool.evict(state.rolling)
            state.rolling = block_hash
        self.pool.remember(state.source, block_hash)
        [state.slot] = self.pool.take(1)

    def free(self, state: SequenceState) -> None:
        self.pool.release({state.source, state.slot} - {_NO_STATE})
