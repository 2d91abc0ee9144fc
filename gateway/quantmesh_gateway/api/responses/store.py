"""Keeps responses in memory, each for the API key that made it, so that later requests can refer to them.

A response is kept with its whole conversation, and so outlives the ones before it. Items are held as JSON, and one
that several responses have is held once. So a conversation takes room in proportion to its length.
"""

import threading
from collections import Counter, OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

# This bounds the responses of all keys together.
STORE_BYTES = 256 << 20
# Python takes up to this much to hold a response or an item, and this much to point at an item.
_ENTRY_BYTES = 480
_POINTER_BYTES = 8


@dataclass(frozen=True)
class StoredResponse:
    """A response's JSON, and that of each item in its conversation. The last items are its output."""

    body: bytes
    items: Sequence[bytes]
    output_ids: Sequence[str]

    @property
    def outputs(self) -> Mapping[str, bytes]:
        return dict(zip(reversed(self.output_ids), reversed(self.items), strict=False))


class _Partition:
    """Holds the responses of one API key."""

    def __init__(self) -> None:
        self.size = 0
        # The least recently used response comes first.
        self.responses: OrderedDict[str, StoredResponse] = OrderedDict()
        # For the id of each output item, this has its response's id and the item.
        self.outputs: dict[str, tuple[str, bytes]] = {}
        self._interned: dict[bytes, bytes] = {}
        self._reference_counts: Counter[bytes] = Counter()

    def add(self, response_id: str, given: StoredResponse) -> None:
        items = [self._interned.setdefault(item, item) for item in given.items]
        for item in items:
            if not self._reference_counts[item]:
                self.size += len(item) + _ENTRY_BYTES
            self._reference_counts[item] += 1
        stored = StoredResponse(given.body, items, given.output_ids)
        self.responses[response_id] = stored
        self.outputs |= {item_id: (response_id, item) for item_id, item in stored.outputs.items()}
        self.size += _size_without_items(stored)

    def remove(self, response_id: str) -> None:
        stored = self.responses.pop(response_id)
        self.size -= _size_without_items(stored)
        for item_id in stored.output_ids:
            del self.outputs[item_id]
        for item in stored.items:
            self._reference_counts[item] -= 1
            if not self._reference_counts[item]:
                del self._reference_counts[item]
                del self._interned[item]
                self.size -= len(item) + _ENTRY_BYTES


def _size_without_items(stored: StoredResponse) -> int:
    return len(stored.body) + _ENTRY_BYTES + _POINTER_BYTES * len(stored.items)


class ResponseStore:
    """Holds responses by the digest of an API key, and may be shared by threads.

    When it is full, the key that holds the most loses its least recently used response.
    """

    def __init__(self, max_bytes: int = STORE_BYTES) -> None:
        self._max_bytes = max_bytes
        self._partitions: dict[str, _Partition] = {}
        self._lock = threading.Lock()

    def keep(self, key_digest: str, response_id: str, stored: StoredResponse) -> None:
        with self._lock:
            self._partitions.setdefault(key_digest, _Partition()).add(response_id, stored)
            while sum(partition.size for partition in self._partitions.values()) > self._max_bytes:
                fullest = max(self._partitions.values(), key=lambda partition: partition.size)
                fullest.remove(next(iter(fullest.responses)))

    def find(self, key_digest: str, response_id: str) -> StoredResponse | None:
        with self._lock:
            partition = self._partitions.get(key_digest)
            if not partition or response_id not in partition.responses:
                return None
            partition.responses.move_to_end(response_id)
            return partition.responses[response_id]

    def find_item(self, key_digest: str, item_id: str) -> bytes | None:
        """Finds an item of some response's output. That counts as a use of the response."""
        with self._lock:
            partition = self._partitions.get(key_digest)
            if not partition or item_id not in partition.outputs:
                return None
            response_id, item = partition.outputs[item_id]
            partition.responses.move_to_end(response_id)
            return item

    def delete(self, key_digest: str, response_id: str) -> bool:
        """Removes a response, and tells whether it was there."""
        with self._lock:
            partition = self._partitions.get(key_digest)
            if not partition or response_id not in partition.responses:
                return False
            partition.remove(response_id)
            return True
