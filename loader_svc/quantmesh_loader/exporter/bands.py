"""Reads a matrix a band of rows at a time, on all cores, since a read may have to round it."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from quantmesh_kernels.panels import PANEL
from quantmesh_kernels.weight import QuantWeight
from quantmesh_loader.checkpoint import Tensor

T = TypeVar("T")

_BAND_WEIGHTS = 1 << 20


def map_bands(tensor: Tensor, convert: Callable[[QuantWeight], T]) -> list[T]:
    (rows, columns), threads = tensor.shape, len(os.sched_getaffinity(0))
    step = max(1, _BAND_WEIGHTS // columns // PANEL) * PANEL
    with ThreadPoolExecutor(threads) as pool:
        return list(
            pool.map(lambda at: convert(tensor.read(np.arange(at, min(at + step, rows)))), range(0, rows, step))
        )
