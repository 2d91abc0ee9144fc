"""Makes, recognizes, locks and removes the store's folders.

The store may share its place with a user's files, so a name proves nothing. Each folder that the store makes holds a
marker file, and no folder is removed unless it has that or a manifest with a valid checksum.
"""

import contextlib
import fcntl
import os
import re
import shutil
from pathlib import Path
from typing import IO

from quantmesh_protos.entry import MANIFEST_FILE, unseal

KEY_LENGTH = 32
_NAME = re.compile(rf"[0-9a-f]{{{KEY_LENGTH}}}(\.partial|\.evicted)?")
_MARKER_FILE = ".quantmesh-store"
_MAX_MANIFEST_BYTES = 1 << 28


def make(folder: Path) -> None:
    """Makes a folder with a marker. It takes over an empty one, which a crash between these two steps leaves."""
    folder.mkdir(mode=0o700, exist_ok=True)
    try:
        create_private_file(folder / _MARKER_FILE).close()
    except OSError:
        folder.rmdir()
        raise


def belongs_to_store(folder: Path) -> bool:
    if not _NAME.fullmatch(folder.name) or folder.is_symlink():
        return False
    manifest = folder / MANIFEST_FILE
    with contextlib.suppress(OSError, ValueError):
        if (folder / _MARKER_FILE).is_file():
            return True
        if manifest.is_file() and manifest.stat().st_size < _MAX_MANIFEST_BYTES:
            return unseal(manifest.read_bytes()).layout_version > 0
    return False


def clear(folder: Path) -> None:
    """Removes all but the marker, the manifest last. So whatever a crash leaves is still known to be the store's."""
    for path in sorted(folder.iterdir(), key=lambda path: path.name == MANIFEST_FILE):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        elif path.name != _MARKER_FILE:
            path.unlink()


def remove(folder: Path) -> None:
    """Removes a folder. Hold the store's lock, or another load could take the folder once its marker has gone."""
    clear(folder)
    (folder / _MARKER_FILE).unlink(missing_ok=True)
    folder.rmdir()


def evict(folder: Path) -> int:
    """Removes an entry that `lock_if_unused` has locked, and returns its size."""
    freed = size(folder)
    remove(folder.rename(folder.with_suffix(".evicted")))
    return freed


def size(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.iterdir())


def create_private_file(path: Path) -> IO[bytes]:
    """Creates a file that only its owner can read."""
    return os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb")


def open_folder(path: Path, held: contextlib.ExitStack) -> int:
    descriptor = os.open(path, os.O_RDONLY)
    held.callback(os.close, descriptor)
    return descriptor


def is_abandoned(folder: Path) -> bool:
    """Says whether a partial or evicted folder was left by a crash, which shows in nobody holding its lock."""
    with contextlib.suppress(BlockingIOError, FileNotFoundError), contextlib.ExitStack() as held:
        fcntl.flock(open_folder(folder, held), fcntl.LOCK_EX | fcntl.LOCK_NB)
        # Its builder may just have removed it.
        return folder.exists()
    return False


def lock_if_unused(folder: Path, locks: contextlib.ExitStack) -> bool:
    """Says whether nobody is using an entry. If so, nobody can open it until `locks` closes."""
    try:
        fcntl.flock(locks.enter_context((folder / MANIFEST_FILE).open("rb")), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except FileNotFoundError:
        # The entry is damaged, so nobody can be using it.
        pass
    return True
