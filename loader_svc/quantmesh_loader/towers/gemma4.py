"""Gemma 4: one tile of any shape that fills a budget of tokens, through blocks like those of its decoder."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Resampling

from quantmesh_loader.spec.config import require
from quantmesh_loader.spec.names import under
from quantmesh_loader.spec.tower import GGUF_TOWER_NAMES, Form, GgufProjector, Tower, TowerConfig
from quantmesh_loader.towers import _parts as parts
from quantmesh_protos.v1.vision_pb2 import Tiling, VisionSpec

_DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 16,
    "num_attention_heads": 12,
    "num_key_value_heads": 12,
    "head_dim": 64,
}
# This is the largest budget that the models were trained for.
_MAX_TOKENS = 1120


def describe(config: TowerConfig) -> VisionSpec:
    vision = config.vision.over(_DEFAULTS)
    width = vision.count("hidden_size")
    merge = vision.count("pooling_kernel_size", 3)
    table_side = vision.count("position_embedding_size", 10240)
    blocks = parts.blocks(
        vision,
        scale=1,
        activation=parts.activation(vision, "hidden_activation", "gelu_pytorch_tanh"),
        gated=True,
        norm=VisionSpec.Norm(epsilon=vision.number("rms_norm_eps", 1e-6)),
        post_norms=True,
        head_norms=True,
        clamps=vision.get("use_clipped_linears", bool, False),
    )
    frequencies = parts.rope_frequencies(vision, 100, blocks.head_size // 4)
    parts.turn_by_halves(blocks, frequencies, frequencies, rows_first=False)
    spec = VisionSpec(
        patch_side=vision.count("patch_size", 16),
        hidden_size=width,
        stem=[parts.linear("patch", width), parts.positions(VisionSpec.Positions.BY_AXIS, table_side)],
        blocks=blocks,
        merge=merge,
        join=VisionSpec.AVERAGE,
        join_scale=math.sqrt(width),
        standardizes=vision.get("standardize", bool, False),
        **shared_fields(config, table_side // merge),
    )
    # The tower itself maps the values from 0 to 1 to those from -1 to 1.
    spec.pixel_scales[:] = [2 * scale for scale in spec.pixel_scales]
    spec.pixel_offsets[:] = [2 * offset - 1 for offset in spec.pixel_offsets]
    return spec


def shared_fields(config: TowerConfig, tokens_per_side: int) -> dict[str, Any]:
    """Gives the fields that a model without blocks has too. Its table of positions reaches so many tokens."""
    processor = config.processor.over({"do_normalize": False})
    patch_side = config.vision.count("patch_size", 16)
    merge = config.vision.count("pooling_kernel_size", 3)
    require(processor, "patch_size", patch_side)
    require(processor, "pooling_kernel_size", merge)
    token_side = patch_side * merge
    max_tokens = min(_MAX_TOKENS, tokens_per_side)
    budget = processor.count("max_soft_tokens", 280, most=max_tokens)
    steps = [
        parts.rms_norm("projection_norm", config.vision.number("rms_norm_eps", 1e-6), weightless=True),
        parts.linear("projection", config.decoder.hidden_size),
    ]
    is_two_way = config.text.values.get("use_bidirectional_attention") == "vision"
    return {
        "tiling": Tiling(kind=Tiling.GEMMA4, token_side=token_side, max_pixels=budget * token_side**2),
        "projectors": [VisionSpec.Projector(steps=steps)],
        "two_way": VisionSpec.SLIDING_LAYERS if is_two_way else VisionSpec.NOWHERE,
        "max_span": max_tokens,
        "stand_in_token": config.text.count("pad_token_id", 0, least=0, most=config.decoder.vocab_size - 1),
        **parts.pixels(processor, Resampling.BICUBIC),
    }


def read_gguf(file: GgufProjector) -> Mapping[str, Mapping[str, object]]:
    head_size = file.shape("v.blk.0.attn_q_norm.weight")[0]
    # No key says which models are causal. Of the published ones, those with per-layer inputs are.
    is_causal = file.model_keys.values.get("embedding_length_per_layer_input")
    return {
        "vision": {
            "head_dim": head_size,
            "num_key_value_heads": file.shape("v.blk.0.attn_k.weight")[0] // head_size,
            "rms_norm_eps": file.keys.number("vision.attention.layer_norm_epsilon", 1e-6),
            "pooling_kernel_size": file.keys.count("vision.projector.scale_factor", 3),
            "position_embedding_size": math.prod(file.shape("v.position_embd.weight")[:-1]) // 2,
            "use_clipped_linears": "v.blk.0.attn_q.input_min" in file.shapes,
            "standardize": "v.std_bias" in file.shapes,
        },
        "text": {"use_bidirectional_attention": None if is_causal else "vision"},
    }


def _head_order(head_size: int) -> NDArray[np.intp]:
    """Each half of a stored head has its own pairs, so the second and third quarters change places."""
    return np.arange(head_size).reshape(2, 2, -1).swapaxes(0, 1).ravel()


_NAMES = (
    under("vision_tower.patch_embedder.", patch="input_proj", positions="position_embedding_table")
    | under(
        "vision_tower.encoder.layers.{layer}.",
        mixer_norm="input_layernorm",
        query="self_attn.q_proj.linear",
        key="self_attn.k_proj.linear",
        value="self_attn.v_proj.linear",
        query_norm="self_attn.q_norm",
        key_norm="self_attn.k_norm",
        output="self_attn.o_proj.linear",
        post_mixer_norm="post_attention_layernorm",
        mlp_norm="pre_feedforward_layernorm",
        gate="mlp.gate_proj.linear",
        up="mlp.up_proj.linear",
        down="mlp.down_proj.linear",
        post_mlp_norm="post_feedforward_layernorm",
    )
    | under("vision_tower.", shift="std_bias", scale="std_scale")
    | under("embed_vision.", projection="embedding_projection")
)
_GGUF_NAMES = GGUF_TOWER_NAMES | under("", shift="v.std_bias", scale="v.std_scale", projection="mm.input_projection")
TOWER = Tower(
    ("gemma4",),
    "gemma4v",
    describe,
    read_gguf,
    Form(_NAMES, head_order=_head_order),
    Form(_GGUF_NAMES, parts.CONVOLUTION, _head_order),
)
