"""Ministral 8B: Mistral, with a window in only some layers. Its GGUF files are Llama's."""

from dataclasses import replace

from quantmesh_loader.families import mistral

FAMILY = replace(
    mistral.FAMILY, model_type="ministral", class_name="MinistralForCausalLM", gguf=None, converts_for_vllm=False
)
