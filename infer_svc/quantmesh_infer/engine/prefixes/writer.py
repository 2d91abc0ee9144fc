"""Writes one rank's blocks to the store, on a thread of its own.

A block waits where it lies in the cache, so a backlog takes no memory and holds no page. If the cache needs the place
first, the write is cancelled. A block is copied out under the lock that cancelling takes, so a step can never
overwrite a page in the middle of its copy.
"""

import collections
import contextlib
import logging
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantmesh_infer.engine.cache.blocks import STATE, Block
from quantmesh_infer.engine.prefixes.rank_blocks import RankBlocks

logger = logging.getLogger(__name__)

_THREAD_NAME = "prefix writer"
# A model that stops waits this long for its backlog.
_FINISH_SECONDS = 10


class _Job(NamedTuple):
    block: Block
    # This waits for the step that computes the block.
    fence: Callable[[], None]


class BlockWriter:
    """Its thread runs only while there is a backlog."""

    def __init__(self, blocks: RankBlocks) -> None:
        self._blocks = blocks
        self._lock = threading.Lock()
        # A job's key says whether its place is a state slot, and which it is.
        self._backlog: collections.OrderedDict[tuple[bool, int], _Job] = collections.OrderedDict()
        self._thread: threading.Thread | None = None
        self._buffer: NDArray[np.uint8] = np.empty(0, np.uint8)
        self._has_warned = False

    def update(self, blocks: Sequence[Block], cancelled: Sequence[tuple[bool, int]], fence: Callable[[], None]) -> None:
        with self._lock:
            for place in cancelled:
                self._backlog.pop(place, None)
            for block in blocks:
                self._backlog[block.group == STATE, block.place] = _Job(block, fence)
            if self._backlog and not self._thread:
                thread = threading.Thread(target=self._run, name=_THREAD_NAME, daemon=True)
                # If no thread can start now, the next update tries again.
                with contextlib.suppress(RuntimeError):
                    thread.start()
                    self._thread = thread

    def finish(self) -> None:
        """Waits for the backlog, and drops what is left of it after a while."""
        thread = self._thread
        # The garbage collector may close a model on any thread.
        if thread and thread is not threading.current_thread():
            thread.join(_FINISH_SECONDS)
            with self._lock:
                self._backlog.clear()

    def _run(self) -> None:
        while True:
            with self._lock:
                if not self._backlog:
                    self._thread = None
                    return
                place, job = next(iter(self._backlog.items()))
            try:
                self._write(place, job)
            except Exception as error:  # Whatever went wrong, it only costs a later request its hit.
                with self._lock:
                    self._backlog.clear()
                if not self._has_warned:
                    self._has_warned = True
                    logger.warning("The prefix cache in %s cannot be written: %s", self._blocks.folder.path, error)

    def _write(self, place: tuple[bool, int], job: _Job) -> None:
        block = job.block
        folder = self._blocks.folder
        name = self._blocks.file_name(block.key)
        memory = self._blocks.memory_of(block)
        is_stored = folder.note_use(name, block.used_ns)
        if not is_stored:
            job.fence()
            if len(self._buffer) < memory.item_bytes:
                self._buffer = np.empty(memory.item_bytes, np.uint8)
        item = self._buffer[: memory.item_bytes]
        with self._lock:
            if self._backlog.get(place) is not job:
                return
            del self._backlog[place]
            if is_stored:
                return
            memory.read(block.place, item)
        folder.write(name, self._blocks.label, item.data, block.used_ns)
