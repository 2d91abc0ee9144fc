"""GLM-4.5 to 4.7: sigmoid routing and a shared expert, in all but the first layers."""

from collections import Counter
from typing import Any

from quantmesh_loader.settings import Settings
from quantmesh_loader.spec import config as read
from quantmesh_loader.spec import gguf_keys
from quantmesh_loader.spec.family import Family, Gguf
from quantmesh_loader.spec.names import GGUF_LAYER, GGUF_NAMES, HF_LAYER, HF_NAMES, either, under
from quantmesh_protos.v1.model_pb2 import ModelSpec

DEFAULTS = {"first_k_dense_replace": 1, "n_shared_experts": 1, "rms_norm_eps": 1e-5}
NAMES = either(under(HF_LAYER + "mlp.shared_experts.", gate="gate_proj", up="up_proj", down="down_proj"), HF_NAMES)
NAMES_IN_GGUF = either(GGUF_NAMES, under(GGUF_LAYER, gate="ffn_gate_shexp", up="ffn_up_shexp", down="ffn_down_shexp"))


def make_layers(config: Settings, **mixer: Any) -> list[ModelSpec.Layer]:
    """Gives every layer the mixer, and the feed-forward parts that this family shares with DeepSeek V3."""
    read.require(config, "moe_layer_freq", 1)
    expert_mlp = read.mlp(config, "moe_intermediate_size")
    sparse: dict[str, Any] = {"experts": read.sigmoid_experts(config, expert_mlp)}
    shared_experts = config.count("n_shared_experts", least=0, most=64)
    if shared_experts:
        # The shared experts run as one wide MLP.
        size = shared_experts * expert_mlp.size
        sparse["mlp"] = ModelSpec.Mlp(size=size, activation=expert_mlp.activation, gated=True)
    dense_layers = config.count("first_k_dense_replace", least=0)
    default_types = ["dense" if index < dense_layers else "sparse" for index in range(read.layer_count(config))]
    fields_by_type = {"dense": {"mlp": read.mlp(config)}, "sparse": sparse}
    feed_forwards = read.by_layer(config, "mlp_layer_types", fields_by_type, default_types)
    return [read.layer(config, **mixer, **feed_forward) for feed_forward in feed_forwards]


def describe(config: Settings) -> ModelSpec:
    qk_norm = read.rms_norm(config) if config.get("use_qk_norm", bool, False) else None
    return read.model(config, make_layers(config, attention=read.attention(config, qk_norm=qk_norm)))


def prediction_layers(config: Settings) -> str:
    """Matches the tensors of the prediction heads, which are stored as further layers."""
    count = read.layer_count(config)
    heads = config.count("num_nextn_predict_layers", 0, least=0, most=64)
    indexes = "|".join(map(str, range(count, count + heads)))
    return rf"model\.layers\.({indexes})\."


def from_gguf(metadata: Settings) -> dict[str, Any]:
    return gguf_keys.sigmoid_routing(metadata) | {
        "first_k_dense_replace": metadata.count("leading_dense_block_count", 0, least=0),
        "n_shared_experts": metadata.count("expert_shared_count", least=0),
    }


def _from_tensors(counts: Counter[str]) -> dict[str, Any]:
    return {"use_qk_norm": "attn_q_norm.weight" in counts}


FAMILY = Family(
    "glm4_moe",
    "Glm4MoeForCausalLM",
    describe,
    Gguf("glm4moe", from_gguf, _from_tensors, names=NAMES_IN_GGUF | under(GGUF_LAYER, mlp_norm="post_attention_norm")),
    DEFAULTS
    | {
        "max_position_embeddings": 131072,
        "num_experts_per_tok": 8,
        "num_key_value_heads": 8,
        "partial_rotary_factor": 0.5,
    },
    NAMES,
    bias_flags={"attention_bias": ("query", "key", "value")},
    unused_tensors=prediction_layers,
    exports=False,
)
