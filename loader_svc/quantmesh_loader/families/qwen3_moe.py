"""Qwen3 with experts, in all of its layers or in some."""

from typing import Any

from quantmesh_loader.families import qwen2
from quantmesh_loader.settings import Settings
from quantmesh_loader.spec import config as read
from quantmesh_loader.spec import gguf_keys
from quantmesh_loader.spec.family import Family, Gguf
from quantmesh_protos.v1.model_pb2 import ModelSpec

_DEFAULTS = qwen2.DEFAULTS | {
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "norm_topk_prob": False,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "num_key_value_heads": 4,
}


def is_dense(config: Settings, index: int) -> bool:
    """Says whether a layer has a plain MLP in place of experts."""
    return index in config.get("mlp_only_layers", list, []) or (index + 1) % config.count("decoder_sparse_step", 1) > 0


def describe(config: Settings) -> ModelSpec:
    experts = read.experts(config, read.mlp(config, "moe_intermediate_size"))
    layers = []
    for index, window in enumerate(read.windows(config)):
        attention = read.attention(config, window=window, qk_norm=read.rms_norm(config))
        if is_dense(config, index):
            layers.append(read.layer(config, attention=attention, mlp=read.mlp(config)))
        else:
            layers.append(read.layer(config, attention=attention, experts=experts))
    return read.model(config, layers)


def from_gguf(metadata: Settings) -> dict[str, Any]:
    return gguf_keys.expert_counts(metadata) | {
        "moe_intermediate_size": metadata.count("expert_feed_forward_length"),
        "norm_topk_prob": metadata.get("expert_weights_norm", bool, True),
    }


FAMILY = Family(
    "qwen3_moe", "Qwen3MoeForCausalLM", describe, Gguf("qwen3moe", from_gguf), _DEFAULTS, converts_for_vllm=True
)
