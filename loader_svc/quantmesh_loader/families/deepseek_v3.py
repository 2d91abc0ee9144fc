"""DeepSeek V3 and R1: GLM-4.5's experts, with latent attention."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from quantmesh_kernels.panels import PANEL
from quantmesh_kernels.weight import QuantWeight
from quantmesh_loader.checkpoint import Rows, Tensor
from quantmesh_loader.families import glm4_moe
from quantmesh_loader.settings import Settings
from quantmesh_loader.spec import config as read
from quantmesh_loader.spec.family import Family, Gguf
from quantmesh_loader.spec.names import GGUF_LAYER, HF_LAYER, under
from quantmesh_loader.spec.rope import make_rope, rope_settings, scaling_kind
from quantmesh_loader.spec.tensor_spec import Shape, TensorSpec
from quantmesh_protos.v1.model_pb2 import ModelSpec

# transformers uses this epsilon for the latents, whatever the config says.
_LATENT_NORM = ModelSpec.Norm(epsilon=1e-6)
# The roles of each of these pairs are stored in one module.
_QUERY_ROLES = ("query", "rotary_query")
_KV_DOWN_ROLES = ("latent", "rotary_key")
_KV_UP_ROLES = ("latent_key", "latent_value")
# These are DeepSeek V3's hidden size and its number of experts.
_PUBLISHED_SHAPE = (7168, 256)
_DEFAULTS = {
    "first_k_dense_replace": 3,
    "kv_lora_rank": 512,
    "max_position_embeddings": 4096,
    "n_group": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "rope_interleave": True,
    "routed_scaling_factor": 2.5,
    "topk_group": 4,
    "v_head_dim": 128,
}
_NAMES = glm4_moe.NAMES | under(
    HF_LAYER + "self_attn.",
    **dict.fromkeys(_QUERY_ROLES, "q_b_proj q_proj"),
    **dict.fromkeys(_KV_DOWN_ROLES, "kv_a_proj_with_mqa"),
    **dict.fromkeys(_KV_UP_ROLES, "kv_b_proj"),
    query_latent="q_a_proj",
    query_latent_norm="q_a_layernorm",
    latent_norm="kv_a_layernorm",
)
_NAMES_IN_GGUF = glm4_moe.NAMES_IN_GGUF | under(
    GGUF_LAYER,
    **dict.fromkeys(_QUERY_ROLES, "attn_q_b attn_q"),
    **dict.fromkeys(_KV_DOWN_ROLES, "attn_kv_a_mqa"),
    latent_key="attn_k_b attn_kv_b",
    latent_value="attn_v_b attn_kv_b",
    query_latent="attn_q_a",
    query_latent_norm="attn_q_a_norm",
    latent_norm="attn_kv_a_norm",
)


def describe(config: Settings) -> ModelSpec:
    attention = ModelSpec.LatentAttention(
        heads=config.count("num_attention_heads", most=4096),
        latent_size=config.count("kv_lora_rank", most=4096),
        key_size=config.count("qk_nope_head_dim", most=4096),
        rotary_size=config.count("qk_rope_head_dim", most=4096),
        value_size=config.count("v_head_dim", most=4096),
        query_rank=config.count("q_lora_rank", 0, least=0),
        norm=_LATENT_NORM,
    )
    if attention.latent_size % PANEL or attention.value_size % PANEL:
        raise config.error(f"kv_lora_rank and v_head_dim should be multiples of {PANEL}")
    rope = rope_settings(config)
    attention.scale = (attention.key_size + attention.rotary_size) ** -0.5 * _yarn_gain(rope) ** 2
    layers = glm4_moe.make_layers(config, latent_attention=attention)
    return read.model(config, layers, ropes=[make_rope(rope, attention.rotary_size)])


def _yarn_gain(rope: Settings) -> float:
    if scaling_kind(rope) == "default":
        return 1
    return 1 + 0.1 * rope.number("mscale_all_dim", 0) * math.log(max(rope.number("factor", 1), 1))


def _head_count(layer: ModelSpec.Layer) -> int:
    return layer.latent_attention.heads


def _stored_shape(model: ModelSpec, spec: TensorSpec) -> Shape:
    if spec.role != "latent_key":
        return spec.shape
    attention = model.layers[spec.layer or 0].latent_attention
    return attention.heads * attention.key_size, attention.latent_size


def _transpose_keys(model: ModelSpec, spec: TensorSpec, tensor: Tensor) -> Tensor:
    """Transposes each head's key projection. Groups of codes cannot follow, so quantized ones become floats."""
    if spec.role != "latent_key":
        return tensor
    key_rows, latent_size = tensor.shape
    key_size = spec.shape[1]

    def read_rows(rows: Rows) -> QuantWeight:
        # Each row of the result is a column of one head's stored block, so whole blocks are read.
        heads, head_of_row = np.unique(rows // latent_size, return_inverse=True)
        stored = tensor.read(np.arange(key_rows).reshape(-1, key_size)[heads].ravel())
        values = stored.codes if stored.is_dense else stored.dequantize()
        by_head = values.reshape(len(heads), key_size, latent_size)
        return QuantWeight(by_head[head_of_row, :, rows % latent_size])

    format_name = tensor.format if tensor.sample().is_dense else "F32"
    return replace(tensor, shape=spec.shape, read=read_rows, format=format_name)


def _from_gguf(metadata: Settings) -> dict[str, Any]:
    # Files from before April 2025 give a head's sizes under the usual keys, and keep kv_b_proj whole.
    suffix = "_mla" if "attention.key_length_mla" in metadata else ""
    if metadata.number("attention.temperature_scale", 0):
        raise metadata.error("deepseek2.attention.temperature_scale is not supported")
    rotary = metadata.count("rope.dimension_count")
    config = glm4_moe.from_gguf(metadata) | {
        "kv_lora_rank": metadata.count("attention.kv_lora_rank"),
        "partial_rotary_factor": 1,
        "q_lora_rank": metadata.count("attention.q_lora_rank", 0, least=0),
        "qk_nope_head_dim": metadata.count(f"attention.key_length{suffix}") - rotary,
        "qk_rope_head_dim": rotary,
        "v_head_dim": metadata.count(f"attention.value_length{suffix}"),
    }
    shape = (metadata.count("embedding_length"), metadata.count("expert_count", 0, least=0))
    if "expert_group_count" not in metadata and shape == _PUBLISHED_SHAPE:
        # Older converters left out the groups of experts, which V3, R1 and their fine-tunes all route by.
        config |= {key: _DEFAULTS[key] for key in ("n_group", "topk_group")}
    mscale_all_dim = 10 * metadata.number("rope.scaling.yarn_log_multiplier", 0)
    if mscale_all_dim:
        magnitude = metadata.number("rope.scaling.yarn_attn_factor", 1)
        config["rope_scaling"] = {"mscale_all_dim": mscale_all_dim, "attention_factor": magnitude}
    return config


FAMILY = Family(
    "deepseek_v3",
    "DeepseekV3ForCausalLM",
    describe,
    Gguf(
        "deepseek2",
        _from_gguf,
        names=_NAMES_IN_GGUF,
        interleaved_rope=True,
        interleaving={_QUERY_ROLES: _head_count},
        older_modules={
            "attn_kv_b": {
                "interleaving": {_KV_UP_ROLES: _head_count},
                "adjust": _transpose_keys,
                "stored_shape": _stored_shape,
            }
        },
    ),
    _DEFAULTS,
    _NAMES,
    bias_flags={"attention_bias": ("query_latent", *_KV_DOWN_ROLES, "output")},
    interleaving={_QUERY_ROLES: _head_count, _KV_UP_ROLES: _head_count},
    adjust=_transpose_keys,
    stored_shape=_stored_shape,
    interleaved_rope=lambda config: config.over(_DEFAULTS).get("rope_interleave", bool, False),
    unused_tensors=glm4_moe.prediction_layers,
    exports=False,
)
