"""Gemma 3: SigLIP over one square, whose patches are averaged. Its tokens see each other both ways in the decoder."""

from collections.abc import Mapping

import numpy as np
from PIL.Image import Resampling

from quantmesh_loader.spec.config import require
from quantmesh_loader.spec.names import either, under
from quantmesh_loader.spec.tower import GGUF_TOWER_NAMES, Form, GgufProjector, Tower, TowerConfig
from quantmesh_loader.towers import _parts as parts
from quantmesh_protos.v1.vision_pb2 import Tiling, VisionSpec


def describe(config: TowerConfig) -> VisionSpec:
    vision = config.vision.over(parts.SIGLIP_DEFAULTS | {"patch_size": 16})
    side = vision.count("image_size", 224)
    require(config.processor, "size", {"height": side, "width": side})
    require(config.processor, "do_pan_and_scan", False)
    patches_per_side = side // vision.count("patch_size")
    tokens_per_side = parts.square_side(config.wrapper, "mm_tokens_per_image", 256)
    merge, remainder = divmod(patches_per_side, tokens_per_side)
    if remainder or not merge:
        raise vision.error(f"{patches_per_side} patches on a side do not make {tokens_per_side} tokens")
    steps = [
        parts.rms_norm("projection_norm", vision.number("layer_norm_eps", 1e-6)),
        parts.linear("projection", config.decoder.hidden_size),
    ]
    return VisionSpec(
        tiling=Tiling(kind=Tiling.GEMMA3, token_side=merge * vision.count("patch_size"), tile_side=side),
        merge=merge,
        join=VisionSpec.AVERAGE,
        projectors=[VisionSpec.Projector(steps=steps)],
        two_way=VisionSpec.ALL_LAYERS,
        max_span=tokens_per_side**2,
        **parts.pixels(config.processor, Resampling.BILINEAR),
        **parts.siglip(vision, patches_per_side),
    )


def read_gguf(file: GgufProjector) -> Mapping[str, Mapping[str, object]]:
    patches_per_side = file.keys.count("vision.image_size") // file.keys.count("vision.patch_size")
    tokens_per_side = patches_per_side // file.keys.count("vision.projector.scale_factor", 4)
    return {"wrapper": {"mm_tokens_per_image": tokens_per_side**2}}


_NAMES = either(
    parts.siglip_names("vision_tower.vision_model.", "vision_tower."),
    under("multi_modal_projector.", projection_norm="mm_soft_emb_norm", projection="mm_input_projection_weight"),
)
_LAYOUTS = {**parts.CONVOLUTION, "projection": np.transpose}
TOWER = Tower(
    ("gemma3",),
    "gemma3",
    describe,
    read_gguf,
    Form(_NAMES, _LAYOUTS | {"projection_norm": lambda weight: weight + 1}),
    Form(GGUF_TOWER_NAMES | under("mm.", projection_norm="soft_emb_norm", projection="input_projection"), _LAYOUTS),
)
