"""The layout that the CPU kernels read. `csrc/weight.h` is the same layout from the other side.

Rows are padded to a *panel* of 64, which is four *tiles* of 16. A 64-byte vector covers one tile, a row to each
32-bit lane, so that a product needs no horizontal sum. Columns are padded to a *block* of 32.

Codes, `[tile, block, bits, 64]` bytes. A block is eight *quads* of four columns. Unpacked, quad q is the vector

    | row 0: 4q 4q+1 4q+2 4q+3 | row 1: 4q 4q+1 4q+2 4q+3 | ... | row 15: ... |

A code is cut into fields of 8, 4, 2 and 1 bits, lowest bits in the widest field. A field of w bits fills w vectors,
each byte holding it for 8/w consecutive quads. For 6 bits:

    vector   0       1       2       3       4               5
    byte     q1 q0   q3 q2   q5 q4   q7 q6   q3 q2 q1 q0     q7 q6 q5 q4
             '------ code bits 0-3 ------'   '----- code bits 4-5 -----'

Scales, zeros and minimums, `[panel, group, 64]`, each in the type that it came in.
Dense values, `[tile, column, 16]`.

The kernels apply a scale to 16 or 32 columns at a time. Groups of any other size are each widened to a multiple of 16,
and the permutation gives the added columns the input -1, which is zero.
"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from quantmesh_kernels.weight import Array, Grouped, QuantWeight

TILE = 16
PANEL = 64
BLOCK = 32
# The arrays that all rows share.
WHOLE_ARRAYS = ("table", "permutation")

_QUADS = BLOCK // 4
_SPAN = 16
_BAND = 1 << 20  # codes converted at a time, so that the temporaries stay in cache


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


def pack(weight: QuantWeight) -> PackedWeight:
    rows, columns = weight.shape
    levels = {f"scale{i}": level for i, level in enumerate(weight.scale)}
    levels |= {f"minimum{i}": level for i, level in enumerate(weight.minimum)}
    if isinstance(weight.zero, Grouped):
        levels["zero"] = weight.zero

    layout: dict[str, Any] = {
        "shape": [rows, columns],
        "bits": weight.bits,
        "zero": 0 if isinstance(weight.zero, Grouped) else int(weight.zero),
        "groups": {name: [level.size, level.offset] for name, level in levels.items()},
    }

    codes, permutation = weight.codes, weight.permutation
    if (places := _widened_places(layout)) is not None:
        codes, permutation = np.zeros((rows, places[-1] + 1), np.uint8), np.full(places[-1] + 1, -1, np.int32)
        codes[:, places] = weight.codes
        permutation[places] = np.arange(columns) if weight.permutation is None else weight.permutation
    arrays = {"codes": _interleave(codes, TILE) if weight.is_dense else _pack_codes(codes, weight.bits)}
    arrays |= {name: _interleave(level.values, PANEL) for name, level in levels.items()}
    if weight.table is not None:
        arrays["table"] = np.ascontiguousarray(weight.table, np.float32)
    if permutation is not None:
        arrays["permutation"] = np.ascontiguousarray(permutation, np.int32)
    return PackedWeight(json.dumps(layout), arrays)


def stored_layout(text: str) -> dict[str, Any]:
    """A layout as the kernels see it, with any groups widened."""
    layout: dict[str, Any] = json.loads(text)
    if (places := _widened_places(layout)) is not None:
        (rows, columns), width = layout["shape"], int(places[-1]) + 1
        layout["shape"] = [rows, width]
        for name, (size, offset) in layout["groups"].items():
            layout["groups"][name] = [size + -size % _SPAN if columns + offset > size else width, 0]
    return layout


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
    layout, arrays = json.loads(packed.layout), packed.arrays
    (rows, columns), bits = layout["shape"], layout["bits"]
    levels = {name: Grouped(_separate(arrays[name])[:rows], *group) for name, group in layout["groups"].items()}
    codes = _unpack_codes(arrays["codes"], bits) if bits else _separate(arrays["codes"])
    places, permutation = _widened_places(layout), arrays.get("permutation")
    kept = slice(columns) if places is None else places
    return QuantWeight(
        codes[:rows, kept],
        bits,
        scale=tuple(level for name, level in levels.items() if name.startswith("scale")),
        zero=levels.get("zero", layout["zero"]),
        minimum=tuple(level for name, level in levels.items() if name.startswith("minimum")),
        table=arrays.get("table"),
        permutation=None if permutation is None else permutation[kept],
    )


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


def _pad(matrix: Array, column_multiple: int = 1) -> Array:
    rows, columns = matrix.shape
    if not (rows % PANEL or columns % column_multiple):
        return np.ascontiguousarray(matrix)
    padded = np.zeros((rows + -rows % PANEL, columns + -columns % column_multiple), matrix.dtype)
    padded[:rows, :columns] = matrix
    return padded


def _interleave(matrix: Array, rows: int) -> Array:
    """`[out, n]` to `[out / rows, n, rows]`."""
    plain = _pad(matrix).view(f"u{matrix.itemsize}")  # NumPy copies its own types several times faster
    return np.ascontiguousarray(plain.reshape(-1, rows, matrix.shape[1]).swapaxes(1, 2)).view(matrix.dtype)


def _separate(interleaved: Array) -> Array:
    return interleaved.swapaxes(1, 2).reshape(-1, interleaved.shape[1])


def _fields(bits: int) -> Iterator[tuple[int, int, int, int, np.uint32]]:
    """Where each part of each quad lies: (quad, lowest code bit, vector, lowest bit in the byte, mask)."""
    low = 0
    for width in (8, 4, 2, 1):
        if bits & width:
            for quad in range(_QUADS):
                vector, shift = divmod(quad * width, 8)
                yield quad, low, low + vector, shift, np.uint32(0x01010101 * ((1 << width) - 1))
            low += width


def _pack_codes(codes: Array, bits: int) -> Array:
    if int(codes.max()) >> bits:
        raise ValueError(f"code {codes.max()} does not fit {bits} bits")
    codes = _pad(codes, BLOCK)
    tiles, blocks = codes.shape[0] // TILE, codes.shape[1] // BLOCK
    lanes = codes.view(np.uint32).reshape(tiles, TILE, blocks, _QUADS)
    packed = np.empty((tiles, blocks, bits, TILE), np.uint32)
    band = max(1, _BAND // (TILE * codes.shape[1]))
    for start in range(0, tiles, band):
        quads = np.ascontiguousarray(lanes[start : start + band].transpose(3, 0, 2, 1))
        vectors = np.zeros((bits, *quads.shape[1:]), np.uint32)
        for quad, low, vector, shift, mask in _fields(bits):
            vectors[vector] |= (quads[quad] >> low & mask) << shift
        packed[start : start + band] = vectors.transpose(1, 2, 0, 3)
    return packed.view(np.uint8)


def _unpack_codes(packed: Array, bits: int) -> Array:
    vectors = packed.view(np.uint32)
    tiles, blocks = packed.shape[:2]
    quads = np.zeros((_QUADS, tiles, blocks, TILE), np.uint32)
    for quad, low, vector, shift, mask in _fields(bits):
        quads[quad] |= (vectors[:, :, vector] >> shift & mask) << low
    return np.ascontiguousarray(quads.transpose(1, 3, 2, 0)).view(np.uint8).reshape(tiles * TILE, blocks * BLOCK)
