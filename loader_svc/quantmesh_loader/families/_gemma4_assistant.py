"""Gemma 4's assistant: a few of Gemma 4's layers without keys or values, which read the caches of a Gemma 4 model.

It cannot run by itself, so it is not among the families that a model may have.
"""

from dataclasses import replace
from typing import Any

from quantmesh_loader.families import gemma4
from quantmesh_loader.settings import Settings
from quantmesh_loader.spec.family import Gguf
from quantmesh_loader.spec.names import under
from quantmesh_protos.errors import InvalidArgumentError
from quantmesh_protos.v1.model_pb2 import ModelSpec

_PROJECTIONS = {"pre_projection": "pre_projection", "post_projection": "post_projection"}


def describe(config: Settings) -> ModelSpec:
    """Describes an assistant by itself. `attach` then says whose cache each layer reads."""
    if config.count("hidden_size_per_layer_input", 0, least=0) or config.get("enable_moe_block", bool, False):
        raise config.error("an assistant cannot have per-layer inputs or experts")
    # Its class in transformers does not cap the logits.
    spec = gemma4.describe(config.updated({"num_kv_shared_layers": 0, "final_logit_softcapping": None}))
    spec.backbone_size = config.count("backbone_hidden_size")
    for layer in spec.layers:
        layer.attention.cache_of = 0
    return spec


def attach(assistant: ModelSpec, model: ModelSpec) -> None:
    """Gives a model an assistant, each of whose layers reads the model's last cache of its own kind."""
    if not model.architecture.startswith("gemma4"):
        raise InvalidArgumentError(f"Gemma 4's assistant cannot draft for a {model.architecture} model")
    if (assistant.backbone_size, assistant.vocab_size) != (model.hidden_size, model.vocab_size):
        raise InvalidArgumentError(
            f"the assistant is for a model with a hidden size of {assistant.backbone_size:,} and "
            f"{assistant.vocab_size:,} tokens, and this one has {model.hidden_size:,} and {model.vocab_size:,}"
        )
    last_writers = {
        _cache_kind(layer.attention): index
        for index, layer in enumerate(model.layers)
        if not layer.attention.HasField("cache_of")
    }
    model.assistant.CopyFrom(assistant)
    for index, layer in enumerate(model.assistant.layers):
        if (kind := _cache_kind(layer.attention)) not in last_writers:
            raise InvalidArgumentError(
                f"the model has no cache with the window, KV heads and head size of the assistant's layer {index}"
            )
        layer.attention.cache_of = last_writers[kind]


def _cache_kind(attention: ModelSpec.Attention) -> tuple[int, int, int]:
    return attention.window, attention.kv_heads, attention.head_size


def _flatten(config: Settings) -> Settings:
    outer = {
        "backbone_hidden_size": config.count("backbone_hidden_size"),
        "tie_word_embeddings": config.get("tie_word_embeddings", bool, True),
    }
    return config.section("text_config").updated(outer)


def _from_gguf(metadata: Settings) -> dict[str, Any]:
    # The converter counts experts whenever the config does, even though an assistant has none.
    own_keys = {"backbone_hidden_size": metadata.count("embedding_length_out"), "enable_moe_block": False}
    return gemma4.from_gguf(metadata) | own_keys


FAMILY = replace(
    gemma4.FAMILY,
    model_type="gemma4_assistant",
    class_name="Gemma4AssistantForCausalLM",
    describe=describe,
    gguf=Gguf("gemma4-assistant", _from_gguf, names=gemma4.NAMES_IN_GGUF | under("nextn.", **_PROJECTIONS)),
    defaults=gemma4.DEFAULTS | {"hidden_size_per_layer_input": 0},
    names={**gemma4.FAMILY.names} | under("", **_PROJECTIONS),
    wrappers=(),
    adapt_config=_flatten,
    # These tensors only narrow down which tokens transformers scores. Here every token is scored, as in llama.cpp.
    unused_tensors=lambda _: r"masked_embedding\.",
)
