"""The shard store, as the loader writes it. `quantmesh_protos.entry` is the readers' side.

An entry is built in KEY.partial, under that folder's own lock, and published by rename. So a partial folder that nobody
has locked was left by a crash. The store's lock is held only to reserve room, publish and evict.
"""

import contextlib
import errno
import fcntl
import functools
import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import psutil

from quantmesh_loader.progress import Report, following_writes
from quantmesh_protos import memory
from quantmesh_protos.entry import MANIFEST_FILE, Entry, seal
from quantmesh_protos.errors import NotFoundError, QuantmeshError, StoreFullError
from quantmesh_protos.v1.model_pb2 import Manifest

KEY_LENGTH = 32
_OURS = re.compile(rf"[0-9a-f]{{{KEY_LENGTH}}}(\.partial|\.evicted)?")  # nothing else in the folder is ever touched
_SPARE_BYTES = 1 << 16


class Store:
    def __init__(self, path: str | None, max_bytes: int | None = None) -> None:
        self._max_bytes = max_bytes
        shared_memory = Path("/dev/shm" if os.path.isdir("/dev/shm") else tempfile.gettempdir())
        self.path = Path(os.path.expanduser(path)).absolute() if path else shared_memory / f"quantmesh-{os.getuid()}"
        with self._explained():
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not path and self.path.lstat().st_uid != os.getuid():
            raise QuantmeshError(f"the store {self.path} belongs to another user; choose one with --store")

    def open(self, key: str) -> Entry | None:
        try:
            entry = Entry(self.path / key)
        except NotFoundError:
            return None
        entry.note_use()
        return entry

    @functools.cached_property
    def is_in_memory(self) -> bool:
        mounts = [
            each for each in psutil.disk_partitions(all=True) if self.path.resolve().is_relative_to(each.mountpoint)
        ]
        return bool(mounts) and max(reversed(mounts), key=lambda each: len(each.mountpoint)).fstype == "tmpfs"

    @contextlib.contextmanager
    def locked(self, report: Report = lambda *_: None) -> Iterator[None]:
        """Holds the store's lock. While another load has it, that load's progress is reported as this one's."""
        with contextlib.ExitStack() as held:
            with self._explained():
                descriptor = _open_folder(self.path, held)
                with following_writes(self.path, "*.partial/*", report):
                    fcntl.flock(descriptor, fcntl.LOCK_EX)
                for folder in self._folders():
                    if folder.suffix and _is_abandoned(folder):
                        shutil.rmtree(folder)
            yield

    @contextlib.contextmanager
    def building(self, key: str, report: Report) -> Iterator[None]:
        """Holds the right to build one entry. While another load has it, that load's progress counts as this one's."""
        partial = self.path / f"{key}.partial"
        with contextlib.ExitStack() as held:
            while True:
                with self.locked(report), self._explained():
                    is_taken = partial.exists()
                    partial.mkdir(mode=0o700, exist_ok=True)
                    descriptor = _open_folder(partial, held)
                    if not is_taken:
                        fcntl.flock(descriptor, fcntl.LOCK_EX)
                        break
                with following_writes(partial, "*", report):
                    fcntl.flock(descriptor, fcntl.LOCK_EX)
                held.close()
            try:
                yield
            finally:
                with contextlib.suppress(OSError):  # it was published
                    if os.path.samestat(os.fstat(descriptor), partial.stat()):
                        shutil.rmtree(partial)

    def publish(
        self, key: str, manifest: Manifest, files: Mapping[str, str], write: Callable[[int, int], None]
    ) -> Entry:
        """Reserve room, have `write` fill each rank's file, and open the entry. Call it inside `building`.

        The manifest is saved last, so `write` may add a little to it.
        """
        with self._explained():
            return self._publish(key, manifest, files, write)

    def _publish(
        self, key: str, manifest: Manifest, files: Mapping[str, str], write: Callable[[int, int], None]
    ) -> Entry:
        final, partial = self.path / key, self.path / f"{key}.partial"
        small = {name: text.encode() for name, text in files.items()}
        needed = sum(map(len, small.values())) + sum(shard.size for shard in manifest.shards)
        needed += manifest.ByteSize() + _SPARE_BYTES
        try:
            with self.locked():
                if final.exists():  # damaged, or it would have been opened
                    shutil.rmtree(final)
                self._make_room(needed)
                for name, content in small.items():
                    with _create(partial / name) as file:
                        file.write(content)
                for shard in manifest.shards:
                    with _create(partial / shard.file) as file:
                        os.posix_fallocate(file.fileno(), 0, shard.size)
            for rank, shard in enumerate(manifest.shards):
                with (partial / shard.file).open("r+b") as file:
                    write(file.fileno(), rank)
                    os.fsync(file.fileno())  # free on tmpfs; on a disk, a power cut must not publish zeros
            with _create(partial / MANIFEST_FILE) as file:
                file.write(seal(manifest))
        except OSError as error:
            if error.errno == errno.ENOSPC:
                raise self._full(needed) from None
            raise
        with self.locked():  # so that it is not evicted before it is open
            return Entry(partial.rename(final))

    def describe(self) -> list[dict[str, Any]]:
        """The entries, the most recently used first."""
        found = []
        for folder in reversed(self._entries()):
            with contextlib.suppress(FileNotFoundError):  # evicted meanwhile
                with contextlib.ExitStack() as locks:
                    row = {"key": folder.name, "bytes": _size(folder), "in_use": not _claim(folder, locks)}
                row |= {"last_used": folder.stat().st_mtime, "model": "(damaged, or of another version)"}
                with contextlib.suppress(NotFoundError), Entry(folder) as entry:
                    manifest = entry.manifest
                    row |= {"model": manifest.source, "ranks": len(manifest.shards)}
                    row["quantization"] = json.loads(manifest.quantization)["quant_method"]
                found.append(row)
        return found

    def used_bytes(self) -> int:
        total = 0
        for folder in self._folders():
            with contextlib.suppress(FileNotFoundError):  # evicted or published meanwhile
                total += _size(folder)
        return total

    def prune(self, key: str | None = None) -> list[int]:
        """Removes the unused entries, or only the one of that key, and gives their sizes."""
        with self.locked(), self._explained(), contextlib.ExitStack() as locks:
            return [
                _evict(folder) for folder in self._entries() if key in (None, folder.name) and _claim(folder, locks)
            ]

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        """Names the store in the system's errors, except in those that come from reading a checkpoint."""
        try:
            yield
        except OSError as error:
            file = Path(str(error.filename or self.path))
            is_elsewhere = file.is_absolute() and self.path not in file.parents and not self.path.is_relative_to(file)
            if is_elsewhere or error.errno in (errno.EPIPE, errno.ENOMEM, errno.EMFILE):
                raise
            cause = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror or error
            raise QuantmeshError(
                f"the store {self.path} cannot be used: {cause}; choose a folder that you can write to with --store"
            ) from None

    def _folders(self) -> list[Path]:
        with self._explained():
            return [path for path in self.path.iterdir() if _OURS.fullmatch(path.name)]

    def _entries(self) -> list[Path]:
        """Lists the entries, the least recently used first."""
        times = {}
        for folder in self._folders():
            with contextlib.suppress(FileNotFoundError):
                times[folder] = folder.stat().st_mtime_ns
        return sorted((folder for folder in times if not folder.suffix), key=times.__getitem__)

    def _free(self) -> int:
        free = shutil.disk_usage(self.path).free
        if self.is_in_memory:
            free = min(free, memory.measure().available)
        return min(free, self._max_bytes - self.used_bytes()) if self._max_bytes else free

    def _make_room(self, needed: int) -> None:
        """Evict unused entries, least recently used first, unless even all of them would be too few."""
        lacking = needed - self._free()
        with contextlib.ExitStack() as locks:
            victims = []
            for folder in self._entries():
                if lacking > 0 and _claim(folder, locks):
                    victims.append(folder)
                    lacking -= _size(folder)
            if lacking > 0:
                raise self._full(needed)
            for folder in victims:
                _evict(folder)

    def _full(self, needed: int) -> StoreFullError:
        way_out = "raise --store-max-bytes, " if self._max_bytes else ""
        return StoreFullError(
            f"the store {self.path} is too small: the model needs {needed:,} bytes, and {max(0, self._free()):,} are "
            f"free; {way_out}choose another folder with --store, or give a container more with --shm-size"
        )


def _create(path: Path) -> IO[bytes]:
    return os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb")


def _open_folder(path: Path, held: contextlib.ExitStack) -> int:
    descriptor = os.open(path, os.O_RDONLY)
    held.callback(os.close, descriptor)
    return descriptor


def _is_abandoned(folder: Path) -> bool:
    with contextlib.suppress(BlockingIOError, FileNotFoundError), contextlib.ExitStack() as held:
        fcntl.flock(_open_folder(folder, held), fcntl.LOCK_EX | fcntl.LOCK_NB)
        return folder.exists()  # its builder may just have removed it
    return False


def _size(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.iterdir())


def _claim(folder: Path, locks: contextlib.ExitStack) -> bool:
    """Whether nobody is using an entry. If so, nobody can begin to until `locks` closes."""
    try:
        fcntl.flock(locks.enter_context((folder / MANIFEST_FILE).open("rb")), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except FileNotFoundError:
        pass  # damaged
    return True


def _evict(folder: Path) -> int:
    size = _size(folder)
    shutil.rmtree(folder.rename(folder.with_suffix(".evicted")))
    return size
