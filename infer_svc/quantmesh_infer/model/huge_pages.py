"""Maps a file read-only, in huge pages where the system grants them: decoding then spends less time on page tables.

Python's `mmap` cannot choose an address, and a huge page needs an aligned one. Linux grants `MADV_COLLAPSE` from 6.1
on, unless `shmem_enabled` is `deny`.

A file on a disk is only mapped. Steps read its pages as they need them, so it may be larger than the memory.
"""

import ctypes
import mmap
import os
import sys
import weakref
from pathlib import Path

from quantmesh_protos.runtime import memory

_HUGE_PAGE = 2 << 20
_MAP_FIXED = 0x10
# Linux has these from 5.14 and from 6.1 on.
_MADV_POPULATE_READ = 22
_MADV_COLLAPSE = 25

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


def map_file(path: Path, size: int, huge_pages: bool = True) -> memoryview:
    """Maps the first `size` bytes of a file. The mapping lasts as long as any view of it."""
    # The file is mapped over the aligned part of a larger range of addresses.
    reserved = _map(0, size + _HUGE_PAGE, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)
    start = reserved + -reserved % _HUGE_PAGE
    data = (ctypes.c_char * size).from_address(start)
    # Nothing is unmapped at exit, since another thread may still be in a step.
    weakref.finalize(data, _libc.munmap, reserved, size + _HUGE_PAGE).atexit = False
    with path.open("rb") as file:
        _map(start, size, mmap.PROT_READ, mmap.MAP_SHARED | _MAP_FIXED, file.fileno())
    if sys.platform == "linux" and memory.is_tmpfs(path):
        # Both calls are hints, and a refusal costs only speed.
        if huge_pages:
            _libc.madvise(start, size - size % _HUGE_PAGE, _MADV_COLLAPSE)
        # This is cheaper than a fault for each page in the first step.
        _libc.madvise(start, size, _MADV_POPULATE_READ)
    return memoryview(data).toreadonly()


def _map(address: int, size: int, protection: int, flags: int, descriptor: int) -> int:
    start = int(_libc.mmap(address, size, protection, flags, descriptor, 0))
    if start == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return start
