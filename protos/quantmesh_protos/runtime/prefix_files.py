"""The files of the prefix cache, which workers write and read, and which loaders and `quantmesh store` count and evict.

    FOLDER/quantmesh-prefixes/MODEL-BLOCK    a label for people, one rank's page or state, and a checksum
    FOLDER/quantmesh-prefixes/used           the size of all those files, if it is known

FOLDER is the store, unless the user names another. MODEL is a digest of all that shapes a model's keys and values.

A file is published by rename, and its checksum covers its name too. So whatever a crash, a power cut or a person does
to it ends in a miss. A file's modification time is its last use. Writers take turns under a lock on the folder, so that
together they keep the bound. Readers and eviction need no lock. Keys and values reveal the prompt, so only their owner
may read them.
"""

import contextlib
import errno
import fcntl
import functools
import os
import re
import shutil
import stat
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from quantmesh_protos.options import StoreOptions
from quantmesh_protos.runtime import memory

_FOLDER = "quantmesh-prefixes"
_COUNT_FILE = "used"
_PARTIAL_FILE = "block.partial"
_BLOCK_FILE = re.compile(r"[0-9a-f]{32}-[0-9a-f]{32}-\w+")
_ENTRY_FILES = "[0-9a-f]" * 32 + "*/*"
_LABEL_BYTES = 256
_CHECKSUM_BYTES = 16
_COUNT_BYTES = 8

# These are shares of the room, which is what is free together with what the cache already has.
_DEFAULT_SHARE = 0.25
_MAX_SHARE_OF_MEMORY = 0.5
_MAX_SHARE_OF_DISK = 0.9
_DEFAULT_DISK_BYTES = 32 << 30
# An eviction has to list every file, so it frees this share of the bound at once.
_EVICTED_SHARE = 0.1
# The bound is measured again after this time. So is a folder that had no file old enough to evict.
_REMEASURE_SECONDS = 1


class _File(NamedTuple):
    used_ns: int
    name: str
    size: int


