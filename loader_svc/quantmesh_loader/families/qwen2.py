"""Qwen2 and Qwen2.5: Llama, with biases on the queries, keys and values."""

from quantmesh_loader.settings import Settings
from quantmesh_loader.spec import config as read
from quantmesh_loader.spec.family import Family, Gguf
from quantmesh_protos.v1.model_pb2 import ModelSpec

DEFAULTS = {"sliding_window": 4096, "use_sliding_window": False, "max_position_embeddings": 32768}


def describe(config: Settings, qk_norm: ModelSpec.Norm | None = None) -> ModelSpec:
    windows = read.windows(config, lambda index: index >= config.count("max_window_layers", 28, least=0))
    layers = [
        read.layer(config, attention=read.attention(config, window=window, qk_norm=qk_norm), mlp=read.mlp(config))
        for window in windows
    ]
    return read.model(config, layers)


FAMILY = Family(
    "qwen2",
    "Qwen2ForCausalLM",
    describe,
    Gguf("qwen2"),
    DEFAULTS,
    biased=("query", "key", "value"),
    converts_for_vllm=True,
)
