"""Translates a GGUF file's metadata into the keys of transformers' config.json."""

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
    # The families that have a test for their files are asked first.
    for family, form in sorted(forms, key=lambda pair: pair[1].recognizes is None):
        if name not in (form.architecture, *form.also_named):
            continue
        if form.recognizes is None or form.recognizes(metadata.under(name)):
            return family, replace(form, architecture=name)
    known = ", ".join(sorted({known_name for _, form in forms for known_name in (form.architecture, *form.also_named)}))
    raise metadata.error(
        f"the architecture {name!r:.60} is not supported; these are: {known}; --engine vllm may run its safetensors"
    )


def make_config(form: Gguf, metadata: Settings, stored: dict[str, Tensor]) -> Settings:
    """Makes the config that the model would have in transformers.

    RoPE's factors, which become part of the config, and the layers of any prediction heads are removed from `stored`.
    """
    model_keys = metadata.under(form.architecture)
    hidden = model_keys.count("embedding_length")
    layers = gguf_keys.layer_count(model_keys)
    heads = max(1, *gguf_keys.by_layer(model_keys, "attention.head_count"))
    prediction_prefixes = tuple(f"blk.{layer}." for layer in range(layers, model_keys.count("block_count")))
    for name in [name for name in stored if name.startswith(prediction_prefixes)]:
        del stored[name]
    head_size = model_keys.count("attention.key_length", hidden // heads, most=4096)
    if "token_embd.weight" not in stored:
        raise metadata.error("the tensor token_embd.weight is missing")
    stored_epsilon, epsilon = form.epsilon_keys
    config: dict[str, Any] = {
        "vocab_size": stored["token_embd.weight"].shape[0],
        "hidden_size": hidden,
        "intermediate_size": max(gguf_keys.by_layer(model_keys, "feed_forward_length", 0)) or None,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": max(gguf_keys.by_layer(model_keys, "attention.head_count_kv", heads)),
        "head_dim": head_size,
        "max_position_embeddings": model_keys.count("context_length"),
        epsilon: model_keys.number(stored_epsilon),
        "tie_word_embeddings": "output.weight" not in stored,
        "partial_rotary_factor": model_keys.count("rope.dimension_count", head_size, least=0) / head_size,
        "rope_theta": model_keys.number("rope.freq_base", 10000),
    }
    if types := stored.get("token_types.weight"):
        config["type_vocab_size"] = math.prod(types.shape[:-1])
    if not model_keys.get("attention.causal", bool, True):
        config["is_causal"] = False
    tensor_counts = Counter(re.sub(r"^blk\.\d+\.", "", name) for name in stored)
    family_keys = {**form.read_config(model_keys), **form.read_tensors(tensor_counts)}
    scaling = _rope_scaling(model_keys, stored) | family_keys.pop("rope_scaling", {})
    if scaling:
        scaling.setdefault("rope_type", "default")
    if original := scaling.get("original_max_position_embeddings"):
        config["original_max_position_embeddings"] = original
    return Settings(metadata.origin, {**config, "rope_scaling": scaling or None, **family_keys})


def _rope_scaling(model_keys: Settings, stored: dict[str, Tensor]) -> dict[str, Any]:
    kind = model_keys.get("rope.scaling.type", str, "linear")
    factor = (
        1
        if kind == "none"
        else model_keys.number("rope.scaling.factor", model_keys.number("rope.scale_linear", 1)) or 1
    )
    magnitude = model_keys.number("rope.scaling.attn_factor", 1)
    original = model_keys.count("rope.scaling.original_context_length", model_keys.count("context_length"))
    divisors = {
        name: (_divisors(model_keys, stored.pop(f"{name}.weight")) * (factor if kind == "linear" else 1)).tolist()
        for name in ("rope_freqs", "rope_factors_short", "rope_factors_long")
        if f"{name}.weight" in stored
    }
    if divisors and kind in ("none", "linear", "longrope"):
        # Llama 3's `rope_freqs` amounts to LongRoPE with the same factors for short and long contexts.
        return {
            "rope_type": "longrope",
            "short_factor": divisors.get("rope_freqs", divisors.get("rope_factors_short")),
            "long_factor": divisors.get("rope_freqs", divisors.get("rope_factors_long")),
            "attention_factor": magnitude,
            "original_max_position_embeddings": original,
        }
    if divisors or (magnitude != 1 and kind != "yarn"):
        raise model_keys.error(f"this form of {kind!r:.60} RoPE scaling is not supported")
    if kind != "yarn":
        return {} if factor == 1 and kind in ("none", "linear") else {"rope_type": kind, "factor": factor}
    gain = 0.1 * math.log(max(factor, 1))
    default_magnitude = (1 + gain) / (1 + gain * model_keys.number("rope.scaling.yarn_log_multiplier", 0))
    return {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": original,
        "attention_factor": magnitude * model_keys.number("rope.scaling.yarn_attn_factor", default_magnitude),
        "beta_fast": model_keys.number("rope.scaling.yarn_beta_fast", 32),
        "beta_slow": model_keys.number("rope.scaling.yarn_beta_slow", 1),
        "truncate": model_keys.get("rope.scaling.yarn_truncate", bool, True),
    }


def _divisors(model_keys: Settings, tensor: Tensor) -> np.ndarray[Any, Any]:
    if len(tensor.shape) != 1 or tensor.shape[0] > 4096:
        raise model_keys.error(
            f"the tensor {tensor.name} has shape {list(tensor.shape)}, and RoPE needs a short vector"
        )
    return tensor.read_vector()
