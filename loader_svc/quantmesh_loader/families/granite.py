"""Dense Granite 3 and 4: Llama, with multipliers on the embedding, the scores, the updates and the logits."""

from collections.abc import Mapping, Sequence
from typing import Any

from quantmesh_loader.settings import Settings
from quantmesh_loader.spec import config as read
from quantmesh_loader.spec.family import Family, Gguf
from quantmesh_protos.v1.model_pb2 import ModelSpec


def make_model(config: Settings, layer_fields: Sequence[Mapping[str, Any]]) -> ModelSpec:
    """Builds a model with Granite's multipliers, from each layer's mixer and feed-forward fields."""
    divisor = config.number("logits_scaling", 1)
    if not divisor:
        raise config.error("logits_scaling cannot be zero")
    residual_multiplier = config.number("residual_multiplier", 1)
    layers = [read.layer(config, update_scale=residual_multiplier, **fields) for fields in layer_fields]
    return read.model(config, layers, embedding_scale=config.number("embedding_multiplier", 1), logit_scale=1 / divisor)


def describe(config: Settings) -> ModelSpec:
    attention = read.attention(config, scale=config.number("attention_multiplier", 1))
    return make_model(config, [{"attention": attention, "mlp": read.mlp(config)}] * read.layer_count(config))


def _from_gguf(metadata: Settings) -> dict[str, Any]:
    if not metadata.get("rope.scaling.finetuned", bool, True):
        raise metadata.error("granite.rope.scaling.finetuned turns RoPE off, which is not supported")
    return multipliers(metadata)


def multipliers(metadata: Settings) -> dict[str, Any]:
    head_size = metadata.count("embedding_length") // metadata.count("attention.head_count")
    # In GGUF, a zero means that there is no multiplier.
    return {
        "attention_multiplier": metadata.number("attention.scale", 0) or max(head_size, 1) ** -0.5,
        "embedding_multiplier": metadata.number("embedding_scale", 0) or 1,
        "residual_multiplier": metadata.number("residual_scale", 0) or 1,
        "logits_scaling": metadata.number("logit_scale"),
    }


FAMILY = Family(
    "granite", "GraniteForCausalLM", describe, Gguf("granite", _from_gguf, interleaved_rope=True), has_bias_flags=True
)
