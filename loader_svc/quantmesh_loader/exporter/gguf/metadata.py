"""A model's sizes and settings as GGUF metadata. Reading them back shows whether they say all that the model is."""

import math
from typing import Any

import numpy as np
from google.protobuf.json_format import MessageToDict

from quantmesh_kernels.ops import Floats
from quantmesh_loader.checkpoint import Checkpoint
from quantmesh_loader.spec.family import Gguf
from quantmesh_loader.spec.rope import rope_settings
from quantmesh_protos.v1.model_pb2 import ModelSpec


def model_metadata(checkpoint: Checkpoint, form: Gguf) -> tuple[dict[str, Any], dict[str, Floats]]:
    """Gives the keys under the architecture's name, and any tensors that hold RoPE's factors."""
    spec, layer = checkpoint.spec, checkpoint.spec.layers[-1]
    attention, experts = spec.layers[0].attention, layer.experts
    values: dict[str, Any] = {
        "block_count": len(spec.layers),
        "context_length": spec.max_positions,
        "embedding_length": spec.hidden_size,
        "feed_forward_length": layer.mlp.size or experts.mlp.size,
        "attention.head_count": attention.heads,
        "attention.head_count_kv": attention.kv_heads,
        "attention.key_length": attention.head_size,
        "attention.value_length": attention.head_size,
        form.epsilon_keys[0]: spec.final_norm.epsilon,
    }
    optional = {
        "attention.sliding_window": max(each.attention.window for each in spec.layers),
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
        values |= {"attention.scale": attention.scale, "residual_scale": layer.update_scale}
    rope, tensors = _rope(checkpoint)
    return values | rope, tensors


def _rope(checkpoint: Checkpoint) -> tuple[dict[str, Any], dict[str, Floats]]:
    config, ropes = checkpoint.config.over(checkpoint.family.defaults), checkpoint.spec.ropes
    settings, own = rope_settings(config), ropes[0]
    settings = settings.section("full_attention").over(settings)
    base, pairs = settings.number("rope_theta", 10000), len(own.frequencies)
    values: dict[str, Any] = {"rope.freq_base": base, "rope.dimension_count": 2 * pairs}
    if len(ropes) > 1:
        values["rope.freq_base_swa"] = float(f"{ropes[1].frequencies[-1] ** (pairs / (1 - pairs)):.5g}")
    plain = base ** -(np.arange(pairs) / pairs)
    kind = settings.get("rope_type", str, settings.get("type", str, "default"))
    if own.long_frequencies:
        values |= {
            "rope.scaling.original_context_length": own.short_positions,
            "rope.scaling.attn_factor": own.magnitude,
        }
        factors = {"rope_factors_short": own.frequencies, "rope_factors_long": own.long_frequencies}
        return values, {name: (plain / np.array(each)).astype(np.float32) for name, each in factors.items()}
    if kind == "llama3":
        return values, {"rope_freqs": (plain / np.array(own.frequencies)).astype(np.float32)}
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
    pair = [ModelSpec.FromString(spec.SerializeToString()) for spec in (wanted, found)]
    for spec in pair:
        spec.architecture = ""
        for rope in spec.ropes:
            if rope.long_frequencies == rope.frequencies:
                rope.ClearField("long_frequencies")
                rope.ClearField("short_positions")
    first, second = (MessageToDict(spec, preserving_proto_field_name=True) for spec in pair)
    return _difference(first, second).lstrip(".")


def _difference(a: Any, b: Any, path: str = "") -> str:
    if isinstance(a, list) and isinstance(b, list):
        a, b = dict(enumerate(a)), dict(enumerate(b))
    if isinstance(a, dict) and isinstance(b, dict):
        return next(filter(None, (_difference(a.get(key), b.get(key), f"{path}.{key}") for key in {**a, **b})), "")
    are_close = isinstance(a, float) and isinstance(b, float) and math.isclose(a, b, rel_tol=1e-6)
    return "" if a == b or are_close else path
