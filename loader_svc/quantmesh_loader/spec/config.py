"""Reads the blocks of a `ModelSpec` from a config, by the keys that most families share.

Keyword arguments are further fields of the block, and win over what the config says.
"""

from collections.abc import Callable, Sequence
from typing import Any

from quantmesh_loader.settings import Settings
from quantmesh_loader.spec.rope import make_rope, rope_settings, stretched_context
from quantmesh_protos.v1.model_pb2 import ModelSpec

_ACTIVATIONS = {
    **dict.fromkeys(["silu", "swish"], ModelSpec.Mlp.SILU),
    **dict.fromkeys(["gelu_new", "gelu_pytorch_tanh", "gelu_fast"], ModelSpec.Mlp.GELU_TANH),
}
_LAYER_TYPES = ("full_attention", "sliding_attention")


def model(
    config: Settings, layers: Sequence[ModelSpec.Layer], ropes: Sequence[Settings] = (), **fields: Any
) -> ModelSpec:
    """Puts the layers between an embedding and a head. Without `ropes`, there is the config's one."""
    ropes = ropes or [rope_settings(config)]
    usual: dict[str, Any] = {
        "vocab_size": config.count("vocab_size"),
        "hidden_size": config.count("hidden_size"),
        "max_positions": max(config.count("max_position_embeddings", 2048), stretched_context(ropes[0])),
        "ropes": [make_rope(rope, head_size(config)) for rope in ropes],
        "final_norm": layers[-1].mixer_norm,
        "tied_embedding": config.get("tie_word_embeddings", bool, False),
        "embedding_scale": 1,
    }
    return ModelSpec(layers=layers, **usual | fields)


def layer(config: Settings, **fields: Any) -> ModelSpec.Layer:
    """Makes a layer with an RMS norm before each of its two parts."""
    return ModelSpec.Layer(mixer_norm=rms_norm(config), mlp_norm=rms_norm(config), **fields)


def layer_count(config: Settings) -> int:
    return config.count("num_hidden_layers", most=4096)


def rms_norm(config: Settings) -> ModelSpec.Norm:
    return ModelSpec.Norm(kind=ModelSpec.Norm.RMS, epsilon=config.number("rms_norm_eps", 1e-6))


def head_size(config: Settings) -> int:
    return config.count("head_dim", config.count("hidden_size") // config.count("num_attention_heads"), most=4096)


def attention(config: Settings, **fields: Any) -> ModelSpec.Attention:
    heads, size = config.count("num_attention_heads"), head_size(config)
    kv_heads = config.count("num_key_value_heads", heads)
    if heads % kv_heads:
        raise config.error(f"{heads} heads cannot share {kv_heads} KV heads evenly")
    usual: dict[str, Any] = {"heads": heads, "kv_heads": kv_heads, "head_size": size, "scale": size**-0.5, "rope": 0}
    return ModelSpec.Attention(**usual | fields)


def windows(config: Settings, slides: Callable[[int], bool] = lambda _: True) -> list[int]:
    """Gives each layer's sliding window, or 0. `slides` picks the layers if the config has no `layer_types`."""
    layers = layer_count(config)
    if not config.get("use_sliding_window", bool, True):
        return [0] * layers
    window = config.count("sliding_window", 0, least=0)
    if "layer_types" not in config:
        return [window if slides(index) else 0 for index in range(layers)]
    kinds = config.get("layer_types", list)
    if len(kinds) != layers or any(kind not in _LAYER_TYPES for kind in kinds):
        raise config.error(f"layer_types should give each of {layers} layers one of {', '.join(_LAYER_TYPES)}")
    return [window if kind == "sliding_attention" else 0 for kind in kinds]


def mlp(
    config: Settings, size_key: str = "intermediate_size", activation_key: str = "hidden_act", gated: bool = True
) -> ModelSpec.Mlp:
    activation = config.get(activation_key, str, "silu")
    if activation not in _ACTIVATIONS:
        raise config.error(f"the activation {activation!r:.60} is not supported; these are: {', '.join(_ACTIVATIONS)}")
    return ModelSpec.Mlp(size=config.count(size_key), activation=_ACTIVATIONS[activation], gated=gated)


def experts(config: Settings, each: ModelSpec.Mlp) -> ModelSpec.Experts:
    count = config.count("num_local_experts" if "num_local_experts" in config else "num_experts", most=4096)
    active = config.count("num_experts_per_tok", most=count)
    renormalize = config.get("norm_topk_prob", bool, True)
    return ModelSpec.Experts(count=count, active=active, renormalize=renormalize, mlp=each)
