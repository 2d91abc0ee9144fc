"""Qwen3: Qwen2 without its biases, and with a norm on each query and key head."""

from quantmesh_loader.families import qwen2
from quantmesh_loader.settings import Settings
from quantmesh_loader.spec import config as read
from quantmesh_loader.spec.family import Family, Gguf
from quantmesh_protos.v1.model_pb2 import ModelSpec


def describe(config: Settings) -> ModelSpec:
    return qwen2.describe(config, qk_norm=read.rms_norm(config))


FAMILY = Family(
    "qwen3", "Qwen3ForCausalLM", describe, Gguf("qwen3"), qwen2.DEFAULTS | {"head_dim": 128}, converts_for_vllm=True
)
