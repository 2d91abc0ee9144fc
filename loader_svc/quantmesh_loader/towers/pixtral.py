"""Mistral 3 and Ministral 3: Pixtral's tower over one tile of any shape, with RoPE as its only positions."""

from collections.abc import Mapping

import numpy as np
from PIL.Image import Resampling

from quantmesh_loader.spec.config import require
from quantmesh_loader.spec.names import under
from quantmesh_loader.spec.tower import GGUF_TOWER_NAMES, Form, GgufProjector, Tower, TowerConfig
from quantmesh_loader.towers import _parts as parts
from quantmesh_protos.v1.vision_pb2 import Tiling, VisionSpec

_DEFAULTS = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "num_attention_heads": 16}
_EPSILON = 1e-5


def describe(config: TowerConfig) -> VisionSpec:
    vision = config.vision.over(_DEFAULTS | {"hidden_act": "gelu"})
    processor = config.processor.over(parts.CLIP_COLOURS)
    require(config.wrapper, "vision_feature_layer", -1)
    width = vision.count("hidden_size")
    patch_side = vision.count("patch_size", 16)
    merge = config.wrapper.count("spatial_merge_size", 2)
    blocks = parts.blocks(vision, gated=True, norm=VisionSpec.Norm(epsilon=_EPSILON))
    frequencies = parts.rope_frequencies(vision, 10000, blocks.head_size // 2)
    parts.turn_by_halves(blocks, frequencies[0::2], frequencies[1::2], rows_first=True)
    activation = parts.activation(config.wrapper, "projector_hidden_act", "gelu")
    steps = [
        parts.linear("merger", width),
        parts.linear("projection_up", config.decoder.hidden_size, then=activation),
        parts.linear("projection_down", config.decoder.hidden_size),
    ]
    longest_side = processor.section("size").count("longest_edge", 1024)
    return VisionSpec(
        tiling=Tiling(kind=Tiling.PIXTRAL, token_side=patch_side * merge, longest_side=longest_side),
        patch_side=patch_side,
        hidden_size=width,
        stem=[parts.linear("patch", width), parts.rms_norm("first_norm", _EPSILON)],
        blocks=blocks,
        final_steps=[parts.rms_norm("final_norm", config.decoder.final_norm.epsilon)],
        merge=merge,
        join=VisionSpec.BY_CHANNEL,
        projectors=[VisionSpec.Projector(steps=steps)],
        **parts.pixels(processor, Resampling.BICUBIC),
    )


def read_gguf(file: GgufProjector) -> Mapping[str, Mapping[str, object]]:
    return {
        "wrapper": {"spatial_merge_size": file.keys.count("vision.spatial_merge_size", 1)},
        "vision": {"hidden_act": "silu" if file.keys.get("use_silu", bool, False) else "gelu"},
        "processor": {"size": {"longest_edge": file.keys.count("vision.image_size")}},
    }


_NAMES = (
    under("vision_tower.", patch="patch_conv", first_norm="ln_pre")
    | under(
        "vision_tower.transformer.layers.{layer}.",
        mixer_norm="attention_norm",
        query="attention.q_proj",
        key="attention.k_proj",
        value="attention.v_proj",
        output="attention.o_proj",
        mlp_norm="ffn_norm",
        gate="feed_forward.gate_proj",
        up="feed_forward.up_proj",
        down="feed_forward.down_proj",
    )
    | under(
        "multi_modal_projector.",
        final_norm="norm",
        merger="patch_merger.merging_layer",
        projection_up="linear_1",
        projection_down="linear_2",
    )
)
_GGUF_NAMES = GGUF_TOWER_NAMES | under(
    "mm.", final_norm="input_norm", merger="patch_merger", projection_up="1", projection_down="2"
)
TOWER = Tower(
    ("mistral3",),
    "pixtral",
    describe,
    read_gguf,
    Form(_NAMES, parts.CONVOLUTION),
    # The converter puts each pair that RoPE rotates side by side.
    Form(_GGUF_NAMES, parts.CONVOLUTION, head_order=lambda size: np.r_[0:size:2, 1:size:2]),
)
