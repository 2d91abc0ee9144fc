"""Reads the blocks of a `ModelSpec` from a config, by the keys that most families share.

Each function's keyword arguments are further fields of the block, and override what the config says.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from quantmesh_loader.settings import Settings
from quantmesh_loader.spec.rope import make_rope, rope_settings, stretched_context
from quantmesh_protos.v1.model_pb2 import ModelSpec

T = TypeVar("T")

_ACTIVATIONS = {
    **dict.fromkeys(["silu", "swish"], ModelSpec.Mlp.SILU),
    **dict.fromkeys(["gelu_new", "gelu_pytorch_tanh", "gelu_fast"], ModelSpec.Mlp.GELU_TANH),
    "relu2": ModelSpec.Mlp.RELU_SQUARED,
}
_IS_SLIDING = {"full_attention": False, "sliding_attention": True}


def model(config: Settings, layers: Sequence[ModelSpec.Layer], **fields: Any) -> ModelSpec:
    """Puts the layers between an embedding and a head. Unless `ropes` is given, the config's RoPE is the only one."""
    if not any(str(layer.WhichOneof("mixer")).endswith("attention") for layer in layers):
        raise config.error("a model with no attention layer is not supported")
    rope = rope_settings(config)
    if "ropes" not in fields:
        fields["ropes"] = [make_rope(rope, head_size(config))]
    from_config: dict[str, Any] = {
        "vocab_size": config.count("vocab_size"),
        "hidden_size": config.count("hidden_size"),
        "max_positions": max(config.count("max_position_embeddings", 2048), stretched_context(rope)),
        "final_norm": layers[-1].mixer_norm,
        "tied_embedding": config.get("tie_word_embeddings", bool, False),
        "embedding_scale": 1,
    }
    return ModelSpec(layers=layers, **from_config | fields)


def layer(config: Settings, **fields: Any) -> ModelSpec.Layer:
    """Makes a layer with an RMS norm before its mixer, and one before its feed-forward part."""
    return ModelSpec.Layer(mixer_norm=rms_norm(config), mlp_norm=rms_norm(config), **fields)


def layer_count(config: Settings) -> int:
    return config.count("num_hidden_layers", most=4096)


def rms_norm(config: Settings) -> ModelSpec.Norm:
    return ModelSpec.Norm(kind=ModelSpec.Norm.RMS, epsilon=config.number("rms_norm_eps", 1e-6))


def weightless_norm(config: Settings) -> ModelSpec.Norm:
    return ModelSpec.Norm(epsilon=rms_norm(config).epsilon, weightless=True)


def head_size(config: Settings) -> int:
    return config.count("head_dim", config.count("hidden_size") // config.count("num_attention_heads"), most=4096)


def attention(config: Settings, **fields: Any) -> ModelSpec.Attention:
    heads = config.count("num_attention_heads")
    size = head_size(config)
    kv_heads = config.count("num_key_value_heads", heads)
    if heads % kv_heads:
        raise config.error(f"{heads} heads cannot share {kv_heads} KV heads evenly")
    from_config: dict[str, Any] = {
        "heads": heads,
        "kv_heads": kv_heads,
        "head_size": size,
        "scale": size**-0.5,
        "rope": 0,
    }
    return ModelSpec.Attention(**from_config | fields)


def windows(config: Settings, slides: Callable[[int], bool] = lambda _: True) -> list[int]:
    """Gives each layer's sliding window, or 0. `slides` picks the layers if the config has no `layer_types`."""
    layers = layer_count(config)
    if not config.get("use_sliding_window", bool, True):
        return [0] * layers
    window = config.count("sliding_window", 0, least=0)
    default_types = ["sliding_attention" if slides(index) else "full_attention" for index in range(layers)]
    return [window if is_sliding else 0 for is_sliding in by_layer(config, "layer_types", _IS_SLIDING, default_types)]


def by_layer(config: Settings, key: str, meanings: Mapping[str, T], default: list[str] | None = None) -> list[T]:
    """Reads a list that names each layer's kind, and looks each name up in `meanings`."""
    kinds = config.get(key, list, default)
    count = layer_count(config)
    if len(kinds) != count or not all(isinstance(kind, str) and kind in meanings for kind in kinds):
        raise config.error(f"{key} should give each of {count} layers one of {', '.join(meanings)}")
    return [meanings[kind] for kind in kinds]


def require(config: Settings, key: str, *supported: object) -> None:
    """Refuses a config in which `key` is present and has none of the supported values."""
    if key in config and config.values[key] not in supported:
        raise config.error(f"{key}={config.values[key]!r:.60} is not supported; only {supported[0]!r} is")


def mlp(
    config: Settings, size_key: str = "intermediate_size", activation_key: str = "hidden_act", gated: bool = True
) -> ModelSpec.Mlp:
    activation = config.get(activation_key, str, "silu")
    if activation not in _ACTIVATIONS:
        raise config.error(f"the activation {activation!r:.60} is not supported; these are: {', '.join(_ACTIVATIONS)}")
    return ModelSpec.Mlp(size=config.count(size_key), activation=_ACTIVATIONS[activation], gated=gated)


def experts(config: Settings, expert_mlp: ModelSpec.Mlp, **fields: Any) -> ModelSpec.Experts:
    key = next((key for key in ("num_local_experts", "n_routed_experts") if key in config), "num_experts")
    count = config.count(key, most=4096)
    from_config: dict[str, Any] = {
        "active": config.count("num_experts_per_tok", most=count),
        "renormalize": config.get("norm_topk_prob", bool, True),
    }
    return ModelSpec.Experts(count=count, mlp=expert_mlp, **from_config | fields)


def sigmoid_experts(config: Settings, expert_mlp: ModelSpec.Mlp, **fields: Any) -> ModelSpec.Experts:
    """Reads DeepSeek V3's routing: sigmoid scores, a bias for the choice, groups and a scale."""
    require(config, "scoring_func", "sigmoid")
    require(config, "topk_method", "noaux_tc")
    from_config = {
        "sigmoid": True,
        "biased_choice": True,
        "epsilon": 1e-20,
        "scale": config.number("routed_scaling_factor", 1),
    }
    block = experts(config, expert_mlp, **from_config | fields)
    groups = config.count("n_group", 1)
    active_groups = config.count("topk_group", 1, most=groups)
    if active_groups < groups:
        group_size, remainder = divmod(block.count, groups)
        if remainder or group_size < 2 or active_groups * group_size < block.active:
            raise config.error(
                f"{block.active} of {block.count} experts cannot come from {active_groups} of {groups} groups"
            )
        block.groups = groups
        block.active_groups = active_groups
    return block
