"""Resolves a model's options, once, into the part that each stage of a load reads."""

from dataclasses import dataclass
from typing import Literal

from quantmesh_protos.errors import invalid
from quantmesh_protos.options import ImageOptions, ModelOptions, SourceOptions, TextOptions, WeightOptions
from quantmesh_protos.runtime import memory
from quantmesh_protos.speculation import SpeculativeConfig
from quantmesh_protos.v1.loader_pb2 import Part

BUDGET_KEYS = ("bits_per_weight", "max_bytes")

# By default, "auto" gives the weights this share of the memory. The KV cache may take half.
_AUTO_MEMORY_SHARE = 0.4


@dataclass(frozen=True)
class Target:
    """What an entry is made for. All of it is in the entry's key."""

    engine: Literal["native", "vllm"]
    device: Literal["cpu", "cuda"]
    # Each layer is split among this many ranks.
    ranks: int
    # This is the method that vLLM is told to use, if the user names one.
    vllm_quantization: str | None
    # Whether matrices may be stored with rotated columns, which only the native kernels for a CPU read.
    reads_rotated: bool = False
    # There is one for each stage of the pipeline. The layers are divided in proportion to them.
    stage_shares: tuple[int, ...] = (1,)
    # The node stores only these ranks. With none, it stores all.
    stored_ranks: tuple[int, ...] = ()


@dataclass(frozen=True)
class LoadOptions:
    source: SourceOptions
    weights: WeightOptions
    text: TextOptions
    target: Target
    speculation: SpeculativeConfig
    images: ImageOptions


def resolve(options: ModelOptions, part: Part | None = None) -> LoadOptions:
    """Splits the options. Whoever places a model settles its device first, so "auto" here is the CPU."""
    part = part or Part()
    target = Target(
        engine=options.engine,
        device="cuda" if options.device == "cuda" else "cpu",
        ranks=options.tensor_parallel_size,
        vllm_quantization=(options.engine_kwargs or {}).get("quantization"),
        reads_rotated=options.engine == "native" and options.device != "cuda",
        stage_shares=tuple(part.stage_shares) or (1,) * options.pipeline_parallel_size,
        stored_ranks=tuple(part.ranks),
    )
    weights = _without_useless_rotation(_with_budget(options), options.activations)
    images = options.only(ImageOptions)
    return LoadOptions(
        options.only(SourceOptions), weights, options.only(TextOptions), target, options.speculation, images
    )


def options_of_draft(options: ModelOptions) -> ModelOptions:
    """Returns the options with which a model's draft model is loaded."""
    speculation = options.speculation
    assert speculation.model
    return ModelOptions(
        model=speculation.model,
        quantization=speculation.quantization,
        device=options.device,
        speculative_config={"method": "none"},
        limit_mm_per_prompt={"image": 0},
    )


def _without_useless_rotation(weights: WeightOptions, activations: str) -> WeightOptions:
    """Under int8, a rotation only helps the rounding of activations. Without that, small groups are more exact."""
    if (weights.quantization or "").lower() != "int8" or activations == "int8":
        return weights
    return weights.model_copy(update={"quant_kwargs": {"rotate": False} | (weights.quant_kwargs or {})})


def _with_budget(options: ModelOptions) -> WeightOptions:
    """Gives "auto" a budget if it has none. That follows from all of the node's memory, so it is the same next time."""
    weights = options.only(WeightOptions)
    quant_kwargs = options.quant_kwargs or {}
    if not weights.is_auto or any(key in quant_kwargs for key in BUDGET_KEYS):
        return weights
    if options.device == "cuda":
        raise invalid("quant_kwargs", "for a GPU, auto needs bits_per_weight or max_bytes")
    max_bytes = int(_AUTO_MEMORY_SHARE * memory.measure().total)
    return weights.model_copy(update={"quant_kwargs": quant_kwargs | {"max_bytes": max_bytes}})
