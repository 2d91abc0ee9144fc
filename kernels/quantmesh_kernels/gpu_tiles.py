"""A quantized matrix as the Triton kernels read it: `[rows / 16, columns / 256, words]` of int32.

A *tile* of 16 rows by 256 columns holds its codes and scales together, in the order in which the 32 lanes of a warp
need them. Within a tile,

    row = 8h + r        column = 128j + 32c + 8n + 2i + e

where h, j and e are 0 or 1, and c, n and i go from 0 to 3. A lane takes one (r, c), and loads four words (i) at once.

The codes come first. A code is cut into *fields* of 8, 4, 2 and 1 bits, with its lowest bits in the widest field. Byte
2e + n // 2 of a word belongs to (n, e), so one mask gives two neighbouring columns, one in each half of the word.

    width   words                   lowest bit in the byte
    8       [j, h, n % 2, r, c, i]  0
    4       [j, h, r, c, i]         4 (n % 2)
    2       [j, r, c, i]            4h + 2 (n % 2)
    1       [j, r, c, i]            2h + n % 2, and the four nibbles are then folded into 16 bits

*Planes* follow, with the scales, minimums and zeros. A plane's word holds 16 bits for each of the rows h = 0 and 1, and
serves a span of columns. Two values of one byte share a plane, and a float32 takes two planes.

    span    words
    32      [r, c, j]       a level with groups of 16 has two values here
    64      [r, c // 2, j]
    128     [r, j]
    256     [r]             a value for a longer run of columns is repeated in each tile

That makes 4.625 bits a weight for Q4_K, 6.5625 for Q6_K and 4.125 for int4 in groups of 128.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from quantmesh_kernels.panels import pad
from quantmesh_kernels.weight import Array

TILE_ROWS = 16
TILE_COLUMNS = 256
LEVEL_NAMES = ("scale0", "scale1", "minimum0", "minimum1", "zero")

_LANE_COLUMNS = 32
_WORDS_PER_BIT = TILE_ROWS * TILE_COLUMNS // 32
_EACH_BYTE = 0x01010101


class Field(NamedTuple):
    width: int  # In bits.
    low: int  # The lowest bit of the code that it holds.
    start: int  # In words.


class Plane(NamedTuple):
    span: int  # In columns.
    start: int  # In words.


class Level(NamedTuple):
    """Where one level of scales, minimums or zeros lies. A level that the format lacks has no dtype."""

    dtype: str = ""
    span: int = 0  # The columns that share a value.
    byte: int = 0  # Its place among a row's bytes, of which each plane has two.


class TileFormat(NamedTuple):
    """All of these are tuples, since Triton writes a kernel's constants as JSON when a program has set a JIT hook."""

    words: int
    fields: tuple[Field, ...]
    planes: tuple[Plane, ...]
    scale0: Level
    scale1: Level
    minimum0: Level
    minimum1: Level
    zero: Level


def tile_format(layout: Mapping[str, Any]) -> TileFormat:
    """Works out where everything lies in a tile, from what `packing.stored_layout` gives."""
    fields = []
    low = 0
    for width in (8, 4, 2, 1):
        if layout["bits"] & width:
            fields.append(Field(width, low, low * _WORDS_PER_BIT))
            low += width

    columns = layout["shape"][1]
    spans = {
        name: math.gcd(TILE_COLUMNS, size, offset) if columns + offset > size else TILE_COLUMNS
        for name, (size, offset) in layout["groups"].items()
    }
    sizes = {name: np.dtype(dtype).itemsize for name, dtype in layout["types"].items()}
    words = low * _WORDS_PER_BIT
    planes: list[Plane] = []
    levels = dict.fromkeys(LEVEL_NAMES, Level())
    for span in (32, 64, 128, 256):
        byte = 2 * len(planes)
        names = [name for name in spans if max(spans[name], _LANE_COLUMNS) == span]
        # The widest values come first, so that none begins in the middle of a plane.
        for name in sorted(names, key=lambda name: -sizes[name]):
            levels[name] = Level(layout["types"][name], spans[name], byte)
            byte += sizes[name] * span // spans[name]
        while 2 * len(planes) < byte:
            planes.append(Plane(span, words))
            words += 8 * TILE_COLUMNS // span
    return TileFormat(words, tuple(fields), tuple(planes), *levels.values())


