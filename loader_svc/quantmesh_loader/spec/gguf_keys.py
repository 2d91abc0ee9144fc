"""Translates the GGUF metadata that several families share into the keys of config.json."""

from dataclasses import replace
from typing import Any

import numpy as np

from quantmesh_loader.settings import Settings

# This is the value of `expert_gating_func` for sigmoid routing.
_SIGMOID_GATING = 2


def sliding_window(metadata: Settings, default: int = 0) -> dict[str, Any]:
    return {"sliding_window": metadata.count("attention.sliding_window", default, least=0) or None}


def window_pattern(metadata: Settings) -> dict[str, Any]:
    key = "attention.sliding_window_pattern"
    pattern = metadata.values.get(key)
    if isinstance(pattern, np.ndarray):
        # No model has more than 4096 layers, so one more entry is enough to have a longer list refused.
        return {"layer_types": ["sliding_attention" if slides else "full_attention" for slides in pattern[:4097]]}
    return {} if pattern is None else {"sliding_window_pattern": metadata.count(key)}


def layer_count(metadata: Settings) -> int:
    """Counts the layers without the prediction heads, which change no answer."""
    blocks = metadata.count("block_count", most=4096)
    return blocks - metadata.count("nextn_predict_layers", 0, least=0, most=min(blocks - 1, 64))


def by_layer(metadata: Settings, key: str, default: int | None = None) -> list[int]:
    """Reads a count that is given once, or for each layer. A zero says that a layer lacks that part."""
    count = layer_count(metadata)
    given = metadata.values.get(key)
    if not isinstance(given, np.ndarray):
        return [metadata.count(key, default, least=0)] * count
    if len(given) < count:
        raise metadata.error(f"{metadata.prefix}{key} has {len(given)} entries for {count} layers")
    return [replace(metadata, values={key: entry}).count(key, least=0) for entry in given[:count].tolist()]


def expert_counts(metadata: Settings) -> dict[str, Any]:
    return {
        "num_local_experts": metadata.count("expert_count"),
        "num_experts_per_tok": metadata.count("expert_used_count"),
    }


def sigmoid_routing(metadata: Settings) -> dict[str, Any]:
    """Reads DeepSeek V3's routing.

    Some files do not name their gating function, and are taken to use a sigmoid. Those that really use a softmax, such
    as DeepSeek V2's, are refused later because they have no routing bias.
    """
    function = metadata.count("expert_gating_func", 0, least=0)
    if function not in (0, _SIGMOID_GATING):
        raise metadata.error(
            f"{metadata.prefix}expert_gating_func {function} is not supported; only sigmoid routing is"
        )
    groups = metadata.count("expert_group_count", 0, least=0) or 1
    return expert_counts(metadata) | {
        "moe_intermediate_size": metadata.count("expert_feed_forward_length"),
        "n_group": groups,
        "norm_topk_prob": metadata.get("expert_weights_norm", bool, False),
        "routed_scaling_factor": metadata.number("expert_weights_scale", 0) or 1,
        "topk_group": metadata.count("expert_group_used_count", 0, least=0) or groups,
    }
