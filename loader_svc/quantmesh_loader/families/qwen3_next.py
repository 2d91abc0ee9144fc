"""Qwen3-Next and Qwen3-Coder-Next: Qwen3.5 with experts, but with a delta net's projections fused by key head."""

from dataclasses import replace
from typing import Any

from quantmesh_loader.families import qwen3_5, qwen3_5_moe, qwen3_moe
from quantmesh_loader.settings import Settings
from quantmesh_loader.spec import config as read
from quantmesh_loader.spec.family import Gguf
from quantmesh_loader.spec.names import GGUF_LAYER, HF_LAYER, either, under
from quantmesh_protos.v1.model_pb2 import ModelSpec

_PROJECTIONS = ("delta_query", "delta_key", "delta_value", "delta_gate")
_RATES = ("delta_beta", "delta_alpha")
_FUSED = under(
    HF_LAYER + "linear_attn.", **dict.fromkeys(_PROJECTIONS, "in_proj_qkvz"), **dict.fromkeys(_RATES, "in_proj_ba")
)
# Older GGUF files hold in_proj_qkvz as it is, under the name ssm_in. Newer ones hold its rows role by role.
_NAMES_IN_GGUF = either(
    qwen3_5_moe.NAMES_IN_GGUF | under(GGUF_LAYER, **dict.fromkeys(_RATES, "ssm_ba")),
    under(GGUF_LAYER, **dict.fromkeys(_PROJECTIONS, "ssm_in")),
)


def describe(config: Settings) -> ModelSpec:
    def feed_forward(index: int) -> dict[str, Any]:
        return {"mlp": read.mlp(config)} if qwen3_moe.is_dense(config, index) else qwen3_5_moe.sparse_block(config)

    return qwen3_5.make_model(config, feed_forward)


def _key_heads(layer: ModelSpec.Layer) -> int:
    return layer.delta_net.key_heads


FAMILY = replace(
    qwen3_5_moe.FAMILY,
    model_type="qwen3_next",
    class_name="Qwen3NextForCausalLM",
    describe=describe,
    gguf=Gguf(
        "qwen3next",
        qwen3_5_moe.from_gguf,
        names=_NAMES_IN_GGUF,
        interleaving={**qwen3_5.GATE_BY_HEAD, _RATES: _key_heads},
        older_modules={"ssm_in": {"interleaving": {_PROJECTIONS: _key_heads}}},
    ),
    defaults=qwen3_5_moe.DEFAULTS | {"intermediate_size": 5632, "num_experts": 512, "num_experts_per_tok": 10},
    names={**qwen3_5_moe.FAMILY.names, **_FUSED},
    wrappers=(),
    interleaving={**qwen3_5.GATE_BY_HEAD, _PROJECTIONS: _key_heads, _RATES: _key_heads},
)
