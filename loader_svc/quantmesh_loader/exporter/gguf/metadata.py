"""Writes a model's sizes and settings as GGUF metadata, and compares the model with what is read back from them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from google.protobuf.json_format import MessageToDict

from quantmesh_kernels.ops import Floats
from quantmesh_loader.checkpoint import Checkpoint
from quantmesh_loader.spec.family import Gguf
from quantmesh_loader.spec.rope import rope_settings
from quantmesh_protos.v1.model_pb2 import ModelSpec


def model_metadata(checkpoint: Checkpoint, naming: Gguf) -> tuple[dict[str, Any], dict[str, Floats]]:
    """Gives the keys under the architecture's name, and any tensors that hold RoPE's factors."""
    spec = checkpoint.spec
    attention = spec.layers[0].attention
    # A model with experts may begin with dense layers.
    last_layer = spec.layers[-1]
    experts = last_layer.experts
    values: dict[str, Any] = {
        "block_count": len(spec.layers),
        "context_length": spec.max_positions,
        "embedding_length": spec.hidden_size,
        "feed_forward_length": last_layer.mlp.size or experts.mlp.size,
        "attention.head_count": attention.heads,
        "attention.head_count_kv": attention.kv_heads,
        "attention.key_length": attention.head_size,
        "attention.value_length": attention.head_size,
        naming.epsilon_keys[0]: spec.final_norm.epsilon,
    }
    optional = {
        "attention.sliding_window": max(layer.attention.window for layer in spec.layers),
        "attention.temperature_scale": attention.query_growth,
        "attn_logit_softcapping": attention.soft_cap,
        "final_logit_softcapping": spec.logit_cap,
        "expert_count": experts.count,
        "expert_used_count": experts.active,
        "expert_feed_forward_length": experts.mlp.size,
    }
    values |= {key: value for key, value in optional.items() if value}
    if spec.HasField("logit_scale"):
        values |= {"logit_scale": 1 / spec.logit_scale, "embedding_scale": spec.embedding_scale}
        values |= {"attention.scale": attention.scale, "residual_scale": last_layer.update_scale}
    rope_values, rope_factors = _rope_metadata(checkpoint)
    return values | rope_values, rope_factors


def _rope_metadata(checkpoint: Checkpoint) -> tuple[dict[str, Any], dict[str, Floats]]:
    settings = rope_settings(checkpoint.config.over(checkpoint.family.defaults))
    settings = settings.section("full_attention").over(settings)
    rope, *window_ropes = checkpoint.spec.ropes
    base = settings.number("rope_theta", 10000)
    pairs = len(rope.frequencies)
    values: dict[str, Any] = {"rope.freq_base": base, "rope.dimension_count": 2 * pairs}
    if window_ropes:
        # The spec has only frequencies, so the base is worked out from the last one and rounded to five digits.
        window_base = window_ropes[0].frequencies[-1] ** (pairs / (1 - pairs))
        values["rope.freq_base_swa"] = float(f"{window_base:.5g}")

    def factors_for(frequencies: Sequence[float]) -> Floats:
        unscaled = base ** -(np.arange(pairs) / pairs)
        return np.asarray(unscaled / np.array(frequencies), np.float32)

    kind = settings.get("rope_type", str, settings.get("type", str, "default"))
    if rope.long_frequencies:
        values["rope.scaling.original_context_length"] = rope.short_positions
        values["rope.scaling.attn_factor"] = rope.magnitude
        return values, {
            "rope_factors_short": factors_for(rope.frequencies),
            "rope_factors_long": factors_for(rope.long_frequencies),
        }
    if kind == "llama3":
        return values, {"rope_freqs": factors_for(rope.frequencies)}
    if kind in ("linear", "yarn"):
        values |= {"rope.scaling.type": kind, "rope.scaling.factor": settings.number("factor", 1)}
    if "original_max_position_embeddings" in settings:
        values["rope.scaling.original_context_length"] = settings.count("original_max_position_embeddings")
    if kind == "yarn":
        if settings.number("mscale", 0) and "mscale_all_dim" in settings:
            values["rope.scaling.yarn_log_multiplier"] = settings.number("mscale_all_dim")
        values |= {
            f"rope.scaling.yarn_{key}": settings.number(key) for key in ("beta_fast", "beta_slow") if key in settings
        }
    return values, {}


def first_difference(wanted: ModelSpec, found: ModelSpec) -> str:
    """Names a setting in which two models differ by more than rounding, if there is one."""
    return _path_of_difference(_comparable(wanted), _comparable(found)).lstrip(".")


def _comparable(original: ModelSpec) -> dict[str, Any]:
    """Returns a spec as plain data, without what cannot change the model's results."""
    spec = ModelSpec()
    spec.CopyFrom(original)
    spec.architecture = ""
    for rope in spec.ropes:
        if rope.long_frequencies == rope.frequencies:
            rope.ClearField("long_frequencies")
            rope.ClearField("short_positions")
    return MessageToDict(spec, preserving_proto_field_name=True)


def _path_of_difference(wanted: Any, found: Any, path: str = "") -> str:
    if isinstance(wanted, list) and isinstance(found, list):
        wanted = dict(enumerate(wanted))
        found = dict(enumerate(found))
    if isinstance(wanted, dict) and isinstance(found, dict):
        for key in wanted | found:
            if difference := _path_of_difference(wanted.get(key), found.get(key), f"{path}.{key}"):
                return difference
        return ""
    are_close = isinstance(wanted, float) and isinstance(found, float) and math.isclose(wanted, found, rel_tol=1e-6)
    return "" if wanted == found or are_close else path
