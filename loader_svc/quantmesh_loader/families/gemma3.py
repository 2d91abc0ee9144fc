"""Gemma 3: Gemma 2 with norms on queries and keys. Five layers in six have a sliding window and their own RoPE."""

from dataclasses import replace
from typing import Any

from quantmesh_loader.families import gemma2
from quantmesh_loader.settings import Settings
from quantmesh_loader.spec import config as read
from quantmesh_loader.spec.family import Gguf
from quantmesh_loader.spec.rope import full_and_sliding, make_rope, stretched_context
from quantmesh_protos.v1.model_pb2 import ModelSpec

_GLOBAL_ROPE, _LOCAL_ROPE = range(2)


def describe(config: Settings) -> ModelSpec:
    full, local = full_and_sliding(config, config.number("rope_local_base_freq"))
    ropes = [make_rope(settings, read.head_size(config)) for settings in (full, local)]
    context = max(config.count("max_position_embeddings"), stretched_context(full))

    def attention_fields(window: int) -> dict[str, Any]:
        return {"qk_norm": read.rms_norm(config), "rope": _LOCAL_ROPE if window else _GLOBAL_ROPE}

    return gemma2.make_model(config, attention_fields, ropes=ropes, max_positions=context)


def _from_gguf(metadata: Settings) -> dict[str, Any]:
    config = gemma2.from_gguf(metadata, layers_of_27b=62, default_window=0)
    if "rope.freq_base_swa" in metadata:
        config["rope_local_base_freq"] = metadata.number("rope.freq_base_swa")
    return config


FAMILY = replace(
    gemma2.FAMILY,
    model_type="gemma3_text",
    class_name="Gemma3ForCausalLM",
    describe=describe,
    gguf=Gguf("gemma3", _from_gguf),
    defaults=gemma2.DEFAULTS
    | {
        "max_position_embeddings": 131072,
        "rope_local_base_freq": 1e4,
        "rope_theta": 1e6,
        "sliding_window_pattern": 6,
        "vocab_size": 262208,
    },
    wrappers=("gemma3",),
)
