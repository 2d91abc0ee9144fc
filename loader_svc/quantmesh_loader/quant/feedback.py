"""Rounds a matrix so that its product with likely inputs, and not each weight, changes least."""

import functools

import numpy as np

from quantmesh_kernels.ops import Floats
from quantmesh_kernels.rounding import Given, Search, round_with_feedback
from quantmesh_kernels.weight import Grouped, QuantWeight
from quantmesh_loader.quant import rounding
from quantmesh_loader.quant.scheme import COARSE_GROUP, Scheme
from quantmesh_loader.quant.statistics import InputStatistics

_PIECE = 32  # columns that are taken together where the scales are given
# By the codes' width: the range of scales to try, against one that puts the largest value on the last code.
_REACHES = {
    2: (0.45, 1.05),
    3: (0.7, 1.2),
    4: (0.8, 1.2),
    5: (0.88, 1.15),
    6: (0.94, 1.12),
    7: (0.98, 1.08),
    8: (0.99, 1.05),
}
_TRIALS = {True: 16, False: 6}  # for each sign, by whether the codes are narrow


def round_matrix(values: Floats, scheme: Scheme, inputs: InputStatistics) -> tuple[QuantWeight, Floats]:
    """Gives the rounded matrix, and each row's `e H e'`."""
    if not np.isfinite(values).all():
        raise FloatingPointError
    return (_with_search if scheme.is_searched(values.shape[1]) else _with_given_scales)(values, scheme, inputs)


@functools.cache
def _ratios(scheme: Scheme) -> Floats:
    middle = 1 << (scheme.num_bits - 1)
    lowest, highest = (-middle, middle - 1) if scheme.table is None else scheme.table[[0, -1]]
    reaches = np.linspace(*_REACHES[scheme.num_bits], _TRIALS[scheme.num_bits <= 6])
    return np.concatenate([reaches / lowest, reaches / highest]).astype(np.float32)


def _with_search(values: Floats, scheme: Scheme, inputs: InputStatistics) -> tuple[QuantWeight, Floats]:
    size, columns = scheme.group_size, values.shape[1]
    owners = inputs.order // size
    ends = [*(np.flatnonzero(np.diff(owners)) + 1).tolist(), columns]
    groups = owners[np.array(ends) - 1]  # of each piece
    search, coarse = Search(_ratios(scheme), scheme.table), None
    if scheme.scale_bits < 16:
        most = (1 << (scheme.scale_bits - 1)) - 1
        largest = np.maximum.reduceat(np.abs(values), np.arange(0, columns, COARSE_GROUP), axis=1)
        coarse = np.nextafter((largest * (np.abs(search.ratios).max() / most)).astype(np.float16), np.float16(np.inf))
        search = search._replace(units=coarse[:, groups * size // COARSE_GROUP].astype(np.float32), most_units=most)
    found = round_with_feedback(
        values[:, inputs.order], inputs.importance, inputs.feedback, ends, scheme.num_bits, search
    )
    if not np.isfinite(found.scales).all():
        raise FloatingPointError
    fine = Grouped(found.scales[:, np.argsort(groups)].astype(np.float16 if coarse is None else np.int8), size)
    levels = (fine,) if coarse is None else (fine, Grouped(coarse, COARSE_GROUP))
    zero = 0 if scheme.nonuniform else 1 << (scheme.num_bits - 1)
    codes = np.take(found.codes, np.argsort(inputs.order), axis=1)
    return QuantWeight(codes, scheme.num_bits, levels, zero, table=scheme.table), found.losses


def _with_given_scales(values: Floats, scheme: Scheme, inputs: InputStatistics) -> tuple[QuantWeight, Floats]:
    order, columns, back = inputs.order, values.shape[1], np.argsort(inputs.order)
    plain = rounding.to_integers(values, scheme.num_bits, scheme.group_size, scheme.symmetric, inputs.importance[back])
    zeros = plain.zero.expand(columns) if isinstance(plain.zero, Grouped) else np.full_like(values, plain.zero)
    given = Given(plain.scale[0].expand(columns)[:, order], zeros[:, order])
    ends = [*range(_PIECE, columns, _PIECE), columns]
    found = round_with_feedback(values[:, order], inputs.importance, inputs.feedback, ends, scheme.num_bits, given)
    return QuantWeight(np.take(found.codes, back, axis=1), plain.bits, plain.scale, plain.zero), found.losses
