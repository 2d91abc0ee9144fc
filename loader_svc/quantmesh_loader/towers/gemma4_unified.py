"""Gemma 4's 12B, which has no blocks: each token's pixels are projected straight into the decoder."""

import math
from collections.abc import Mapping
from dataclasses import replace

from quantmesh_loader.spec.names import either, under
from quantmesh_loader.spec.tower import GGUF_TOWER_NAMES, Form, GgufProjector, Tower, TowerConfig
from quantmesh_loader.towers import _parts as parts
from quantmesh_loader.towers import gemma4
from quantmesh_protos.v1.vision_pb2 import VisionSpec

_EPSILON = 1e-5


def describe(config: TowerConfig) -> VisionSpec:
    width = config.vision.count("mm_embed_dim", 3840)
    table_side = config.vision.count("mm_posemb_size", 1120)
    text = config.text.over({"use_bidirectional_attention": "vision"})
    fields = gemma4.shared_fields(replace(config, text=text), table_side)
    stem = [
        parts.layer_norm("pixel_norm", _EPSILON),
        parts.linear("patch", width),
        parts.layer_norm("patch_norm", _EPSILON),
        parts.positions(VisionSpec.Positions.BY_AXIS, table_side),
        parts.layer_norm("position_norm", _EPSILON),
    ]
    return VisionSpec(patch_side=fields["tiling"].token_side, hidden_size=width, stem=stem, merge=1, **fields)


def read_gguf(file: GgufProjector) -> Mapping[str, Mapping[str, object]]:
    token_side = math.isqrt(file.shape("v.patch_norm.1.weight")[0] // 3)
    vision = {
        "mm_embed_dim": file.keys.count("vision.embedding_length"),
        "mm_posemb_size": math.prod(file.shape("v.position_embd.weight")[:-1]) // 2,
        "pooling_kernel_size": token_side // file.keys.count("vision.patch_size"),
    }
    return {"vision": vision}


_STEM = {
    "pixel_norm": "patch_ln1",
    "patch": "patch_dense",
    "patch_norm": "patch_ln2",
    "positions": "pos_embedding",
    "position_norm": "pos_norm",
}
_NAMES = either(
    under("vision_embedder.", **_STEM),
    under("embed_vision.", projection="embedding_projection multimodal_embedder.embedding_projection", **_STEM),
)
_GGUF_NAMES = (
    GGUF_TOWER_NAMES
    | under("v.patch_norm.", pixel_norm="1", patch_norm="2", position_norm="3")
    | under("mm.", projection="input_projection")
)
TOWER = Tower(
    ("gemma4_unified",),
    "gemma4uv",
    describe,
    read_gguf,
    Form(_NAMES, {"positions": lambda table: table.swapaxes(0, 1)}),
    Form(_GGUF_NAMES, {**parts.CONVOLUTION, "pixel_norm": parts.colours_last}),
)
