"""The kinds of field that GGUF's blocks are made of. Blocks are bytes `[row, block, byte]`."""

from typing import Any

import numpy as np

from quantmesh_kernels.weight import Array, Grouped


def flat(values: Array) -> Array:
    return values.reshape(len(values), -1)


def words(data: Array, dtype: Any) -> Array:
    return np.asarray(np.ascontiguousarray(data).view(dtype))


def half(blocks: Array, at: int, size: int) -> Grouped:
    """A float16 in each block, for `size` weights."""
    return Grouped(flat(words(blocks[..., at : at + 2], np.float16)), size)


def spread(data: Array, width: int, run: int) -> Array:
    """Fields of `width` bits. Each `run` bytes give their lowest fields first, then the next lowest, and so on."""
    runs = data.reshape(*data.shape[:2], -1, 1, run)
    shifts = np.arange(0, 8, width, dtype=np.uint8)[:, None]
    return flat(runs >> shifts & np.uint8((1 << width) - 1))


def split(values: Array, width: int, count: int) -> Array:
    """The lowest `count` fields of each integer, lowest first."""
    return flat(values[..., None] >> np.arange(0, width * count, width, dtype=values.dtype) & ((1 << width) - 1))
