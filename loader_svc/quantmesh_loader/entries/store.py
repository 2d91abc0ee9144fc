"""The shard store, as the loader writes it. `quantmesh_protos.entry` is the readers' side.

The store is a folder, by default on tmpfs, and it is a cache: deleting it loses nothing, and an entry of another layout
version is rebuilt. A file's identity in a key is its path, inode, size and times, so a file that is replaced in place
gets a new entry. When space runs out, the prefix cache gives way. Then unused entries are evicted, the least recently
used first and pinned ones last.

Unless the user has named or bounded it, the store has an overflow: a second store, on a disk, for entries that find no
room in the first.

An entry is built in KEY.partial, under that folder's own lock, and published by rename. So a partial folder that nobody
has locked was left by a crash. The store's lock is held only to reserve room, publish and evict, so loads of different
entries run side by side. Whatever else lies in the store's folder is never touched.
"""

import contextlib
import errno
import fcntl
import functools
import json
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from quantmesh_loader.entries import folders, overflow, room
from quantmesh_loader.progress import Report, following_writes, ignore_progress
from quantmesh_protos.entry import MANIFEST_FILE, Entry, has_ngram_table, seal, stored_shards
from quantmesh_protos.errors import NotFoundError, QuantmeshError
from quantmesh_protos.pins import is_pinned
from quantmesh_protos.runtime import memory
from quantmesh_protos.runtime.prefix_files import PrefixFolder, find_folders
from quantmesh_protos.runtime.store_folders import default_store, overflow_store
from quantmesh_protos.v1.model_pb2 import Manifest, ModelSpec

KEY_LENGTH = folders.KEY_LENGTH

# The manifest may grow by this much while the weights are written.
_SPARE_BYTES = 1 << 16


