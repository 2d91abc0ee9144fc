"""One rank's part of each block: its file in the store, and its place in the cache's memory."""

import contextlib
import itertools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from quantmesh_infer.engine.cache.blocks import STATE, Block, Key
from quantmesh_kernels.ops import CacheMemory
from quantmesh_protos.runtime.prefix_files import WritableFolder


@dataclass(frozen=True)
class RankBlocks:
    folder: WritableFolder
    # This is the digest of the computation, with which the names of all its files begin.
    model_key: str
    # This names the model for `quantmesh store ls`.
    label: str
    rank: int
    pages: CacheMemory
    state_slots: CacheMemory

    def file_name(self, key: Key) -> str:
        group, block_hash = key
        part = "state" if group == STATE else f"group{group}"
        return f"{self.model_key}-{block_hash.hex()}-rank{self.rank}_{part}"

    def memory_of(self, block: Block) -> CacheMemory:
        return self.state_slots if block.group == STATE else self.pages

    def restore(self, blocks: Sequence[Block], threads: int) -> list[bool]:
        """Reads blocks into their places, and tells for each whether that worked."""
        run_length = -(-len(blocks) // threads)
        runs = [blocks[start : start + run_length] for start in range(0, len(blocks), run_length)]
        with ThreadPoolExecutor(threads, "prefix reader") as readers:
            try:
                results = readers.map(self._restore_run, runs)
            except RuntimeError:
                # No thread can start once the program's main thread has ended.
                return [False] * len(blocks)
            return [is_read for run in results for is_read in run]

    def _restore_run(self, blocks: Sequence[Block]) -> list[bool]:
        results: list[bool] = []
        with contextlib.suppress(MemoryError):
            for memory, alike in itertools.groupby(blocks, self.memory_of):
                buffer = np.empty((memory.batch_items, memory.item_bytes), np.uint8)
                while batch := list(itertools.islice(alike, memory.batch_items)):
                    items = buffer[: len(batch)]
                    are_read = [
                        self.folder.read(self.file_name(block.key), item.data)
                        for block, item in zip(batch, items, strict=True)
                    ]
                    # What a damaged file has left in a page must never be seen, even where a weight of zero masks it.
                    items[np.logical_not(are_read)] = 0
                    memory.write([block.place for block in batch], items)
                    results += are_read
        return results + [False] * (len(blocks) - len(results))
