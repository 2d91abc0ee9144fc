"""Maps one rank's tensors from the store. Nothing is copied, and no file format is known here."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from quantmesh_infer.model.huge_pages import map_file
from quantmesh_kernels.ops import Floats
from quantmesh_kernels.packing import PackedWeight
from quantmesh_protos.v1.model_pb2 import Manifest

if TYPE_CHECKING:
    from quantmesh_protos.entry import Entry


@dataclass(frozen=True)
class Shard:
    matrices: Mapping[str, PackedWeight]
    vectors: Mapping[str, Floats]
    manifest: Manifest

    def rows_by_rank(self, matrix: str) -> list[int]:
        return [PackedWeight(shard.tensors[matrix].layout, {}).shape[0] for shard in self.manifest.shards]


def map_shard(entry: "Entry", rank: int = 0) -> Shard:
    index = entry.manifest.shards[rank]
    data = map_file(entry.path / index.file, index.size)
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
    return Shard(matrices, vectors, entry.manifest)
