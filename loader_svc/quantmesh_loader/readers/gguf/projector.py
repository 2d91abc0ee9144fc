"""Reads an mmproj file, which holds the vision tower of a GGUF model."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL.Image import Resampling

from quantmesh_kernels.ops import Floats
from quantmesh_loader.checkpoint import Tensor
from quantmesh_loader.readers.binding import check_shape, pop_tensor
from quantmesh_loader.readers.gguf.tensors import list_tensors
from quantmesh_loader.settings import Settings
from quantmesh_loader.sources.gguf_header import read_header
from quantmesh_loader.sources.source import Source
from quantmesh_loader.spec.tensor_spec import Shape
from quantmesh_loader.spec.tower import GgufProjector, Tower, TowerConfig
from quantmesh_loader.towers import all_towers
from quantmesh_protos.v1.model_pb2 import ModelSpec

# These belong to the audio tower, or repeat a row of the model's own embedding.
_UNUSED = re.compile(r"(mm\.)?a\.|v\.token_embd\.img_break")
_FILTERS = {"lanczos": Resampling.LANCZOS, "bilinear": Resampling.BILINEAR, "bicubic": Resampling.BICUBIC}
_VISION_KEYS = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "layer_norm_eps": "attention.layer_norm_epsilon",
    "patch_size": "patch_size",
    "image_size": "image_size",
}


@dataclass(frozen=True)
class ProjectorTensors:
    """The `StoredTower` of an mmproj file."""

    origin: str
    unused: dict[str, Tensor]

    def take_matrix(self, module: str, shape: Shape) -> Tensor:
        tensor = pop_tensor(self.origin, self.unused, f"{module}.weight")
        check_shape(self.origin, tensor.name, tensor.shape, shape)
        return tensor

    def take_floats(self, name: str) -> Floats:
        tensor = pop_tensor(self.origin, self.unused, name)
        rows = math.prod(tensor.shape[:-1]) if len(tensor.shape) > 1 else tensor.shape[0]
        values = tensor.read(np.arange(rows)).dequantize().reshape(tensor.shape)
        # Qwen's patches have a weight for each of two frames, which are the same in a still image.
        return values + self.take_floats(f"{name}.1") if f"{name}.1" in self.unused else values


def open_projector(path: Path, source: Source, decoder: ModelSpec) -> tuple[Tower, TowerConfig, ProjectorTensors]:
    header = read_header(path)
    keys = header.metadata.under("clip")
    tower = _find_tower(keys)
    if (width := keys.count("vision.projection_dim", decoder.hidden_size)) != decoder.hidden_size:
        raise keys.error(f"this projector is for a model of width {width}, and {source.name} has {decoder.hidden_size}")
    listed = list_tensors([header], source.headers_only)
    tensors = _with_usual_mlp_names(keys, {name: tensor for name, tensor in listed.items() if not _UNUSED.match(name)})

    metadata = read_header(source.path, skip_vocabulary=True).metadata
    model_keys = metadata.under(metadata.get("general.architecture", str))
    special = tower.read_gguf(GgufProjector(keys, model_keys, {name: tensor.shape for name, tensor in tensors.items()}))
    usual = {
        "wrapper": {},
        "vision": {word: keys.values[f"vision.{key}"] for word, key in _VISION_KEYS.items() if f"vision.{key}" in keys},
        "text": {"pad_token_id": metadata.values.get("tokenizer.ggml.padding_token_id")},
        "processor": _processor_settings(keys),
    }
    settings = {part: Settings(str(path), {**values, **special.get(part, {})}) for part, values in usual.items()}
    return tower, TowerConfig(decoder=decoder, **settings), ProjectorTensors(str(path), tensors)


def _find_tower(keys: Settings) -> Tower:
    kind = keys.get("vision.projector_type", str, keys.get("projector_type", str, ""))
    if not kind:
        raise keys.error("this file is no projector for images")
    towers = {tower.projector_type: tower for tower in all_towers()}
    if kind not in towers:
        raise keys.error(f"the projector type {kind!r:.60} is not supported; these are: {', '.join(towers)}")
    return towers[kind]


def _processor_settings(keys: Settings) -> dict[str, object]:
    settings = {key: keys.values[f"vision.{key}"] for key in ("image_mean", "image_std") if f"vision.{key}" in keys}
    if name := keys.get("vision.image_resize_algo", str, ""):
        if name not in _FILTERS:
            raise keys.error(f"the filter {name!r:.60} is not supported; these are: {', '.join(_FILTERS)}")
        settings["resample"] = int(_FILTERS[name])
    return settings


def _with_usual_mlp_names(keys: Settings, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Older converters gave the two matrices of an MLP each other's names, which their shapes show."""
    down = tensors.get("v.blk.0.ffn_down.weight")
    if down is None or down.shape[0] == keys.count("vision.embedding_length"):
        return tensors
    others = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
    return {re.sub("|".join(others), lambda found: others[found[0]], name): tensor for name, tensor in tensors.items()}
