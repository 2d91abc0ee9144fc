"""The text model of Qwen3-VL, which is Qwen3."""

from quantmesh_loader.families import qwen3
from quantmesh_loader.spec.family import Family, Gguf
from quantmesh_loader.spec.rope import without_sections

DEFAULTS = {"max_position_embeddings": 128000, "rope_theta": 5e5, "use_sliding_window": False}

FAMILY = Family(
    "qwen3_vl_text",
    "Qwen3VLTextModel",
    qwen3.describe,
    Gguf("qwen3vl"),
    DEFAULTS | {"head_dim": 128},
    wrappers=("qwen3_vl",),
    adapt_config=without_sections,
    exported_as=qwen3.FAMILY,
)
