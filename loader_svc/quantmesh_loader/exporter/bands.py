"""Reads matrices for the exporters."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from quantmesh_kernels.weight import Array, Grouped, QuantWeight
from quantmesh_loader.checkpoint import Tensor

T = TypeVar("T")


def map_bands(tensor: Tensor, convert: Callable[[QuantWeight], T]) -> list[T]:
    """Converts a matrix a band of rows at a time. It uses all cores, since a read may have to round the weights."""
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return list(pool.map(lambda rows: convert(tensor.read(rows)), tensor.bands()))


def regroup(level: Grouped, group_size: int, columns: int) -> Array:
    """Returns a level's value for each `group_size` columns, repeated where its own groups are wider."""
    return level.values[:, np.arange(0, columns, group_size) // level.size]
