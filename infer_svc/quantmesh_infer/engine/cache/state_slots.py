"""Keeps each sequence's recurrent state in a slot, and snapshots of states from which later requests can go on.

A recurrent layer declares states in place of a KV cache, and all of a sequence's states lie in one slot.

A state cannot be rewound, so a prefix can be reused only where there is a snapshot. A step reads a state from one slot
and may write it to another, so a snapshot is just a slot that the sequence has moved on from. Neither taking one
nor starting from one needs a copy.

A step with a draft also leaves a checkpoint before each guess, in a spare slot. The commit picks the one that follows
the last accepted guess, so no token is computed twice.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from quantmesh_infer.engine.cache.blocks import STATE
from quantmesh_infer.engine.cache.page_pool import PagePool

# This many snapshots are kept, as far as running sequences leave room.
MAX_SNAPSHOTS = 32
# Checkpoints leave this fraction of the slots alone, so that a long draft does not evict every snapshot.
_SNAPSHOT_SHARE = 0.25
_NO_STATE = -1


@dataclass(eq=False)
class SequenceState:
    # This slot holds the committed state. If it differs from `slot`, the next step leaves it as it is.
    source: int
    # The next step writes to this slot.
    slot: int
    # This is the block hash of the snapshot that follows the sequence, if it has one.
    rolling_snapshot: bytes | None = None
    # For some lengths that the sequence passes in its next step, these slots get its state there.
    checkpoints: dict[int, int] = field(default_factory=dict)


class StateSlots:
    """The slots are the pages of a pool, and a snapshot's key has the hash of the block that it follows."""

    def __init__(self, slots: int, keeps_snapshots: bool, on_evict: Callable[[int], None]) -> None:
        self.pool = PagePool(slots, MAX_SNAPSHOTS if keeps_snapshots else 0, on_evict)

    @property
    def can_resume(self) -> bool:
        """Going on from a snapshot takes two slots: the snapshot's, and one to write to."""
        return self.pool.free >= 2

    def start(self, snapshot: int | None) -> SequenceState:
        """Starts a sequence from a slot that it has a reference to, if any. It has none to write to until `reserve`."""
        return SequenceState(_NO_STATE if snapshot is None else snapshot, _NO_STATE)

    def reserve(self, state: SequenceState) -> None:
        if state.slot == _NO_STATE:
            [state.slot] = self.pool.take(1)

    def preserve_source(self, state: SequenceState) -> bool:
        """Has the next step write to another slot than it reads, so that it can be undone. False if none is free."""
        if state.source == state.slot and self.pool.free:
            [state.slot] = self.pool.take(1)
        return state.source != state.slot

    def reserve_checkpoints(self, state: SequenceState, length: int, count: int) -> int:
        """Has the next step keep its states at up to `count` lengths, from `length` on. Says how many fit."""
        for_snapshots = min(self.pool.retained, int(_SNAPSHOT_SHARE * self.pool.limit))
        count = max(0, min(count, self.pool.free - for_snapshots))
        state.checkpoints = dict(enumerate(self.pool.take(count), start=length))
        return count

    def commit(self, state: SequenceState, length: int) -> None:
        """Goes on from the checkpoint at a length, or if there is none from the step's end."""
        if state.source not in (_NO_STATE, state.slot):
            self.pool.release([state.source])
        if length in state.checkpoints:
            self.pool.release([state.slot])
            state.slot = state.checkpoints.pop(length)
        state.source = state.slot
        if state.checkpoints:
            self.pool.release(state.checkpoints.values())
            state.checkpoints = {}

    def snapshot(self, state: SequenceState, block_hash: bytes, rolling: bool) -> None:
        """Leaves a committed state where it is, if there is another slot to go on in.

        A `rolling` snapshot replaces the sequence's last such one, so that a long sequence does not evict all others.
        """
        if self.pool.free and self._register(state, state.source, block_hash, rolling):
            [state.slot] = self.pool.take(1)

    def snapshot_checkpoint(self, state: SequenceState, length: int, block_hash: bytes, rolling: bool) -> None:
        """Makes a snapshot of a checkpoint that the commit is about to pass."""
        self._register(state, state.checkpoints[length], block_hash, rolling)

    def free(self, state: SequenceState) -> None:
        self.pool.release({state.source, state.slot, *state.checkpoints.values()} - {_NO_STATE})

    def _register(self, state: SequenceState, slot: int, block_hash: bytes, rolling: bool) -> bool:
        """Lets others find a slot, unless the block has a snapshot already."""
        if (STATE, block_hash) in self.pool:
            return False
        if rolling:
            if state.rolling_snapshot:
                self.pool.evict((STATE, state.rolling_snapshot))
            state.rolling_snapshot = block_hash
        self.pool.register(slot, (STATE, block_hash))
        return True
