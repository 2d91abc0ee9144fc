"""The shard store, as the loader writes it. `quantmesh_protos.entry` is the readers' side.

One process at a time holds the store's lock and changes it. An entry is built in KEY.partial and published by rename,
so a partial folder that the lock's holder finds was left by a crash.
"""

import contextlib
import errno
import fcntl
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from quantmesh_protos.entry import MANIFEST_FILE, Entry
from quantmesh_protos.errors import NotFoundError, QuantmeshError
from quantmesh_protos.v1.model_pb2 import Manifest

KEY_LENGTH = 32
_OURS = re.compile(rf"[0-9a-f]{{{KEY_LENGTH}}}(\.partial)?")  # nothing else in the folder is ever touched
_SPARE_BYTES = 1 << 16


class Store:
    def __init__(self, path: str | None) -> None:
        shared_memory = Path("/dev/shm" if os.path.isdir("/dev/shm") else tempfile.gettempdir())
        self.path = Path(path).expanduser().absolute() if path else shared_memory / f"quantmesh-{os.getuid()}"
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not path and self.path.lstat().st_uid != os.getuid():
            raise QuantmeshError(f"the store {self.path} belongs to another user; choose one with --store")

    def open(self, key: str) -> Entry | None:
        try:
            entry = Entry(self.path / key)
        except NotFoundError:
            return None
        os.utime(entry.path)  # the time of its last use
        return entry

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            for folder in self._folders():
                if folder.suffix:
                    shutil.rmtree(folder)
            yield
        finally:
            os.close(descriptor)

    def publish(self, key: str, manifest: Manifest, write: Callable[[int, Manifest.Shard], None]) -> Entry:
        """Reserve room, have `write` fill each shard's file, and open the entry. Call it inside `locked`."""
        final, partial = self.path / key, self.path / f"{key}.partial"
        if final.exists():  # damaged, or it would have been opened
            shutil.rmtree(final)
        index = manifest.SerializeToString()
        needed = len(index) + sum(shard.size for shard in manifest.shards) + _SPARE_BYTES
        self._make_room(needed)
        partial.mkdir(mode=0o700)
        try:
            (partial / MANIFEST_FILE).write_bytes(index)
            for shard in manifest.shards:
                with (partial / shard.file).open("wb") as file:
                    os.posix_fallocate(file.fileno(), 0, shard.size)
                    write(file.fileno(), shard)
                    os.fsync(file.fileno())  # free on tmpfs; on a disk, a power cut must not publish zeros
            partial.rename(final)
        except BaseException as error:
            shutil.rmtree(partial)
            if isinstance(error, OSError) and error.errno == errno.ENOSPC:
                raise self._full(needed) from None
            raise
        return Entry(final)

    def _folders(self) -> list[Path]:
        return [path for path in self.path.iterdir() if _OURS.fullmatch(path.name)]

    def _make_room(self, needed: int) -> None:
        """Evict unused entries, least recently used first, unless even all of them would be too few."""
        lacking = needed - shutil.disk_usage(self.path).free
        with contextlib.ExitStack() as locks:
            victims = []
            for folder in sorted(self._folders(), key=lambda folder: folder.stat().st_mtime_ns):
                if lacking <= 0:
                    break
                with contextlib.suppress(BlockingIOError, FileNotFoundError):
                    fcntl.flock(locks.enter_context((folder / MANIFEST_FILE).open("rb")), fcntl.LOCK_EX | fcntl.LOCK_NB)
                    victims.append(folder)
                    lacking -= sum(file.stat().st_size for file in folder.iterdir())
            if lacking > 0:
                raise self._full(needed)
            for folder in victims:
                shutil.rmtree(folder.rename(folder.with_suffix(".partial")))

    def _full(self, needed: int) -> QuantmeshError:
        return QuantmeshError(
            f"the store {self.path} is too small: the model needs {needed:,} bytes, and "
            f"{shutil.disk_usage(self.path).free:,} are free; choose another folder with --store, "
            "or give a container more with --shm-size"
        )
