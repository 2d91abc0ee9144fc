"""Qwen4, dense: Qwen3.5 with several residual streams, and with attention to the groups that an indexer chooses."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from quantmesh_loader.families import qwen3_5
from quantmesh_loader.settings import Settings
from quantmesh_loader.spec import config as read
from quantmesh_loader.spec.names import HF_LAYER, under
from quantmesh_protos.v1.model_pb2 import ModelSpec

DEFAULTS = qwen3_5.DEFAULTS | {
    "hc_count": 4,
    "hc_lowrank": 320,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
    "indexer_head_dim": 256,
    "indexer_n_heads": 16,
    "num_key_value_heads": 2,
    "partial_rotary_factor": 1,
}
_STREAM_MODULES = {
    "norm": "hc_norm",
    "down": "input_mix_weight_down",
    "up": "input_mix_weight_up",
    "inject": "block_inject_weight",
}
_STREAM_OWNERS = {
    "mixer": HF_LAYER + "attn_hyper_connection",
    "mlp": HF_LAYER + "mlp_hyper_connection",
    "final": "model.hyper_connection_mixer",
}
NAMES = (
    qwen3_5.NAMES
    | under(
        HF_LAYER + "self_attn.indexer.",
        index_query="index_qk_proj",
        index_key="index_qk_proj",
        index_query_norm="q_layernorm",
        index_key_norm="k_layernorm",
    )
    | {
        f"{part}_streams_{role}": (f"{owner}.{module}",)
        for part, owner in _STREAM_OWNERS.items()
        for role, module in _STREAM_MODULES.items()
    }
)
# Its prediction head has streams of its own, and is not used.
del NAMES["prediction_input"]


def make_model(config: Settings, feed_forward: Callable[[int], dict[str, Any]]) -> ModelSpec:
    """Builds a dense Qwen4 or one with experts. `feed_forward` gives the further fields for a layer's index."""
    if "layer_types" in config:
        given = config.get("layer_types", list)
        config = config.updated(
            {"layer_types": ["full_attention" if kind == "indexed_attention" else kind for kind in given]}
        )
    read.require(config, "output_gate_type", "sigmoid", "silu")
    model = qwen3_5.make_model(config, feed_forward)
    indexer = _indexer(config, rotated=2 * len(model.ropes[0].frequencies))
    for layer in model.layers:
        layer.ClearField("mixer_norm")
        layer.ClearField("mlp_norm")
        if layer.HasField("attention"):
            layer.attention.indexer.CopyFrom(indexer)
        else:
            layer.delta_net.sigmoid_gate = config.values.get("output_gate_type") == "sigmoid"
    model.ClearField("final_norm")
    count = config.count("hc_count", least=2, most=64)
    model.gated_streams.CopyFrom(
        ModelSpec.GatedStreams(count=count, rank=config.count("hc_lowrank"), norm=read.rms_norm(config))
    )
    return model


def _indexer(config: Settings, rotated: int) -> ModelSpec.Indexer:
    read.require(config, "indexer_kv_heads", 1)
    period = config.count("indexer_compress_ratio", least=2, most=16)
    return ModelSpec.Indexer(
        heads=config.count("indexer_n_heads", most=4096),
        head_size=config.count("indexer_head_dim", least=rotated, most=4096),
        period=period,
        count=config.count("indexer_budget", least=period, most=1 << 20) // period,
    )


FAMILY = replace(
    qwen3_5.FAMILY,
    model_type="qwen4_text",
    class_name="Qwen4ForCausalLM",
    describe=lambda config: make_model(config, lambda _: {"mlp": read.mlp(config)}),
    gguf=None,
    defaults=DEFAULTS,
    names=NAMES,
    wrappers=("qwen4",),
)
