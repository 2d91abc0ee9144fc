"""Rounds dense matrices to small integers or floats, with a scale for each group of a row's columns."""

from typing import Any

import ml_dtypes
import numpy as np

from quantmesh_kernels.weight import BFLOAT16, Array, Grouped, QuantWeight, minifloat_table

# By width: the type, and its exponent and mantissa bits.
_FLOATS: dict[int, tuple[Any, int, int]] = {8: (ml_dtypes.float8_e4m3fn, 4, 3), 6: (ml_dtypes.float6_e3m2fn, 3, 2)}
_PIECE = 1 << 17  # weights searched at a time, so that the temporaries stay in cache
# How far the search moves a group's largest value from the last code, in steps. Beyond it, that value is clipped.
_REACHES = (0.0, -0.9, -0.6, -0.3, 0.3, 0.6, 0.9)
# From this width on, rounding a scale to bfloat16 moves the codes, so two scales are tried as they would be stored.
_FINE_BITS = 7


def to_floats(values: Array, bits: int, group: int) -> QuantWeight:
    kind, exponent_bits, mantissa_bits = _FLOATS[bits]
    groups = _grouped(values, group)
    top = float(ml_dtypes.finfo(kind).max)
    scale = np.abs(groups).max(axis=2) / np.float32(top)
    codes = np.clip(groups * _inverse(scale)[..., None], -top, top).astype(kind).view(np.uint8)
    table = minifloat_table(exponent_bits, mantissa_bits)
    return QuantWeight(_ungrouped(codes, values), bits, (Grouped(scale, group),), table=table)


def to_integers(values: Array, bits: int, group: int, symmetric: bool, importance: Array | None = None) -> QuantWeight:
    """Rounds a matrix to integers. `importance` weighs the errors of each column.

    Scales are bfloat16: it has the range of any checkpoint, and the codes are chosen after it has been rounded.
    """
    groups = _grouped(values, group)
    flat = groups.reshape(-1, group)
    codes, scale, zero = np.empty(flat.shape, np.uint8), np.empty(len(flat), BFLOAT16), np.empty(len(flat), np.uint8)
    step = max(1, _PIECE // group)
    weights = None if importance is None else _grouped(importance[None] / importance.max(), group)[0]
    for start in range(0, len(flat), step):
        piece = slice(start, start + step)
        x = np.ascontiguousarray(flat[piece].T)  # [column, group], so that a sum over a group adds whole vectors
        own = None if weights is None else weights[np.arange(start, start + x.shape[1]) % len(weights)].T
        best, middle = _search(x, bits, symmetric, own)
        scale[piece], zero[piece] = best, middle
        codes[piece] = (_steps(x, scale[piece].astype(np.float32), middle, bits) + middle).astype(np.uint8).T
    shape = groups.shape[:2]
    return QuantWeight(
        _ungrouped(codes, values),
        bits,
        (Grouped(scale.reshape(shape), group),),
        zero=1 << (bits - 1) if symmetric else Grouped(zero.reshape(shape), group),
    )


def _search(x: Array, bits: int, symmetric: bool, importance: Array | None) -> tuple[Array, Any]:
    """Each group's scale and zero. Each candidate fixes the codes, and least squares then gives their best scale."""
    low, high = np.minimum(x.min(axis=0), 0), np.maximum(x.max(axis=0), 0)
    if symmetric:  # there is one more code below zero than above, so the scale's sign puts the largest value there
        zero, span, steps = np.float32(1 << (bits - 1)), np.where(high > -low, -high, -low), 1 << (bits - 1)
    else:
        span, steps = high - low, (1 << bits) - 1
        zero = np.rint(-low * _inverse(span) * steps)
    unit = x * _inverse(span)  # so that no square overflows
    if bits >= _FINE_BITS:
        scales = [(span / (steps - less)).astype(BFLOAT16).astype(np.float32) for less in (0, 1)]
        misses = [_steps(x, scale, zero, bits) * (scale * _inverse(span)) - unit for scale in scales]
        first, second = (
            np.einsum("ij,ij->j", miss if importance is None else importance * miss, miss) for miss in misses
        )
        return np.where(first <= second, *scales), zero

    if importance is None:  # an error in a large weight costs more
        squares = np.square(unit)
        importance = np.sqrt(squares + squares.mean(axis=0))
    best, best_gain = np.full_like(span, 1 / steps), np.zeros_like(span)
    for reach in _REACHES:
        rounded = _steps(unit, np.float32(1 / (steps + reach)), zero, bits)
        weighted = importance * rounded
        along, length = np.einsum("ij,ij->j", weighted, unit), np.einsum("ij,ij->j", weighted, rounded)
        scale = along * _inverse(length)
        gain = scale * along
        best, best_gain = np.where(gain > best_gain, scale, best), np.maximum(gain, best_gain)
    return best * span, zero


def _steps(x: Array, scale: Any, zero: Any, bits: int) -> Array:
    """The nearest codes, less the zero."""
    steps: Array = x * _inverse(scale)
    np.rint(steps, out=steps)
    return np.clip(steps, -zero, (1 << bits) - 1 - zero, out=steps)


def _inverse(x: Any) -> Array:
    inverse: Array = 1 / np.where(np.abs(x) > 1e-37, x, np.float32(np.inf))
    return inverse


def _grouped(values: Array, group: int) -> Array:
    """Cuts rows into groups.

    `[row, group, column]`. A last group that is short is filled with zeros, which every scale holds exactly.
    """
    if not np.isfinite(values).all():
        raise FloatingPointError
    if short := -values.shape[1] % group:
        values = np.pad(values, ((0, 0), (0, short)))
    return values.reshape(len(values), -1, group)


def _ungrouped(codes: Array, like: Array) -> Array:
    return codes.reshape(len(like), -1)[:, : like.shape[1]]
