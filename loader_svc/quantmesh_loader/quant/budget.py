"""Reads and checks the budget of `--quantization auto`, which is a number of bytes."""

import math

from quantmesh_kernels.packing import pack, stack_shapes
from quantmesh_loader.checkpoint import Checkpoint, Tensor
from quantmesh_loader.load_options import BUDGET_KEYS
from quantmesh_loader.settings import Settings
from quantmesh_protos.errors import InvalidArgumentError


def memory_bytes(tensor: Tensor, is_matrix: bool) -> int:
    """Gives a tensor's size in a shard."""
    if not is_matrix:
        return 4 * math.prod(tensor.shape)
    sample = pack(tensor.sample())
    _, shapes = stack_shapes(sample, tensor.shape[0])
    return sum(math.prod(shape) * sample.arrays[name].itemsize for name, shape in shapes.items())


def count_weights(checkpoint: Checkpoint) -> int:
    return sum(math.prod(tensor.shape) for tensor in checkpoint.tensors.values())


def read_budget(settings: Settings, weights: int) -> int:
    if all(key in settings for key in BUDGET_KEYS):
        raise settings.error("give bits_per_weight or max_bytes, not both", BUDGET_KEYS[0])
    if "bits_per_weight" in settings:
        return int(settings.number("bits_per_weight") * weights / 8)
    return int(settings.number("max_bytes"))


def check_budget(budget: int, least: int, weights: int) -> None:
    if budget < least:
        raise InvalidArgumentError(
            f"quant_kwargs: a budget of {budget:,} bytes is too small for this model; "
            f"the least is max_bytes={least}, or bits_per_weight={math.ceil(800 * least / weights) / 100}"
        )
