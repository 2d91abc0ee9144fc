"""Reads the parts of a `VisionSpec` by the keys that most towers share."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL.Image import Resampling

from quantmesh_kernels.ops import Floats
from quantmesh_loader.settings import Settings
from quantmesh_loader.spec.config import require
from quantmesh_loader.spec.names import Names, either, under
from quantmesh_protos.v1.vision_pb2 import VisionSpec

_ACTIVATIONS = {"silu": "silu", "gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh"}
CLIP_COLOURS = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}
SIGLIP_DEFAULTS = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}


def activation(config: Settings, key: str, default: str) -> str:
    name = config.get(key, str, default)
    if name not in _ACTIVATIONS:
        raise config.error(f"the activation {name!r:.60} is not supported; these are: {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def pixels(processor: Settings, default_filter: Resampling) -> dict[str, Any]:
    """Gives the spec's fields that say how an image is scaled, and what becomes of its values."""
    require(processor, "do_resize", True)
    factor = processor.number("rescale_factor", 1 / 255) if processor.get("do_rescale", bool, True) else 1
    normalizes = processor.get("do_normalize", bool, True)
    means = _by_colour(processor, "image_mean") if normalizes else np.zeros(3)
    deviations = _by_colour(processor, "image_std") if normalizes else np.ones(3)
    if not deviations.all():
        raise processor.error("image_std cannot be zero")
    return {
        "resample": processor.count("resample", int(default_filter), least=0, most=max(Resampling)),
        "pixel_scales": (factor / deviations).tolist(),
        "pixel_offsets": (-means / deviations).tolist(),
    }


def _by_colour(processor: Settings, key: str) -> Any:
    given = processor.values[key] if key in processor else 0.5
    values = list(given) if isinstance(given, list | np.ndarray) else [given] * 3
    if len(values) != 3 or not all(isinstance(value, int | float | np.floating) for value in values):
        raise processor.error(f"{key} should have a number for each of three colours")
    return np.array(values, np.float64)


def blocks(vision: Settings, **fields: Any) -> VisionSpec.Blocks:
    """Reads SigLIP's blocks. The keyword arguments are further fields, and override what the config says."""
    heads = vision.count("num_attention_heads")
    head_size = vision.count("head_dim", vision.count("hidden_size") // heads, most=4096)
    kv_heads = vision.count("num_key_value_heads", heads)
    if heads % kv_heads:
        raise vision.error(f"{heads} heads cannot share {kv_heads} KV heads evenly")
    from_config: dict[str, Any] = {
        "count": vision.count("num_hidden_layers", most=4096),
        "heads": heads,
        "kv_heads": kv_heads,
        "head_size": head_size,
        "scale": head_size**-0.5,
        "mlp_size": vision.count("intermediate_size"),
        "activation": activation(vision, "hidden_act", "gelu_pytorch_tanh"),
        "norm": VisionSpec.Norm(centres=True, epsilon=vision.number("layer_norm_eps", 1e-6)),
    }
    return VisionSpec.Blocks(**from_config | fields)


def siglip(vision: Settings, grid_side: int) -> dict[str, Any]:
    """Gives the spec's fields for a SigLIP tower, whose table of positions is a grid with that side."""
    width = vision.count("hidden_size")
    tower_blocks = blocks(vision)
    return {
        "patch_side": vision.count("patch_size"),
        "hidden_size": width,
        "stem": [linear("patch", width), positions(VisionSpec.Positions.GRID, grid_side)],
        "blocks": tower_blocks,
        "final_steps": [VisionSpec.Step(name="final_norm", norm=tower_blocks.norm)],
    }


def rope_frequencies(vision: Settings, default_base: float, pairs: int) -> list[float]:
    """Gives RoPE's frequencies for so many pairs."""
    rope = vision.section("rope_parameters")
    require(rope, "rope_type", "axial", "default")
    base = rope.number("rope_theta", vision.number("rope_theta", default_base))
    if base <= 1:
        raise rope.error(f"the RoPE base should be above 1, not {base}")
    return [base ** (-pair / pairs) for pair in range(pairs)]


def turn_by_halves(
    tower_blocks: VisionSpec.Blocks, first: Sequence[float], second: Sequence[float], rows_first: bool
) -> None:
    """Has RoPE turn the first half of each head's pairs by one axis, and the second half by the other."""
    by_first = [*first, *[0.0] * len(second)]
    by_second = [*[0.0] * len(first), *second]
    tower_blocks.row_frequencies[:] = by_first if rows_first else by_second
    tower_blocks.column_frequencies[:] = by_second if rows_first else by_first


def square_side(config: Settings, key: str, default: int) -> int:
    area = config.count(key, default)
    if math.isqrt(area) ** 2 != area:
        raise config.error(f"{key} should be a square number, not {area}")
    return math.isqrt(area)


def linear(name: str, outputs: int, then: str = "") -> VisionSpec.Step:
    return VisionSpec.Step(name=name, linear=VisionSpec.Linear(outputs=outputs, activation=then))


def layer_norm(name: str, epsilon: float) -> VisionSpec.Step:
    return VisionSpec.Step(name=name, norm=VisionSpec.Norm(centres=True, epsilon=epsilon))


def rms_norm(name: str, epsilon: float, weightless: bool = False) -> VisionSpec.Step:
    return VisionSpec.Step(name=name, norm=VisionSpec.Norm(epsilon=epsilon, weightless=weightless))


def positions(kind: VisionSpec.Positions.Kind.ValueType, side: int) -> VisionSpec.Step:
    return VisionSpec.Step(name="positions", positions=VisionSpec.Positions(kind=kind, side=side))


def siglip_names(*prefixes: str) -> Names:
    """Gives the names of a SigLIP tower that lies under any of these prefixes."""
    names = under(
        "", patch="embeddings.patch_embedding", positions="embeddings.position_embedding", final_norm="post_layernorm"
    ) | under(
        "encoder.layers.{layer}.",
        mixer_norm="layer_norm1",
        query="self_attn.q_proj",
        key="self_attn.k_proj",
        value="self_attn.v_proj",
        output="self_attn.out_proj",
        mlp_norm="layer_norm2",
        up="mlp.fc1",
        down="mlp.fc2",
    )
    return either(*({role: (prefix + module,) for role, (module,) in names.items()} for prefix in prefixes))


def colours_last(weight: Floats) -> Floats:
    """Takes the colour of a patch's values from their first axis to their last. A frame's axis is summed away."""
    # Both frames of a still image are the same.
    by_colour = weight.sum(axis=2) if weight.ndim == 5 else weight
    if by_colour.ndim == 1:
        return by_colour.reshape(3, -1).T.ravel()
    return by_colour.reshape(len(weight), 3, -1).swapaxes(1, 2).reshape(len(weight), -1)


CONVOLUTION: Mapping[str, Any] = {"patch": colours_last}
