"""Resolves a model's options, once, into the part that each stage of a load reads."""

from dataclasses import dataclass
from typing import Literal

from quantmesh_protos.options import ModelOptions, SourceOptions, TextOptions, WeightOptions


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
    return LoadOptions(options.only(SourceOptions), options.only(WeightOptions), options.only(TextOptions), target)
