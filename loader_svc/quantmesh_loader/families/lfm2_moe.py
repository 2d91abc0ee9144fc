"""LFM2 with experts in all but its first layers."""

from collections import Counter
from dataclasses import replace
from typing import Any

from quantmesh_loader.families import lfm2
from quantmesh_loader.settings import Settings
from quantmesh_loader.spec import config as read
from quantmesh_loader.spec import gguf_keys
from quantmesh_loader.spec.names import HF_LAYER, under
from quantmesh_protos.v1.model_pb2 import ModelSpec

_EXPERT_NAMES = under(
    HF_LAYER + "feed_forward.",
    router="gate",
    route_bias="expert_bias",
    expert_gate="experts.{expert}.w1 experts.gate_up_proj",
    expert_up="experts.{expert}.w3 experts.gate_up_proj",
    expert_down="experts.{expert}.w2 experts.down_proj",
)


def describe(config: Settings) -> ModelSpec:
    expert_mlp = read.mlp(config, "moe_intermediate_size")
    has_bias = config.get("use_expert_bias", bool, True)
    experts = read.sigmoid_experts(config, expert_mlp, biased_choice=has_bias, epsilon=1e-6)
    dense_layers = config.count("num_dense_layers", 2, least=0)

    def feed_forward(index: int) -> dict[str, Any]:
        return {"mlp": read.mlp(config)} if index < dense_layers else {"experts": experts}

    return lfm2.make_model(config, feed_forward)


def _from_gguf(metadata: Settings) -> dict[str, Any]:
    dense_layers = metadata.count("leading_dense_block_count", 0, least=0)
    config = lfm2.from_gguf(metadata) | gguf_keys.sigmoid_routing(metadata)
    return config | {"norm_topk_prob": True, "num_dense_layers": dense_layers}


def _from_tensors(counts: Counter[str]) -> dict[str, Any]:
    return {"use_expert_bias": "exp_probs_b.bias" in counts}


FAMILY = replace(
    lfm2.FAMILY,
    model_type="lfm2_moe",
    class_name="Lfm2MoeForCausalLM",
    describe=describe,
    gguf=replace(lfm2.GGUF, architecture="lfm2moe", read_config=_from_gguf, read_tensors=_from_tensors),
    defaults=lfm2.DEFAULTS | {"num_experts": 32, "num_experts_per_tok": 4},
    names=lfm2.NAMES | _EXPERT_NAMES,
    wrappers=(),
)