class Store:
    """If its user `can_make_room`, the overflow takes only an entry for which that would not help."""

    def __init__(self, path: str | None, max_bytes: int | None = None, can_make_room: bool = False) -> None:
        self._max_bytes = max_bytes
        self._can_make_room = can_make_room
        self._has_overflow = not path
        self.path = Path(os.path.expanduser(path)).absolute() if path else default_store()
        with self._explain_errors():
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not path and self.path.lstat().st_uid != os.getuid():
            raise QuantmeshError(f"the store {self.path} belongs to another user; choose one with --store")

    @property
    def parts(self) -> list["Store"]:
        """Itself, and its overflow if that has ever been used."""
        is_used = self._has_overflow and os.path.isdir(overflow_store())
        return [self, Store(str(overflow_store()))] if is_used else [self]

    def open(self, key: str) -> Entry | None:
        """Opens an entry and counts that as a use. Returns None if it is missing or damaged."""
        for part in self.parts:
            with contextlib.suppress(NotFoundError):
                entry = Entry(part.path / key)
                entry.note_use()
                return entry
        return None

    def residence(self, size: int, spec: ModelSpec) -> overflow.Residence:
        """Tells where an entry of that size would lie, if no other model were in the way."""
        is_in_memory = self.is_in_memory and not self._must_overflow(size, spec)
        return overflow.Residence.MEMORY if is_in_memory else overflow.residence_on_disk(size, spec)

    @functools.cached_property
    def is_in_memory(self) -> bool:
        return memory.is_tmpfs(self.path)

    @contextlib.contextmanager
    def locked(self, report: Report = ignore_progress) -> Iterator[None]:
        """Holds the store's lock. While another load has it, that load's progress is reported as this one's."""
        with contextlib.ExitStack() as held:
            with self._explain_errors():
                descriptor = folders.open_folder(self.path, held)
                with following_writes(self.path, "*.partial/*", report):
                    fcntl.flock(descriptor, fcntl.LOCK_EX)
                for folder in self._folders():
                    if folder.suffix and folders.is_abandoned(folder):
                        folders.remove(folder)
            yield

    @contextlib.contextmanager
    def building(self, key: str, report: Report) -> Iterator[None]:
        """Holds the right to build one entry. While another load has it, that load's progress counts as this one's."""
        partial = self.path / f"{key}.partial"
        with contextlib.ExitStack() as held:
            descriptor = self._lock_new_partial(partial, report, held)
            try:
                yield
            finally:
                # The folder is gone if it was published, and another load may have made a new one of that name.
                with contextlib.suppress(OSError, QuantmeshError):
                    if os.path.samestat(os.fstat(descriptor), partial.stat()):
                        folders.clear(partial)
                        with self.locked():
                            folders.remove(partial)

    def publish(
        self,
        key: str,
        manifest: Manifest,
        files: Mapping[str, str],
        write: Callable[[int, int], None],
        report: Report = ignore_progress,
    ) -> Entry:
        """Reserves room, has `write` fill each rank's file, and opens the entry. Call it inside `building`.

        `write` is given a file descriptor and a rank. The manifest is saved last, so `write` may add a little to it.
        """
        if not self._must_overflow(sum(shard.size for shard in stored_shards(manifest).values()), manifest.spec):
            try:
                return self._publish_here(key, manifest, files, write)
            except room.NoRoomError:
                if self._can_make_room or not self._may_overflow:
                    raise
        on_disk = Store(str(overflow_store()))
        with on_disk.building(key, report):
            return on_disk._publish_here(key, manifest, files, write)

    @property
    def _may_overflow(self) -> bool:
        return self._has_overflow and not self._max_bytes

    def _must_overflow(self, size: int, spec: ModelSpec) -> bool:
        if not self._may_overflow:
            return False
        # A table of n-grams is most of its model, and a token needs only a few of its rows.
        return has_ngram_table(spec) or not overflow.could_fit(self.path, size, self._used_with_prefixes())

    def _used_with_prefixes(self) -> int:
        return self.used_bytes() + PrefixFolder(self.path).used_bytes()

    def _publish_here(
        self, key: str, manifest: Manifest, files: Mapping[str, str], write: Callable[[int, int], None]
    ) -> Entry:
        final = self.path / key
        partial = self.path / f"{key}.partial"
        small_files = {name: text.encode() for name, text in files.items()}
        sizes = {name: len(content) for name, content in small_files.items()}
        sizes |= {shard.file: shard.size for shard in stored_shards(manifest).values()}
        sizes[MANIFEST_FILE] = manifest.ByteSize() + _SPARE_BYTES
        needed = sum(sizes.values())
        with self._explain_errors(needed):
            with self.locked():
                if folders.belongs_to_store(final):
                    # That entry is damaged, or it would have been opened.
                    folders.remove(final)
                elif os.path.lexists(final):
                    raise _name_taken_error(final)
                self._make_room(needed)
                self._reserve(partial, sizes)
            for name, content in small_files.items():
                _fill_reserved(partial / name, content)
            for rank, shard in stored_shards(manifest).items():
                with (partial / shard.file).open("r+b") as file:
                    write(file.fileno(), rank)
                    # This is free on tmpfs. On a disk, a power cut must not publish zeros.
                    os.fsync(file.fileno())
            _fill_reserved(partial / MANIFEST_FILE, seal(manifest))
            # The lock keeps the entry from being evicted before it is open.
            with self.locked():
                return Entry(partial.rename(final))

    def describe(self) -> list[dict[str, Any]]:
        """Describes the entries, the most recently used first."""
        rows = []
        for folder in reversed(self._entries()):
            # An entry may be evicted at any moment.
            with contextlib.suppress(FileNotFoundError):
                rows.append(_describe_entry(folder))
        return rows

    def used_bytes(self) -> int:
        total = 0
        for folder in self._folders():
            # A folder may be evicted or published at any moment.
            with contextlib.suppress(FileNotFoundError):
                total += folders.size(folder)
        return total

    def prune(self, key: str | None = None) -> list[int]:
        """Removes the unused entries, and gives their sizes. With a key, it removes only that one, even if pinned."""
        with self.locked(), self._explain_errors(), contextlib.ExitStack() as locks:
            if key:
                wanted = [folder for folder in self._entries() if folder.name == key]
            else:
                wanted = [folder for folder in self._entries() if not is_pinned(folder)]
            return [folders.evict(folder) for folder in wanted if folders.lock_if_unused(folder, locks)]

    @contextlib.contextmanager
    def _explain_errors(self, needed: int = 0) -> Iterator[None]:
        """Names the store in the system's errors, except in those that come from reading a checkpoint."""
        try:
            yield
        except OSError as error:
            file = Path(str(error.filename or self.path))
            is_elsewhere = file.is_absolute() and self.path not in file.parents and not self.path.is_relative_to(file)
            if is_elsewhere or (error.errno == errno.ENOMEM and not error.filename):
                raise
            if limit := room.limit_behind(error, self.is_in_memory):
                raise room.NoRoomError(self.path, limit, needed) from None
            if error.errno in (errno.EPIPE, errno.EMFILE):
                raise
            cause = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror or error
            is_refused = error.errno in (errno.EACCES, errno.EPERM, errno.EROFS)
            wanted = "a folder that you can write to" if is_refused else "another folder"
            raise QuantmeshError(
                f"the store {self.path} cannot be used: {cause}; choose {wanted} with --store"
            ) from None

    def _folders(self) -> list[Path]:
        with self._explain_errors():
            return [path for path in self.path.iterdir() if folders.belongs_to_store(path)]

    def _entries(self) -> list[Path]:
        """Lists the entries, the least recently used first."""
        last_used = {}
        for folder in self._folders():
            if not folder.suffix:
                with contextlib.suppress(FileNotFoundError):
                    last_used[folder] = folder.stat().st_mtime_ns
        return sorted(last_used, key=lambda folder: last_used[folder])

    def _eviction_order(self) -> list[Path]:
        """Lists the entries, with the pinned ones, whose models are deployed but asleep, after the others."""
        return sorted(self._entries(), key=is_pinned)

    def _lock_new_partial(self, partial: Path, report: Report, held: contextlib.ExitStack) -> int:
        """Waits until no other load is building in `partial`, then makes and locks it. Returns its descriptor."""
        while True:
            with self.locked(report), self._explain_errors():
                is_taken = folders.belongs_to_store(partial)
                if not is_taken:
                    self._make_partial(partial)
                descriptor = folders.open_folder(partial, held)
                if not is_taken:
                    fcntl.flock(descriptor, fcntl.LOCK_EX)
                    return descriptor
            with following_writes(partial, "*", report), following_writes(overflow_store() / partial.name, "*", report):
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            held.close()

    def _make_partial(self, partial: Path) -> None:
        """Makes the folder that an entry is built in. On a disk, even that takes room."""
        if os.path.lexists(partial) and (partial.is_symlink() or not partial.is_dir() or any(partial.iterdir())):
            raise _name_taken_error(partial)
        self._evict_until_it_fits(functools.partial(folders.make, partial))

    def _tightest_limit(self, max_bytes: int | None) -> room.Limit:
        return room.tightest_limit(self.path, self.is_in_memory, max_bytes, self._used_with_prefixes())

    def _competing_prefix_folders(self) -> list[PrefixFolder]:
        """Lists the folders of the prefix cache that take the same memory or disk as the store."""
        device = self.path.stat().st_dev
        return [
            folder
            for folder in find_folders(self.path)
            if os.path.isdir(folder.path)
            and (folder.path.stat().st_dev == device or (folder.is_in_memory and self.is_in_memory))
        ]

    def _evict_prefixes(self, needed: int) -> None:
        for folder in self._competing_prefix_folders():
            max_bytes = self._max_bytes if folder.path.parent.samefile(self.path) else None
            while (missing_bytes := needed - (self._tightest_limit(max_bytes).free or 0)) > 0:
                if not folder.evict(missing_bytes):
                    break

    def _make_room(self, needed: int) -> None:
        """Evicts unused entries until there is room. If even all of them would free too little, it evicts none."""
        self._evict_prefixes(needed)
        limit = self._tightest_limit(self._max_bytes)
        missing_bytes = needed - (limit.free or 0)
        with contextlib.ExitStack() as locks:
            victims = []
            for folder in self._eviction_order():
                if missing_bytes > 0 and folders.lock_if_unused(folder, locks):
                    victims.append(folder)
                    missing_bytes -= folders.size(folder)
            if missing_bytes > 0:
                raise room.NoRoomError(self.path, limit, needed)
            for folder in victims:
                folders.evict(folder)

    def _reserve(self, partial: Path, sizes: Mapping[str, int]) -> None:
        """Allocates an entry's files. A quota does not show in the free space, so it may be met only here."""
        try:
            return _allocate(partial, sizes)
        except OSError as error:
            if not room.eviction_may_help(error):
                raise
        for prefix_folder in self._competing_prefix_folders():
            prefix_folder.evict()
        with contextlib.ExitStack() as locks:
            unused_bytes = sum(
                folders.size(folder) for folder in self._entries() if folders.lock_if_unused(folder, locks)
            )
        # Try to allocate the part that no eviction could free. If that fails, the unused entries are kept.
        _allocate(partial, {"probe": max(0, sum(sizes.values()) - unused_bytes)})
        folders.clear(partial)
        self._evict_until_it_fits(functools.partial(_allocate, partial, sizes))

    def _evict_until_it_fits(self, attempt: Callable[[], None]) -> None:
        while True:
            try:
                return attempt()
            except OSError as error:
                if not (room.eviction_may_help(error) and self._evict_one()):
                    raise

    def _evict_one(self) -> bool:
        if any(folder.evict() for folder in self._competing_prefix_folders()):
            return True
        with contextlib.ExitStack() as locks:
            for folder in self._eviction_order():
                if folders.lock_if_unused(folder, locks):
                    folders.evict(folder)
                    return True
        return False


