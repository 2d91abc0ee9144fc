"""Idefics3 and SmolVLM: SigLIP over square tiles, and one matrix for each square of patches."""

from collections.abc import Mapping

from PIL.Image import Resampling

from quantmesh_loader.spec.names import either, under
from quantmesh_loader.spec.tower import GGUF_TOWER_NAMES, Form, GgufProjector, Tower, TowerConfig
from quantmesh_loader.towers import _parts as parts
from quantmesh_protos.v1.vision_pb2 import Tiling, VisionSpec

_DEFAULTS = parts.SIGLIP_DEFAULTS | {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}


def describe(config: TowerConfig) -> VisionSpec:
    vision = config.vision.over(_DEFAULTS)
    processor = config.processor
    merge = config.wrapper.count("scale_factor", 2)
    token_side = vision.count("patch_size") * merge
    tile_side = processor.section("max_image_size").count("longest_edge", 364)
    if tile_side != vision.count("image_size", 224) or tile_side // vision.count("patch_size") % merge:
        raise processor.error(f"tiles of {tile_side} pixels do not fit the tower")
    tiling = Tiling(
        kind=Tiling.IDEFICS3,
        token_side=token_side,
        tile_side=tile_side,
        longest_side=processor.section("size").count("longest_edge", 4 * 364),
        max_tiles=0 if processor.get("do_image_splitting", bool, True) else 1,
    )
    return VisionSpec(
        tiling=tiling,
        merge=merge,
        projectors=[VisionSpec.Projector(steps=[parts.linear("projection", config.decoder.hidden_size)])],
        **parts.pixels(processor, Resampling.LANCZOS),
        **parts.siglip(vision, tile_side // vision.count("patch_size")),
    )


def read_gguf(file: GgufProjector) -> Mapping[str, Mapping[str, object]]:
    tile_side = file.keys.count("vision.image_size")
    # Older files do not say how large an image becomes. All published models make it four tiles long.
    longest_side = file.keys.count("vision.preproc_image_size", 4 * tile_side)
    return {
        "wrapper": {"scale_factor": file.keys.count("vision.projector.scale_factor", 2)},
        "processor": {"max_image_size": {"longest_edge": tile_side}, "size": {"longest_edge": longest_side}},
    }


_NAMES = either(parts.siglip_names("vision_model."), under("connector.", projection="modality_projection.proj"))
TOWER = Tower(
    ("idefics3", "smolvlm"),
    "idefics3",
    describe,
    read_gguf,
    Form(_NAMES, parts.CONVOLUTION),
    Form(GGUF_TOWER_NAMES | under("mm.", projection="model.fc"), parts.CONVOLUTION),
)
