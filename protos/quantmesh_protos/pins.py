"""Marks the store entries of deployed models, also while no worker has them open.

A pin is a shared flock on an empty file in the entry. `store prune` leaves a pinned entry, but a full store may still
evict it, since a sleeping model gives way to one that is asked for. The file is empty so that a pin on an evicted entry
holds no memory.
"""

import contextlib
import fcntl
import os
from collections.abc import Collection
from pathlib import Path

PIN_FILE = ".pin"


class Pins:
    """The pins of one process. They end with it."""

    def __init__(self) -> None:
        # This maps an entry's folder to its open pin file.
        self._descriptors: dict[str, int] = {}

    def keep_only(self, folders: Collection[str]) -> None:
        """Pins exactly these entries, as far as they exist."""
        for folder, descriptor in list(self._descriptors.items()):
            # A file without a link was evicted, and its entry may have been built again since.
            if folder not in folders or not os.fstat(descriptor).st_nlink:
                os.close(self._descriptors.pop(folder))
        for folder in folders:
            # This fails if the entry is gone or the store is read-only. It also fails while `is_pinned` is testing the
            # lock, and then the next call takes it.
            with contextlib.suppress(OSError):
                if folder not in self._descriptors:
                    self._descriptors[folder] = os.open(Path(folder, PIN_FILE), os.O_RDONLY | os.O_CREAT, 0o600)
                fcntl.flock(self._descriptors[folder], fcntl.LOCK_SH | fcntl.LOCK_NB)


def is_pinned(folder: Path) -> bool:
    try:
        with (folder / PIN_FILE).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False
