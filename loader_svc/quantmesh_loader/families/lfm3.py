"""LFM3: LFM2 with sliding windows, a gate for each attention head, and norms after each part."""

import itertools
from collections import Counter
from typing import Any

import numpy as np

from quantmesh_loader.families import lfm2
from quantmesh_loader.settings import Settings
from quantmesh_loader.spec import config as read
from quantmesh_loader.spec import gguf_keys
from quantmesh_loader.spec.family import Family, Gguf
from quantmesh_loader.spec.names import GGUF_LAYER, HF_LAYER, under
from quantmesh_loader.spec.rope import full_and_sliding, make_rope, stretched_context
from quantmesh_protos.v1.model_pb2 import ModelSpec

_DEFAULTS = {
    "conv_L_cache": 7,
    "head_dim": 128,
    "max_position_embeddings": 128000,
    "num_key_value_heads": 4,
    "rope_theta": 1e6,
    "sliding_window": 256,
    "tie_word_embeddings": True,
}
_DEFAULT_ROPES = {
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.5},
    "sliding_attention": {"rope_theta": 1e4},
}
_FULL_ROPE, _SLIDING_ROPE = range(2)
_NAMES = lfm2.NAMES | under(
    HF_LAYER,
    query_gate="self_attn.gate_proj self_attn.g_proj",
    query_norm="self_attn.q_norm",
    key_norm="self_attn.k_norm",
    output="self_attn.o_proj",
    post_mixer_norm="post_operator_norm",
    post_mlp_norm="post_ffn_norm",
)


def describe(config: Settings) -> ModelSpec:
    norm = ModelSpec.Norm(epsilon=config.number("rms_norm_eps", config.number("norm_eps", 1e-5)))
    has_gate = config.get("use_attention_gate", bool, True)
    fields = {"qk_norm": norm, "output_gate": has_gate, "gates_whole_heads": has_gate}
    window = config.count("sliding_window", 0, least=0)
    mixers: dict[str, dict[str, Any]] = {
        "conv": {"short_conv": ModelSpec.ShortConv(taps=config.count("conv_L_cache", least=2, most=16))},
        "full_attention": {"attention": read.attention(config, rope=_FULL_ROPE, **fields)},
        "sliding_attention": {"attention": read.attention(config, rope=_SLIDING_ROPE, window=window, **fields)},
    }
    cycle = itertools.cycle(["conv", "full_attention", "conv", "sliding_attention"])
    default_types = ["conv", *itertools.islice(cycle, read.layer_count(config) - 1)]
    post_norm = norm if config.get("use_sandwich_norm", bool, True) else None
    mlp = ModelSpec.Mlp(size=config.count("intermediate_size"), gated=True)
    layers = [
        ModelSpec.Layer(
            mixer_norm=norm, mlp_norm=norm, post_mixer_norm=post_norm, post_mlp_norm=post_norm, mlp=mlp, **mixer
        )
        for mixer in read.by_layer(config, "layer_types", mixers, default_types)
    ]
    with_ropes = config.updated({"rope_parameters": config.get("rope_parameters", dict, _DEFAULT_ROPES)})
    full, sliding = full_and_sliding(with_ropes, sliding_theta=config.number("rope_theta"))
    ropes = [make_rope(settings, read.head_size(config)) for settings in (full, sliding)]
    context = max(config.count("max_position_embeddings"), stretched_context(full))
    return read.model(config, layers, ropes=ropes, max_positions=context)


def _from_gguf(metadata: Settings) -> dict[str, Any]:
    kv_heads = gguf_keys.by_layer(metadata, "attention.head_count_kv")
    slides = metadata.get("attention.sliding_window_pattern", np.ndarray)
    kinds = ("sliding_attention" if flag else "full_attention" for flag in slides)
    return gguf_keys.sliding_window(metadata) | {
        "conv_L_cache": metadata.count("shortconv.l_cache"),
        "layer_types": [kind if heads else "conv" for kind, heads in zip(kinds, kv_heads, strict=False)],
        "rope_parameters": {"sliding_attention": {"rope_theta": metadata.number("rope.freq_base_swa")}},
    }


def _from_tensors(counts: Counter[str]) -> dict[str, Any]:
    return {"use_attention_gate": "attn_gate.weight" in counts, "use_sandwich_norm": "post_ffw_norm.weight" in counts}


FAMILY = Family(
    "lfm3",
    "Lfm3ForCausalLM",
    describe,
    Gguf("lfm3", _from_gguf, _from_tensors, names=lfm2.NAMES_IN_GGUF | under(GGUF_LAYER, query_gate="attn_gate")),
    _DEFAULTS,
    _NAMES,
    bias_flags={**lfm2.FAMILY.bias_flags, "attention_bias": ("query", "key", "value", "output")},
    wrappers=("lfm3_vl",),
    exports=False,
)
