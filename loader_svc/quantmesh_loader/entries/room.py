"""The limits on the store's size, and what to tell a user who meets each."""

import errno
import shutil
from dataclasses import dataclass
from pathlib import Path

from quantmesh_protos.errors import StoreFullError
from quantmesh_protos.runtime import memory

_ON_DISK = "keep the store on a disk with --store"


@dataclass(frozen=True)
class Limit:
    """One bound on the store. `free` is None for a bound that the system reveals only when it is met."""

    free: int | None
    cause: str
    remedy: str


class NoRoomError(StoreFullError):
    def __init__(self, store: Path, limit: Limit, needed: int) -> None:
        amounts = f"the model needs {needed:,} bytes" if needed else "not even a new folder fits"
        if limit.free is not None:
            amounts += f", and {max(0, limit.free):,} are free"
        super().__init__(f"the store {store} has no room, because {limit.cause}: {amounts}; {limit.remedy}")
        self.limit = limit


def tightest_limit(store: Path, is_in_memory: bool, max_bytes: int | None, used_bytes: int) -> Limit:
    """Finds the limit that leaves the least room, among those that can be measured."""
    limits = [_file_system_limit(shutil.disk_usage(store).free, is_in_memory)]
    if is_in_memory:
        limits.append(_memory_limit(memory.measure().available))
    if max_bytes:
        remedy = "raise that, or undeploy another model"
        limits.append(Limit(max_bytes - used_bytes, f"--store-max-bytes is {max_bytes:,}", remedy))
    return min(limits, key=lambda limit: limit.free or 0)


def limit_behind(error: OSError, is_in_memory: bool) -> Limit | None:
    """Names the limit that a write has met, if that is why it failed."""
    if error.errno == errno.EDQUOT:
        remedy = "remove other files of yours there, have the quota raised, or choose another folder with --store"
        return Limit(None, "it would exceed your quota on its file system", remedy)
    if error.errno == errno.ENOSPC:
        return _file_system_limit(None, is_in_memory)
    if error.errno == errno.ENOMEM and is_in_memory:
        return _memory_limit(None)
    if error.errno == errno.EFBIG:
        cause = "its file system or `ulimit -f` allows no file that large"
        return Limit(None, cause, "raise that limit, or choose another folder with --store")
    return None


def eviction_may_help(error: OSError) -> bool:
    return error.errno in (errno.EDQUOT, errno.ENOSPC, errno.ENOMEM)


def _file_system_limit(free: int | None, is_in_memory: bool) -> Limit:
    if is_in_memory:
        return Limit(
            free,
            "its tmpfs is too small",
            "choose another folder with --store, or give a container more with --shm-size",
        )
    return Limit(free, "its disk is too full", "free some space there, or choose another folder with --store")


def _memory_limit(free: int | None) -> Limit:
    if limit := memory.binding_limit():
        cause = f"its files count against this cgroup's memory limit of {limit:,} bytes"
        return Limit(free, cause, f"raise that limit, as with Docker's --memory or systemd's MemoryMax, or {_ON_DISK}")
    return Limit(free, "its files lie in memory, and this machine has too little", f"free some memory, or {_ON_DISK}")
