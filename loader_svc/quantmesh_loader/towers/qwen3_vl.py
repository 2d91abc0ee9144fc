"""Qwen3-VL and Qwen3.5: one tile of any shape, RoPE over rows and columns, and M-RoPE in the decoder."""

from collections.abc import Mapping

import numpy as np
from PIL.Image import Resampling

from quantmesh_loader.spec.config import require
from quantmesh_loader.spec.names import under
from quantmesh_loader.spec.tower import GGUF_TOWER_NAMES, Form, GgufProjector, Tower, TowerConfig
from quantmesh_loader.towers import _parts as parts
from quantmesh_protos.entry import has_ngram_table
from quantmesh_protos.v1.vision_pb2 import Tiling, VisionSpec

_DEFAULTS = {"hidden_size": 1152, "intermediate_size": 4304, "patch_size": 16}
_EPSILON = 1e-6
# An mmproj file has no bounds for an image. The least is that of the published models, and the most is llama.cpp's.
_GGUF_MIN_PIXELS = 256 * 256
_GGUF_MAX_TOKENS = 4096


def describe(config: TowerConfig) -> VisionSpec:
    vision = config.vision.over(_DEFAULTS)
    vision = vision.over(
        {"num_hidden_layers": vision.count("depth", 27), "num_attention_heads": vision.count("num_heads", 16)}
    )
    processor = config.processor.over(parts.CLIP_COLOURS)
    is_after_qwen3_vl = config.decoder.architecture.startswith(("qwen3_5", "qwen4"))
    width = vision.count("hidden_size")
    patch_side = vision.count("patch_size")
    merge = vision.count("spatial_merge_size", 2)
    require(processor, "patch_size", patch_side)
    require(processor, "merge_size", merge)

    blocks = parts.blocks(vision, norm=VisionSpec.Norm(centres=True, epsilon=_EPSILON))
    frequencies = parts.rope_frequencies(vision, 10000, blocks.head_size // 4)
    parts.turn_by_halves(blocks, frequencies, frequencies, rows_first=True)

    def merger(name: str, suffix: str = "") -> list[VisionSpec.Step]:
        first = parts.linear(f"{name}_up{suffix}", width * merge**2, then="gelu")
        return [first, parts.linear(f"{name}_down{suffix}", config.decoder.hidden_size)]

    projectors = [VisionSpec.Projector(steps=merger("merger"))]
    deep_blocks = [] if is_after_qwen3_vl else vision.get("deepstack_visual_indexes", list, [8, 16, 24])
    if deep_blocks != [block for block in range(blocks.count) if block in deep_blocks]:
        raise vision.error(f"deepstack_visual_indexes should be rising numbers below {blocks.count}")
    for index, block in enumerate(deep_blocks):
        steps = [parts.layer_norm(f"deep_norm.{index}", _EPSILON), *merger("deep", f".{index}")]
        projectors.append(VisionSpec.Projector(steps=steps, block=block))

    size = processor.section("size")
    tiling = Tiling(
        kind=Tiling.QWEN,
        token_side=patch_side * merge,
        min_pixels=processor.count("min_pixels", size.count("shortest_edge", 56 * 56)),
        max_pixels=processor.count(
            "max_pixels", size.count("longest_edge", 28 * 28 * 1280, most=1 << 32), most=1 << 32
        ),
    )
    grid_side = parts.square_side(vision, "num_position_embeddings", 2304)
    return VisionSpec(
        tiling=tiling,
        patch_side=patch_side,
        hidden_size=width,
        stem=[parts.linear("patch", width), parts.positions(VisionSpec.Positions.ALIGNED_GRID, grid_side)],
        blocks=blocks,
        final_steps=[parts.layer_norm("final_norm", _EPSILON)],
        merge=merge,
        projectors=projectors,
        rope_axes=_rope_axes(config, [11, 11, 10] if is_after_qwen3_vl else [24, 20, 20]),
        stand_in_token=_hashed_image_token(config),
        **parts.pixels(processor, Resampling.BICUBIC),
    )


def _hashed_image_token(config: TowerConfig) -> int:
    """A decoder with n-grams hashes this token at an image's positions. To the others, no token matters there."""
    if not has_ngram_table(config.decoder):
        return 0
    return config.wrapper.count("image_token_id", 248056, least=0, most=config.decoder.vocab_size - 1)


def _rope_axes(config: TowerConfig, default_sections: list[int]) -> list[int]:
    """The pairs take time, the row and the column in turn, until an axis has had its section. The rest take time."""
    rope = config.text.section("rope_scaling").over(config.text.section("rope_parameters"))
    sections = rope.get("mrope_section", list, default_sections)
    if len(sections) != 3 or not all(type(section) is int for section in sections):
        raise rope.error("mrope_section should have three whole numbers")
    pairs = range(len(config.decoder.ropes[0].frequencies))
    return [pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in pairs]


def read_gguf(file: GgufProjector) -> Mapping[str, Mapping[str, object]]:
    if "rope.dimension_sections" not in file.model_keys:
        raise file.keys.error("this projector is for a model with M-RoPE, such as Qwen3-VL or Qwen3.5")
    merge = file.keys.count("vision.spatial_merge_size", 2)
    most = _GGUF_MAX_TOKENS * (merge * file.keys.count("vision.patch_size")) ** 2
    is_deep = np.ravel(file.keys.values.get("vision.is_deepstack_layers", []))
    # Where a file with n-grams names no token for images, llama.cpp hashes the end token.
    image_token = file.model_keys.values.get("ple.image_token_id") or file.model_keys.values.get("ple.eos_token_id")
    return {
        "wrapper": {"image_token_id": image_token},
        "vision": {
            "spatial_merge_size": merge,
            "num_position_embeddings": file.shape("v.position_embd.weight")[0],
            "deepstack_visual_indexes": np.flatnonzero(is_deep).tolist(),
        },
        "text": {
            "rope_scaling": {"mrope_section": np.ravel(file.model_keys.values["rope.dimension_sections"])[:3].tolist()}
        },
        "processor": {
            "min_pixels": file.keys.count("vision.image_min_pixels", _GGUF_MIN_PIXELS),
            "max_pixels": file.keys.count("vision.image_max_pixels", most, most=1 << 32),
        },
    }


_NAMES = (
    under("visual.", patch="patch_embed.proj", positions="pos_embed")
    | under(
        "visual.blocks.{layer}.",
        mixer_norm="norm1",
        query="attn.qkv",
        key="attn.qkv",
        value="attn.qkv",
        output="attn.proj",
        mlp_norm="norm2",
        up="mlp.linear_fc1",
        down="mlp.linear_fc2",
    )
    | under("visual.merger.", final_norm="norm", merger_up="linear_fc1", merger_down="linear_fc2")
    | under("visual.deepstack_merger_list.{index}.", deep_norm="norm", deep_up="linear_fc1", deep_down="linear_fc2")
)
_GGUF_NAMES = (
    GGUF_TOWER_NAMES
    | under("mm.", merger_up="0", merger_down="2")
    | under("v.deepstack.{layer}.", deep_norm="norm", deep_up="fc1", deep_down="fc2")
)
TOWER = Tower(
    ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_moe", "qwen4_exp"),
    "qwen3vl_merger",
    describe,
    read_gguf,
    Form(_NAMES, parts.CONVOLUTION),
    Form(_GGUF_NAMES, parts.CONVOLUTION),
)