def pack_tiles(codes: Array, levels: Mapping[str, Array], layout: Mapping[str, Any]) -> Array:
    """Packs a matrix's codes, and the values of its levels by name."""
    form = tile_format(layout)
    codes = pad(codes, TILE_COLUMNS)
    rows, columns = codes.shape
    tiles = np.empty((rows // TILE_ROWS, columns // TILE_COLUMNS, form.words), np.uint32)

    byte_words = _byte_words(codes)
    for field in form.fields:
        _field_words(tiles, field)[...] = _pack_field(byte_words, field).reshape(*tiles.shape[:2], -1)

    records = [np.zeros((rows, columns // plane.span, 2), np.uint8) for plane in form.planes]
    for name, values in levels.items():
        level = getattr(form, name)
        size, offset = layout["groups"][name]
        groups = np.minimum((np.arange(0, columns, level.span) + offset) // size, values.shape[1] - 1)
        plain = pad(values).view(f"u{values.itemsize}")
        data = plain.take(groups, axis=1).view(np.uint8).reshape(rows, columns // max(level.span, _LANE_COLUMNS), -1)
        for index in range(data.shape[2]):
            plane_index, byte = divmod(level.byte + index, 2)
            records[plane_index][:, :, byte] = data[:, :, index]
    for plane, record in zip(form.planes, records, strict=True):
        target = _plane_values(tiles, plane)
        target[...] = record.view(np.uint16).reshape(target.shape)
    return tiles.view(np.int32)


def unpack_tiles(packed: Array, layout: Mapping[str, Any]) -> tuple[Array, dict[str, Array]]:
    """Undoes `pack_tiles`, except for its padding of the codes and of the rows."""
    form = tile_format(layout)
    tiles = packed.view(np.uint32)
    rows = len(tiles) * TILE_ROWS

    byte_words = np.zeros((*tiles.shape[:2], 2, 2, 2, 128), np.uint32)
    for field in form.fields:
        byte_words |= _unpack_field(_field_words(tiles, field), field)
    # From [row tile, column tile, j, h, n % 2, r, c, i, e, n // 2] to rows and columns.
    by_byte = byte_words.view(np.uint8).reshape(*tiles.shape[:2], 2, 2, 2, 8, 4, 4, 2, 2)
    codes = by_byte.transpose(0, 3, 5, 1, 2, 6, 9, 4, 7, 8).reshape(rows, -1)

    records = [_plane_values(tiles, plane).copy().view(np.uint8).reshape(rows, -1, 2) for plane in form.planes]
    levels = {}
    for name, (size, offset) in layout["groups"].items():
        level = getattr(form, name)
        count = np.dtype(level.dtype).itemsize * max(1, _LANE_COLUMNS // level.span)
        data = np.stack([records[byte // 2][:, :, byte % 2] for byte in range(level.byte, level.byte + count)], axis=2)
        first_columns = np.maximum(np.arange(-offset, layout["shape"][1], size), 0)
        levels[name] = data.reshape(rows, -1).view(level.dtype)[:, first_columns // level.span]
    return codes, levels


def _byte_words(codes: Array) -> Array:
    """Gives words of four whole codes, `[row tile, column tile, j, h, n % 2, (r, c, i)]`."""
    eights = codes.view(np.uint64).reshape(len(codes) // TILE_ROWS, 2, 8, -1, 2, 4, 2, 2)
    # NumPy moves eight columns as one number several times faster than it moves bytes.
    by_half = np.ascontiguousarray(eights.transpose(6, 0, 3, 4, 1, 7, 2, 5)).view(np.uint8)
    pairs = by_half[0] | by_half[1].astype(np.uint16) << 8
    words: Array = pairs.view(np.uint32).reshape(*pairs.shape[:5], 128)
    return words


def _field_words(tiles: Array, field: Field) -> Array:
    return tiles[..., field.start : field.start + field.width * _WORDS_PER_BIT]


def _pack_field(byte_words: Array, field: Field) -> Array:
    words: Array = byte_words >> field.low & ((1 << field.width) - 1) * _EACH_BYTE
    if field.width <= 4:
        words = words[..., 0, :] | words[..., 1, :] << field.width
    if field.width <= 2:
        words = words[..., 0, :] | words[..., 1, :] << 2 * field.width
    if field.width == 1:
        words = (words | words >> 12).astype(np.uint16).view(np.uint32)
    return words


def _unpack_field(stored: Array, field: Field) -> Array:
    words: Array = stored.copy()
    if field.width == 1:
        words = words.view(np.uint16).astype(np.uint32)
        words = (words | words << 12) & 0x0F0F0F0F
    words = words.reshape(*stored.shape[:2], 2, 2 if field.width >= 4 else 1, -1, 128)
    if field.width <= 2:
        words = np.concatenate([words, words >> 2 * field.width], axis=3)
    if field.width <= 4:
        words = np.concatenate([words, words >> field.width], axis=4)
    words &= ((1 << field.width) - 1) * _EACH_BYTE
    return words << field.low


def _plane_values(tiles: Array, plane: Plane) -> Array:
    """Gives a view of a plane's 16-bit values in the matrix's own order: `[row tile, h, r, column tile, j, c]`."""
    spans = TILE_COLUMNS // plane.span
    values = tiles[..., plane.start : plane.start + 8 * spans].view(np.uint16)
    return values.reshape(*tiles.shape[:2], 8, -1, min(2, spans), 2).transpose(0, 5, 2, 1, 4, 3)
