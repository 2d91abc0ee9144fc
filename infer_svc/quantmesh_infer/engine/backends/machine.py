"""What this process may use of its machine, container limits included."""

import math
import os
from collections.abc import Collection
from pathlib import Path

from quantmesh_kernels import cpu
from quantmesh_protos.errors import InvalidArgumentError, QuantmeshError
from quantmesh_protos.runtime import memory

_CGROUP = Path("/sys/fs/cgroup")
_TOPOLOGY = Path("/sys/devices/system/cpu")
# From this many physical cores on, hyperthreads are left unused.
_MANY_CORES = 8


def usable_cores() -> int:
    cores = count_cores(os.sched_getaffinity(0))
    # Version 2 of cgroups has the quota and its period in one file, and version 1 has them in two.
    limit = _cgroup_limits("cpu.max") or _cgroup_limits("cpu/cpu.cfs_quota_us") + _cgroup_limits(
        "cpu/cpu.cfs_period_us"
    )
    if len(limit) != 2:
        return cores
    quota, period = limit
    return min(cores, math.ceil(quota / period))


def count_cores(processors: Collection[int], topology: Path = _TOPOLOGY) -> int:
    """Counts hyperthreads as one core, unless the cores are few: siblings add little arithmetic, and much waiting."""
    files = [topology / f"cpu{index}/topology/thread_siblings_list" for index in processors]
    cores = len({file.read_text() if file.exists() else file for file in files})
    return cores if cores >= _MANY_CORES else len(processors)


def available_memory() -> int:
    return memory.measure().available


def instruction_set() -> str:
    """Names the best instruction set of this processor, or the one that QUANTMESH_ISA asks for."""
    try:
        usable = cpu.instruction_sets()
    except RuntimeError as error:
        # The kernels were compiled for another processor, and the error says what to do.
        raise QuantmeshError(str(error)) from None
    wanted = os.environ.get("QUANTMESH_ISA") or usable[0]
    if wanted not in usable:
        raise InvalidArgumentError(
            f"QUANTMESH_ISA: this installation cannot run {wanted!r}; it has {', '.join(usable)}. "
            "In a checkout, `make install KERNELS=all` compiles every set"
        )
    return wanted


def _cgroup_limits(name: str) -> list[int]:
    """Reads the numbers in a cgroup's file. There are none if the file is absent or sets no limit."""
    try:
        numbers = [int(word) for word in (_CGROUP / name).read_text().split()]
    except (OSError, ValueError):
        return []
    return numbers if all(number > 0 for number in numbers) else []
