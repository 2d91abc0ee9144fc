"""Sends rank 0's commands to the other ranks, and lets all ranks agree on a value.

Rank 0 schedules and samples. The other ranks only repeat its commands, in the same order, so their weights, caches and
adapters stay in step with its own. A command travels as named flat arrays, like a batch, so a new input of the model
changes nothing here.
"""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantmesh_infer.engine.cache.blocks import Block
from quantmesh_kernels.batch import Batch
from quantmesh_kernels.communicator import Communicator
from quantmesh_protos.errors import InternalError

# A message that has none of these arrays is a batch for the model.
_TRIM_CACHE = "trim_cache"
_SET_ADAPTERS = "set_adapters"
_PREDICT = "predict"
_SAVE = "save"
_CANCEL = "cancel"
_RESTORE = "restore"
_FINISH_SAVING = "finish_saving"
_BLOCK = np.dtype([("group", "<i4"), ("hash", "V16"), ("place", "<i4"), ("used_ns", "<i8")])


@dataclass(frozen=True)
class RunBatch:
    """Runs a batch through the model, or through its prediction head."""

    batch: Batch
    use_prediction_head: bool = False


@dataclass(frozen=True)
class TrimCache:
    """Gives back the cache's memory from this page and this state slot on."""

    first_page: int
    first_slot: int


@dataclass(frozen=True)
class SetAdapters:
    """Holds exactly these adapters. `paths` maps each adapter's number to its store entry on every rank."""

    paths: Mapping[int, Sequence[str]]


@dataclass(frozen=True)
class SaveBlocks:
    """Writes blocks to the store in the background. No write may read the `cancelled` pages and slots any more."""

    blocks: Sequence[Block]
    # Each item says whether it is a state slot, and which.
    cancelled: Sequence[tuple[bool, int]]


@dataclass(frozen=True)
class RestoreBlocks:
    """Reads blocks from the store into their places."""

    blocks: Sequence[Block]


@dataclass(frozen=True)
class FinishSaving:
    """Waits for the writes in the background."""


StoreCommand = SaveBlocks | RestoreBlocks | FinishSaving
Command = RunBatch | TrimCache | SetAdapters | StoreCommand


class RankGroup:
    """One rank's connection to the others of its replica. Without a communicator it is the only rank."""

    def __init__(self, comm: Communicator | None) -> None:
        self._comm = comm
        self.rank = comm.rank if comm else 0

    def broadcast(self, command: Command) -> None:
        """Sends a command from rank 0 to all the other ranks."""
        if self._comm:
            self._comm.send_arrays(_encode(command))

    def receive(self) -> Command:
        """Waits for rank 0's next command."""
        assert self._comm
        return _decode(self._comm.receive_arrays())

    def minimum(self, values: Sequence[int]) -> list[int]:
        """Gives the smallest of each value over all ranks. Every rank must call it."""
        if not self._comm:
            return list(values)
        with self.abort_on_failure():
            by_rank = self._comm.all_gather(np.array(values, np.int32))
        return [int(column.min()) for column in by_rank.T]

    def gather_digests(self, digest: bytes) -> bytes:
        """Joins a digest from each rank, in their order. Every rank must call it."""
        if not self._comm:
            return digest
        with self.abort_on_failure():
            return self._comm.all_gather(np.frombuffer(digest, np.int32)).tobytes()

    def any(self, flags: Sequence[bool]) -> list[bool]:
        """Tells for each flag whether any rank has set it. Every rank must call it."""
        if not self._comm:
            return list(flags)
        by_rank = self._comm.all_gather(np.array(flags, np.int32))
        return [bool(column.any()) for column in by_rank.T]

    @contextlib.contextmanager
    def abort_on_failure(self) -> Iterator[None]:
        """Ends every rank's wait if this one fails. Once one has left an exchange, they can never be in step again."""
        try:
            yield
        except BaseException as error:
            if self._comm:
                self._comm.abort()
                if isinstance(error, RuntimeError):
                    raise InternalError("one of the model's ranks has stopped; load the model again") from error
            raise


def _encode(command: Command) -> Batch:
    """Turns a command into arrays. The communicator carries only values of four bytes."""
    if isinstance(command, TrimCache):
        return {_TRIM_CACHE: np.array([command.first_page, command.first_slot], np.int32)}
    if isinstance(command, SetAdapters):
        text = json.dumps(list(command.paths.items())).encode()
        return {_SET_ADAPTERS: np.frombuffer(text, np.uint8).astype(np.int32)}
    if isinstance(command, SaveBlocks):
        return {_SAVE: _encode_blocks(command.blocks), _CANCEL: np.array(command.cancelled, np.int32).ravel()}
    if isinstance(command, RestoreBlocks):
        return {_RESTORE: _encode_blocks(command.blocks)}
    if isinstance(command, FinishSaving):
        return {_FINISH_SAVING: np.empty(0, np.int32)}
    if command.use_prediction_head:
        return {**command.batch, _PREDICT: np.empty(0, np.int32)}
    return command.batch


def _encode_blocks(blocks: Sequence[Block]) -> NDArray[np.int32]:
    return np.array(list(blocks), _BLOCK).view(np.int32)


def _decode_blocks(words: NDArray[Any]) -> list[Block]:
    return [Block(*fields) for fields in np.frombuffer(words.tobytes(), _BLOCK).tolist()]


def _decode(arrays: Batch) -> Command:
    if _TRIM_CACHE in arrays:
        return TrimCache(*arrays[_TRIM_CACHE].tolist())
    if _SET_ADAPTERS in arrays:
        text = arrays[_SET_ADAPTERS].astype(np.uint8).tobytes()
        return SetAdapters(dict(json.loads(text)))
    if _SAVE in arrays:
        cancelled = [(bool(is_state), place) for is_state, place in arrays[_CANCEL].reshape(-1, 2).tolist()]
        return SaveBlocks(_decode_blocks(arrays[_SAVE]), cancelled)
    if _RESTORE in arrays:
        return RestoreBlocks(_decode_blocks(arrays[_RESTORE]))
    if _FINISH_SAVING in arrays:
        return FinishSaving()
    batch = {name: array for name, array in arrays.items() if name != _PREDICT}
    return RunBatch(batch, use_prediction_head=_PREDICT in arrays)
