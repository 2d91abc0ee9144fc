"""Nemotron-H and Nemotron 3: each layer is only a Mamba2, an attention without positions, an MLP or experts."""

from typing import Any

from quantmesh_loader.families import _mamba, glm4_moe
from quantmesh_loader.settings import Settings
from quantmesh_loader.spec import config as read
from quantmesh_loader.spec import gguf_keys
from quantmesh_loader.spec.family import Family, Gguf
from quantmesh_loader.spec.names import GGUF_LAYER, either, under
from quantmesh_protos.v1.model_pb2 import ModelSpec

_MAMBA_KEYS = {
    "taps_key": "conv_kernel",
    "groups": "n_groups",
    "heads": "mamba_num_heads",
    "state_size": "ssm_state_size",
    "head_size": "mamba_head_dim",
}
_OLDER_KEYS = {
    "attention_head_dim": "head_dim",
    "mamba_conv_bias": "use_conv_bias",
    "mamba_d_conv": "conv_kernel",
    "mamba_dt_limit": "time_step_limit",
    "mamba_n_groups": "n_groups",
}
_PATTERN = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}
_KINDS = {kind: kind for kind in _PATTERN.values()} | {"linear_attention": "mamba", "full_attention": "attention"}
_DEFAULTS = {
    "conv_kernel": 4,
    "head_dim": 128,
    "mamba_head_dim": 64,
    "mamba_num_heads": 128,
    "max_position_embeddings": 4096,
    "mlp_hidden_act": "relu2",
    "n_groups": 8,
    "num_experts_per_tok": 2,
    "num_key_value_heads": 8,
    "ssm_state_size": 128,
    "use_conv_bias": True,
}
_NAMES_IN_GGUF = (
    glm4_moe.NAMES_IN_GGUF
    | _mamba.NAMES_IN_GGUF
    | under(GGUF_LAYER, mlp_norm="attn_norm", experts_input="ffn_latent_down", experts_output="ffn_latent_up")
)


def _names(root: str) -> dict[str, tuple[str, ...]]:
    layer = root + "layers.{layer}."
    return (
        under(root, embedding="embeddings embedding", final_norm="norm_f")
        | under(layer, mixer_norm="norm", mlp_norm="norm")
        | _mamba.names_under(layer + "mixer.")
        | under(
            layer + "mixer.",
            query="q_proj",
            key="k_proj",
            value="v_proj",
            output="o_proj",
            up="up_proj shared_experts.up_proj",
            down="down_proj shared_experts.down_proj",
            router="gate",
            route_bias="gate.e_score_correction_bias",
            experts_input="fc1_latent_proj",
            experts_output="fc2_latent_proj",
            expert_up="experts.{expert}.up_proj experts.up_proj",
            expert_down="experts.{expert}.down_proj experts.down_proj",
        )
    )


def describe(config: Settings) -> ModelSpec:
    norm = ModelSpec.Norm(epsilon=config.number("layer_norm_epsilon", 1e-5))
    layers = [_layer(config, kind, norm) for kind in read.by_layer(config, "layers_block_type", _KINDS)]
    return read.model(config, layers, ropes=[], final_norm=norm)


def _layer(config: Settings, kind: str, norm: ModelSpec.Norm) -> ModelSpec.Layer:
    def mlp(size_key: str) -> ModelSpec.Mlp:
        return read.mlp(config, size_key, "mlp_hidden_act", gated=False)

    if kind == "mamba":
        return ModelSpec.Layer(
            mixer_norm=norm, mamba=_mamba.make_mamba(config, norm, "mamba_hidden_act", **_MAMBA_KEYS)
        )
    if kind == "attention":
        return ModelSpec.Layer(mixer_norm=norm, attention=read.attention(config, rope=None))
    if kind == "mlp":
        return ModelSpec.Layer(mlp_norm=norm, mlp=mlp("intermediate_size"))
    latent_size = config.count("moe_latent_size", 0, least=0)
    experts = read.sigmoid_experts(config, mlp("moe_intermediate_size"), latent_size=latent_size)
    return ModelSpec.Layer(mlp_norm=norm, mlp=mlp("moe_shared_expert_intermediate_size"), experts=experts)


def _adapt_config(config: Settings) -> Settings:
    renamed = {key: config.values[older] for older, key in _OLDER_KEYS.items() if older in config}
    kinds = config.values.get("layers_block_type") or config.values.get("layer_types")
    if not isinstance(kinds, list):
        kinds = [_PATTERN.get(letter, letter) for letter in config.get("hybrid_override_pattern", str)]
    return config.updated(renamed | {"layers_block_type": kinds, "num_hidden_layers": len(kinds)})


def _from_gguf(metadata: Settings) -> dict[str, Any]:
    config = _mamba.from_gguf(metadata, **_MAMBA_KEYS)
    has_experts = metadata.count("expert_count", 0, least=0) > 0
    kv_heads_by_layer = gguf_keys.by_layer(metadata, "attention.head_count_kv")
    widths = gguf_keys.by_layer(metadata, "feed_forward_length")
    kinds = []
    for kv_heads, width in zip(kv_heads_by_layer, widths, strict=True):
        if kv_heads:
            kinds.append("attention")
        elif width:
            kinds.append("moe" if has_experts else "mlp")
        else:
            kinds.append("mamba")
    config["layers_block_type"] = kinds
    if has_experts:
        config |= gguf_keys.sigmoid_routing(metadata)
        config["moe_shared_expert_intermediate_size"] = metadata.count("expert_shared_feed_forward_length")
        config["moe_latent_size"] = metadata.count("moe_latent_size", 0, least=0)
    return config


FAMILY = Family(
    "nemotron_h",
    "NemotronHForCausalLM",
    describe,
    Gguf(
        "nemotron_h",
        _from_gguf,
        also_named=("nemotron_h_moe",),
        names=_NAMES_IN_GGUF,
        epsilon_keys=("attention.layer_norm_epsilon", "layer_norm_epsilon"),
    ),
    _DEFAULTS,
    either(_names("backbone."), _names("model."), under("", head="lm_head")),
    bias_flags={
        "mlp_bias": ("up", "down", "experts_input", "experts_output"),
        "use_bias": (*_mamba.PROJECTIONS, "mamba_output"),
        "use_conv_bias": _mamba.FILTERS,
    },
    adapt_config=_adapt_config,
    adjust=_mamba.decay_from_log,
    unused_tensors=lambda _: r"mtp\.",
    exports=False,
)
