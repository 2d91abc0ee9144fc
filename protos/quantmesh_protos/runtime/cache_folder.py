"""The folder in which quantmesh keeps the files that should outlive a reboot."""

import os
from pathlib import Path


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "quantmesh")
