"""Qwen3.5 and later with experts, beside which a shared expert has a gate of its own."""

from dataclasses import replace
from typing import Any

from quantmesh_loader.families import qwen3_5, qwen3_moe
from quantmesh_loader.settings import Settings
from quantmesh_loader.spec import config as read
from quantmesh_loader.spec.family import Gguf
from quantmesh_loader.spec.names import GGUF_LAYER, HF_LAYER, under
from quantmesh_protos.v1.model_pb2 import ModelSpec

DEFAULTS = qwen3_5.DEFAULTS | {
    "moe_intermediate_size": 512,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "num_key_value_heads": 2,
    "shared_expert_intermediate_size": 512,
}
SHARED_NAMES = under(
    HF_LAYER + "mlp.",
    gate="shared_expert.gate_proj gate_proj",
    up="shared_expert.up_proj up_proj",
    down="shared_expert.down_proj down_proj",
    mlp_gate="shared_expert_gate",
)
NAMES_IN_GGUF = qwen3_5.NAMES_IN_GGUF | under(
    GGUF_LAYER, gate="ffn_gate_shexp", up="ffn_up_shexp", down="ffn_down_shexp", mlp_gate="ffn_gate_inp_shexp"
)


def sparse_block(config: Settings) -> dict[str, Any]:
    """Gives a layer's fields for the routed experts and the shared one."""
    shared = read.mlp(config, "shared_expert_intermediate_size")
    shared.output_gate = True
    return {"mlp": shared, "experts": read.experts(config, read.mlp(config, "moe_intermediate_size"))}


def describe(config: Settings) -> ModelSpec:
    # transformers renormalizes this family's routing weights, whatever the config says.
    renormalizing = config.updated({"norm_topk_prob": True})
    return qwen3_5.make_model(config, lambda _: sparse_block(renormalizing))


def from_gguf(metadata: Settings) -> dict[str, Any]:
    shared = {"shared_expert_intermediate_size": metadata.count("expert_shared_feed_forward_length")}
    return qwen3_5.from_gguf(metadata) | qwen3_moe.from_gguf(metadata) | shared


FAMILY = replace(
    qwen3_5.FAMILY,
    model_type="qwen3_5_moe_text",
    class_name="Qwen3_5MoeForCausalLM",
    describe=describe,
    gguf=Gguf(
        "qwen35moe", from_gguf, names=NAMES_IN_GGUF, interleaving=qwen3_5.GATE_BY_HEAD, adjust=qwen3_5.group_value_heads
    ),
    defaults=DEFAULTS,
    names=qwen3_5.NAMES | SHARED_NAMES,
    wrappers=("qwen3_5_moe",),
)
