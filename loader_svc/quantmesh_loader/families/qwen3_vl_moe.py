"""The text model of Qwen3-VL with experts, which is Qwen3 with experts."""

from quantmesh_loader.families import qwen3_moe, qwen3_vl
from quantmesh_loader.settings import Settings
from quantmesh_loader.spec.family import Family, Gguf
from quantmesh_loader.spec.rope import without_sections


def _adapt_config(config: Settings) -> Settings:
    """Makes the routing renormalize, as it does in transformers whatever the config says."""
    return without_sections(config).updated({"norm_topk_prob": True})


FAMILY = Family(
    "qwen3_vl_moe_text",
    "Qwen3VLMoeTextModel",
    qwen3_moe.describe,
    Gguf("qwen3vlmoe", qwen3_moe.from_gguf),
    qwen3_vl.DEFAULTS | {"moe_intermediate_size": 1408, "num_experts": 60, "num_experts_per_tok": 4},
    wrappers=("qwen3_vl_moe",),
    adapt_config=_adapt_config,
    exported_as=qwen3_moe.FAMILY,
    transposed_experts="sometimes",
)
