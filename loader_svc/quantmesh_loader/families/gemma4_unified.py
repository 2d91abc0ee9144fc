"""The text model of Gemma 4 12B, which has no per-layer embeddings. Its GGUF files are read as Gemma 4's."""

from dataclasses import replace

from quantmesh_loader.families import gemma4

FAMILY = replace(
    gemma4.FAMILY,
    model_type="gemma4_unified_text",
    class_name="Gemma4UnifiedForCausalLM",
    gguf=None,
    defaults=gemma4.DEFAULTS
    | {"hidden_size_per_layer_input": 0, "max_position_embeddings": 262144, "sliding_window": 1024},
    wrappers=("gemma4_unified",),
)
