"""Gemma 4: wider heads in the full-attention layers. Some sizes have KV sharing, per-layer embeddings or experts."""

import math
from collections import Counter
from typing import Any

import numpy as np

from quantmesh_kernels.weight import QuantWeight
from quantmesh_loader.checkpoint import Tensor
from quantmesh_loader.families import gemma2
from quantmesh_loader.settings import Settings
from quantmesh_loader.spec import config as read
from quantmesh_loader.spec import gguf_keys
from quantmesh_loader.spec.family import Family, Gguf
from quantmesh_loader.spec.names import GGUF_LAYER, GGUF_NAMES, HF_LAYER, under
from quantmesh_loader.spec.rope import full_and_sliding, make_rope
from quantmesh_loader.spec.tensor_spec import TensorSpec
from quantmesh_protos.v1.model_pb2 import ModelSpec

_FULL_ROPE, _SLIDING_ROPE = range(2)
# `per_layer_config` may change only these keys.
_LAYER_KEYS = ("head_dim", "num_key_value_heads")
DEFAULTS = {
    "global_head_dim": 512,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "hidden_size_per_layer_input": 256,
    "max_position_embeddings": 131072,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "rope_parameters": {
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}
    },
    "sliding_window": 512,
    "tie_word_embeddings": True,
    "vocab_size": 262144,
}
_NAMES = (
    {**gemma2.FAMILY.names}
    | under(
        "model.",
        layer_embedding="embed_tokens_per_layer",
        layer_projection="per_layer_model_projection",
        layer_projection_norm="per_layer_projection_norm",
    )
    | under(
        HF_LAYER,
        router="router.proj",
        router_norm="router.scale",
        route_scales="router.per_expert_scale",
        experts_norm="pre_feedforward_layernorm_2",
        expert_gate="experts.{expert}.gate_proj experts.gate_up_proj",
        expert_up="experts.{expert}.up_proj experts.gate_up_proj",
        expert_down="experts.{expert}.down_proj experts.down_proj",
        post_dense_norm="post_feedforward_layernorm_1",
        post_experts_norm="post_feedforward_layernorm_2",
        input_gate="per_layer_input_gate",
        input_projection="per_layer_projection",
        post_input_norm="post_per_layer_input_norm",
        output_scale="layer_scalar",
    )
)
NAMES_IN_GGUF = (
    GGUF_NAMES
    | under(
        "",
        layer_embedding="per_layer_token_embd",
        layer_projection="per_layer_model_proj",
        layer_projection_norm="per_layer_proj_norm",
    )
    | under(
        GGUF_LAYER,
        router_norm="ffn_gate_inp.scale",
        route_scales="ffn_down_exps.scale",
        experts_norm="pre_ffw_norm_2",
        post_dense_norm="post_ffw_norm_1",
        post_experts_norm="post_ffw_norm_2",
        input_gate="inp_gate",
        input_projection="proj",
        post_input_norm="post_norm",
        output_scale="layer_output_scale",
    )
)


def describe(config: Settings) -> ModelSpec:
    norm = read.rms_norm(config)
    mlp = read.mlp(config, activation_key="hidden_activation")
    attentions = _attentions(config)
    shared: dict[str, Any] = {"post_mixer_norm": norm, "post_mlp_norm": norm, "scales_output": True} | _experts(config)
    layers = []
    for attention in attentions:
        layers.append(read.layer(config, attention=attention, mlp=mlp, **shared))
        if attention.HasField("cache_of") and config.get("use_double_wide_mlp", bool, False):
            layers[-1].mlp.size *= 2
    full, sliding = full_and_sliding(config, 1e4)
    sizes = {attention.rope: attention.head_size for attention in attentions}
    spec = read.model(
        config,
        layers,
        ropes=[make_rope(full, sizes[_FULL_ROPE]), make_rope(sliding, sizes.get(_SLIDING_ROPE, 2))],
        embedding_scale=math.sqrt(config.count("hidden_size")),
        logit_cap=config.number("final_logit_softcapping", 0),
    )
    if size := config.count("hidden_size_per_layer_input", 0, least=0):
        spec.layer_inputs.CopyFrom(ModelSpec.LayerInputs(size=size, activation=mlp.activation, norm=norm))
    return spec


def _attentions(config: Settings) -> list[ModelSpec.Attention]:
    norm = read.rms_norm(config)
    windows = read.windows(config, lambda index: (index + 1) % 6 != 0)
    # In transformers the last layer has full attention, whatever the config says.
    windows[-1] = 0
    attentions: list[ModelSpec.Attention] = []
    # For each window size, this is the index of the last layer that has a KV cache of its own.
    last_with_cache: dict[int, int] = {}
    for index, window in enumerate(windows):
        attention = read.attention(
            _layer_config(config, index, window),
            scale=1,
            window=window,
            rope=_SLIDING_ROPE if window else _FULL_ROPE,
            qk_norm=norm,
            value_norm=ModelSpec.Norm(epsilon=norm.epsilon, weightless=True),
            values_are_keys=not window and config.get("attention_k_eq_v", bool, False),
        )
        if window in last_with_cache and attention != attentions[last_with_cache[window]]:
            raise config.error("per_layer_config gives layers of one type different heads, which is not supported")
        if index not in _kv_sharing_layers(config):
            last_with_cache[window] = index
        elif window in last_with_cache:
            attention.cache_of = last_with_cache[window]
        else:
            raise config.error(f"num_kv_shared_layers leaves layer {index} no cache of its type to read")
        attentions.append(attention)
    return attentions


