"""Mixtral: Mistral, with experts in place of each MLP."""

from typing import Any

from quantmesh_loader.settings import Settings
from quantmesh_loader.spec import config as read
from quantmesh_loader.spec import gguf_keys
from quantmesh_loader.spec.family import Family, Gguf
from quantmesh_loader.spec.names import HF_LAYER, HF_NAMES, either, under
from quantmesh_protos.v1.model_pb2 import ModelSpec

_DEFAULTS = {
    "max_position_embeddings": 131072,
    "num_experts_per_tok": 2,
    "num_local_experts": 8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
}
_ORIGINAL_NAMES = under(
    HF_LAYER + "block_sparse_moe.",
    router="gate",
    expert_gate="experts.{expert}.w1 switch_mlp.gate_proj",
    expert_up="experts.{expert}.w3 switch_mlp.up_proj",
    expert_down="experts.{expert}.w2 switch_mlp.down_proj",
)


def describe(config: Settings) -> ModelSpec:
    experts = read.experts(config, read.mlp(config))
    layers = [
        read.layer(config, attention=read.attention(config, window=window), experts=experts)
        for window in read.windows(config)
    ]
    return read.model(config, layers)


def _from_gguf(metadata: Settings) -> dict[str, Any]:
    return gguf_keys.sliding_window(metadata) | gguf_keys.expert_counts(metadata)


def _recognizes(metadata: Settings) -> bool:
    return metadata.count("expert_count", 0, least=0) > 0


FAMILY = Family(
    "mixtral",
    "MixtralForCausalLM",
    describe,
    Gguf("llama", _from_gguf, recognizes=_recognizes, interleaved_rope=True),
    _DEFAULTS,
    names=either(_ORIGINAL_NAMES, HF_NAMES),
    converts_for_vllm=True,
)
