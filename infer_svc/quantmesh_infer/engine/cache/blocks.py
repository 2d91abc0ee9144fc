"""What the cache manager needs of the store, in which full pages and snapshots outlive their worker."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

# In a key, this takes the place of a cache group, for the recurrent state after the block.
STATE = -1

# A key is a cache group or `STATE`, and a block's hash.
Key = tuple[int, bytes]


class Block(NamedTuple):
    """A page or a snapshot, and the place that it has in the worker's cache."""

    group: int
    hash: bytes
    # This is a page, or for `STATE` a slot.
    place: int
    # When it was last used, in nanoseconds since the epoch. The store evicts the earliest first.
    used_ns: int = 0

    @property
    def key(self) -> Key:
        return self.group, self.hash


class BlockStore(Protocol):
    def __contains__(self, key: Key) -> bool:
        """Tells whether a block seems to be there. Only reading it shows whether it is whole."""

    def save(self, block: Block) -> None:
        """Has a block written in the background, or its use noted if it is there."""

    def cancel(self, is_state: bool, place: int) -> None:
        """Says that a page or a slot will be overwritten, so that it is not saved under its old key."""

    def restore(self, blocks: Sequence[Block]) -> list[bool]:
        """Reads as many of the first blocks as should delay one step, and tells for each whether that worked."""
