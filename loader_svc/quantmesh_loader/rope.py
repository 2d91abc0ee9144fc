"""RoPE's frequencies under each kind of scaling. The settings have the names of transformers' `rope_parameters`."""

import math

import numpy as np
from numpy.typing import NDArray

from quantmesh_loader.settings import Settings
from quantmesh_protos.v1.model_pb2 import ModelSpec


def make_rope(settings: Settings, dimensions: int, head_size: int) -> ModelSpec.Rope:
    """`divisors`, a setting of our own, divides the frequencies one by one, as GGUF's `rope_freqs` does."""
    if dimensions % 2 or not 0 < dimensions <= head_size:
        raise settings.error(f"RoPE cannot turn {dimensions} dimensions of a head of {head_size}")
    base = settings.number("rope_theta")
    if base <= 1:
        raise settings.error(f"the RoPE base should be above 1, not {base}")
    frequencies = base ** -(np.arange(0, dimensions, 2) / dimensions)
    if "divisors" in settings:
        frequencies /= _factors(settings, "divisors", len(frequencies))

    kind = settings.get("rope_type", str, settings.get("type", str, "default"))
    if kind == "linear":
        frequencies /= _factor(settings)
    elif kind == "llama3":
        low, high = settings.number("low_freq_factor"), settings.number("high_freq_factor")
        turns = frequencies * settings.count("original_max_position_embeddings") / (2 * math.pi)
        frequencies = _blend(frequencies, _factor(settings), kept=np.interp(turns, [low, high], [0, 1]))
    elif kind != "default":
        raise settings.error(f"RoPE scaling {kind!r} is not supported; these are: linear, llama3")
    return ModelSpec.Rope(frequencies=frequencies.tolist(), magnitude=1)


def _blend(frequencies: NDArray[np.float64], factor: float, kept: NDArray[np.float64]) -> NDArray[np.float64]:
    return frequencies * (kept + (1 - kept) / factor)


def _factor(settings: Settings) -> float:
    if not (factor := settings.number("factor")):
        raise settings.error("the RoPE scaling factor cannot be zero")
    return factor


def _factors(settings: Settings, key: str, count: int) -> NDArray[np.float64]:
    values = settings.get(key, list)
    if len(values) != count or not all(type(value) in (int, float) and 0 < value < 1e38 for value in values):
        raise settings.error(f"RoPE's {key} should be {count} positive numbers")
    return np.array(values, np.float64)
