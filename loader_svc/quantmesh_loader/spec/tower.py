"""The classes with which a module in `towers/` describes a kind of vision tower, and the tensors that follow."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from quantmesh_kernels.ops import Floats
from quantmesh_loader.settings import Settings
from quantmesh_loader.spec.names import Names, under
from quantmesh_loader.spec.tensor_spec import Shape
from quantmesh_protos.v1.model_pb2 import ModelSpec
from quantmesh_protos.v1.vision_pb2 import VisionSpec

GGUF_TOWER_NAMES = under(
    "v.", patch="patch_embd", positions="position_embd", first_norm="pre_ln", final_norm="post_ln"
) | under(
    "v.blk.{layer}.",
    mixer_norm="ln1",
    query="attn_q attn_qkv",
    key="attn_k attn_qkv",
    value="attn_v attn_qkv",
    query_norm="attn_q_norm",
    key_norm="attn_k_norm",
    output="attn_out",
    post_mixer_norm="attn_post_norm",
    mlp_norm="ln2",
    gate="ffn_gate",
    up="ffn_up",
    down="ffn_down",
    post_mlp_norm="ffn_post_norm",
)


@dataclass(frozen=True)
class TowerConfig:
    """A tower's settings, in the words of a Hugging Face folder even if they came from GGUF."""

    # These are config.json, its `vision_config` and its `text_config`.
    wrapper: Settings
    vision: Settings
    text: Settings
    # These are the image processor's settings.
    processor: Settings
    decoder: ModelSpec


@dataclass(frozen=True)
class GgufProjector:
    """What an mmproj file says of itself."""

    # These are the keys under "clip.", and those of the model's own file under its architecture.
    keys: Settings
    model_keys: Settings
    shapes: Mapping[str, Shape]

    def shape(self, tensor: str) -> Shape:
        if tensor not in self.shapes:
            raise self.keys.error(f"the tensor {tensor} is missing")
        return self.shapes[tensor]


@dataclass(frozen=True)
class Form:
    """How one kind of checkpoint holds a tower's tensors.

    Attributes:
        names: The modules that may hold each role. A name may have the fields {layer} and {index}.
        rearrange: For a role that is stored in another layout, the function that gives the layout of vision.proto.
        head_order: Gives, for a head size, the order of a head's values in which RoPE rotates the pairs (i, i + n).
    """

    names: Names
    rearrange: Mapping[str, Callable[[Floats], Floats]] = field(default_factory=dict)
    head_order: Callable[[int], NDArray[np.intp]] | None = None


@dataclass(frozen=True)
class Tower:
    """Describes a kind of tower.

    Attributes:
        model_types: The values of `model_type` in config.json that have it.
        projector_type: Its name in an mmproj file.
        describe: Builds its spec.
        read_gguf: Gives its special settings from an mmproj file, by the part of `TowerConfig` that they belong to.
            The reader handles the usual sizes.
    """

    model_types: tuple[str, ...]
    projector_type: str
    describe: Callable[[TowerConfig], VisionSpec]
    read_gguf: Callable[[GgufProjector], Mapping[str, Mapping[str, object]]]
    safetensors: Form
    gguf: Form


@dataclass(frozen=True)
class TowerTensor:
    """One tensor of vision.proto. A matrix or a layer norm may also have a bias."""

    name: str
    role: str
    kind: Literal["matrix", "layer_norm", "plain"]
    shape: Shape
    # These number its block, and its projector among those for deepstack.
    layer: int | None = None
    index: int | None = None

    def modules(self, names: Names) -> list[str]:
        return [template.format(layer=self.layer, index=self.index) for template in names[self.role]]


def tower_tensors(spec: VisionSpec) -> Iterator[TowerTensor]:
    width = spec.hidden_size
    yield from _step_tensors(spec.stem, 3 * spec.patch_side**2)
    for layer in range(spec.blocks.count):
        yield from _block_tensors(spec.blocks, width, layer)
    yield from _step_tensors(spec.final_steps, width)
    if spec.standardizes:
        yield from (TowerTensor(name, name, "plain", (width,)) for name in ("shift", "scale"))
    joined_width = width if spec.join == VisionSpec.AVERAGE else width * spec.merge**2
    for number, projector in enumerate(spec.projectors):
        place = (projector.block, number - 1) if projector.HasField("block") else (None, None)
        yield from _step_tensors(projector.steps, joined_width, *place)


def _step_tensors(
    steps: Sequence[VisionSpec.Step], width: int, layer: int | None = None, index: int | None = None
) -> Iterator[TowerTensor]:
    for step in steps:
        # A step's name may end in a number that tells it from others of its role.
        role = step.name.partition(".")[0]
        if step.HasField("linear"):
            yield TowerTensor(step.name, role, "matrix", (step.linear.outputs, width), layer, index)
            width = step.linear.outputs
        elif step.HasField("positions"):
            side = step.positions.side
            rows = 2 * side if step.positions.kind == VisionSpec.Positions.BY_AXIS else side**2
            yield TowerTensor(step.name, role, "plain", (rows, width))
        elif not step.norm.weightless:
            yield TowerTensor(step.name, role, _norm_kind(step.norm), (width,), layer, index)


def _block_tensors(blocks: VisionSpec.Blocks, width: int, layer: int) -> Iterator[TowerTensor]:
    query_size = blocks.heads * blocks.head_size
    key_size = blocks.kv_heads * blocks.head_size
    matrices = {
        "query": (query_size, width),
        "key": (key_size, width),
        "value": (key_size, width),
        "output": (width, query_size),
        "up": (blocks.mlp_size, width),
        "down": (width, blocks.mlp_size),
    }
    norms = {"mixer_norm": width, "mlp_norm": width}
    if blocks.gated:
        matrices["gate"] = matrices["up"]
    if blocks.post_norms:
        norms |= {"post_mixer_norm": width, "post_mlp_norm": width}
    if blocks.head_norms:
        norms |= {"query_norm": blocks.head_size, "key_norm": blocks.head_size}
    for role, shape in matrices.items():
        yield TowerTensor(f"layers.{layer}.{role}", role, "matrix", shape, layer)
    for role, size in norms.items():
        yield TowerTensor(f"layers.{layer}.{role}", role, _norm_kind(blocks.norm), (size,), layer)


def _norm_kind(norm: VisionSpec.Norm) -> Literal["layer_norm", "plain"]:
    return "layer_norm" if norm.centres else "plain"