class PrefixFolder:
    """One folder of blocks. Only `prepare` and `write` raise `OSError`."""

    def __init__(self, parent: Path) -> None:
        self.path = parent / _FOLDER

    @functools.cached_property
    def is_in_memory(self) -> bool:
        return memory.is_tmpfs(self.path)

    def __contains__(self, name: str) -> bool:
        return os.access(f"{self.path}/{name}", os.R_OK)

    def read(self, name: str, block: memoryview) -> bool:
        """Fills `block` from a file, and tells whether that was whole. A damaged file is removed."""
        label = bytearray(_LABEL_BYTES)
        checksum = bytearray(_CHECKSUM_BYTES)
        with contextlib.suppress(OSError), open(f"{self.path}/{name}", "rb", buffering=0) as file:
            status = os.fstat(file.fileno())
            if status.st_uid == os.getuid() and status.st_size == file_bytes(len(block)):
                os.readv(file.fileno(), [label, block, checksum])
                if checksum == _checksum(name, label, block):
                    return True
            self._remove([name])
        return False

    def note_use(self, name: str, used_ns: int) -> bool:
        """Sets a file's time of last use, and tells whether there is such a file."""
        try:
            os.utime(f"{self.path}/{name}", ns=(used_ns, used_ns))
        except OSError:
            return False
        return True

    def used_bytes(self) -> int:
        """Gives the size of all the blocks. It lists them only if some have been removed since the last count."""
        if (count := self._read_count()) is not None:
            return count
        with contextlib.suppress(OSError), self._locked(fcntl.LOCK_NB):
            return self._write_count(_total_size(self._files()))
        return _total_size(self._files())

    def describe(self) -> list[dict[str, Any]]:
        """Describes each model's blocks, the most recently used first."""
        files_by_model = defaultdict(list)
        for file in reversed(self._files()):
            files_by_model[file.name.partition("-")[0]].append(file)
        return [
            {
                "key": key,
                "bytes": _total_size(files),
                "last_used": files[0].used_ns / 1e9,
                "model": self._label(files[0].name),
                "folder": str(self.path),
            }
            for key, files in files_by_model.items()
        ]

    def evict(self, wanted_bytes: int | None = None) -> int:
        """Removes the least recently used blocks to free that much, or all of them. Gives the bytes that it freed."""
        files = self._files()
        victims = files if wanted_bytes is None else _first_files(files, wanted_bytes)
        if wanted_bytes is None:
            self._remove([_PARTIAL_FILE])
        if not victims:
            return 0
        removed = self._remove([file.name for file in victims])
        return _total_size([file for file in victims if file.name in removed])

    @contextlib.contextmanager
    def _locked(self, flags: int = 0) -> Iterator[None]:
        """Holds the writers' lock. It refuses a folder that is not this user's, and closes its own to others."""
        descriptor = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            status = os.fstat(descriptor)
            if status.st_uid != os.getuid():
                raise PermissionError(errno.EACCES, "it belongs to another user")
            if stat.S_IMODE(status.st_mode) & 0o077:
                os.fchmod(descriptor, 0o700)
            fcntl.flock(descriptor, fcntl.LOCK_EX | flags)
            yield
        finally:
            # Closing alone would leave the lock with any child that the program has forked meanwhile.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)

    def _files(self) -> list[_File]:
        """Lists the blocks, the least recently used first."""
        files = []
        with contextlib.suppress(OSError), os.scandir(self.path) as entries:
            for entry in entries:
                if _BLOCK_FILE.fullmatch(entry.name):
                    # A file may be evicted at any moment.
                    with contextlib.suppress(FileNotFoundError):
                        status = entry.stat(follow_symlinks=False)
                        files.append(_File(status.st_mtime_ns, entry.name, status.st_size))
        return sorted(files)

    def _label(self, name: str) -> str:
        with contextlib.suppress(OSError), (self.path / name).open("rb") as file:
            label = file.read(_LABEL_BYTES).rstrip(b"\0").decode(errors="replace")
            return label if label.isprintable() else "(damaged)"
        return ""

    def _remove(self, names: list[str]) -> set[str]:
        """Removes files, and then the count, which no longer holds. Gives the names of those that have gone."""
        removed = set()
        for name in (*names, _COUNT_FILE):
            with contextlib.suppress(OSError):
                os.unlink(f"{self.path}/{name}")
                removed.add(name)
        return removed

    def _read_count(self) -> int | None:
        with contextlib.suppress(OSError), open(f"{self.path}/{_COUNT_FILE}", "rb", buffering=0) as file:
            if len(data := file.read(_COUNT_BYTES)) == _COUNT_BYTES:
                return int.from_bytes(data)
        return None

    def _write_count(self, count: int) -> int:
        with open(os.open(f"{self.path}/{_COUNT_FILE}", os.O_WRONLY | os.O_CREAT, 0o600), "wb", buffering=0) as file:
            file.write(count.to_bytes(_COUNT_BYTES))
        return count


