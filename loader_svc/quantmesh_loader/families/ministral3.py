"""Ministral 3, Devstral 2 and the text model of Mistral 3: Mistral, with queries scaled up by their position."""

from typing import Any

from quantmesh_loader.settings import Settings
from quantmesh_loader.spec import config as read
from quantmesh_loader.spec import gguf_keys
from quantmesh_loader.spec.family import Family, Gguf
from quantmesh_loader.spec.rope import rope_settings
from quantmesh_protos.v1.model_pb2 import ModelSpec

_DEFAULTS = {"head_dim": 128, "max_position_embeddings": 262144, "num_key_value_heads": 8, "rms_norm_eps": 1e-5}


def describe(config: Settings) -> ModelSpec:
    rope = rope_settings(config)
    attention = read.attention(
        config,
        window=config.count("sliding_window", 0, least=0),
        query_growth=rope.number("llama_4_scaling_beta"),
        query_growth_period=rope.count("original_max_position_embeddings"),
    )
    layer = read.layer(config, attention=attention, mlp=read.mlp(config))
    return read.model(config, [layer] * read.layer_count(config))


def _from_gguf(metadata: Settings) -> dict[str, Any]:
    period = metadata.count("rope.scaling.original_context_length", metadata.count("context_length"))
    growth = metadata.number("attention.temperature_scale", 0)
    rope = {"llama_4_scaling_beta": growth, "original_max_position_embeddings": period}
    return gguf_keys.sliding_window(metadata) | {"rope_scaling": rope}


FAMILY = Family(
    "ministral3",
    "Ministral3ForCausalLM",
    describe,
    Gguf("mistral3", _from_gguf, interleaved_rope=True),
    _DEFAULTS,
    wrappers=("mistral3",),
)
