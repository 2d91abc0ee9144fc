"""Llama 1 to 3, and the many models that share its layout, such as SmolLM2."""

from quantmesh_loader.settings import Settings
from quantmesh_loader.spec import config as read
from quantmesh_loader.spec.family import Family, Gguf
from quantmesh_protos.v1.model_pb2 import ModelSpec


def describe(config: Settings) -> ModelSpec:
    layer = read.layer(config, attention=read.attention(config), mlp=read.mlp(config))
    return read.model(config, [layer] * read.layer_count(config))


FAMILY = Family(
    "llama",
    "LlamaForCausalLM",
    describe,
    Gguf("llama", interleaved_rope=True),
    has_bias_flags=True,
    wrappers=("idefics3", "smolvlm"),
    converts_for_vllm=True,
)
