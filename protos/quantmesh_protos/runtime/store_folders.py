"""Where the store lies unless the user names a folder: in memory, and on a disk for what does not fit there."""

import os
import tempfile
from pathlib import Path

from quantmesh_protos.runtime.cache_folder import cache_folder


def default_store() -> Path:
    shared_memory = "/dev/shm" if os.path.isdir("/dev/shm") else tempfile.gettempdir()
    return Path(shared_memory, f"quantmesh-{os.getuid()}")


def overflow_store() -> Path:
    return cache_folder().absolute() / "overflow"


def prefix_store(entry: Path) -> Path:
    """Gives the store that keeps the prefixes of an entry's model. Prompts do not follow weights onto a disk."""
    return default_store() if entry.parent == overflow_store() else entry.parent
