"""Rank 0's commands to the other ranks.

The others only repeat them, in the same order, so their weights, caches and adapters stay in step with rank 0's. A
command travels as named flat arrays, like a batch, so a new input of the model changes nothing here.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantmesh_infer.engine.cache.blocks import Block
from quantmesh_kernels.batch import Batch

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


def encode(command: Command) -> Batch:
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


def decode(arrays: Batch) -> Command:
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
