"""Decides whether quantization rotates a model's matrices, and in what blocks. The kernels' `rotation.py` says why."""

from collections.abc import Mapping

from quantmesh_kernels.rotation import BLOCK_SIZES
from quantmesh_loader.checkpoint import Checkpoint
from quantmesh_loader.load_options import Target
from quantmesh_loader.quant.recipe import DEFAULT
from quantmesh_loader.quant.scheme import Scheme
from quantmesh_loader.settings import Settings
from quantmesh_loader.spec.splits import ByColumns
from quantmesh_loader.spec.tensor_spec import TensorSpec

_COARSE_FORMAT = {"num_bits": 8, "symmetric": True, "nonuniform": False, "scale_bits": 16}
# A group of any other size is padded in memory, which moves the columns out of their blocks.
_GROUP_MULTIPLE = 16


def may_be_coarse(settings: Settings) -> bool:
    """Tells whether one scale for each rotated block would honour all that a layer's settings ask for."""
    has_format = all(settings.values[key] == value for key, value in _COARSE_FORMAT.items() if key in settings)
    return has_format and settings.origin_of("group_size") == DEFAULT and "calibration" not in settings


def choose_blocks(
    checkpoint: Checkpoint,
    method: str,
    settings: Settings,
    schemes: Mapping[str, Scheme],
    target: Target,
    has_importance_matrix: bool,
) -> dict[str, int]:
    """Gives the block size of each matrix that is rotated if it is rounded. `schemes` are those known so far."""
    obstacle = _find_obstacle(checkpoint, settings, schemes, target, has_importance_matrix)
    by_default = not obstacle and (method == "auto" or (method == "int8" and may_be_coarse(settings)))
    if not settings.get("rotate", bool, by_default):
        return {}
    if obstacle:
        raise settings.error(f"rotate cannot be true {obstacle}", "rotate")
    sizes = {spec.name: _block_size(checkpoint, spec, target.ranks) for spec in checkpoint.tensor_specs}
    return {name: size for name, size in sizes.items() if size}


def _find_obstacle(
    checkpoint: Checkpoint,
    settings: Settings,
    schemes: Mapping[str, Scheme],
    target: Target,
    has_importance_matrix: bool,
) -> str:
    if not target.reads_rotated:
        return "for a GPU, for vLLM or in an export"
    if settings.get("gguf_types", bool, False):
        return "with gguf_types"
    if has_importance_matrix:
        return "with an importance matrix, which describes the unrotated columns"
    for name, scheme in schemes.items():
        if scheme.group_size % _GROUP_MULTIPLE and scheme.group_size < checkpoint.tensors[name].shape[1]:
            return f"with a group size that is no multiple of {_GROUP_MULTIPLE}"
    return ""


def _block_size(checkpoint: Checkpoint, spec: TensorSpec, ranks: int) -> int:
    """Gives the largest block that leaves whole blocks in each rank's shard, or 0 if the tensor stays unrotated."""
    is_head = spec.role == "embedding" and checkpoint.spec.tied_embedding
    # An embedding whose rows are only looked up has no input that would gain.
    if not spec.is_matrix or (spec.kind == "embedding" and not is_head):
        return 0
    shard_ends = [spec.shape[1]]
    # Too many ranks are refused later, when the checkpoint is split.
    if isinstance(spec.split, ByColumns) and 1 < ranks <= spec.split.axis.most_ranks:
        shard_ends = [stop for _, stop in spec.split.axis.ranges(ranks)]
    return next((size for size in BLOCK_SIZES if all(end % size == 0 for end in shard_ends)), 0)
