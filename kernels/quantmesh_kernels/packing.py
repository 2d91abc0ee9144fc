"""A weight in the layout that a device's kernels read.

Scales, zeros and minimums keep the type that they came in. For a CPU each is an array of its own, `[panel, group, 64]`,
beside the codes of `cpu_codes.py`. For a GPU they lie among the codes, in the tiles of `gpu_tiles.py`, and a dense
matrix stays as it is.

The kernels apply a scale to at least 16 columns at a time. Groups of any other size are each widened to a multiple of
16, and the permutation gives the added columns the input -1, which is zero.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from quantmesh_kernels import cpu_codes, gpu_tiles
from quantmesh_kernels.panels import PANEL, interleave, pad, separate
from quantmesh_kernels.weight import Array, Grouped, QuantWeight, minifloat_table

# The arrays that all rows share.
WHOLE_ARRAYS = ("table", "permutation")

_SPAN = 16


@dataclass(frozen=True, eq=False)
class PackedWeight:
    """A `QuantWeight` as a JSON description and named arrays, which may be views of a mapped file."""

    layout: str
    arrays: Mapping[str, Array]

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = json.loads(self.layout)["shape"]
        return rows, columns

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())


def pack(weight: QuantWeight, device: str = "cpu") -> PackedWeight:
    if weight.bits and int(weight.codes.max()) >> weight.bits:
        raise ValueError(f"code {weight.codes.max()} does not fit {weight.bits} bits")
    rows, columns = weight.shape
    levels = {f"scale{i}": level for i, level in enumerate(weight.scale)}
    levels |= {f"minimum{i}": level for i, level in enumerate(weight.minimum)}
    if isinstance(weight.zero, Grouped):
        levels["zero"] = weight.zero

    layout: dict[str, Any] = {
        "shape": [rows, columns],
        "device": device,
        "bits": weight.bits,
        "zero": 0 if isinstance(weight.zero, Grouped) else int(weight.zero),
        "groups": {name: [level.size, level.offset] for name, level in levels.items()},
    }
    if weight.rotation:
        if device != "cpu":
            raise ValueError(f"a rotated weight cannot be packed for {device}")
        if _widened_places(layout) is not None:
            raise ValueError("a rotated weight's groups cannot be padded")
        layout["rotation"] = weight.rotation

    codes = weight.codes
    permutation = weight.permutation
    if (places := _widened_places(layout)) is not None:
        codes = np.zeros((rows, places[-1] + 1), np.uint8)
        permutation = np.full(places[-1] + 1, -1, np.int32)
        codes[:, places] = weight.codes
        permutation[places] = np.arange(columns) if weight.permutation is None else weight.permutation
    if device == "cpu":
        arrays = {"codes": cpu_codes.pack_codes(codes, weight.bits, _are_floats(weight.bits, weight.table))}
        arrays |= {name: interleave(level.values, PANEL) for name, level in levels.items()}
    else:
        layout["types"] = {name: level.values.dtype.name for name, level in levels.items()}
        if weight.table is not None:
            layout["table"] = _describe_table(weight.table, weight.bits)
        values = {name: level.values for name, level in levels.items()}
        arrays = {"codes": gpu_tiles.pack_tiles(codes, values, _widened(layout)) if weight.bits else pad(codes)}
    if weight.table is not None:
        arrays["table"] = np.ascontiguousarray(weight.table, np.float32)
    if permutation is not None:
        arrays["permutation"] = np.ascontiguousarray(permutation, np.int32)
    return PackedWeight(json.dumps(layout), arrays)


def stored_layout(text: str, device: str) -> dict[str, Any]:
    """A layout as the kernels see it, with any groups widened."""
    layout: dict[str, Any] = json.loads(text)
    if layout["device"] != device:
        raise ValueError(f"a weight that is packed for {layout['device']} cannot run on {device}")
    return _widened(layout)


def stack_shapes(panel: PackedWeight, rows: int) -> tuple[str, dict[str, tuple[int, ...]]]:
    """The layout and array shapes of a matrix of `rows` rows, from the packing of one of its panels.

    Except for `WHOLE_ARRAYS`, its arrays are those of its panels end to end, so it can be packed piece by piece.
    """
    panels = -(-rows // PANEL)
    shapes = {
        name: array.shape if name in WHOLE_ARRAYS else (panels * len(array), *array.shape[1:])
        for name, array in panel.arrays.items()
    }
    return json.dumps(json.loads(panel.layout) | {"shape": [rows, panel.shape[1]]}), shapes


def unpack(packed: PackedWeight) -> QuantWeight:
    layout = json.loads(packed.layout)
    arrays = packed.arrays
    (rows, columns) = layout["shape"]
    bits = layout["bits"]
    if layout["device"] == "cpu":
        codes = cpu_codes.unpack_codes(arrays["codes"], bits, _are_floats(bits, arrays.get("table")))
        values = {name: separate(arrays[name]) for name in layout["groups"]}
    elif bits:
        codes, values = gpu_tiles.unpack_tiles(arrays["codes"], _widened(layout))
    else:
        codes = arrays["codes"]
        values = {}
    levels = {name: Grouped(values[name][:rows], *group) for name, group in layout["groups"].items()}
    places = _widened_places(layout)
    permutation = arrays.get("permutation")
    kept = slice(columns) if places is None else places
    return QuantWeight(
        codes[:rows, kept],
        bits,
        scale=tuple(level for name, level in levels.items() if name.startswith("scale")),
        zero=levels.get("zero", layout["zero"]),
        minimum=tuple(level for name, level in levels.items() if name.startswith("minimum")),
        table=arrays.get("table"),
        permutation=None if permutation is None else permutation[kept],
        rotation=layout.get("rotation", 0),
    )


def _are_floats(bits: int, table: Array | None) -> bool:
    """A table of more than 16 entries can only be that of a small float type."""
    return table is not None and bits > 4


def _describe_table(table: Array, bits: int) -> dict[str, Any]:
    """Says what a GPU's kernels are compiled for, so that they can be compiled before the weights are there."""
    for exponent_bits in range(2, min(5, bits - 1)):
        values = minifloat_table(exponent_bits, bits - 1 - exponent_bits)
        factor = float(table[1] / values[1])
        if np.array_equal(table, values * factor):
            return {"exponent_bits": exponent_bits, "factor": factor}
    return {"entries": table.tolist()}


def _widened(layout: dict[str, Any]) -> dict[str, Any]:
    places = _widened_places(layout)
    if places is None:
        return layout
    rows, columns = layout["shape"]
    width = int(places[-1]) + 1
    groups = {
        name: [size + -size % _SPAN if columns + offset > size else width, 0]
        for name, (size, offset) in layout["groups"].items()
    }
    return layout | {"shape": [rows, width], "groups": groups}


def _widened_places(layout: Mapping[str, Any]) -> Array | None:
    """Where each column is stored, if the groups need widening."""
    columns = layout["shape"][1]
    cuts = {(size, offset) for size, offset in layout["groups"].values() if columns + offset > size}
    if not any(size % _SPAN or offset % _SPAN for size, offset in cuts):
        return None
    if len(cuts) > 1:
        raise ValueError(f"groups of several sizes must begin on multiples of {_SPAN} columns, unlike {sorted(cuts)}")
    [(size, offset)] = cuts
    group, within = np.divmod(np.arange(columns) + offset, size)
    return np.asarray(group * (size + -size % _SPAN) + within)
