"""Decides which entries go to the default store's part on a disk, and tells the user."""

import enum
import shutil
from pathlib import Path

from quantmesh_protos.entry import Entry, has_ngram_table, stored_shards
from quantmesh_protos.runtime import memory
from quantmesh_protos.runtime.store_folders import overflow_store
from quantmesh_protos.v1.model_pb2 import ModelSpec

# Weights may take this share of the memory. The rest is for the mesh's processes and the KV cache.
MEMORY_SHARE = 0.8


class Residence(enum.StrEnum):
    """Where a model's shards lie while it runs."""

    MEMORY = "memory"
    # They lie on a disk, and the system keeps all of them in its cache.
    CACHED_DISK = "cached_disk"
    # They lie on a disk, and some are read again as steps need them.
    PAGED_DISK = "paged_disk"
    # They lie on a disk, from which steps read only the rows that they need of a table of n-grams.
    TABLE_ON_DISK = "table_on_disk"


def could_fit(store: Path, size: int, freeable: int) -> bool:
    """Tells whether an entry would fit a store in memory, once that had given up `freeable` bytes."""
    if size > shutil.disk_usage(store).free + freeable:
        return False
    return not memory.is_tmpfs(store) or size <= MEMORY_SHARE * (memory.measure().available + freeable)


def residence_on_disk(size: int, spec: ModelSpec) -> Residence:
    if has_ngram_table(spec):
        return Residence.TABLE_ON_DISK
    return Residence.CACHED_DISK if size <= MEMORY_SHARE * memory.measure().total else Residence.PAGED_DISK


def describe_overflow(entry: Entry) -> str:
    """Gives a notice if the entry has found no room in memory, and otherwise ""."""
    if entry.path.parent != overflow_store():
        return ""
    size = sum(shard.size for shard in stored_shards(entry.manifest).values())
    residence = residence_on_disk(size, entry.manifest.spec)
    if residence is Residence.TABLE_ON_DISK:
        return f"The shards are in {entry.path.parent}, so that the table of n-grams is read only as tokens need it"
    notice = f"The shards' {size:,} bytes do not fit the store in memory, so they are in {entry.path.parent}"
    if residence is Residence.CACHED_DISK:
        return notice
    return f"{notice}. The memory cannot hold them either, so steps read from that disk, which is slow"
