"""Gemma 2: norms around each part, soft caps, and a sliding window in every other layer."""

import math
from collections.abc import Callable
from typing import Any

from quantmesh_loader.settings import Settings
from quantmesh_loader.spec import config as read
from quantmesh_loader.spec import gguf_keys
from quantmesh_loader.spec.family import Family, Gguf
from quantmesh_loader.spec.names import HF_LAYER, HF_NAMES, under
from quantmesh_protos.v1.model_pb2 import ModelSpec

DEFAULTS = {
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}


def make_model(config: Settings, attention_fields: Callable[[int], dict[str, Any]], **fields: Any) -> ModelSpec:
    """Builds what Gemma 2 and 3 share. `attention_fields` is given each layer's window."""
    norm = read.rms_norm(config)
    mlp = read.mlp(config, activation_key="hidden_activation")
    scale = (config.number("query_pre_attn_scalar") or read.head_size(config)) ** -0.5
    layers = []
    for window in read.windows(config, lambda index: (index + 1) % config.count("sliding_window_pattern") != 0):
        attention = read.attention(config, window=window, scale=scale, **attention_fields(window))
        layers.append(read.layer(config, attention=attention, mlp=mlp, post_mixer_norm=norm, post_mlp_norm=norm))
    embedding_scale = math.sqrt(config.count("hidden_size"))
    logit_cap = config.number("final_logit_softcapping", 0)
    return read.model(config, layers, embedding_scale=embedding_scale, logit_cap=logit_cap, **fields)


def describe(config: Settings) -> ModelSpec:
    return make_model(config, lambda _: {"soft_cap": config.number("attn_logit_softcapping", 0)})


def from_gguf(metadata: Settings, layers_of_27b: int = 46, default_window: int = 4096) -> dict[str, Any]:
    config = gguf_keys.sliding_window(metadata, default_window)
    # GGUF has no key for the attention scale. It follows from the head size, except in the 27B model.
    width = metadata.count("embedding_length") // metadata.count("attention.head_count")
    is_27b = metadata.count("block_count") == layers_of_27b
    config["query_pre_attn_scalar"] = width if is_27b else metadata.count("attention.key_length", width)
    for key in ("attn_logit_softcapping", "final_logit_softcapping"):
        if key in metadata:
            config[key] = metadata.number(key) or None
    return config | gguf_keys.window_pattern(metadata)


FAMILY = Family(
    "gemma2",
    "Gemma2ForCausalLM",
    describe,
    Gguf("gemma2", from_gguf),
    defaults=DEFAULTS
    | {
        "attn_logit_softcapping": 50,
        "final_logit_softcapping": 30,
        "max_position_embeddings": 8192,
        "sliding_window_pattern": 2,
    },
    names=HF_NAMES
    | under(
        HF_LAYER,
        post_mixer_norm="post_attention_layernorm",
        mlp_norm="pre_feedforward_layernorm",
        post_mlp_norm="post_feedforward_layernorm",
    ),
    norm_offset=1,
    overflows_float16=True,
    converts_for_vllm=True,
)
