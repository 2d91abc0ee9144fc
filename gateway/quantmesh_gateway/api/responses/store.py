"""Keeps responses in memory, each for the API key that made it, so that later requests can refer to them.

A response is kept with its whole conversation, and so outlives the ones before it. Items are held as JSON, and one
that several responses have is held once. So a conversation takes room in proportion to its length.
"""

import threading
from collections import Counter, OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

STORE_BYTES = 256 << 20  # for all keys together
# What Python takes to hold a response or an item, and to point at an item.
_ENTRY_BYTES = 400
_POINTER_BYTES = 8


@dataclass(frozen=True)
class Stored:
    body: bytes  # the response itself
    items: Sequence[bytes]  # the conversation, of which the last are the response's output
    output_ids: Sequence[str]

    @property
    def outputs(self) -> Mapping[str, bytes]:
        return dict(zip(reversed(self.output_ids), reversed(self.items), strict=False))


class _Shelf:
    """The responses of one key."""

    def __init__(self) -> None:
        self.size = 0
        self.responses: OrderedDict[str, Stored] = OrderedDict()  # the least recently used first
        self.outputs: dict[str, tuple[str, bytes]] = {}  # by an item's id: its response's id, and the item
        self._shared: dict[bytes, bytes] = {}
        self._uses: Counter[bytes] = Counter()

    def add(self, response_id: str, given: Stored) -> None:
        items = [self._shared.setdefault(item, item) for item in given.items]
        for item in items:
            self.size += 0 if self._uses[item] else len(item) + _ENTRY_BYTES
            self._uses[item] += 1
        stored = self.responses[response_id] = Stored(given.body, items, given.output_ids)
        self.outputs |= {item_id: (response_id, item) for item_id, item in stored.outputs.items()}
        self.size += _size_without_items(stored)

    def remove(self, response_id: str) -> None:
        stored = self.responses.pop(response_id)
        self.size -= _size_without_items(stored)
        for item_id in stored.output_ids:
            del self.outputs[item_id]
        for item in stored.items:
            self._uses[item] -= 1
            if not self._uses[item]:
                del self._uses[item], self._shared[item]
                self.size -= len(item) + _ENTRY_BYTES


def _size_without_items(stored: Stored) -> int:
    return len(stored.body) + _ENTRY_BYTES + _POINTER_BYTES * len(stored.items)


class ResponseStore:
    """When it is full, the key that holds the most loses its least recently used response. Threads may share it."""

    def __init__(self, max_bytes: int = STORE_BYTES) -> None:
        self._max_bytes = max_bytes
        self._shelves: dict[str, _Shelf] = {}  # by the digest of a key
        self._lock = threading.Lock()

    def keep(self, key_digest: str, response_id: str, stored: Stored) -> None:
        with self._lock:
            self._shelves.setdefault(key_digest, _Shelf()).add(response_id, stored)
            while sum(shelf.size for shelf in self._shelves.values()) > self._max_bytes:
                fullest = max(self._shelves.values(), key=lambda shelf: shelf.size)
                fullest.remove(next(iter(fullest.responses)))

    def find(self, key_digest: str, response_id: str) -> Stored | None:
        with self._lock:
            shelf = self._shelves.get(key_digest)
            if not shelf or response_id not in shelf.responses:
                return None
            shelf.responses.move_to_end(response_id)
            return shelf.responses[response_id]

    def find_item(self, key_digest: str, item_id: str) -> bytes | None:
        """Finds an item of some response's output. That counts as a use of the response."""
        with self._lock:
            shelf = self._shelves.get(key_digest)
            if not shelf or item_id not in shelf.outputs:
                return None
            response_id, item = shelf.outputs[item_id]
            shelf.responses.move_to_end(response_id)
            return item

    def delete(self, key_digest: str, response_id: str) -> bool:
        """Tells whether the response was there."""
        with self._lock:
            shelf = self._shelves.get(key_digest)
            if not shelf or response_id not in shelf.responses:
                return False
            shelf.remove(response_id)
            return True
