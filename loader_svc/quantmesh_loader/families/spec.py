"""A config, in the words of transformers' config.json, as a `ModelSpec`. GGUF metadata is put in those words first."""

import math

from quantmesh_loader.families.architectures import Architecture
from quantmesh_loader.families.rope import make_rope, stretched_context
from quantmesh_loader.settings import Settings
from quantmesh_protos.v1.model_pb2 import ModelSpec

_ACTIVATIONS = {
    **dict.fromkeys(["silu", "swish"], ModelSpec.SILU),
    **dict.fromkeys(["gelu_new", "gelu_pytorch_tanh", "gelu_fast"], ModelSpec.GELU_TANH),
}
_LAYER_TYPES = ("full_attention", "sliding_attention")


def make_spec(architecture: Architecture, given: Settings) -> ModelSpec:
    defaults = architecture.defaults
    config = given.over(defaults)
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    head_size = config.count("head_dim", hidden // heads, most=4096)
    activation = config.get("hidden_activation" if architecture.gemma else "hidden_act", str, "silu")
    if activation not in _ACTIVATIONS:
        raise config.error(f"the activation {activation!r:.60} is not supported; these are: {', '.join(_ACTIVATIONS)}")
    if config.get("use_bidirectional_attention", bool, False):
        raise config.error("this is an encoder with bidirectional attention, which cannot generate text")

    def cap(key: str) -> float:
        return config.number(key, 0) if key in defaults else 0

    ropes = _rope_settings(architecture, config)
    spec = ModelSpec(
        architecture=architecture.model_type,
        vocab_size=config.count("vocab_size"),
        hidden_size=hidden,
        mlp_size=config.count("moe_intermediate_size" if "moe_intermediate_size" in defaults else "intermediate_size"),
        heads=heads,
        kv_heads=config.count("num_key_value_heads", heads),
        head_size=head_size,
        max_positions=max(config.count("max_position_embeddings", 2048), stretched_context(ropes[0])),
        layers=[ModelSpec.Layer(window=w, rope=len(ropes) - 1 if w else 0) for w in _windows(architecture, config)],
        ropes=[make_rope(rope, head_size) for rope in ropes],
        activation=_ACTIVATIONS[activation],
        tied_embedding=config.get("tie_word_embeddings", bool, False),
        embedding_scale=math.sqrt(hidden) if architecture.gemma else 1,
        attention_scale=((config.number("query_pre_attn_scalar") if architecture.gemma else 0) or head_size) ** -0.5,
        attention_cap=cap("attn_logit_softcapping"),
        logit_cap=cap("final_logit_softcapping"),
        experts=_experts(config) if "num_experts_per_tok" in defaults else None,
        **architecture.traits,
    )
    layer_norm = spec.norm == ModelSpec.LAYER
    spec.norm_epsilon = config.number("layer_norm_eps", 1e-5) if layer_norm else config.number("rms_norm_eps", 1e-6)
    if spec.heads % spec.kv_heads:
        raise config.error(f"{spec.heads} heads cannot share {spec.kv_heads} KV heads evenly")
    return spec


def _windows(architecture: Architecture, config: Settings) -> list[int]:
    layers = config.count("num_hidden_layers", most=4096)
    if architecture.slides is None or not config.get("use_sliding_window", bool, True):
        return [0] * layers
    window = config.count("sliding_window", 0, least=0)
    if "layer_types" not in config:
        return [window * architecture.slides(config, layer) for layer in range(layers)]
    kinds = config.get("layer_types", list)
    if len(kinds) != layers or any(kind not in _LAYER_TYPES for kind in kinds):
        raise config.error(f"layer_types should give each of {layers} layers one of {', '.join(_LAYER_TYPES)}")
    return [window * (kind == "sliding_attention") for kind in kinds]


def _rope_settings(architecture: Architecture, config: Settings) -> list[Settings]:
    """Of the global layers, then of the sliding ones if theirs differ."""
    keys = ("rope_theta", "partial_rotary_factor", "max_position_embeddings", "original_max_position_embeddings")
    shared = {key: config.values[key] for key in keys if key in config}
    parameters, scaling = config.section("rope_parameters"), config.section("rope_scaling")
    if "rope_local_base_freq" not in architecture.defaults:
        return [(scaling if scaling.values else parameters).over(shared)]
    local = shared | {"rope_theta": config.number("rope_local_base_freq")}
    full = scaling.over(parameters.section("full_attention").values)
    return [full.over(shared), parameters.section("sliding_attention").over(local)]


def _experts(config: Settings) -> ModelSpec.Experts:
    if config.get("mlp_only_layers", list, []) or config.count("decoder_sparse_step", 1) != 1:
        raise config.error("a model with experts in only some of its layers is not supported")
    count = config.count("num_local_experts" if "num_local_experts" in config else "num_experts", most=4096)
    active = config.count("num_experts_per_tok", most=count)
    return ModelSpec.Experts(count=count, active=active, renormalize=config.get("norm_topk_prob", bool, True))
