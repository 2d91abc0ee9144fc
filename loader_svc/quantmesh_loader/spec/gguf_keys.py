"""GGUF metadata that several families have, put in the words of config.json."""

from typing import Any

from quantmesh_loader.settings import Settings


def sliding_window(metadata: Settings, default: int = 0) -> dict[str, Any]:
    return {"sliding_window": metadata.count("attention.sliding_window", default, least=0) or None}


def expert_counts(metadata: Settings) -> dict[str, Any]:
    return {
        "num_local_experts": metadata.count("expert_count"),
        "num_experts_per_tok": metadata.count("expert_used_count"),
    }
