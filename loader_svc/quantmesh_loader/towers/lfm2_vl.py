"""LFM2-VL: SigLIP2 over a small image of any shape, or over square tiles and a thumbnail."""

from collections.abc import Mapping

from PIL.Image import Resampling

from quantmesh_loader.spec.config import require
from quantmesh_loader.spec.names import either, under
from quantmesh_loader.spec.tower import GGUF_TOWER_NAMES, Form, GgufProjector, Tower, TowerConfig
from quantmesh_loader.towers import _parts as parts
from quantmesh_protos.v1.vision_pb2 import Tiling, VisionSpec

_MAX_TILES = 64


def describe(config: TowerConfig) -> VisionSpec:
    wrapper = config.wrapper
    vision = config.vision.over(parts.SIGLIP_DEFAULTS | {"patch_size": 16})
    processor = config.processor
    merge = wrapper.count("downsample_factor", 2)
    require(processor, "downsample_factor", merge)
    require(processor, "encoder_patch_size", vision.count("patch_size"))
    require(processor, "use_image_special_tokens", True)
    token_side = vision.count("patch_size") * merge
    splits = processor.get("do_image_splitting", bool, True)
    max_tiles = processor.count("max_tiles", 10, most=_MAX_TILES) if splits else 1
    tiling = Tiling(
        kind=Tiling.LFM2,
        token_side=token_side,
        tile_side=processor.count("tile_size", 512),
        min_pixels=processor.count("min_image_tokens", 64) * token_side**2,
        max_pixels=processor.count("max_image_tokens", 256) * token_side**2,
        min_tiles=processor.count("min_tiles", min(2, max_tiles), most=max_tiles) if splits else 1,
        max_tiles=max_tiles,
        tolerance=processor.number("max_pixels_tolerance", 2),
        has_overview=processor.get("use_thumbnail", bool, True),
    )
    if tiling.tile_side % token_side:
        raise processor.error(f"tiles of {tiling.tile_side} pixels do not fit the tower")
    activation = parts.activation(wrapper, "projector_hidden_act", "gelu")
    steps = [
        parts.linear("projection_up", wrapper.count("projector_hidden_size", 2560), then=activation),
        parts.linear("projection_down", config.decoder.hidden_size),
    ]
    if wrapper.get("projector_use_layernorm", bool, True):
        steps.insert(0, parts.layer_norm("projection_norm", 1e-5))
    return VisionSpec(
        tiling=tiling,
        merge=merge,
        projectors=[VisionSpec.Projector(steps=steps)],
        **parts.pixels(processor, Resampling.BILINEAR),
        **parts.siglip(vision, parts.square_side(vision, "num_patches", 256)),
    )


def read_gguf(file: GgufProjector) -> Mapping[str, Mapping[str, object]]:
    keys = file.keys
    return {
        "wrapper": {
            "downsample_factor": keys.count("vision.projector.scale_factor", 2),
            "projector_hidden_size": file.shape("mm.1.weight")[0],
            "projector_use_layernorm": "mm.input_norm.weight" in file.shapes,
        },
        "vision": {"num_patches": file.shape("v.position_embd.weight")[0]},
        "processor": {
            "min_tiles": keys.count("vision.preproc_min_tiles", 2),
            "max_tiles": keys.count("vision.preproc_max_tiles", 10),
            "tile_size": keys.count("vision.preproc_tile_size", 512),
            "max_pixels_tolerance": keys.number("vision.preproc_max_pixels_tolerance", 2),
        },
    }


_NAMES = either(
    parts.siglip_names("vision_tower.vision_model.", "vision_tower."),
    under("multi_modal_projector.", projection_norm="layer_norm", projection_up="linear_1", projection_down="linear_2"),
)
_GGUF_NAMES = GGUF_TOWER_NAMES | under("mm.", projection_norm="input_norm", projection_up="1", projection_down="2")
TOWER = Tower(("lfm2_vl",), "lfm2", describe, read_gguf, Form(_NAMES), Form(_GGUF_NAMES, parts.CONVOLUTION))
