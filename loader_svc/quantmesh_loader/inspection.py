"""What loading a model would make of it, worked out from its headers. Only "auto" needs the weights."""

import math
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quantmesh_kernels import cpu
from quantmesh_kernels.packing import pack
from quantmesh_loader.checkpoint import Checkpoint, Tensor
from quantmesh_loader.entries import native_entry
from quantmesh_loader.entries.overflow import MEMORY_SHARE
from quantmesh_loader.entries.stages import LayerSizes
from quantmesh_loader.entries.tower import tower_contents
from quantmesh_loader.load_options import Target, resolve
from quantmesh_loader.progress import Report
from quantmesh_loader.quant.budget import memory_bytes
from quantmesh_loader.readers import reading, text
from quantmesh_loader.readers.tower import NOT_LOADED, TowerWeights, find_tower
from quantmesh_loader.settings import Settings
from quantmesh_loader.sources.source import find_model
from quantmesh_protos.options import ModelOptions
from quantmesh_protos.runtime import memory
from quantmesh_protos.v1.model_pb2 import ModelSpec, TextSpec

_VECTORS_ROLE = "norms and biases"
_TOWER_ROLE = "vision tower"


@dataclass
class _TensorGroup:
    """The tensors of one role that share a format."""

    role: str
    format: str
    kernel: str
    tensors: int = 0
    weights: int = 0
    file_bytes: float = 0
    memory_bytes: int = 0

    def describe(self) -> dict[str, Any]:
        return vars(self) | {
            "file_bytes": round(self.file_bytes),
            "file_bits": round(8 * self.file_bytes / self.weights, 3),
            "memory_bits": round(8 * self.memory_bytes / self.weights, 3),
        }


def inspect(
    given: ModelOptions, report: Report, node_bytes: int | None = None
) -> tuple[dict[str, Any], ModelSpec, TextSpec | None]:
    """Describes a model as plain JSON data. Also returns its spec, and its text if it has a usable tokenizer.

    The nodes that it would need are counted for `node_bytes` of memory each, or else for this machine's.
    """
    options = resolve(given)
    with tempfile.TemporaryDirectory() as scratch:
        source = find_model(
            options.source, report, None if options.weights.is_auto else Path(scratch), images=options.images
        )
        checkpoint = reading.read_model(source, options, report)
        tower, problem = find_tower(checkpoint, source, options.images)
        groups, notices = _group_tensors(checkpoint, tower, given.activations == "int8")
        if tower:
            checkpoint.spec.vision.CopyFrom(tower.spec)
        if problem:
            notices.append(f"{NOT_LOADED}: {problem}")
        node_bytes = node_bytes or memory.measure().total
        nodes = _count_nodes(checkpoint, tower, node_bytes)
        checkpoint_text = text.read_text(source.path, source.trust_remote_code)
        served_text = None
        if options.text.tokenizer is None and checkpoint_text.tokenizer_problem:
            notices.append(f"{checkpoint_text.tokenizer_problem}; name the original model's tokenizer with --tokenizer")
        else:
            served_text = text.for_serving(checkpoint_text, options, checkpoint.spec, report)
    spec = checkpoint.spec
    settings = checkpoint.quantization
    kinds = [(layer, str(layer.WhichOneof("mixer"))) for layer in spec.layers]
    attentions = [getattr(layer, kind) for layer, kind in kinds if kind.endswith("attention")]

    def hide_scratch(line: str) -> str:
        return line.replace(scratch, source.name)

    description = {
        "model": source.name,
        "architecture": spec.architecture,
        "layers": len(spec.layers),
        "hidden_size": spec.hidden_size,
        "heads": max(attention.heads for attention in attentions),
        "kv_heads": max(getattr(attention, "kv_heads", 1) for attention in attentions),
        "experts": max(layer.experts.count for layer in spec.layers),
        "vocab_size": spec.vocab_size,
        "context": spec.max_positions,
        "dtype": checkpoint.dtype,
        "parameters": sum(group.weights for group in groups),
        "groups": [group.describe() for group in groups],
        "file_bytes": round(sum(group.file_bytes for group in groups)),
        "memory_bytes": sum(group.memory_bytes for group in groups),
        "node_memory_bytes": node_bytes,
        "nodes": nodes,
        "config": {
            key: {"value": value, "origin": hide_scratch(settings.origin_of(key))}
            for key, value in settings.values.items()
            if value is not None
        },
        "plan": _reproducing_kwargs(settings) if options.weights.is_auto else None,
        "notices": [hide_scratch(notice) for notice in (*checkpoint.notices, *notices)],
    }
    return description, spec, served_text


