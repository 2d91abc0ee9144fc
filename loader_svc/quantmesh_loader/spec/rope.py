"""RoPE's frequencies under each kind of scaling. The settings have the names of transformers' `rope_parameters`."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantmesh_loader.settings import Settings
from quantmesh_protos.v1.model_pb2 import ModelSpec

Frequencies = NDArray[np.float64]


def make_rope(settings: Settings, head_size: int) -> ModelSpec.Rope:
    dimensions = int(head_size * settings.number("partial_rotary_factor", 1) + 1e-6)
    if dimensions % 2 or not 0 < dimensions <= head_size:
        raise settings.error(f"RoPE cannot rotate {dimensions} dimensions of a head of {head_size}")
    base = settings.number("rope_theta", 10000)
    if base <= 1:
        raise settings.error(f"the RoPE base should be above 1, not {base}")
    kind = scaling_kind(settings)
    if kind not in _SCALINGS:
        raise settings.error(f"RoPE scaling {kind!r:.60} is not supported; these are: {', '.join(_SCALINGS)}")
    if kind == "proportional":
        # The pairs span the whole head, and those beyond the rotated dimensions have a frequency of zero.
        turning = base ** -(np.arange(0, dimensions, 2) / head_size) / _positive(settings, "factor", 1)
        return _plain(settings, np.pad(turning, (0, (head_size - dimensions) // 2)))
    return _SCALINGS[kind](settings, base ** -(np.arange(0, dimensions, 2) / dimensions))


def stretched_context(settings: Settings) -> int:
    """Gives the context that YaRN stretches a model to, or 0.

    YaRN is usually added to a config whose `max_position_embeddings` stays as it was.
    """
    if scaling_kind(settings) != "yarn" or "factor" not in settings:
        return 0
    return int(min(_original_context(settings) * settings.number("factor"), 1 << 24))


def scaling_kind(settings: Settings) -> str:
    kind = settings.get("rope_type", str, settings.get("type", str, "default"))
    # Phi-3's first configs call LongRoPE "su" or "yarn".
    return "longrope" if kind in ("su", "yarn") and "long_factor" in settings else kind


def _plain(settings: Settings, frequencies: Frequencies, magnitude: float = 1) -> ModelSpec.Rope:
    return ModelSpec.Rope(frequencies=frequencies.tolist(), magnitude=magnitude)


def _linear(settings: Settings, frequencies: Frequencies) -> ModelSpec.Rope:
    return _plain(settings, frequencies / _positive(settings, "factor"))


def _llama3(settings: Settings, frequencies: Frequencies) -> ModelSpec.Rope:
    limits = [settings.number("low_freq_factor"), settings.number("high_freq_factor")]
    turns_in_context = frequencies * _original_context(settings) / (2 * math.pi)
    unscaled_share = np.interp(turns_in_context, limits, [0, 1])
    return _plain(settings, frequencies * (unscaled_share + (1 - unscaled_share) / _positive(settings, "factor")))


def _yarn(settings: Settings, frequencies: Frequencies) -> ModelSpec.Rope:
    """Applies YaRN.

    Pairs that turn often within the original context keep their frequency, and slow ones are stretched. Between the
    two lies a linear ramp.
    """
    factor = _stretch(settings)
    pairs = len(frequencies)

    def pair_that_turns(times: float) -> float:
        wavelengths = _original_context(settings) / (2 * math.pi * times)
        return pairs * math.log(wavelengths, settings.number("rope_theta", 10000))

    def gain(mscale: float) -> float:
        return 1 + 0.1 * mscale * math.log(max(factor, 1))

    ramp_start = pair_that_turns(settings.number("beta_fast", 0) or 32)
    ramp_end = pair_that_turns(settings.number("beta_slow", 0) or 1)
    if settings.get("truncate", bool, True):
        ramp_start = math.floor(ramp_start)
        ramp_end = math.ceil(ramp_end)
    ramp_start = max(ramp_start, 0)
    ramp_end = min(ramp_end, 2 * pairs - 1)
    unscaled_share = 1 - np.clip((np.arange(pairs) - ramp_start) / (ramp_end - ramp_start or 1e-3), 0, 1)

    mscale = settings.number("mscale", 0)
    mscale_all_dim = settings.number("mscale_all_dim", 0)
    default_magnitude = gain(mscale) / gain(mscale_all_dim) if mscale and mscale_all_dim else gain(1)
    magnitude = settings.number("attention_factor", default_magnitude)
    return _plain(settings, frequencies * (unscaled_share + (1 - unscaled_share) / factor), magnitude)


def _longrope(settings: Settings, frequencies: Frequencies) -> ModelSpec.Rope:
    if "short_mscale" in settings or "long_mscale" in settings:
        raise settings.error("LongRoPE with short_mscale or long_mscale is not supported")
    original_context = _original_context(settings)
    default_magnitude = math.sqrt(1 + math.log(max(_stretch(settings), 1), max(original_context, 2)))
    short = frequencies / _factors(settings, "short_factor", len(frequencies))
    long = frequencies / _factors(settings, "long_factor", len(frequencies))
    rope = _plain(settings, short, settings.number("attention_factor", default_magnitude))
    rope.long_frequencies[:] = long.tolist()
    rope.short_positions = original_context
    return rope


# Dynamic scaling changes nothing within `max_position_embeddings`, and no sequence goes beyond that.
_SCALINGS = {
    "default": _plain,
    "dynamic": _plain,
    "proportional": _plain,
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}


def _original_context(settings: Settings) -> int:
    return settings.count("original_max_position_embeddings", settings.count("max_position_embeddings", 2048))


def _stretch(settings: Settings) -> float:
    return _positive(settings, "factor", settings.count("max_position_embeddings", 2048) / _original_context(settings))


def _positive(settings: Settings, key: str, default: float | None = None) -> float:
    value = settings.number(key, default)
    if not value:
        raise settings.error(f"RoPE's {key} cannot be zero")
    return value


def _factors(settings: Settings, key: str, count: int) -> Frequencies:
    values = settings.get(key, list)
    if len(values) != count or not all(type(value) in (int, float) and 0 < value < 1e38 for value in values):
        raise settings.error(f"RoPE's {key} should be {count} positive numbers")
    return np.array(values, np.float64)


def rope_settings(config: Settings) -> Settings:
    """Gathers a config's RoPE settings, from `rope_parameters` or from the older `rope_scaling`."""
    parameters = config.section("rope_parameters")
    scaling = config.section("rope_scaling")
    settings = (scaling if scaling.values else parameters).over(shared_rope_settings(config))
    # This is the one key for which transformers prefers the top level of the config.
    original = "original_max_position_embeddings"
    return settings.updated({original: config.values[original]}) if original in config else settings


def full_and_sliding(config: Settings, sliding_theta: float) -> tuple[Settings, Settings]:
    """Gathers the settings of a config that has one RoPE for its full layers and one for its sliding layers."""
    shared = shared_rope_settings(config)
    parameters = config.section("rope_parameters")
    full = config.section("rope_scaling").over(parameters.section("full_attention").values).over(shared)
    return full, parameters.section("sliding_attention").over(shared | {"rope_theta": sliding_theta})


def without_sections(config: Settings) -> Settings:
    """Drops M-RoPE's keys. For text, all of its sections have the same position, which makes it plain RoPE."""
    plain = {}
    for key in ("rope_parameters", "rope_scaling"):
        if key in config:
            plain[key] = {name: value for name, value in config.get(key, dict).items() if not name.startswith("mrope_")}
    return config.updated(plain)


def shared_rope_settings(config: Settings) -> dict[str, Any]:
    """Picks the settings that older configs keep at their top level."""
    keys = ("rope_theta", "partial_rotary_factor", "max_position_embeddings", "original_max_position_embeddings")
    return {key: config.values[key] for key in keys if key in config}
