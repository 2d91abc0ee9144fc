"""A model's `BlockStore`. Rank 0 decides what is saved and restored, and every rank does that with its own part.

A block counts as restored only if every rank has read its part.
"""

import contextlib
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

from quantmesh_infer.engine.backends import machine
from quantmesh_infer.engine.backends.interface import Backend
from quantmesh_infer.engine.cache.blocks import STATE, Block, Key
from quantmesh_infer.engine.prefixes.rank_blocks import RankBlocks
from quantmesh_infer.engine.prefixes.writer import BlockWriter
from quantmesh_infer.engine.ranks.commands import FinishSaving, RestoreBlocks, SaveBlocks, StoreCommand
from quantmesh_infer.engine.ranks.group import RankGroup
from quantmesh_kernels.ops import Step
from quantmesh_protos.entry import Entry
from quantmesh_protos.errors import InternalError
from quantmesh_protos.options import StoreOptions
from quantmesh_protos.runtime.prefix_files import WritableFolder
from quantmesh_protos.runtime.store_folders import prefix_store

# Each rank reads about this much before the running requests get their next step.
_RESTORE_BYTES = 128 << 20
_MAX_READERS = 8


@dataclass(frozen=True)
class StoredModel:
    """Which model's blocks these are, and where they go."""

    entry: Entry
    options: StoreOptions
    # This is the rank's `computation_digest`.
    digest: bytes


class PrefixStore:
    def __init__(self, model: StoredModel, backend: Backend, steps: Sequence[Step], ranks: RankGroup) -> None:
        self._backend = backend
        self._ranks = ranks
        self._readers = min(_MAX_READERS, machine.usable_cores())
        # Each rank's values depend on the arithmetic of all the others.
        model_key = hashlib.blake2b(ranks.gather_digests(model.digest), digest_size=16).hexdigest()
        folder = WritableFolder(prefix_store(model.entry.path), model.options)
        label = model.entry.manifest.source
        self._blocks = RankBlocks(folder, model_key, label, ranks.rank, *backend.cache_memory(steps))
        self._writer = BlockWriter(self._blocks)
        # The ranks have yet to hear of these. A key is as in `SaveBlocks.cancelled`, and None cancels its write.
        self._changes: dict[tuple[bool, int], Block | None] = {}
        # Some rank could not read these. They count as missing until they have been computed again.
        self._unreadable: set[Key] = set()
        self._has_progressed = False
        self.notices = []
        try:
            folder.prepare()
        except OSError as error:
            self.notices.append(
                f"Warning: the prefix cache cannot be kept in {folder.path}: {error.strerror}; "
                "choose another folder with --prefix-cache-dir"
            )

    def __contains__(self, key: Key) -> bool:
        return key not in self._unreadable and self._blocks.file_name(key) in self._blocks.folder

    def save(self, block: Block) -> None:
        self._changes[block.group == STATE, block.place] = block
        self._unreadable.discard(block.key)

    def cancel(self, is_state: bool, place: int) -> None:
        self._changes[is_state, place] = None

    def send_changes(self) -> None:
        """Tells the ranks what to save and what not to. This must come before anything that writes to the cache."""
        if self._changes:
            blocks = [block for block in self._changes.values() if block]
            cancelled = [place for place, block in self._changes.items() if not block]
            self._changes = {}
            self._ranks.submit(SaveBlocks(blocks, cancelled), self.run)

    def restore(self, blocks: Sequence[Block]) -> list[bool]:
        self.send_changes()
        blocks = blocks[: max(1, _RESTORE_BYTES // max(1, self._blocks.pages.item_bytes))]
        failures = self._ranks.run(RestoreBlocks(blocks), self.run)
        self._unreadable.update(block.key for block, has_failed in zip(blocks, failures, strict=True) if has_failed)
        self._has_progressed = True
        return [not has_failed for has_failed in failures]

    def finish_saving(self, on_all_ranks: bool) -> None:
        """Waits until the backlog is written. Any thread may wait for this rank's alone."""
        if on_all_ranks:
            # A rank may have stopped.
            with contextlib.suppress(InternalError):
                self.send_changes()
                self._ranks.run(FinishSaving(), self.run)
        self._writer.finish()

    def take_progress(self) -> bool:
        has_progressed = self._has_progressed
        self._has_progressed = False
        return has_progressed

    def close(self) -> None:
        """Ends this rank's writes, after which nothing reads the cache's memory. It cannot be used afterwards."""
        self._writer.finish()
        # A GPU's memory must be free now, whoever still refers to this.
        del self._writer, self._blocks

    def run(self, command: StoreCommand) -> list[bool]:
        """Does this rank's part. For each block to restore, it tells whether any rank has failed."""
        if isinstance(command, SaveBlocks):
            self._writer.update(command.blocks, command.cancelled, self._backend.fence())
            return []
        if isinstance(command, FinishSaving):
            self._writer.finish()
            # This is how the ranks wait for each other.
            return self._ranks.any([False])
        # A step that was launched ahead may still be using the pages of a request that has ended.
        self._backend.fence()()
        return self._ranks.any([not is_read for is_read in self._blocks.restore(command.blocks, self._readers)])
