"""Reads the vision tower in a folder."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from quantmesh_kernels.ops import Floats
from quantmesh_loader.checkpoint import StoredArray, Tensor
from quantmesh_loader.readers.binding import pop_tensor
from quantmesh_loader.readers.hf.files import FLOATS
from quantmesh_loader.readers.hf.modules import Module, Reader
from quantmesh_loader.settings import Settings
from quantmesh_loader.sources.source import PROCESSOR_FILES
from quantmesh_loader.spec.tensor_spec import Shape
from quantmesh_loader.spec.tower import Tower, TowerConfig
from quantmesh_loader.towers import all_towers
from quantmesh_protos.errors import InvalidArgumentError
from quantmesh_protos.v1.model_pb2 import ModelSpec

VISION = re.compile(r"(model\.)?(vision_\w+|embed_vision|multi_modal_projector|visual|connector)\.")
AUDIO = re.compile(r"(model\.)?(audio_tower|embed_audio)\.")
# SigLIP's pooling head serves only its training, and the other tensor only counts.
_UNUSED = re.compile(r".*vision_(tower|model)\.head\.|.*\.position_ids$")


@dataclass(frozen=True)
class FolderTensors:
    """The `StoredTower` of a folder. `read` is the reader of the method that the checkpoint was quantized with."""

    origin: str
    unused: dict[str, StoredArray]
    read: Reader | None

    @classmethod
    def among(cls, origin: str, arrays: Mapping[str, StoredArray], read: Reader | None) -> "FolderTensors | None":
        found = {name: array for name, array in arrays.items() if VISION.match(name) and not _UNUSED.match(name)}
        return cls(origin, found, read) if found else None

    def take_matrix(self, module: str, shape: Shape) -> Tensor:
        stored = Module(self.origin, module, self.unused)
        weight = stored.peek("weight")
        # Many quantized checkpoints leave their tower dense, and their configs do not say so.
        if self.read is None or (weight and weight.dtype in FLOATS.values()):
            return stored.dense("weight", shape)
        return self.read(stored, shape)

    def take_floats(self, name: str) -> Floats:
        array = pop_tensor(self.origin, self.unused, name)
        if array.dtype not in FLOATS.values():
            raise InvalidArgumentError(f"{self.origin}: the tensor {name} has type {array.dtype}, and must hold floats")
        return array.map().astype(np.float32)


def read_tower_config(folder: Path, decoder: ModelSpec) -> tuple[Tower, TowerConfig]:
    wrapper = Settings.from_json(folder / "config.json")
    model_type = wrapper.get("model_type", str)
    tower = next((tower for tower in all_towers() if model_type in tower.model_types), None)
    if tower is None:
        raise InvalidArgumentError(f"that of a {model_type!r:.60} model is not supported")
    image_processor, processor = (Settings.from_json(folder / name) for name in PROCESSOR_FILES)
    # Newer checkpoints nest the image processor's settings in those of the whole processor.
    image_processor = processor.section("image_processor") if "image_processor" in processor else image_processor
    if not image_processor.values:
        raise InvalidArgumentError(f"the checkpoint lacks {PROCESSOR_FILES[0]}, which says how images are prepared")
    if "use_image_special_tokens" in processor:
        image_processor = image_processor.updated(
            {"use_image_special_tokens": processor.values["use_image_special_tokens"]}
        )
    vision = wrapper.section("vision_config")
    return tower, TowerConfig(wrapper, vision, wrapper.section("text_config"), image_processor, decoder)