def _count_nodes(checkpoint: Checkpoint, tower: TowerWeights | None, node_bytes: int) -> int | None:
    """Gives the fewest stages of which each fits such a node's memory, or None if no number of them does."""
    [contents] = native_entry.plan(checkpoint, Target("native", "cpu", 1, None)).ranks
    if tower:
        contents = {**contents, **tower_contents(tower, "cpu")}
    sizes = LayerSizes.measure(checkpoint.spec, contents)
    room = MEMORY_SHARE * node_bytes
    fewest = math.ceil(sum(sizes.by_layers.values()) / room)
    most = 1 if checkpoint.spec.HasField("pooling") else len(sizes.possible_cuts) + 1
    if sizes.largest_stage(most) > room:
        return None
    return next(stages for stages in range(fewest, most + 1) if sizes.largest_stage(stages) <= room)


def _reproducing_kwargs(settings: Settings) -> dict[str, Any]:
    """Returns the `quant_kwargs` with which "auto" makes this model again, without choosing anything."""
    kept = ("calibration", "ignore", "ignore_keys", "requantize", "rules")
    kwargs = {key: settings.values[key] for key in kept if settings.values.get(key)}
    if settings.values.get("gguf_types") or settings.values.get("rotate") is False:
        kwargs["rotate"] = False
    return kwargs


def _group_tensors(
    checkpoint: Checkpoint, tower: TowerWeights | None, int8_activations: bool
) -> tuple[list[_TensorGroup], list[str]]:
    """Sums up the tensors by role and format. Also returns notices on how their activations are computed."""
    groups: dict[tuple[str, str], _TensorGroup] = {}
    costs: dict[tuple[str, tuple[int, ...]], tuple[str, int]] = {}
    notices = []
    roles = {spec.name: spec.role.replace("expert_", "experts.") for spec in checkpoint.tensor_specs}
    by_role = [
        (roles[name] if name in checkpoint.matrices else _VECTORS_ROLE, tensor)
        for name, tensor in checkpoint.tensors.items()
    ]
    if tower:
        by_role += [(_TOWER_ROLE, tensor) for tensor in tower.matrices.values()]
        by_role += [(_VECTORS_ROLE, tensor) for tensor in tower.others.values()]
    for role, tensor in by_role:
        is_matrix = role != _VECTORS_ROLE
        if (tensor.format, tensor.shape) not in costs:
            costs[tensor.format, tensor.shape] = _kernel_and_size(tensor, is_matrix, int8_activations)
        kernel, size = costs[tensor.format, tensor.shape]
        group = groups.setdefault((role, tensor.format), _TensorGroup(role, tensor.format, kernel))
        group.tensors += 1
        group.weights += math.prod(tensor.shape)
        group.file_bytes += math.prod(tensor.shape) * tensor.file_bits / 8
        group.memory_bytes += size
        if tensor.activations:
            computed_in = "int8 per group of 32" if kernel == "integer" else "float32"
            notices.append(
                f"The scheme asks for activations in {tensor.activations}; "
                f"they are computed more precisely, in {computed_in}"
            )
    vectors_last = sorted(groups.values(), key=lambda group: group.role == _VECTORS_ROLE)
    return vectors_last, list(dict.fromkeys(notices))


def _kernel_and_size(tensor: Tensor, is_matrix: bool, int8_activations: bool) -> tuple[str, int]:
    """Returns the kernel family, and the bytes in memory."""
    is_integer = is_matrix and int8_activations and cpu.takes_int8(pack(tensor.sample()))
    return "integer" if is_integer else "float", memory_bytes(tensor, is_matrix)
