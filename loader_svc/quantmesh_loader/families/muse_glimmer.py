"""The text model of Muse Glimmer: gated attention, norms around each part, and no RoPE in full-attention layers."""

from typing import Any

from quantmesh_loader.checkpoint import Tensor
from quantmesh_loader.families import gemma2
from quantmesh_loader.settings import Settings
from quantmesh_loader.spec import config as read
from quantmesh_loader.spec import gguf_keys
from quantmesh_loader.spec.family import Family, Gguf
from quantmesh_loader.spec.names import GGUF_LAYER, GGUF_NAMES, HF_LAYER, under
from quantmesh_loader.spec.tensor_spec import TensorSpec
from quantmesh_protos.v1.model_pb2 import ModelSpec

_DEFAULTS = {
    "final_logit_softcapping": 20,
    "head_dim": 128,
    "max_position_embeddings": 131072,
    "num_key_value_heads": 2,
    "output_multiplier": 26**-0.5,
    "qk_scale_factor": 3.87,
    "rms_norm_eps": 1e-5,
    "sliding_window": 2048,
}


def describe(config: Settings) -> ModelSpec:
    count = read.layer_count(config)
    mlp = read.mlp(config, activation_key="hidden_activation")
    slides_by_default = [(count - 1 - index) % 4 != 0 for index in range(count)]
    # An entry of zero turns a layer's RoPE off. Any other value only turns it on.
    uses_rope = config.get("layer_rope_theta", list, slides_by_default)
    if len(uses_rope) != count:
        raise config.error(f"layer_rope_theta should have an entry for each of {count} layers")
    weightless = read.weightless_norm(config)
    post_norm = ModelSpec.Norm(epsilon=config.number("post_norm_eps", 1e-8))
    fields: dict[str, Any] = {"qk_norm": read.rms_norm(config), "output_gate": True}
    if "qk_scale_factor" in config:
        fields |= {"qk_norm": weightless, "scale": config.number("qk_scale_factor") * read.head_size(config) ** -0.5}
    layers = []
    for index, window in enumerate(read.windows(config, slides_by_default.__getitem__)):
        attention = read.attention(config, window=window, rope=0 if uses_rope[index] else None, **fields)
        layers.append(
            read.layer(config, attention=attention, mlp=mlp, post_mixer_norm=post_norm, post_mlp_norm=post_norm)
        )
    scale = config.number("output_multiplier")
    cap = config.number("final_logit_softcapping")
    return read.model(config, layers, embedding_norm=weightless, logit_scale=scale, logit_cap=cap)


def _add_norm_offset(model: ModelSpec, spec: TensorSpec, tensor: Tensor) -> Tensor:
    """Adds 1 to the weights of the layers' norms, which are stored as offsets from 1."""
    return tensor.plus(1) if spec.kind == "norm" and spec.layer is not None else tensor


def _from_gguf(metadata: Settings) -> dict[str, Any]:
    pattern = gguf_keys.window_pattern(metadata)
    period = pattern.get("sliding_window_pattern", 4)
    count = gguf_keys.layer_count(metadata)
    default_types = ["sliding_attention" if (index + 1) % period else "full_attention" for index in range(count)]
    kinds = pattern.get("layer_types", default_types)
    return gguf_keys.sliding_window(metadata) | {
        "final_logit_softcapping": metadata.number("final_logit_softcapping", 30),
        "layer_rope_theta": [kind == "sliding_attention" for kind in kinds],
        "layer_types": kinds,
        "output_multiplier": metadata.number("logit_scale"),
        # The converter has folded this factor into the weights of the query norm.
        "qk_scale_factor": None,
    }


FAMILY = Family(
    "muse_glimmer_text",
    "MuseGlimmerTextModel",
    describe,
    Gguf(
        "muse-glimmer", _from_gguf, names=GGUF_NAMES | under(GGUF_LAYER, query_gate="attn_gate"), interleaved_rope=True
    ),
    _DEFAULTS,
    {**gemma2.FAMILY.names} | under(HF_LAYER, query_gate="self_attn.gate_proj"),
    wrappers=("muse_glimmer",),
    adjust=_add_norm_offset,
    exports=False,
)
