"""Reads a model's vision tower from either kind of checkpoint, and binds its tensors to its `VisionSpec`."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from quantmesh_loader.checkpoint import Checkpoint, Rows, StoredTower, Tensor
from quantmesh_loader.quant import quantize
from quantmesh_loader.readers.binding import check_shape, modules_of
from quantmesh_loader.readers.gguf.projector import open_projector
from quantmesh_loader.readers.hf.tower import read_tower_config
from quantmesh_loader.sources.source import Source
from quantmesh_loader.spec.tensor_spec import Shape
from quantmesh_loader.spec.tower import Form, TowerTensor, tower_tensors
from quantmesh_protos.errors import InvalidArgumentError
from quantmesh_protos.options import ImageOptions
from quantmesh_protos.v1.vision_pb2 import VisionSpec

NOT_LOADED = "The vision tower is not loaded"
_BOUNDS = ("input_min", "input_max", "output_min", "output_max")


@dataclass(frozen=True)
class TowerWeights:
    spec: VisionSpec
    # The keys are the names of vision.proto. Matrices are packed for the kernels, and the rest stay plain floats.
    matrices: dict[str, Tensor]
    others: dict[str, Tensor]


def find_tower(checkpoint: Checkpoint, source: Source, options: ImageOptions) -> tuple[TowerWeights | None, str]:
    """Gives the model's tower, or else why one that it has cannot be used. The one in --mmproj must be usable."""
    if not options.max_images or not (source.projector or checkpoint.tower):
        return None, ""
    try:
        return _read_tower(checkpoint, source), ""
    except InvalidArgumentError as error:
        if options.mmproj:
            raise
        return None, str(error)


def _read_tower(checkpoint: Checkpoint, source: Source) -> TowerWeights:
    if checkpoint.spec.HasField("pooling"):
        raise InvalidArgumentError("embeddings and scores are made of text only")
    stored: StoredTower
    if source.projector:
        tower, config, stored = open_projector(source.projector, source, checkpoint.spec)
    else:
        assert checkpoint.tower
        tower, config = read_tower_config(source.path, checkpoint.spec)
        stored = checkpoint.tower
    spec = tower.describe(config)
    if spec.blocks.row_frequencies and spec.blocks.head_size % 4:
        raise config.vision.error(f"RoPE cannot share a head of {spec.blocks.head_size} among rows and columns")
    if len(spec.projectors) > len(checkpoint.spec.layers):
        raise config.vision.error("the model has too few layers for its deepstack")
    weights = _bind(spec, tower.gguf if source.projector else tower.safetensors, stored)
    if checkpoint.is_quantized_at_load:
        # A tower suffers more from rounding than a decoder does, and is small beside it.
        for name, matrix in weights.matrices.items():
            if name.startswith("layers.") and matrix.sample().is_dense:
                weights.matrices[name] = quantize.as_int8(matrix)
    return weights


def _bind(spec: VisionSpec, form: Form, stored: StoredTower) -> TowerWeights:
    """Refuses a tensor that is missing, misshapen or unused."""
    present = modules_of(stored.unused)
    by_module: dict[str, list[TowerTensor]] = defaultdict(list)
    for wanted in tower_tensors(spec):
        candidates = [prefix + name for name in wanted.modules(form.names) for prefix in ("", "model.")]
        module = next((name for name in candidates if name in present), None)
        if module is None:
            raise InvalidArgumentError(f"{stored.origin}: the tensor {candidates[0]}.weight is missing")
        by_module[module].append(wanted)
    weights = TowerWeights(spec, {}, {})
    for module, parts in by_module.items():
        _bind_module(weights, form, stored, module, parts)
    if stored.unused:
        raise InvalidArgumentError(f"{stored.origin}: nothing in the tower uses the tensor {next(iter(stored.unused))}")
    if form.head_order:
        _order_heads(weights, form.head_order(spec.blocks.head_size))
    return weights


def _bind_module(
    weights: TowerWeights, form: Form, stored: StoredTower, module: str, parts: Sequence[TowerTensor]
) -> None:
    """Takes a module's tensors. A fused one holds several parts, one after another."""
    first = parts[0]
    heights = [part.shape[0] for part in parts]
    shape = (sum(heights), *first.shape[1:])
    rearrange = form.rearrange.get(first.role)

    def take_floats(name: str, wanted: Shape, is_rearranged: bool) -> Tensor:
        values = stored.take_floats(name)
        try:
            values = rearrange(values) if rearrange and is_rearranged else values
        except ValueError:
            raise InvalidArgumentError(f"{stored.origin}: the tensor {name} has shape {list(values.shape)}") from None
        check_shape(stored.origin, name, values.shape, wanted)
        return Tensor.of_floats(values.reshape(wanted))

    if first.kind == "matrix" and not rearrange:
        weight = stored.take_matrix(module, shape)
    else:
        weight = take_floats(module if module in stored.unused else f"{module}.weight", shape, is_rearranged=True)
    bias = None
    if first.kind == "layer_norm" or (first.kind == "matrix" and f"{module}.bias" in stored.unused):
        bias = take_floats(f"{module}.bias", shape[:1], is_rearranged=first.kind == "layer_norm")
    for part, (start, stop) in zip(parts, itertools.pairwise([0, *itertools.accumulate(heights)]), strict=True):
        (weights.matrices if part.kind == "matrix" else weights.others)[part.name] = weight.slice_rows(start, stop)
        if bias:
            weights.others[f"{part.name}.bias"] = bias.slice_rows(start, stop)
    if weights.spec.blocks.clamps and first.kind == "matrix" and first.layer is not None:
        bounds = [stored.take_floats(f"{module.removesuffix('.linear')}.{name}").ravel() for name in _BOUNDS]
        check_shape(stored.origin, f"{module}'s bounds", np.concatenate(bounds).shape, (len(_BOUNDS),))
        weights.others[f"{first.name}.bounds"] = Tensor.of_floats(np.concatenate(bounds))


def _order_heads(weights: TowerWeights, order_in_head: Rows) -> None:
    """Reorders each head of the queries and the keys, which leaves their products as they were."""
    for tensors in (weights.matrices, weights.others):
        for name, tensor in tensors.items():
            if name.removesuffix(".bias").endswith((".query", ".key", ".query_norm", ".key_norm")):
                by_head = np.arange(tensor.shape[0]).reshape(-1, len(order_in_head))
                tensors[name] = tensor.take_rows(by_head[:, order_in_head].ravel())
