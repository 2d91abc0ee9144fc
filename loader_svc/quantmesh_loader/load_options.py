"""Resolves a model's options, once, into the part that each stage of a load reads."""

from dataclasses import dataclass
from typing import Literal

from quantmesh_protos.errors import invalid
from quantmesh_protos.options import ModelOptions, SourceOptions, TextOptions, WeightOptions
from quantmesh_protos.runtime import memory

BUDGET_KEYS = ("bits_per_weight", "max_bytes")
_MEMORY_SHARE = 0.4  # the KV cache may take half


@dataclass(frozen=True)
class Target:
    """What an entry is made for. All of it is in the entry's key."""

    engine: Literal["native", "vllm"]
    device: Literal["cpu", "cuda"]
    ranks: int
    vllm_quantization: str | None  # the method that vLLM is told to use, if the user names one
    prediction_head: bool = False


@dataclass(frozen=True)
class LoadOptions:
    source: SourceOptions
    weights: WeightOptions
    text: TextOptions
    target: Target


def resolve(options: ModelOptions) -> LoadOptions:
    """Splits the options. Whoever places a model settles its device first, so "auto" here is the CPU."""
    target = Target(
        options.engine,
        "cuda" if options.device == "cuda" else "cpu",
        options.tensor_parallel_size,
        (options.engine_kwargs or {}).get("quantization"),
        options.speculation.method == "mtp",
    )
    return LoadOptions(options.only(SourceOptions), _with_budget(options), options.only(TextOptions), target)


def _with_budget(options: ModelOptions) -> WeightOptions:
    """Gives "auto" a budget if it has none. That follows from all of the node's memory, so it is the same next time."""
    weights, given = options.only(WeightOptions), options.quant_kwargs or {}
    if not weights.is_auto or not given.keys().isdisjoint(BUDGET_KEYS):
        return weights
    if options.device == "cuda":
        raise invalid("quant_kwargs", "for a GPU, auto needs bits_per_weight or max_bytes")
    return weights.model_copy(
        update={"quant_kwargs": given | {"max_bytes": int(_MEMORY_SHARE * memory.measure().total)}}
    )
