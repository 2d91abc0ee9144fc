"""Qwen4 with experts, which has the blocks of Qwen3.8-Flash-Next under another model type."""

from dataclasses import replace

from quantmesh_loader.families import qwen4_exp

FAMILY = replace(
    qwen4_exp.FAMILY, model_type="qwen4_moe_text", class_name="Qwen4MoeForCausalLM", gguf=None, wrappers=("qwen4_moe",)
)
