"""Rounds dense matrices to small integers or floats, with a scale for each group of a row's columns."""

from typing import Any

import ml_dtypes
import numpy as np

from quantmesh_kernels.weight import BFLOAT16, Array, Grouped, QuantWeight, minifloat_table

# For each width: the float type, and its exponent and mantissa bits.
_FLOATS: dict[int, tuple[Any, int, int]] = {8: (ml_dtypes.float8_e4m3fn, 4, 3), 6: (ml_dtypes.float6_e3m2fn, 3, 2)}
# This many weights are searched at a time, so that the temporaries stay in cache.
_CHUNK_WEIGHTS = 1 << 17
# The search tries to put a group's largest value this many steps beyond the last code. A positive offset clips it.
_CLIP_OFFSETS = (0.0, -0.9, -0.6, -0.3, 0.3, 0.6, 0.9)
# From this width on, rounding a scale to bfloat16 moves the codes, so scales are tried as they would be stored.
_FINE_BITS = 7


def to_floats(values: Array, bits: int, group_size: int) -> QuantWeight:
    """Rounds a matrix to FP8 or FP6, with each group's largest value on the largest float."""
    float_type, exponent_bits, mantissa_bits = _FLOATS[bits]
    groups = _grouped(values, group_size)
    largest = float(ml_dtypes.finfo(float_type).max)
    scale = np.abs(groups).max(axis=2) / np.float32(largest)
    codes = np.clip(groups * _inverse(scale)[..., None], -largest, largest).astype(float_type).view(np.uint8)
    table = minifloat_table(exponent_bits, mantissa_bits)
    return QuantWeight(_ungrouped(codes, values), bits, (Grouped(scale, group_size),), table=table)


def to_integers(
    values: Array, bits: int, group_size: int, symmetric: bool, importance: Array | None = None
) -> QuantWeight:
    """Rounds a matrix to integers. `importance` weighs the errors of each column.

    Scales are bfloat16, which has the range of any checkpoint. The codes are chosen after the scale has been rounded.
    """
    groups = _grouped(values, group_size)
    flat = groups.reshape(-1, group_size)
    codes = np.empty(flat.shape, np.uint8)
    scales = np.empty(len(flat), BFLOAT16)
    zeros = np.empty(len(flat), np.uint8)
    group_importance = None if importance is None else _grouped(importance[None] / importance.max(), group_size)[0]

    groups_per_chunk = max(1, _CHUNK_WEIGHTS // group_size)
    for start in range(0, len(flat), groups_per_chunk):
        chunk = slice(start, start + groups_per_chunk)
        # The layout is [column, group], so that a sum over each group adds whole vectors.
        x = np.ascontiguousarray(flat[chunk].T)
        chunk_importance = None
        if group_importance is not None:
            chunk_importance = group_importance[np.arange(start, start + x.shape[1]) % len(group_importance)].T
        scale, zero = _search_scales(x, bits, symmetric, chunk_importance)
        scales[chunk] = scale
        zeros[chunk] = zero
        steps = _nearest_steps(x, scales[chunk].astype(np.float32), zero, bits)
        codes[chunk] = (steps + zero).astype(np.uint8).T

    shape = groups.shape[:2]
    return QuantWeight(
        _ungrouped(codes, values),
        bits,
        (Grouped(scales.reshape(shape), group_size),),
        zero=1 << (bits - 1) if symmetric else Grouped(zeros.reshape(shape), group_size),
    )


def _search_scales(x: Array, bits: int, symmetric: bool, importance: Array | None) -> tuple[Array, Any]:
    """Gives a scale and a zero point for each group of `x` [column, group]."""
    low = np.minimum(x.min(axis=0), 0)
    high = np.maximum(x.max(axis=0), 0)
    # The codes must cover `span` in `steps` steps.
    if symmetric:
        # There is one more code below zero than above, so the scale's sign is chosen to put the largest value there.
        steps = 1 << (bits - 1)
        span = np.where(high > -low, -high, -low)
        zero = np.float32(steps)
    else:
        steps = (1 << bits) - 1
        span = high - low
        zero = np.rint(-low * _inverse(span) * steps)
    # Errors are computed on normalized values, so that no square overflows.
    normalized = x * _inverse(span)
    if bits < _FINE_BITS:
        return _least_squares_scales(normalized, steps, zero, bits, importance) * span, zero

    def squared_error(scale: Array) -> Any:
        error = _nearest_steps(x, scale, zero, bits) * (scale * _inverse(span)) - normalized
        return np.einsum("ij,ij->j", error if importance is None else importance * error, error)

    tight = (span / steps).astype(BFLOAT16).astype(np.float32)
    loose = (span / (steps - 1)).astype(BFLOAT16).astype(np.float32)
    return np.where(squared_error(tight) <= squared_error(loose), tight, loose), zero


def _least_squares_scales(normalized: Array, steps: int, zero: Any, bits: int, importance: Array | None) -> Array:
    """Tries each clipping offset. An offset fixes the codes, and least squares then gives their best scale."""
    if importance is None:
        # An error in a large weight is taken to cost more.
        squares = np.square(normalized)
        importance = np.sqrt(squares + squares.mean(axis=0))
    best_scale: Array = np.full_like(normalized[0], 1 / steps)
    best_gain = np.zeros_like(best_scale)
    for offset in _CLIP_OFFSETS:
        rounded = _nearest_steps(normalized, np.float32(1 / (steps + offset)), zero, bits)
        weighted = importance * rounded
        correlation = np.einsum("ij,ij->j", weighted, normalized)
        scale = correlation * _inverse(np.einsum("ij,ij->j", weighted, rounded))
        # The gain is the amount by which the fit lowers the squared error.
        gain = scale * correlation
        best_scale = np.where(gain > best_gain, scale, best_scale)
        best_gain = np.maximum(gain, best_gain)
    return best_scale


def _nearest_steps(x: Array, scale: Any, zero: Any, bits: int) -> Array:
    """Gives the nearest codes, minus the zero point."""
    steps: Array = x * _inverse(scale)
    np.rint(steps, out=steps)
    return np.clip(steps, -zero, (1 << bits) - 1 - zero, out=steps)


def _inverse(x: Any) -> Array:
    """Gives `1 / x`, or 0 where `x` is too small to be inverted."""
    inverse: Array = 1 / np.where(np.abs(x) > 1e-37, x, np.float32(np.inf))
    return inverse


def _grouped(values: Array, group_size: int) -> Array:
    """Reshapes to [row, group, column]. A short last group is padded with zeros, which every scale holds exactly."""
    if not np.isfinite(values).all():
        raise FloatingPointError
    padding = -values.shape[1] % group_size
    if padding:
        values = np.pad(values, ((0, 0), (0, padding)))
    return values.reshape(len(values), -1, group_size)


def _ungrouped(codes: Array, like: Array) -> Array:
    return codes.reshape(len(like), -1)[:, : like.shape[1]]
