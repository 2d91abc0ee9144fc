"""An entry for the native engine: a shard for each rank, packed for its device."""

import functools

from quantmesh_kernels.packing import pack
from quantmesh_loader.entries import sharding
from quantmesh_loader.entries.shard import Contents, Matrix, Plan, describe
from quantmesh_loader.readers import reading
from quantmesh_loader.sources.source import Source
from quantmesh_protos.options import ModelOptions
from quantmesh_protos.v1.model_pb2 import TextSpec


def plan(source: Source, options: ModelOptions, device: str, own_text: TextSpec) -> Plan:
    checkpoint, packer = reading.read_model(source, options), functools.partial(pack, device=device)
    ranks: list[Contents] = [
        {name: Matrix(tensor, packer) if len(tensor.shape) == 2 else tensor for name, tensor in tensors.items()}
        for tensors in sharding.split(checkpoint, options.tensor_parallel_size)
    ]
    return Plan(describe(checkpoint), ranks, {})
