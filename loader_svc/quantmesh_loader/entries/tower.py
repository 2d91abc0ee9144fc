"""Adds a model's vision tower to the plan of a native entry. Only rank 0 runs it, so only that shard has it."""

import functools
from dataclasses import replace
from typing import Literal

from quantmesh_kernels.packing import pack
from quantmesh_loader.checkpoint import Checkpoint
from quantmesh_loader.entries.shard import Contents, Matrix, Plan
from quantmesh_loader.load_options import LoadOptions
from quantmesh_loader.readers.tower import NOT_LOADED, TowerWeights, find_tower
from quantmesh_loader.sources.source import Source
from quantmesh_protos.entry import VISION_PREFIX


def plan_with_tower(plan: Plan, checkpoint: Checkpoint, source: Source, options: LoadOptions) -> Plan:
    tower, problem = find_tower(checkpoint, source, options.images)
    if problem:
        plan.manifest.notices.append(f"{NOT_LOADED}: {problem}")
        plan.manifest.text.images.problem = f"its vision tower is not loaded: {problem}"
    if tower is None:
        return plan
    plan.manifest.spec.vision.CopyFrom(tower.spec)
    first_rank = {**plan.ranks[0], **tower_contents(tower, options.target.device)}
    return replace(plan, ranks=[first_rank, *plan.ranks[1:]])


def tower_contents(tower: TowerWeights, device: Literal["cpu", "cuda"]) -> Contents:
    packer = functools.partial(pack, device=device)
    tensors: Contents = {**tower.others, **{name: Matrix(tensor, packer) for name, tensor in tower.matrices.items()}}
    return {VISION_PREFIX + name: tensor for name, tensor in tensors.items()}
