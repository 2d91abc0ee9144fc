"""Reads a matrix a band of rows at a time, on all cores, since a read may have to round it."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from quantmesh_kernels.weight import QuantWeight
from quantmesh_loader.checkpoint import Tensor

T = TypeVar("T")


def map_bands(tensor: Tensor, convert: Callable[[QuantWeight], T]) -> list[T]:
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return list(pool.map(lambda rows: convert(tensor.read(rows)), tensor.bands()))