def _describe_entry(folder: Path) -> dict[str, Any]:
    with contextlib.ExitStack() as locks:
        in_use = is_pinned(folder) or not folders.lock_if_unused(folder, locks)
    row = {
        "key": folder.name,
        "folder": str(folder.parent),
        "bytes": folders.size(folder),
        "in_use": in_use,
        "last_used": folder.stat().st_mtime,
        "model": "(damaged, or of another version)",
    }
    with contextlib.suppress(NotFoundError), Entry(folder) as entry:
        row["model"] = entry.manifest.source
        row["ranks"] = len(stored_shards(entry.manifest))
        row["quantization"] = json.loads(entry.manifest.quantization)["quant_method"]
    return row


def _allocate(folder: Path, sizes: Mapping[str, int]) -> None:
    """Creates files of those sizes, either all of them or none."""
    try:
        for name, size in sizes.items():
            with folders.create_private_file(folder / name) as file:
                if size:
                    os.posix_fallocate(file.fileno(), 0, size)
    except OSError as error:
        folders.clear(folder)
        error.filename = str(folder)
        raise


def _fill_reserved(path: Path, content: bytes) -> None:
    """Writes into the room that a file already has, and gives back the rest."""
    with path.open("r+b") as file:
        file.write(content)
        file.truncate()


def _name_taken_error(path: Path) -> QuantmeshError:
    return QuantmeshError(
        f"the store needs the name {path}, and did not make what is there; move it, or choose another --store"
    )
