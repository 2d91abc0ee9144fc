"""How much memory this process's machine has left, within the limits of its control groups."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

_MOUNT = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_KERNEL_COUNTS = Path("/proc/vmstat")
_SHORT_SHARE = 0.1


@dataclass(frozen=True)
class Memory:
    """The total and the available memory, in bytes. Shared memory is not available; file cache is."""

    total: int
    available: int

    @property
    def is_short(self) -> bool:
        """Whether so little is left that caches and idle models should give theirs up."""
        return self.available < _SHORT_SHARE * self.total


@dataclass(frozen=True)
class _CgroupNames:
    """What one version of cgroups calls its files and counters."""

    limit: str
    usage: str
    file_cache: tuple[str, str]
    events: str


_V1 = _CgroupNames(
    "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file"), "memory.oom_control"
)
_V2 = _CgroupNames("memory.max", "memory.current", ("active_file", "inactive_file"), "memory.events")


def measure() -> Memory:
    """Measures the machine's memory, or that of the tightest control group."""
    machine = psutil.virtual_memory()
    groups = list(_limited_groups())
    total = min([machine.total, *(group.total for group in groups)])
    available = min([machine.available, *(group.available for group in groups)])
    return Memory(total, max(0, available))


def binding_limit() -> int | None:
    """Gives the limit of the control group that leaves the least memory, if that is less than the machine has left."""
    tightest = min(_limited_groups(), key=lambda group: group.available, default=None)
    return tightest.total if tightest and tightest.available < psutil.virtual_memory().available else None


def is_tmpfs(path: Path) -> bool:
    """Tells whether the files in a folder take memory."""
    resolved = path.resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if resolved.is_relative_to(mount.mountpoint)]
    # The deepest mount point counts. Of several mounts at one point, the last hides the others.
    innermost = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return innermost is not None and innermost.fstype == "tmpfs"


def paged_in_bytes() -> int:
    """Gives a number that changes while this process reads from a disk, or maps pages that are new to it."""
    process = psutil.Process()
    with contextlib.suppress(AttributeError, psutil.Error):
        # Some kernels do not count I/O.
        return int(process.io_counters().read_bytes + process.memory_info().shared)
    return int(process.memory_info().shared)


def oom_kills() -> int:
    """Counts the processes that the kernel has killed for lack of memory, in this control group or on this machine."""
    files = [folder / names.events for folder, names in _groups()]
    return _counters(files[0] if files else _KERNEL_COUNTS).get("oom_kill", 0)


def _limited_groups() -> Iterator[Memory]:
    for folder, names in _groups():
        limit = (folder / names.limit).read_text().strip()
        if limit == "max":
            continue
        counters = _counters(folder / "memory.stat")
        file_cache = sum(counters.get(name, 0) for name in names.file_cache)
        used = int((folder / names.usage).read_text()) - file_cache
        yield Memory(int(limit), int(limit) - used)


def _groups() -> Iterator[tuple[Path, _CgroupNames]]:
    """Yields the folder of this process's memory control group, and then those of its ancestors.

    In a container, the group's path may not exist, because the container's group is mounted as the root.
    """
    for line in _read_lines(_MEMBERSHIP):
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        innermost = Path(path.lstrip("/"))
        names = _V1 if controllers else _V2
        for group in (innermost, *innermost.parents):
            folder = _MOUNT / controllers / group
            if (folder / names.limit).exists():
                yield folder, names


def _counters(file: Path) -> dict[str, int]:
    return {name: int(count) for name, count in map(str.split, _read_lines(file))}


def _read_lines(file: Path) -> list[str]:
    return file.read_text().splitlines() if file.exists() else []
