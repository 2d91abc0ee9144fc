"""Granite 4: Granite's multipliers, Mamba2 in most layers, and experts beside a shared MLP."""

from typing import Any

from quantmesh_loader.families import _mamba, glm4_moe, granite
from quantmesh_loader.settings import Settings
from quantmesh_loader.spec import config as read
from quantmesh_loader.spec import gguf_keys
from quantmesh_loader.spec.family import BIAS_FLAGS, Family, Gguf
from quantmesh_loader.spec.names import HF_LAYER, HF_NAMES, under
from quantmesh_protos.v1.model_pb2 import ModelSpec

_MAMBA_KEYS = {
    "taps_key": "mamba_d_conv",
    "groups": "mamba_n_groups",
    "heads": "mamba_n_heads",
    "state_size": "mamba_d_state",
    "head_size": "mamba_d_head",
}
_IS_MAMBA = {"mamba": True, "linear_attention": True, "attention": False, "full_attention": False}
_DEFAULTS = {
    "mamba_conv_bias": True,
    "mamba_d_conv": 4,
    "mamba_d_state": 256,
    "mamba_n_groups": 1,
    "mamba_n_heads": 128,
    "num_experts_per_tok": 2,
    "num_local_experts": 8,
    "shared_intermediate_size": 1024,
}
_NAMES = (
    HF_NAMES
    | _mamba.names_under(HF_LAYER + "mamba.")
    | under(HF_LAYER + "shared_mlp.", gate="input_linear", up="input_linear", down="output_linear")
    | under(
        HF_LAYER + "block_sparse_moe.",
        router="router.layer router",
        expert_gate="input_linear experts.gate_up_proj",
        expert_up="input_linear experts.gate_up_proj",
        expert_down="output_linear experts.down_proj",
    )
)


def describe(config: Settings) -> ModelSpec:
    parts: dict[str, Any] = {"mlp": read.mlp(config, "shared_intermediate_size")}
    if config.count("num_local_experts", 0, least=0):
        parts["experts"] = read.experts(config, read.mlp(config), renormalize=True)
    uses_rope = config.get("position_embedding_type", str, "") == "rope"
    attention = read.attention(config, scale=config.number("attention_multiplier", 1), rope=0 if uses_rope else None)
    kinds = read.by_layer(config, "layer_types", _IS_MAMBA)
    mixers = [{"mamba": _make_mamba(config)} if is_mamba else {"attention": attention} for is_mamba in kinds]
    return granite.make_model(config, [mixer | parts for mixer in mixers])


def _make_mamba(config: Settings) -> ModelSpec.Mamba:
    if config.values.get("mamba_d_head", "auto") == "auto":
        size = config.count("mamba_expand", 2) * config.count("hidden_size") // config.count("mamba_n_heads")
        config = config.updated({"mamba_d_head": size})
    return _mamba.make_mamba(config, read.rms_norm(config), "hidden_act", **_MAMBA_KEYS)


def _from_gguf(metadata: Settings) -> dict[str, Any]:
    kv_heads = gguf_keys.by_layer(metadata, "attention.head_count_kv")
    experts = metadata.count("expert_count", 0, least=0)
    config = granite.multipliers(metadata) | _mamba.from_gguf(metadata, **_MAMBA_KEYS)
    return config | {
        "layer_types": ["attention" if heads else "mamba" for heads in kv_heads],
        "num_experts_per_tok": metadata.count("expert_used_count", 0, least=0),
        "num_local_experts": experts,
        "position_embedding_type": "rope" if metadata.get("rope.scaling.finetuned", bool, True) else "nope",
        "shared_intermediate_size": metadata.count("expert_shared_feed_forward_length"),
    }


FAMILY = Family(
    "granitemoehybrid",
    "GraniteMoeHybridForCausalLM",
    describe,
    Gguf("granitehybrid", _from_gguf, names=glm4_moe.NAMES_IN_GGUF | _mamba.NAMES_IN_GGUF, interleaved_rope=True),
    _DEFAULTS,
    _NAMES,
    bias_flags={
        "attention_bias": BIAS_FLAGS["attention_bias"],
        "mamba_conv_bias": _mamba.FILTERS,
        "mamba_proj_bias": (*_mamba.PROJECTIONS, "mamba_output"),
    },
    adjust=_mamba.decay_from_log,
    exports=False,
)
