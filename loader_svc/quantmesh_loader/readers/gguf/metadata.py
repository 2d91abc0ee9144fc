"""Puts a GGUF file's metadata into the words of transformers' config.json."""

import math
from typing import Any

import numpy as np

from quantmesh_loader.checkpoint import Tensor
from quantmesh_loader.families.architectures import ARCHITECTURES, Architecture
from quantmesh_loader.settings import Settings

_GEMMA_27B_LAYERS = {"gemma2": 46, "gemma3": 62}  # no key holds the attention scale, which differs in these alone


def find_architecture(metadata: Settings) -> Architecture:
    name = metadata.get("general.architecture", str)
    if name == "llama" and metadata.count("llama.expert_count", 0, least=0):
        return ARCHITECTURES["mixtral"]
    if name == "llama" and metadata.count("llama.attention.sliding_window", 0, least=0):
        return ARCHITECTURES["mistral"]
    for architecture in ARCHITECTURES.values():
        if architecture.gguf_name == name:
            return architecture
    known = ", ".join(sorted({architecture.gguf_name for architecture in ARCHITECTURES.values()}))
    raise metadata.error(f"the architecture {name!r:.60} is not supported; these are: {known}")


def make_config(architecture: Architecture, metadata: Settings, stored: dict[str, Tensor]) -> Settings:
    """Takes RoPE's tensors out of `stored`."""
    own, defaults = metadata.under(architecture.gguf_name), architecture.defaults
    hidden, heads, layers = own.count("embedding_length"), own.count("attention.head_count"), own.count("block_count")
    head_size = own.count("attention.key_length", hidden // heads, most=4096)
    if "token_embd.weight" not in stored:
        raise metadata.error("the tensor token_embd.weight is missing")
    layer_norm = "norm" in architecture.traits
    config: dict[str, Any] = {
        "vocab_size": stored["token_embd.weight"].shape[0],
        "hidden_size": hidden,
        "intermediate_size": own.count("feed_forward_length"),
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": own.count("attention.head_count_kv", heads),
        "head_dim": head_size,
        "max_position_embeddings": own.count("context_length"),
        "layer_norm_eps" if layer_norm else "rms_norm_eps": own.number(
            "attention.layer_norm_epsilon" if layer_norm else "attention.layer_norm_rms_epsilon"
        ),
        "tie_word_embeddings": "output.weight" not in stored,
        "partial_rotary_factor": own.count("rope.dimension_count", head_size) / head_size,
        "rope_theta": own.number("rope.freq_base", 10000),
        "rope_scaling": _rope_scaling(own, stored) or None,
    }
    if original := (config["rope_scaling"] or {}).get("original_max_position_embeddings"):
        config["original_max_position_embeddings"] = original
    if architecture.slides and "use_sliding_window" not in defaults:
        default = 4096 if architecture.gguf_name == "gemma2" else 0
        config["sliding_window"] = own.count("attention.sliding_window", default, least=0) or None
    if "num_experts_per_tok" in defaults:
        config["num_local_experts"] = own.count("expert_count")
        config["num_experts_per_tok"] = own.count("expert_used_count")
    if "moe_intermediate_size" in defaults:
        config["moe_intermediate_size"] = own.count("expert_feed_forward_length")
        config["norm_topk_prob"] = own.get("expert_weights_norm", bool, True)
    if architecture.gemma:
        config |= _gemma(
            architecture, own, head_size if layers != _GEMMA_27B_LAYERS[architecture.gguf_name] else hidden // heads
        )
    return Settings(metadata.origin, config)


def _gemma(architecture: Architecture, own: Settings, scalar: int) -> dict[str, Any]:
    config: dict[str, Any] = {"query_pre_attn_scalar": scalar}
    for key in ("attn_logit_softcapping", "final_logit_softcapping"):
        if key in own:
            config[key] = own.number(key) or None
    if "rope.freq_base_swa" in own and "rope_local_base_freq" in architecture.defaults:
        config["rope_local_base_freq"] = own.number("rope.freq_base_swa")
    if isinstance(pattern := own.values.get("attention.sliding_window_pattern"), np.ndarray):
        config["layer_types"] = ["sliding_attention" if slides else "full_attention" for slides in pattern[:4097]]
    elif pattern is not None:
        config["sliding_window_pattern"] = own.count("attention.sliding_window_pattern")
    return config


def _rope_scaling(own: Settings, stored: dict[str, Tensor]) -> dict[str, Any]:
    kind = own.get("rope.scaling.type", str, "linear")
    factor = 1 if kind == "none" else own.number("rope.scaling.factor", own.number("rope.scale_linear", 1)) or 1
    magnitude = own.number("rope.scaling.attn_factor", 1)
    original = own.count("rope.scaling.original_context_length", own.count("context_length"))
    divisors = {
        name: (_divisors(own, stored.pop(f"{name}.weight")) * (factor if kind == "linear" else 1)).tolist()
        for name in ("rope_freqs", "rope_factors_short", "rope_factors_long")
        if f"{name}.weight" in stored
    }
    if divisors and kind in ("none", "linear", "longrope"):  # Llama 3's `rope_freqs` is LongRoPE with one list
        return {
            "rope_type": "longrope",
            "short_factor": divisors.get("rope_freqs", divisors.get("rope_factors_short")),
            "long_factor": divisors.get("rope_freqs", divisors.get("rope_factors_long")),
            "attention_factor": magnitude,
            "original_max_position_embeddings": original,
        }
    if divisors or "rope.scaling.yarn_log_multiplier" in own or (magnitude != 1 and kind != "yarn"):
        raise own.error(f"this form of {kind!r:.60} RoPE scaling is not supported")
    if kind != "yarn":
        return {} if factor == 1 and kind in ("none", "linear") else {"rope_type": kind, "factor": factor}
    usual = 1 + 0.1 * math.log(max(factor, 1))
    return {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": original,
        "attention_factor": magnitude * own.number("rope.scaling.yarn_attn_factor", usual),
        "beta_fast": own.number("rope.scaling.yarn_beta_fast", 32),
        "beta_slow": own.number("rope.scaling.yarn_beta_slow", 1),
    }


def _divisors(own: Settings, tensor: Tensor) -> np.ndarray[Any, Any]:
    if len(tensor.shape) != 1 or tensor.shape[0] > 4096:
        raise own.error(f"the tensor {tensor.name} has shape {list(tensor.shape)}, and RoPE needs a short vector")
    return tensor.read_vector()
