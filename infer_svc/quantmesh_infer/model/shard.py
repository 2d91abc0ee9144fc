"""Maps one rank's tensors from the store. Nothing is copied, and no file format is known here."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from quantmesh_infer.model.huge_pages import map_file
from quantmesh_kernels.ops import Floats
from quantmesh_kernels.packing import PackedWeight
from quantmesh_kernels.weight import Array
from quantmesh_protos.entry import Entry, stage_layers, stage_ranks
from quantmesh_protos.v1.model_pb2 import Manifest


@dataclass(frozen=True)
class Shard:
    """One rank's tensors, by name: packed matrices, and small float32 tensors such as norms and biases."""

    matrices: Mapping[str, PackedWeight]
    vectors: Mapping[str, Floats]
    manifest: Manifest
    rank: int = 0

    @property
    def layers(self) -> range:
        """The layers of its stage. Without a pipeline, these are all of them."""
        return stage_layers(self.manifest, self.rank)

    def rows_by_rank(self, matrix: str) -> list[int]:
        """Counts the rows that each rank of its stage has of a matrix."""
        shards = (self.manifest.shards[rank] for rank in stage_ranks(self.manifest, self.rank))
        return [PackedWeight(shard.tensors[matrix].layout, {}).shape[0] for shard in shards]


def map_shard(entry: Entry, rank: int = 0, huge_pages: bool = True) -> Shard:
    """Maps a rank's file. Huge pages cost a copy, which pays only if the kernels read the weights where they lie."""
    index = entry.manifest.shards[rank]
    data = map_file(entry.path / index.file, index.size, huge_pages)

    def view(array: Manifest.Array) -> Array:
        return np.frombuffer(data, array.dtype, math.prod(array.shape), array.offset).reshape(tuple(array.shape))

    return _make_shard(entry.manifest, rank, view)


def blank_shard(manifest: Manifest, rank: int) -> Shard:
    """Gives a rank's tensors with their shapes and layouts, and zeros for values. They take no memory until read."""
    return _make_shard(manifest, rank, lambda array: np.zeros(tuple(array.shape), array.dtype))


def _make_shard(manifest: Manifest, rank: int, make_array: Callable[[Manifest.Array], Array]) -> Shard:
    matrices = {}
    vectors = {}
    for name, tensor in manifest.shards[rank].tensors.items():
        arrays = {key: make_array(array) for key, array in tensor.arrays.items()}
        if tensor.layout:
            matrices[name] = PackedWeight(tensor.layout, arrays)
        else:
            vectors[name] = arrays["values"]
    return Shard(matrices, vectors, manifest, rank)
