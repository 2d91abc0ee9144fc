"""gpt-oss: attention sinks, a window in every other layer, and experts with biases and a clamped SwiGLU."""

from typing import Any

from quantmesh_kernels.ops import SWIGLU_LIMIT, SWIGLU_SLOPE
from quantmesh_loader.settings import Settings
from quantmesh_loader.spec import config as read
from quantmesh_loader.spec import gguf_keys
from quantmesh_loader.spec.family import Family, Gguf
from quantmesh_loader.spec.names import GGUF_LAYER, GGUF_NAMES, HF_LAYER, HF_NAMES, under
from quantmesh_protos.v1.model_pb2 import ModelSpec

_DEFAULTS = {
    "attention_bias": True,
    "head_dim": 64,
    "max_position_embeddings": 131072,
    "num_experts_per_tok": 4,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {"rope_type": "yarn", "factor": 32, "original_max_position_embeddings": 4096, "truncate": False},
    "rope_theta": 150000,
    "sliding_window": 128,
}


def describe(config: Settings) -> ModelSpec:
    read.require(config, "swiglu_limit", SWIGLU_LIMIT)
    read.require(config, "swiglu_alpha", SWIGLU_SLOPE)
    mlp = ModelSpec.Mlp(size=config.count("intermediate_size"), activation=ModelSpec.Mlp.CLAMPED_SWIGLU, gated=True)
    experts = read.experts(config, mlp, renormalize=True)
    layers = [
        read.layer(config, attention=read.attention(config, window=window, sinks=True), experts=experts)
        for window in read.windows(config, lambda index: (index + 1) % config.count("sliding_window_pattern", 2) != 0)
    ]
    return read.model(config, layers)


def _from_gguf(metadata: Settings) -> dict[str, Any]:
    config = gguf_keys.sliding_window(metadata) | gguf_keys.window_pattern(metadata) | gguf_keys.expert_counts(metadata)
    return config | {
        "intermediate_size": metadata.count("expert_feed_forward_length"),
        # The first files lack this key, and the published model does not truncate.
        "rope_scaling": {"truncate": metadata.get("rope.scaling.yarn_truncate", bool, False)},
    }


FAMILY = Family(
    "gpt_oss",
    "GptOssForCausalLM",
    describe,
    Gguf(
        "gpt-oss", _from_gguf, names=GGUF_NAMES | under(GGUF_LAYER, sinks="attn_sinks", mlp_norm="post_attention_norm")
    ),
    _DEFAULTS,
    HF_NAMES | under(HF_LAYER, sinks="self_attn.sinks", router="mlp.router"),
    biased=("router", "expert_gate", "expert_up", "expert_down"),
    overflows_float16=True,
    transposed_experts="always",
    interleaving={("expert_gate", "expert_up"): lambda layer: layer.experts.mlp.size},
    exports=False,
)
