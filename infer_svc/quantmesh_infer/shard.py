"""Maps one rank's tensors from the store. Nothing is copied, and no file format is known here."""

import math
import mmap
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from quantmesh_kernels.ops import Floats
from quantmesh_kernels.packing import PackedWeight
from quantmesh_protos.entry import Entry


@dataclass(frozen=True)
class Shard:
    matrices: Mapping[str, PackedWeight]
    vectors: Mapping[str, Floats]


def map_shard(entry: Entry, rank: int = 0) -> Shard:
    index = entry.manifest.shards[rank]
    with (entry.path / index.file).open("rb") as file:
        # Filling the page table in one call is far cheaper than a fault for every page in the first step.
        flags = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)
        data = mmap.mmap(file.fileno(), index.size, flags, mmap.PROT_READ)
    matrices, vectors = {}, {}
    for name, tensor in index.tensors.items():
        arrays = {
            key: np.frombuffer(data, array.dtype, math.prod(array.shape), array.offset).reshape(tuple(array.shape))
            for key, array in tensor.arrays.items()
        }
        if tensor.layout:
            matrices[name] = PackedWeight(tensor.layout, arrays)
        else:
            vectors[name] = arrays["values"]
    return Shard(matrices, vectors)
