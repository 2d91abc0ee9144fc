"""Mistral: Llama, with a sliding window in every layer or in none."""

from quantmesh_loader.settings import Settings
from quantmesh_loader.spec import config as read
from quantmesh_loader.spec import gguf_keys
from quantmesh_loader.spec.family import Family, Gguf
from quantmesh_protos.v1.model_pb2 import ModelSpec


def describe(config: Settings) -> ModelSpec:
    layers = [
        read.layer(config, attention=read.attention(config, window=window), mlp=read.mlp(config))
        for window in read.windows(config)
    ]
    return read.model(config, layers)


def _recognizes(metadata: Settings) -> bool:
    has_window = metadata.count("attention.sliding_window", 0, least=0) > 0
    return has_window and not metadata.count("expert_count", 0, least=0)


FAMILY = Family(
    "mistral",
    "MistralForCausalLM",
    describe,
    Gguf("llama", gguf_keys.sliding_window, recognizes=_recognizes, interleaved_rope=True),
    defaults={"sliding_window": 4096, "max_position_embeddings": 131072},
    converts_for_vllm=True,
)
