"""Phi-1.5 and Phi-2: attention and an ungated MLP side by side, after one layer norm."""

from quantmesh_loader.settings import Settings
from quantmesh_loader.spec import config as read
from quantmesh_loader.spec.family import Family, Gguf
from quantmesh_loader.spec.names import HF_LAYER, HF_NAMES, under
from quantmesh_protos.v1.model_pb2 import ModelSpec


def describe(config: Settings) -> ModelSpec:
    norm = ModelSpec.Norm(kind=ModelSpec.Norm.LAYER, epsilon=config.number("layer_norm_eps", 1e-5))
    layer = ModelSpec.Layer(mixer_norm=norm, attention=read.attention(config), mlp=read.mlp(config, gated=False))
    return read.model(config, [layer] * read.layer_count(config))


FAMILY = Family(
    "phi",
    "PhiForCausalLM",
    describe,
    Gguf("phi2", epsilon_keys=("attention.layer_norm_epsilon", "layer_norm_eps")),
    defaults={"hidden_act": "gelu_new", "partial_rotary_factor": 0.5},
    names=HF_NAMES
    | under("", final_norm="model.final_layernorm")
    | under(HF_LAYER, output="self_attn.dense", up="mlp.fc1", down="mlp.fc2"),
    biased=("mixer_norm", "query", "key", "value", "output", "up", "down", "final_norm", "head"),
    converts_for_vllm=True,
)
