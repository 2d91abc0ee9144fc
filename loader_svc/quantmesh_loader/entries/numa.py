"""Spreads an entry over a machine's memory nodes. Otherwise it would lie in one, and get that one's bandwidth."""

import ctypes
import os
import platform
from collections.abc import Collection
from pathlib import Path

_NODES = Path("/sys/devices/system/node")
_SYSCALLS = {"x86_64": (239, 238), "aarch64": (236, 237)}  # get_mempolicy and set_mempolicy, which libc lacks
_DEFAULT, _INTERLEAVE = 0, 3
_MASK_BITS = 1024


def nodes_of(processors: Collection[int], root: Path = _NODES) -> set[int]:
    places = (path for index in processors for path in root.glob(f"node*/cpu{index}"))
    return {int(path.parent.name.removeprefix("node")) for path in places}


def interleave(nodes: Collection[int]) -> None:
    """Has this thread take its pages from these nodes in turn, unless the user has set a policy. It is only a hint."""
    if platform.machine() not in _SYSCALLS:
        return
    (get_policy, set_policy), syscall, mode = _SYSCALLS[platform.machine()], ctypes.CDLL(None).syscall, ctypes.c_int()
    nothing = ctypes.c_long(0)
    if syscall(get_policy, ctypes.byref(mode), nothing, nothing, nothing, nothing) == 0 and mode.value == _DEFAULT:
        mask = sum(1 << node for node in nodes).to_bytes(_MASK_BITS // 8, "little")
        syscall(set_policy, _INTERLEAVE, mask, ctypes.c_long(_MASK_BITS))


def spread_pages() -> None:
    """Interleaves this thread's pages among the nodes that it may run on, if there are several."""
    if len(nodes := nodes_of(os.sched_getaffinity(0))) > 1:
        interleave(nodes)
