"""Lays tensors out in a shard file, then packs them into it a band of rows at a time."""

import math
import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from quantmesh_kernels.packing import PANEL, WHOLE_ARRAYS, pack, stack_shapes
from quantmesh_kernels.weight import Array
from quantmesh_loader.checkpoint import Tensor
from quantmesh_protos.entry import ALIGNMENT
from quantmesh_protos.v1.model_pb2 import Manifest

_BAND_WEIGHTS = 1 << 20  # bounds the memory that a thread needs, and keeps its temporaries in cache
_MAX_THREADS = 8


def plan_shard(file: str, tensors: Mapping[str, Tensor]) -> Manifest.Shard:
    """Reads one row of each matrix, which shows its layout."""
    shard = Manifest.Shard(file=file)
    for name, tensor in tensors.items():
        planned = shard.tensors[name]
        shapes: dict[str, tuple[int, ...]]
        if len(tensor.shape) == 1:
            shapes, dtypes = {"values": tensor.shape}, {"values": "float32"}
        else:
            sample = pack(tensor.sample())
            planned.layout, shapes = stack_shapes(sample, tensor.shape[0])
            dtypes = {key: array.dtype.name for key, array in sample.arrays.items()}
        for key, shape in shapes.items():
            planned.arrays[key].CopyFrom(Manifest.Array(offset=shard.size, dtype=dtypes[key], shape=shape))
            shard.size += _size(planned.arrays[key])
            shard.size += -shard.size % ALIGNMENT
    return shard


def write_shard(
    descriptor: int, shard: Manifest.Shard, tensors: Mapping[str, Tensor], report: Callable[[int], None]
) -> None:
    def write(band: tuple[str, int, int]) -> int:
        name, start, stop = band
        tensor = tensors[name]
        arrays: Mapping[str, Array] = (
            {"values": tensor.read_vector()}
            if len(tensor.shape) == 1
            else pack(tensor.read(np.arange(start, stop))).arrays
        )
        written = 0
        for key, array in arrays.items():
            if start == 0 or key not in WHOLE_ARRAYS:
                place = shard.tensors[name].arrays[key]
                offset = place.offset + _size(place) // -(-tensor.shape[0] // PANEL) * (start // PANEL)
                written += _write_all(descriptor, array, offset)
        return written

    pool = ThreadPoolExecutor(min(_MAX_THREADS, len(os.sched_getaffinity(0))))
    try:
        done = 0
        for written in pool.map(write, _bands(tensors)):
            done += written
            report(done)
        report(shard.size)
    finally:
        pool.shutdown(cancel_futures=True)


def _size(array: Manifest.Array) -> int:
    return int(math.prod(array.shape)) * np.dtype(array.dtype).itemsize


def _bands(tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, int, int]]:
    for name, tensor in tensors.items():
        rows = tensor.shape[0]
        step = rows if len(tensor.shape) == 1 else max(1, _BAND_WEIGHTS // tensor.shape[1] // PANEL) * PANEL
        for start in range(0, rows, step):
            yield name, start, min(rows, start + step)


def _write_all(descriptor: int, array: Array, offset: int) -> int:
    data, done = array.reshape(-1).view(np.uint8).data, 0
    while done < len(data):
        done += os.pwrite(descriptor, data[done:], offset + done)
    return done
