"""LFM2 and LFM2.5: short gated convolutions in most layers, and attention in the others."""

from collections.abc import Callable
from typing import Any

from quantmesh_loader.settings import Settings
from quantmesh_loader.spec import config as read
from quantmesh_loader.spec import gguf_keys
from quantmesh_loader.spec.family import Family, Gguf
from quantmesh_loader.spec.names import GGUF_LAYER, GGUF_NAMES, HF_LAYER, HF_NAMES, under
from quantmesh_protos.v1.model_pb2 import ModelSpec

DEFAULTS = {
    "block_auto_adjust_ff_dim": True,
    "block_ffn_dim_multiplier": 1,
    "conv_L_cache": 3,
    "max_position_embeddings": 128000,
    "num_key_value_heads": 8,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
}
_PROJECTIONS = ("conv_input_gate", "conv_output_gate", "conv_value")
NAMES = (
    HF_NAMES
    | under("", final_norm="model.embedding_norm")
    | under(
        HF_LAYER,
        **dict.fromkeys(_PROJECTIONS, "conv.in_proj"),
        conv_filter="conv.conv",
        conv_output="conv.out_proj",
        mixer_norm="operator_norm",
        query_norm="self_attn.q_layernorm",
        key_norm="self_attn.k_layernorm",
        output="self_attn.out_proj",
        mlp_norm="ffn_norm",
        gate="feed_forward.w1",
        up="feed_forward.w3",
        down="feed_forward.w2",
    )
)
NAMES_IN_GGUF = (
    GGUF_NAMES
    | under("", final_norm="token_embd_norm output_norm")
    | under(
        GGUF_LAYER + "shortconv.", **dict.fromkeys(_PROJECTIONS, "in_proj"), conv_filter="conv", conv_output="out_proj"
    )
)


def make_model(config: Settings, feed_forward: Callable[[int], dict[str, Any]]) -> ModelSpec:
    """Builds a dense LFM2 or one with experts. `feed_forward` gives the feed-forward fields for a layer's index."""
    norm = ModelSpec.Norm(epsilon=config.number("norm_eps", 1e-5))
    indexes = range(read.layer_count(config))
    attention_layers = config.get("full_attn_idxs", list, list(indexes))
    mixers: dict[str, dict[str, Any]] = {
        "conv": {"short_conv": ModelSpec.ShortConv(taps=config.count("conv_L_cache", least=2, most=16))},
        "full_attention": {"attention": read.attention(config, qk_norm=norm)},
    }
    default_types = ["full_attention" if index in attention_layers else "conv" for index in indexes]
    layers = [
        ModelSpec.Layer(mixer_norm=norm, mlp_norm=norm, **mixer, **feed_forward(index))
        for index, mixer in enumerate(read.by_layer(config, "layer_types", mixers, default_types))
    ]
    return read.model(config, layers)


def describe(config: Settings) -> ModelSpec:
    size = config.count("block_ff_dim" if "block_ff_dim" in config else "intermediate_size")
    if config.get("block_auto_adjust_ff_dim", bool, False):
        size = 2 * size // 3
        if "block_ffn_dim_multiplier" in config:
            size = int(min(size * config.number("block_ffn_dim_multiplier"), 1 << 24))
            size += -size % config.count("block_multiple_of", 256)
    return make_model(config, lambda _: {"mlp": ModelSpec.Mlp(size=max(size, 1), gated=True)})


def _adapt_config(config: Settings) -> Settings:
    tied = {"tie_word_embeddings": config.get("tie_embedding", bool)} if "tie_embedding" in config else {}
    return config.updated(tied)


def from_gguf(metadata: Settings) -> dict[str, Any]:
    if metadata.count("attention.sliding_window", 0, least=0):
        raise metadata.error(f"{metadata.prefix}attention.sliding_window is not supported")
    kv_heads = gguf_keys.by_layer(metadata, "attention.head_count_kv")
    return {
        "block_auto_adjust_ff_dim": False,
        "conv_L_cache": metadata.count("shortconv.l_cache"),
        "layer_types": ["full_attention" if heads else "conv" for heads in kv_heads],
    }


GGUF = Gguf("lfm2", from_gguf, names=NAMES_IN_GGUF, epsilon_keys=("attention.layer_norm_rms_epsilon", "norm_eps"))
FAMILY = Family(
    "lfm2",
    "Lfm2ForCausalLM",
    describe,
    GGUF,
    DEFAULTS,
    NAMES,
    bias_flags={"conv_bias": (*_PROJECTIONS, "conv_filter", "conv_output")},
    wrappers=("lfm2_vl",),
    adapt_config=_adapt_config,
    exports=False,
)
