"""Qwen3.5 and later, dense: three gated delta nets for each attention layer, which has an output gate."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from quantmesh_loader.checkpoint import Tensor
from quantmesh_loader.families._mamba import decay_from_log
from quantmesh_loader.settings import Settings
from quantmesh_loader.spec import config as read
from quantmesh_loader.spec import gguf_keys
from quantmesh_loader.spec.family import Family, Gguf, Interleaving
from quantmesh_loader.spec.names import GGUF_LAYER, GGUF_NAMES, HF_LAYER, HF_NAMES, under
from quantmesh_loader.spec.rope import without_sections
from quantmesh_loader.spec.splits import ByRows, Copied, Heads
from quantmesh_loader.spec.tensor_spec import TensorSpec
from quantmesh_protos.v1.model_pb2 import ModelSpec

DEFAULTS = {
    "full_attention_interval": 4,
    "head_dim": 256,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_value_head_dim": 128,
    "max_position_embeddings": 32768,
    "num_key_value_heads": 4,
    "partial_rotary_factor": 0.25,
}
_FILTERS = ("delta_query_filter", "delta_key_filter", "delta_value_filter")
_CONVOLVED = ("delta_query", "delta_key", "delta_value")
NAMES = (
    HF_NAMES
    | under(HF_LAYER, query_gate="self_attn.q_proj")
    | under(
        HF_LAYER + "linear_attn.",
        **dict.fromkeys(_CONVOLVED, "in_proj_qkv"),
        **dict.fromkeys(_FILTERS, "conv1d"),
        delta_gate="in_proj_z",
        delta_beta="in_proj_b",
        delta_alpha="in_proj_a",
        delta_decay="A_log",
        delta_time_bias="dt_bias",
        delta_norm="norm",
        delta_output="out_proj",
    )
    | under(
        "mtp.",
        prediction_layer="layers.0.",
        prediction_input="fc",
        prediction_embedding_norm="pre_fc_norm_embedding",
        prediction_hidden_norm="pre_fc_norm_hidden",
        prediction_norm="norm",
    )
)
NAMES_IN_GGUF = GGUF_NAMES | under(
    GGUF_LAYER,
    **dict.fromkeys(_CONVOLVED, "attn_qkv_gate attn_qkv"),
    **dict.fromkeys(_FILTERS, "ssm_conv1d"),
    query_gate="attn_q attn_qkv",
    mlp_norm="post_attention_norm",
    delta_gate="attn_qkv_gate attn_gate",
    delta_beta="ssm_beta_alpha ssm_beta",
    delta_alpha="ssm_beta_alpha ssm_alpha",
    delta_decay="ssm_a",
    delta_time_bias="ssm_dt.bias",
    delta_norm="ssm_norm",
    delta_output="ssm_out",
    prediction_input="nextn.eh_proj",
    prediction_embedding_norm="nextn.enorm",
    prediction_hidden_norm="nextn.hnorm",
    prediction_norm="nextn.shared_head_norm",
)
GATE_BY_HEAD: Interleaving = {("query", "query_gate"): lambda layer: layer.attention.heads}


def make_model(config: Settings, feed_forward: Callable[[int], dict[str, Any]]) -> ModelSpec:
    """Builds a dense Qwen3.5 or one with experts. `feed_forward` gives the feed-forward fields for a layer's index."""
    count = read.layer_count(config)
    interval = config.count("full_attention_interval")
    default_types = ["linear_attention" if (index + 1) % interval else "full_attention" for index in range(count)]
    read.require(config, "hidden_act", "silu", "swish")
    attention = read.attention(config, qk_norm=read.rms_norm(config), output_gate=True)
    mixers: dict[str, dict[str, Any]] = {
        "linear_attention": {"delta_net": _delta_net(config)},
        "full_attention": {"attention": attention},
    }
    layers = [
        read.layer(config, **mixer, **feed_forward(index))
        for index, mixer in enumerate(read.by_layer(config, "layer_types", mixers, default_types))
    ]
    return read.model(config, layers)


def describe(config: Settings) -> ModelSpec:
    return make_model(config, lambda _: {"mlp": read.mlp(config)})


def _delta_net(config: Settings) -> ModelSpec.DeltaNet:
    net = ModelSpec.DeltaNet(
        key_heads=config.count("linear_num_key_heads", most=4096),
        value_heads=config.count("linear_num_value_heads", most=4096),
        key_size=config.count("linear_key_head_dim", most=4096),
        value_size=config.count("linear_value_head_dim", most=4096),
        taps=config.count("linear_conv_kernel_dim", least=2, most=16),
        norm=read.rms_norm(config),
    )
    if net.value_heads % net.key_heads:
        raise config.error(f"{net.value_heads} value heads cannot share {net.key_heads} key heads evenly")
    return net


def from_gguf(metadata: Settings) -> dict[str, Any]:
    value_heads = metadata.count("ssm.time_step_rank")
    config: dict[str, Any] = {
        "full_attention_interval": metadata.count("full_attention_interval", 4),
        "linear_conv_kernel_dim": metadata.count("ssm.conv_kernel"),
        "linear_key_head_dim": metadata.count("ssm.state_size"),
        "linear_num_key_heads": metadata.count("ssm.group_count"),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": metadata.count("ssm.inner_size") // value_heads,
    }
    if "attention.recurrent_layers" in metadata:
        recurrent = metadata.get("attention.recurrent_layers", np.ndarray)[: gguf_keys.layer_count(metadata)]
        config["layer_types"] = ["linear_attention" if flag else "full_attention" for flag in recurrent]
    return config


def group_value_heads(model: ModelSpec, spec: TensorSpec, tensor: Tensor) -> Tensor:
    """Undoes GGUF's order of value heads, in which head j reads key head j mod `key_heads`.

    In the output projection a quantized block may span two heads. So its columns stay as they are, and its input is
    permuted instead.
    """
    if isinstance(spec.split, Copied) or not spec.role.startswith("delta_"):
        return tensor
    axis = spec.split.axis
    if not isinstance(axis, Heads) or not axis.of_queries or axis.kv_heads in (1, axis.heads):
        return tensor
    stored = np.arange(axis.size).reshape(-1, axis.kv_heads, axis.head_size).swapaxes(0, 1).ravel()
    if isinstance(spec.split, ByRows):
        return tensor.take_rows(stored)
    return tensor.map(lambda weight: replace(weight, permutation=np.argsort(stored).astype(np.int32)))


FAMILY = Family(
    "qwen3_5_text",
    "Qwen3_5ForCausalLM",
    describe,
    Gguf("qwen35", from_gguf, names=NAMES_IN_GGUF, interleaving=GATE_BY_HEAD, adjust=group_value_heads),
    DEFAULTS,
    NAMES,
    norm_offset=1,
    wrappers=("qwen3_5",),
    adapt_config=without_sections,
    interleaving=GATE_BY_HEAD,
    adjust=decay_from_log,
    unused_tensors=lambda _: r"mtp\.",
    exports=False,
)
