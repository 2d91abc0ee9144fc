"""Rounds a matrix with error feedback, as GPTQ does, so that its product with likely inputs changes least.

The columns are rounded in order of importance, and each one's error is made up for in the later ones. For each group
of columns, the native code (`csrc/math/rounding.h`) tries several scales, feedback included, and keeps the best.
"""

import functools
from dataclasses import replace

import numpy as np

from quantmesh_kernels.ops import Floats
from quantmesh_kernels.rotation import rotate
from quantmesh_kernels.rounding import Given, Search, round_with_feedback
from quantmesh_kernels.weight import Array, Grouped, QuantWeight
from quantmesh_loader.quant import rounding
from quantmesh_loader.quant.scheme import COARSE_GROUP, Scheme
from quantmesh_loader.quant.statistics import InputStatistics

# Where the scales are fixed beforehand, the native code takes this many columns at a time.
_BLOCK_COLUMNS = 32
# For each code width, the range of scales to try. A scale of 1 puts a group's largest value on the last code.
_SCALE_RANGES = {
    2: (0.45, 1.05),
    3: (0.7, 1.2),
    4: (0.8, 1.2),
    5: (0.88, 1.15),
    6: (0.94, 1.12),
    7: (0.98, 1.08),
    8: (0.99, 1.05),
}


def round_matrix(values: Floats, scheme: Scheme, inputs: InputStatistics) -> tuple[QuantWeight, Floats]:
    """Gives the rounded matrix, rotated as its inputs were, and `e H e'` for each row's error `e`."""
    if not np.isfinite(values).all():
        raise FloatingPointError
    round_values = _round_searching_scales if scheme.is_searched(values.shape[1]) else _round_with_fixed_scales
    weight, losses = round_values(rotate(values, inputs.rotation), scheme, inputs)
    return replace(weight, rotation=inputs.rotation), losses


@functools.cache
def _scale_ratios(scheme: Scheme) -> Floats:
    """Lists the scales to try, of both signs, as multiples of a group's largest value."""
    middle = 1 << (scheme.num_bits - 1)
    lowest, highest = (-middle, middle - 1) if scheme.table is None else scheme.table[[0, -1]]
    trials_per_sign = 16 if scheme.num_bits <= 6 else 6
    factors = np.linspace(*_SCALE_RANGES[scheme.num_bits], trials_per_sign)
    return np.concatenate([factors / lowest, factors / highest]).astype(np.float32)


def _round_searching_scales(values: Floats, scheme: Scheme, inputs: InputStatistics) -> tuple[QuantWeight, Floats]:
    group_size = scheme.group_size
    # In the rounding order, the columns of each group form one run.
    group_of_column = inputs.order // group_size
    run_ends = [*(np.flatnonzero(np.diff(group_of_column)) + 1).tolist(), values.shape[1]]
    group_of_run = group_of_column[np.array(run_ends) - 1]

    search = Search(_scale_ratios(scheme), scheme.table)
    coarse_scales = None
    if scheme.scale_bits < 16:
        # Each group's scale is then a small integer, times a float16 that several groups share.
        max_multiple = (1 << (scheme.scale_bits - 1)) - 1
        coarse_scales = _coarse_scales(values, search.ratios, max_multiple)
        units = coarse_scales[:, group_of_run * group_size // COARSE_GROUP].astype(np.float32)
        search = search._replace(units=units, most_units=max_multiple)

    rounded = round_with_feedback(
        values[:, inputs.order], inputs.importance, inputs.feedback, run_ends, scheme.num_bits, search
    )
    if not np.isfinite(rounded.scales).all():
        raise FloatingPointError
    scales = rounded.scales[:, np.argsort(group_of_run)]
    levels: tuple[Grouped, ...]
    if coarse_scales is None:
        levels = (Grouped(scales.astype(np.float16), group_size),)
    else:
        levels = (Grouped(scales.astype(np.int8), group_size), Grouped(coarse_scales, COARSE_GROUP))
    zero = 0 if scheme.nonuniform else 1 << (scheme.num_bits - 1)
    codes = np.take(rounded.codes, np.argsort(inputs.order), axis=1)
    return QuantWeight(codes, scheme.num_bits, levels, zero, table=scheme.table), rounded.losses


def _coarse_scales(values: Floats, ratios: Floats, max_multiple: int) -> Array:
    """Gives a float16 for each coarse group, of which `max_multiple` times reaches every scale that may be tried."""
    largest = np.maximum.reduceat(np.abs(values), np.arange(0, values.shape[1], COARSE_GROUP), axis=1)
    nearest = (largest * (np.abs(ratios).max() / max_multiple)).astype(np.float16)
    rounded_up: Array = np.nextafter(nearest, np.float16(np.inf))
    return rounded_up


def _round_with_fixed_scales(values: Floats, scheme: Scheme, inputs: InputStatistics) -> tuple[QuantWeight, Floats]:
    """Takes the scales and zero points from rounding to nearest, and chooses only the codes with feedback."""
    columns = values.shape[1]
    order = inputs.order
    inverse_order = np.argsort(order)
    importance = inputs.importance[inverse_order]
    nearest = rounding.to_integers(values, scheme.num_bits, scheme.group_size, scheme.symmetric, importance)
    zeros = nearest.zero.expand(columns) if isinstance(nearest.zero, Grouped) else np.full_like(values, nearest.zero)
    fixed = Given(nearest.scale[0].expand(columns)[:, order], zeros[:, order])

    ends = [*range(_BLOCK_COLUMNS, columns, _BLOCK_COLUMNS), columns]
    rounded = round_with_feedback(values[:, order], inputs.importance, inputs.feedback, ends, scheme.num_bits, fixed)
    codes = np.take(rounded.codes, inverse_order, axis=1)
    return QuantWeight(codes, nearest.bits, nearest.scale, nearest.zero), rounded.losses
