"""Puts a GGUF file's metadata into the words of transformers' config.json."""

import math
import re
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np

from quantmesh_loader.checkpoint import Tensor
from quantmesh_loader.families import all_families
from quantmesh_loader.settings import Settings
from quantmesh_loader.spec import gguf_keys
from quantmesh_loader.spec.family import Family, Gguf


def find_gguf_family(metadata: Settings) -> tuple[Family, Gguf]:
    name = metadata.get("general.architecture", str)
    forms = [(family, family.gguf) for family in all_families().values() if family.gguf]
    for family, form in sorted(forms, key=lambda pair: pair[1].recognizes is None):
        if name in (form.architecture, *form.also_named) and (
            form.recognizes is None or form.recognizes(metadata.under(name))
        ):
            return family, replace(form, architecture=name)
    known = ", ".join(sorted({each for _, form in forms for each in (form.architecture, *form.also_named)}))
    raise metadata.error(
        f"the architecture {name!r:.60} is not supported; these are: {known}; --engine vllm may run its safetensors"
    )


def make_config(form: Gguf, metadata: Settings, stored: dict[str, Tensor]) -> Settings:
    """Makes the config that the model would have in transformers. It takes what that covers out of `stored`."""
    own = metadata.under(form.architecture)
    hidden, layers = own.count("embedding_length"), gguf_keys.layer_count(own)
    heads = own.count("attention.head_count")
    prefixes = tuple(f"blk.{layer}." for layer in range(layers, own.count("block_count")))
    for name in [name for name in stored if name.startswith(prefixes)]:
        del stored[name]
    head_size = own.count("attention.key_length", hidden // heads, most=4096)
    if "token_embd.weight" not in stored:
        raise metadata.error("the tensor token_embd.weight is missing")
    stored_epsilon, epsilon = form.epsilon_keys
    config: dict[str, Any] = {
        "vocab_size": stored["token_embd.weight"].shape[0],
        "hidden_size": hidden,
        "intermediate_size": max(gguf_keys.by_layer(own, "feed_forward_length", 0)) or None,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": max(gguf_keys.by_layer(own, "attention.head_count_kv", heads)),
        "head_dim": head_size,
        "max_position_embeddings": own.count("context_length"),
        epsilon: own.number(stored_epsilon),
        "tie_word_embeddings": "output.weight" not in stored,
        "partial_rotary_factor": own.count("rope.dimension_count", head_size) / head_size,
        "rope_theta": own.number("rope.freq_base", 10000),
    }
    if types := stored.get("token_types.weight"):
        config["type_vocab_size"] = math.prod(types.shape[:-1])
    if not own.get("attention.causal", bool, True):
        config["is_causal"] = False
    family_keys = {
        **form.read_config(own),
        **form.read_tensors(Counter(re.sub(r"^blk\.\d+\.", "", name) for name in stored)),
    }
    scaling = _rope_scaling(own, stored) | family_keys.pop("rope_scaling", {})
    if scaling:
        scaling.setdefault("rope_type", "default")
    if original := scaling.get("original_max_position_embeddings"):
        config["original_max_position_embeddings"] = original
    return Settings(metadata.origin, {**config, "rope_scaling": scaling or None, **family_keys})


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
    if divisors or (magnitude != 1 and kind != "yarn"):
        raise own.error(f"this form of {kind!r:.60} RoPE scaling is not supported")
    if kind != "yarn":
        return {} if factor == 1 and kind in ("none", "linear") else {"rope_type": kind, "factor": factor}
    gain = 0.1 * math.log(max(factor, 1))
    usual = (1 + gain) / (1 + gain * own.number("rope.scaling.yarn_log_multiplier", 0))
    return {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": original,
        "attention_factor": magnitude * own.number("rope.scaling.yarn_attn_factor", usual),
        "beta_fast": own.number("rope.scaling.yarn_beta_fast", 32),
        "beta_slow": own.number("rope.scaling.yarn_beta_slow", 1),
        "truncate": own.get("rope.scaling.yarn_truncate", bool, True),
    }


def _divisors(own: Settings, tensor: Tensor) -> np.ndarray[Any, Any]:
    if len(tensor.shape) != 1 or tensor.shape[0] > 4096:
        raise own.error(f"the tensor {tensor.name} has shape {list(tensor.shape)}, and RoPE needs a short vector")
    return tensor.read_vector()
