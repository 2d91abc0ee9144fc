"""Makes, recognizes, locks and removes the store's folders.

The store may share its place with a user's files, so a name proves nothing. Each folder that the store makes holds a
mark, and no folder is removed without that mark or a manifest that the store has sealed.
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
_MARK = ".quantmesh-store"
_MAX_MANIFEST_BYTES = 1 << 28


def make(folder: Path) -> None:
    """Makes a marked folder. It takes over an empty one, which is what a crash between these two steps leaves."""
    folder.mkdir(mode=0o700, exist_ok=True)
    try:
        create(folder / _MARK).close()
    except OSError:
        folder.rmdir()
        raise


def is_ours(folder: Path) -> bool:
    if not _NAME.fullmatch(folder.name) or folder.is_symlink():
        return False
    manifest = folder / MANIFEST_FILE
    with contextlib.suppress(OSError, ValueError):
        if (folder / _MARK).is_file():
            return True
        if manifest.is_file() and manifest.stat().st_size < _MAX_MANIFEST_BYTES:
            return unseal(manifest.read_bytes()).layout_version > 0
    return False


def empty(folder: Path) -> None:
    """Removes all but the mark, and the manifest last. So whatever a crash leaves is still known to be the store's."""
    for path in sorted(folder.iterdir(), key=lambda path: path.name == MANIFEST_FILE):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        elif path.name != _MARK:
            path.unlink()


def remove(folder: Path) -> None:
    """Call it under the store's lock, or another load could take over the folder when its mark has gone."""
    empty(folder)
    (folder / _MARK).unlink(missing_ok=True)
    folder.rmdir()


def evict(folder: Path) -> int:
    """Removes an entry that has been claimed, and gives its size."""
    freed = size(folder)
    remove(folder.rename(folder.with_suffix(".evicted")))
    return freed


def size(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.iterdir())


def create(path: Path) -> IO[bytes]:
    """Creates a file that only its owner can read."""
    return os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb")


def open_folder(path: Path, held: contextlib.ExitStack) -> int:
    descriptor = os.open(path, os.O_RDONLY)
    held.callback(os.close, descriptor)
    return descriptor


def is_abandoned(folder: Path) -> bool:
    with contextlib.suppress(BlockingIOError, FileNotFoundError), contextlib.ExitStack() as held:
        fcntl.flock(open_folder(folder, held), fcntl.LOCK_EX | fcntl.LOCK_NB)
        return folder.exists()  # Its builder may just have removed it.
    return False


def claim(folder: Path, locks: contextlib.ExitStack) -> bool:
    """Whether nobody is using an entry. If so, nobody can begin to until `locks` closes."""
    try:
        fcntl.flock(locks.enter_context((folder / MANIFEST_FILE).open("rb")), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except FileNotFoundError:
        pass  # The entry is damaged.
    return True