class WritableFolder(PrefixFolder):
    """The folder that these options choose, beside or within a store, under its bound."""

    def __init__(self, store: Path, options: StoreOptions) -> None:
        super().__init__(Path(options.prefix_cache_dir) if options.prefix_cache_dir else store)
        self._store = store
        self._options = options
        self._max_bytes = 0
        self._measured_time = -float("inf")
        self._has_counted = False
        # Until the next measurement, a block that was last used before this time is not worth an eviction.
        self._oldest_useful_ns = 0

    def prepare(self) -> None:
        """Makes a folder that the user has named. A link in the store lets loaders and commands find it."""
        if self.path.parent == self._store:
            return
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        with contextlib.suppress(BlockingIOError), self._locked(fcntl.LOCK_NB):
            self._write_count(self._read_count() or _total_size(self._files()))
        link = self._store / f"{_FOLDER}-{xxhash.xxh3_64_hexdigest(os.fsencode(self.path))}.link"
        with contextlib.suppress(OSError):
            link.symlink_to(self.path)

    def write(self, name: str, label: str, block: memoryview, used_ns: int) -> None:
        """Stores a block, unless it would have to evict some that were used later."""
        size = file_bytes(len(block))
        padded_label = label.encode()[-_LABEL_BYTES:].ljust(_LABEL_BYTES, b"\0")
        checksum = _checksum(name, padded_label, block)
        self.path.mkdir(mode=0o700, exist_ok=True)
        with self._locked():
            if name in self or not self._reserve(size, used_ns):
                return
            partial = self.path / _PARTIAL_FILE
            try:
                partial.unlink(missing_ok=True)
                with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb", buffering=0) as file:
                    if os.writev(file.fileno(), [padded_label, block, checksum]) != size:
                        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                    os.utime(file.fileno(), ns=(used_ns, used_ns))
                partial.rename(self.path / name)
            except OSError:
                self._remove([_PARTIAL_FILE])
                raise

    def give_way(self) -> int:
        """Shrinks to its bound if it lies in memory, of which others may have taken more. Gives what it holds there."""
        if not self.is_in_memory or not (used := self.used_bytes()):
            return 0
        with contextlib.suppress(OSError):
            if used > (max_bytes := self._measure_bound(used)):
                used -= self.evict(used - int((1 - _EVICTED_SHARE) * max_bytes))
        return used

    def _reserve(self, size: int, used_ns: int) -> bool:
        """Counts a new file, and evicts older ones to make room for it. Hold the lock."""
        # A power cut may have left a wrong count, so each writer makes its own at first.
        used = self._read_count() if self._has_counted else None
        if used is None:
            used = self._write_count(_total_size(self._files()))
            self._has_counted = True
        if time.monotonic() > self._measured_time + _REMEASURE_SECONDS:
            self._max_bytes = self._measure_bound(used)
            self._measured_time = time.monotonic()
            self._oldest_useful_ns = 0
        if used + size > self._max_bytes and used_ns > self._oldest_useful_ns:
            files = self._files()
            used = _total_size(files)
            older = [file for file in files if file.used_ns < used_ns]
            victims = _first_files(older, used + size - int((1 - _EVICTED_SHARE) * self._max_bytes))
            self._remove([file.name for file in victims])
            used -= _total_size(victims)
            if used + size > self._max_bytes:
                self._oldest_useful_ns = used_ns
        fits = used + size <= self._max_bytes
        self._write_count(used + size if fits else used)
        return fits

    def _measure_bound(self, used: int) -> int:
        room = used + shutil.disk_usage(self.path).free
        if self.is_in_memory:
            room = min(room, used + memory.measure().available)
        options = self._options
        if options.prefix_cache_max_bytes:
            max_share = _MAX_SHARE_OF_MEMORY if self.is_in_memory else _MAX_SHARE_OF_DISK
            bounds = [options.prefix_cache_max_bytes, int(max_share * room)]
        else:
            bounds = [int(_DEFAULT_SHARE * room), room if self.is_in_memory else _DEFAULT_DISK_BYTES]
        if options.store_max_bytes and self.path.parent == self._store:
            bounds.append(options.store_max_bytes - _entry_bytes(self._store))
        return min(bounds)


def find_folders(store: Path, named: str | None = None) -> list[PrefixFolder]:
    """Lists a store's own folder, those that its workers have used since it was made, and any that the user names."""
    parents = [store, *(link.readlink().parent for link in store.glob(f"{_FOLDER}-*.link") if link.is_symlink())]
    if named:
        parents.append(Path(named))
    return [PrefixFolder(parent) for parent in dict.fromkeys(parent.resolve() for parent in parents)]


def file_bytes(block_bytes: int) -> int:
    return _LABEL_BYTES + block_bytes + _CHECKSUM_BYTES


def _checksum(name: str, label: bytes | bytearray, block: memoryview) -> bytes:
    digest = xxhash.xxh3_128(name.encode() + label)
    digest.update(block)
    return digest.digest()


def _total_size(files: list[_File]) -> int:
    return sum(file.size for file in files)


def _first_files(files: list[_File], wanted_bytes: int) -> list[_File]:
    """Takes files from the start, until they have that size together."""
    for count, file in enumerate(files):
        if wanted_bytes <= 0:
            return files[:count]
        wanted_bytes -= file.size
    return files


def _entry_bytes(store: Path) -> int:
    total = 0
    for file in store.glob(_ENTRY_FILES):
        # An entry may be evicted or published at any moment.
        with contextlib.suppress(FileNotFoundError):
            total += file.stat().st_size
    return total
