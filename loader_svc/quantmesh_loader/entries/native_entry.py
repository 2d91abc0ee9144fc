"""An entry for the native engine: a shard for each rank, packed for its device."""

import functools

from quantmesh_kernels.packing import pack
from quantmesh_loader.checkpoint import Checkpoint
from quantmesh_loader.entries import sharding
from quantmesh_loader.entries.shard import Contents, Matrix, Plan, start_manifest
from quantmesh_loader.load_options import Target


def plan(checkpoint: Checkpoint, target: Target) -> Plan:
    packer = functools.partial(pack, device=target.device)
    ranks: list[Contents] = []
    for tensors in sharding.split(checkpoint, target.ranks):
        matrices = {name: Matrix(tensor, packer) for name, tensor in tensors.items() if name in checkpoint.matrices}
        ranks.append({**tensors, **matrices})
    return Plan(start_manifest(checkpoint, target), ranks, {})
