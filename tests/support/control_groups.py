"""Real limits on memory and on a disk, for the processes of a test or a benchmark. They need root and cgroups v1."""

import contextlib
import os
import secrets
from pathlib import Path

from tests.support.server import wait_until

_MOUNT = Path("/sys/fs/cgroup")


def has_control_groups():
    return all(os.access(_MOUNT / controller / "cgroup.procs", os.W_OK) for controller in ("memory", "blkio"))


@contextlib.contextmanager
def _child_group(controller, settings):
    """Makes a group within this process's own, and gives the command that runs another in it."""
    lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    parent = next(path for _, controllers, path in lines if controllers == controller)
    folder = _MOUNT / controller / parent.lstrip("/") / f"quantmesh-{secrets.token_hex(4)}"
    folder.mkdir()
    try:
        for name, value in settings.items():
            (folder / f"{controller}.{name}").write_text(str(value))
        yield ["sh", "-c", 'echo $$ > "$0" && exec "$@"', str(folder / "cgroup.procs")]
    finally:
        wait_until(lambda: not (folder / "cgroup.procs").read_text())
        folder.rmdir()


def limited_memory(limit_bytes):
    return _child_group("memory", {"limit_in_bytes": limit_bytes})


def throttled_reads(folder, bytes_per_second):
    """Slows the reads from the disk that holds a folder."""
    device = os.stat(folder).st_dev
    return _child_group(
        "blkio", {"throttle.read_bps_device": f"{os.major(device)}:{os.minor(device)} {bytes_per_second}"}
    )


def forget_cached(path):
    """Has the system drop a file from its cache, so that it is read from the disk, and charged to whoever reads it."""
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
