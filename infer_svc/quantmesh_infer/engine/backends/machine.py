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
_MANY_CORES = 8


def usable_cores() -> int:
    cores = count_cores(os.sched_getaffinity(0))
    quota = _numbers("cpu.max") or _numbers("cpu/cpu.cfs_quota_us") + _numbers("cpu/cpu.cfs_period_us")
    return min(cores, math.ceil(quota[0] / quota[1])) if len(quota) == 2 else cores


def count_cores(processors: Collection[int], topology: Path = _TOPOLOGY) -> int:
    """Counts hyperthreads as one core, unless the cores are few: siblings add little arithmetic, and much waiting."""
    files = [topology / f"cpu{index}/topology/thread_siblings_list" for index in processors]
    cores = len({file.read_text() if file.exists() else file for file in files})
    return cores if cores >= _MANY_CORES else len(processors)


def available_memory() -> int:
    return memory.measure().available


def instruction_set() -> str:
    try:
        usable = cpu.instruction_sets()
    except RuntimeError as error:  # it was compiled for another processor, and says what to do
        raise QuantmeshError(str(error)) from None
    wanted = os.environ.get("QUANTMESH_ISA") or usable[0]
    if wanted not in usable:
        raise InvalidArgumentError(
            f"QUANTMESH_ISA: this installation cannot run {wanted!r}; it has {', '.join(usable)}. "
            "In a checkout, `make install KERNELS=all` compiles every set"
        )
    return wanted


def _numbers(name: str) -> list[int]:
    """Empty when the file is absent or sets no limit."""
    try:
        numbers = [int(word) for word in (_CGROUP / name).read_text().split()]
    except (OSError, ValueError):
        return []
    return numbers if all(number > 0 for number in numbers) else []