def _layer_config(config: Settings, index: int, window: int) -> Settings:
    if "per_layer_config" in config:
        by_layer = config.section("per_layer_config")
        layer_key = next((key for key in by_layer.values if key.zfill(4) == f"{index:04}"), "")
        overrides = by_layer.section(layer_key)
        if unsupported := [key for key in overrides.values if key not in _LAYER_KEYS]:
            raise overrides.error(f"{unsupported[0]} cannot differ between layers")
        return overrides.over(config)
    if window:
        return config
    wider = {"head_dim": config.count("global_head_dim")}
    if config.get("attention_k_eq_v", bool, False) and "num_global_key_value_heads" in config:
        wider["num_key_value_heads"] = config.count("num_global_key_value_heads")
    return config.updated(wider)


def _kv_sharing_layers(config: Settings) -> range:
    count = read.layer_count(config)
    return range(count - config.count("num_kv_shared_layers", 0, least=0, most=count), count)


def _experts(config: Settings) -> dict[str, Any]:
    """Gives a layer's fields for the experts beside its MLP."""
    if not config.get("enable_moe_block", bool, False):
        return {}
    count = config.count("num_experts", most=4096)
    experts = ModelSpec.Experts(
        count=count,
        active=config.count("top_k_experts", most=count),
        renormalize=True,
        mlp=read.mlp(config, "moe_intermediate_size", "hidden_activation"),
        scaled_by_expert=True,
    )
    norms = ("router_norm", "experts_norm", "post_dense_norm", "post_experts_norm")
    return {"experts": experts, **dict.fromkeys(norms, read.rms_norm(config))}


def _unused_tensors(config: Settings) -> str:
    """Matches the key and value weights that published checkpoints keep in layers that read another's cache."""
    layers = "|".join(map(str, _kv_sharing_layers(config)))
    return rf".*\b(layers|blk)\.({layers})\.(self_attn\.[kv]_(proj|norm)|attn_[kv](_norm)?)\."


def _scale_router_norm(model: ModelSpec, spec: TensorSpec, tensor: Tensor) -> Tensor:
    """Folds the constant factor on the router's input into the weight of its norm."""
    if spec.role != "router_norm":
        return tensor
    return tensor.map(lambda weight: QuantWeight(weight.dequantize() * np.float32(model.hidden_size**-0.5)))


def from_gguf(metadata: Settings) -> dict[str, Any]:
    widths = gguf_keys.by_layer(metadata, "feed_forward_length")
    kv_heads = gguf_keys.by_layer(metadata, "attention.head_count_kv")
    slides = metadata.get("attention.sliding_window_pattern", np.ndarray)
    sizes = {True: metadata.count("attention.key_length_swa"), False: metadata.count("attention.key_length")}
    by_layer = {
        str(index): {"head_dim": sizes[bool(is_sliding)], "num_key_value_heads": head_count}
        for index, (is_sliding, head_count) in enumerate(zip(slides, kv_heads, strict=False))
    }
    config = gguf_keys.sliding_window(metadata) | gguf_keys.window_pattern(metadata)
    config |= {
        "final_logit_softcapping": metadata.number("final_logit_softcapping", 0),
        "hidden_size_per_layer_input": metadata.count("embedding_length_per_layer_input", 0, least=0),
        "intermediate_size": widths[0],
        "num_kv_shared_layers": metadata.count("attention.shared_kv_layers", 0, least=0),
        "per_layer_config": by_layer,
        "rope_parameters": {
            "sliding_attention": {
                "rope_theta": metadata.number("rope.freq_base_swa", 1e4),
                "partial_rotary_factor": metadata.count("rope.dimension_count_swa", sizes[True]) / sizes[True],
            }
        },
        "use_double_wide_mlp": widths[-1] != widths[0],
    }
    if experts := metadata.count("expert_count", 0, least=0):
        config |= {"enable_moe_block": True, "num_experts": experts}
        config["top_k_experts"] = metadata.count("expert_used_count")
        config["moe_intermediate_size"] = metadata.count("expert_feed_forward_length")
    return config


def _from_tensors(counts: Counter[str]) -> dict[str, Any]:
    return {"attention_k_eq_v": counts["attn_v.weight"] < counts["attn_k.weight"]}


FAMILY = Family(
    "gemma4_text",
    "Gemma4ForCausalLM",
    describe,
    Gguf("gemma4", from_gguf, _from_tensors, names=NAMES_IN_GGUF, adjust=_scale_router_norm),
    DEFAULTS,
    _NAMES,
    overflows_float16=True,
    wrappers=("gemma4",),
    adjust=_scale_router_norm,
    unused_tensors=_unused_tensors,
    exports=False,
)
