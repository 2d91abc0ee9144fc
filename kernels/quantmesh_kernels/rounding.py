"""Rounds a matrix with error feedback, in the native code. Columns are given in the order in which they are taken."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from quantmesh_kernels import _native
from quantmesh_kernels.ops import Floats
from quantmesh_kernels.panels import PANEL, interleave, separate
from quantmesh_kernels.weight import Array

MOST_PIECE = 128  # At most this many columns are rounded with one choice of scale.
_NONE = np.empty(0, np.float32)


class Search(NamedTuple):
    """Each piece's scale is the best of some `ratios` times its largest value."""

    ratios: Floats
    # A table's values rise. Without one, the codes are integers about the middle code.
    table: Floats | None = None
    units: Floats | None = None  # [row, piece]: the scale is a multiple of this, and otherwise a float16
    most_units: int = 0


class Given(NamedTuple):
    """Each weight's scale and zero, both [row, column]."""

    scales: Floats
    zeros: Floats


class Rounded(NamedTuple):
    codes: Array
    scales: Floats  # [row, piece], in any units; only after a search
    # For each row, the sum of its squared errors times their columns' importance.
    losses: Floats


def round_with_feedback(
    values: Floats,
    importance: Floats,
    feedback: Array | None,
    ends: Sequence[int],
    bits: int,
    scales: Search | Given,
    instruction_set: str | None = None,
) -> Rounded:
    """`feedback` is a float16 triangle, row after row: how much of each earlier column's error joins each column."""
    search, given = (scales, None) if isinstance(scales, Search) else (Search(_NONE), scales)
    table = _NONE if search.table is None else np.pad(search.table, (0, 16 - len(search.table)))
    triangle = np.empty(0, np.uint16) if feedback is None else feedback.view(np.uint16)
    panels = -(-len(values) // PANEL)

    def by_panel(matrix: Floats | None) -> Array:
        return np.empty((panels, 0), np.float32) if matrix is None else interleave(matrix, PANEL).reshape(panels, -1)

    inputs = map(by_panel, (values, search.units, *(given or (None, None))))
    outputs: list[Array] = [np.zeros((panels, width, PANEL), np.float32) for width in (values.shape[1], len(ends), 1)]
    for panel, (panel_values, units, given_scales, given_zeros) in enumerate(zip(*inputs, strict=True)):
        codes, chosen, losses = (output[panel].ravel() for output in outputs)
        _native.round_panel(
            instruction_set or _native.instruction_sets()[0],
            panel_values, triangle, importance, ends, bits, table, search.ratios, units, search.most_units,
            given_scales, given_zeros, codes, chosen, losses,
        )  # fmt: skip
    outputs[0] = outputs[0].astype(np.uint8)
    codes, chosen, losses = (separate(output)[: len(values)] for output in outputs)
    return Rounded(codes, chosen, losses[:, 0])
