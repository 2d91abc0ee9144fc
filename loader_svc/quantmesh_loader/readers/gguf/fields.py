"""The kinds of field that GGUF's blocks are made of. Blocks are bytes `[row, block, byte]`."""

from typing import Any

import numpy as np

from quantmesh_kernels.weight import Array, Grouped


def flat(values: Array) -> Array:
    return values.reshape(len(values), -1)


def view_as(data: Array, dtype: Any) -> Array:
    return np.asarray(np.ascontiguousarray(data).view(dtype))


def float16_field(blocks: Array, offset: int, group_size: int) -> Grouped:
    """Reads the float16 at a byte offset of each block, as a value that `group_size` weights share."""
    return Grouped(flat(view_as(blocks[..., offset : offset + 2], np.float16)), group_size)


def unpack_planes(data: Array, width: int, run: int) -> Array:
    """Unpacks fields of `width` bits. Each `run` bytes give all their lowest fields first, then the next, and so on."""
    runs = data.reshape(*data.shape[:2], -1, 1, run)
    shifts = np.arange(0, 8, width, dtype=np.uint8)[:, None]
    return flat(runs >> shifts & np.uint8((1 << width) - 1))


def unpack_fields(values: Array, width: int, count: int) -> Array:
    """Unpacks the lowest `count` fields of each integer, lowest first."""
    return flat(values[..., None] >> np.arange(0, width * count, width, dtype=values.dtype) & ((1 << width) - 1))
