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
    each = read.mlp(config, "moe_intermediate_size")
    sparse: dict[str, Any] = {"experts": read.sigmoid_experts(config, each)}
    if shared := config.count("n_shared_experts", least=0, most=64):
        sparse["mlp"] = ModelSpec.Mlp(size=shared * each.size, activation=each.activation, gated=True)
    dense = config.count("first_k_dense_replace", least=0)
    usual = ["dense" if index < dense else "sparse" for index in range(read.layer_count(config))]
    parts = read.by_layer(config, "mlp_layer_types", {"dense": {"mlp": read.mlp(config)}, "sparse": sparse}, usual)
    return [read.layer(config, **mixer, **own) for own in parts]


def describe(config: Settings) -> ModelSpec:
    qk_norm = read.rms_norm(config) if config.get("use_qk_norm", bool, False) else None
    return read.model(config, make_layers(config, attention=read.attention(config, qk_norm=qk_norm)))


def prediction_layers(config: Settings) -> str:
    """The draft heads are stored as further layers."""
    count, heads = read.layer_count(config), config.count("num_nextn_predict_layers", 0, least=0, most=64)
    return rf"model\.layers\.({'|'.join(map(str, range(count, count + heads)))})\."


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
