"""The memory through which the ranks of one stage exchange values. `csrc/communicator.h` has its layout."""

import json
import mmap
from collections.abc import Callable, Mapping

import numpy as np

from quantmesh_kernels import _native
from quantmesh_kernels.weight import Array

_HEADER_FLOATS = 1024

# For ranks that share no memory. Given `[rank, count]` with this rank's row filled, it fills the others.
Transfer = Callable[[Array], None]


def communicator_bytes(ranks: int, capacity: int) -> int:
    """Sizes the memory for exchanges of up to `capacity` floats from each rank. Only what is used gets touched."""
    return 4 * (_HEADER_FLOATS + 2 * ranks * capacity)


def pack_arrays(arrays: Mapping[str, Array]) -> Array:
    """Joins named flat arrays, each with a type of four bytes, into one of int32."""
    index = json.dumps([[name, array.dtype.str, len(array)] for name, array in arrays.items()]).encode()
    index_words = np.frombuffer(index + b" " * (-len(index) % 4), np.int32)
    parts = [np.array([len(index_words)], np.int32), index_words, *(array.view(np.int32) for array in arrays.values())]
    return np.concatenate(parts)


def unpack_arrays(words: Array) -> dict[str, Array]:
    start = 1 + int(words[0])
    arrays = {}
    for name, dtype, length in json.loads(words[1:start].tobytes()):
        arrays[name] = words[start : start + length].view(dtype)
        start += length
    return arrays


class Communicator:
    def __init__(self, rank: int, ranks: int, memory: mmap.mmap, transfer: Transfer | None = None) -> None:
        self.rank = rank
        self.ranks = ranks
        self.neighbours = ranks  # The ranks on this machine, this one included.
        self.host = ""  # This rank's address, if the ranks are on several machines.
        floats = np.frombuffer(memory, np.float32)
        slots = floats[_HEADER_FLOATS:].reshape(2, ranks, -1)
        self._slots = slots
        fill = (lambda which, count: transfer(slots[which, :, :count])) if transfer else None
        self.native = _native.Communicator(rank, ranks, floats, fill)

    def all_gather(self, contribution: Array) -> Array:
        """Stacks every rank's array. All have the same shape and a type of four bytes."""
        which = self.native.exchange(np.ascontiguousarray(contribution).reshape(-1).view(np.float32))
        return (
            self._slots[which, :, : contribution.size]
            .copy()
            .view(contribution.dtype)
            .reshape(self.ranks, *contribution.shape)
        )

    def send_arrays(self, arrays: Mapping[str, Array]) -> None:
        """Sends named flat arrays, each with a type of four bytes, from rank 0 to all the others."""
        words = pack_arrays(arrays)
        self.all_gather(np.array([len(words)], np.int32))
        self.all_gather(words)

    def receive_arrays(self) -> dict[str, Array]:
        """Waits for rank 0's next `send_arrays`."""
        [total] = self.all_gather(np.zeros(1, np.int32))[0].tolist()
        return unpack_arrays(self.all_gather(np.zeros(total, np.int32))[0])

    def abort(self) -> None:
        """Makes the waits of all ranks that share the memory raise `RuntimeError`."""
        self.native.abort()
