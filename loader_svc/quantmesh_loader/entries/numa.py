"""Spreads an entry over a machine's NUMA nodes. Otherwise it would lie in one, and get only that one's bandwidth."""

import ctypes
import os
import platform
from collections.abc import Collection
from pathlib import Path

_NODES = Path("/sys/devices/system/node")

# These are the numbers of get_mempolicy and set_mempolicy, which libc does not wrap.
_SYSCALLS = {"x86_64": (239, 238), "aarch64": (236, 237)}
_MPOL_DEFAULT = 0
_MPOL_INTERLEAVE = 3
_MASK_BITS = 1024


def nodes_of(processors: Collection[int], root: Path = _NODES) -> set[int]:
    cpu_links = (path for index in processors for path in root.glob(f"node*/cpu{index}"))
    return {int(path.parent.name.removeprefix("node")) for path in cpu_links}


def interleave(nodes: Collection[int]) -> None:
    """Has this thread take its pages from these nodes in turn, unless the user has set a policy. It is only a hint."""
    if platform.machine() not in _SYSCALLS:
        return
    get_mempolicy, set_mempolicy = _SYSCALLS[platform.machine()]
    syscall = ctypes.CDLL(None).syscall
    mode = ctypes.c_int()
    zero = ctypes.c_long(0)
    if syscall(get_mempolicy, ctypes.byref(mode), zero, zero, zero, zero) == 0 and mode.value == _MPOL_DEFAULT:
        mask = sum(1 << node for node in nodes).to_bytes(_MASK_BITS // 8, "little")
        syscall(set_mempolicy, _MPOL_INTERLEAVE, mask, ctypes.c_long(_MASK_BITS))


def spread_pages() -> None:
    """Interleaves this thread's pages among the nodes that it may run on, if there are several."""
    if len(nodes := nodes_of(os.sched_getaffinity(0))) > 1:
        interleave(nodes)
