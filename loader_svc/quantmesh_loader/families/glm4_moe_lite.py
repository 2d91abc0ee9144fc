"""GLM-4.7-Flash, which is a small DeepSeek V3. Its GGUF files are read as DeepSeek's."""

from dataclasses import replace

from quantmesh_loader.families import deepseek_v3, glm4_moe

_DEFAULTS = {
    "max_position_embeddings": 202752,
    "n_group": 1,
    "num_experts_per_tok": 4,
    "q_lora_rank": 768,
    "qk_nope_head_dim": 192,
    "routed_scaling_factor": 1.8,
    "topk_group": 1,
    "v_head_dim": 256,
}

FAMILY = replace(
    deepseek_v3.FAMILY,
    model_type="glm4_moe_lite",
    class_name="Glm4MoeLiteForCausalLM",
    gguf=None,
    defaults={**deepseek_v3.FAMILY.defaults, **glm4_moe.DEFAULTS, **_DEFAULTS},
)
