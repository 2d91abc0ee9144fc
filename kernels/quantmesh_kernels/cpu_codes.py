"""Codes as the CPU kernels read them. `csrc/weight.h` is the same layout from the other side.

A panel is four *tiles* of 16 rows. A 64-byte vector covers one tile, a row to each 32-bit lane, so that a product needs
no horizontal sum. Columns are padded to a *block* of 32.

Codes, `[tile, block, bits, 64]` bytes. A block is eight *quads* of four columns. Unpacked, quad q is the vector

    | row 0: 4q 4q+1 4q+2 4q+3 | row 1: 4q 4q+1 4q+2 4q+3 | ... | row 15: ... |

A code is cut into fields of 8, 4, 2 and 1 bits, lowest bits in the widest field. A field of w bits fills w vectors,
each byte holding it for 8/w consecutive quads. For 6 bits:

    vector   0       1       2       3       4               5
    byte     q1 q0   q3 q2   q5 q4   q7 q6   q3 q2 q1 q0     q7 q6 q5 q4
             '------ code bits 0-3 ------'   '----- code bits 4-5 -----'

The codes of a small float type are first moved about within each quad, so that they widen to float16 in the order of
dense values. Its 16-bit word w has row w % 16: column w // 16 in the low byte, and column 2 + w // 16 in the high one.

Dense values, `[tile, column, 16]`.
"""

from collections.abc import Iterator

import numpy as np

from quantmesh_kernels.panels import interleave, pad, separate
from quantmesh_kernels.weight import Array

TILE = 16
BLOCK = 32

_QUADS = BLOCK // 4
# Codes are converted this many at a time, so that the temporaries stay in the cache.
_BAND = 1 << 20


def _fields(bits: int) -> Iterator[tuple[int, int, int, int, np.uint32]]:
    """Where each part of each quad lies: (quad, lowest code bit, vector, lowest bit in the byte, mask)."""
    low = 0
    for width in (8, 4, 2, 1):
        if bits & width:
            for quad in range(_QUADS):
                vector, shift = divmod(quad * width, 8)
                yield quad, low, low + vector, shift, np.uint32(0x01010101 * ((1 << width) - 1))
            low += width


def _as_words(codes: Array) -> Array:
    """From `[tile, row, quad, byte, column]` to `[tile, column, row, byte]` within each quad."""
    quads = codes.reshape(-1, TILE, codes.shape[1] // 4, 2, 2).transpose(0, 2, 4, 1, 3)
    return quads.reshape(-1, codes.shape[1] // 4, TILE, 4).swapaxes(1, 2).reshape(codes.shape)


def _from_words(codes: Array) -> Array:
    quads = codes.reshape(-1, TILE, codes.shape[1] // 4, 4).swapaxes(1, 2)
    return quads.reshape(-1, codes.shape[1] // 4, 2, TILE, 2).transpose(0, 3, 1, 4, 2).reshape(codes.shape)


def pack_codes(codes: Array, bits: int, are_floats: bool = False) -> Array:
    if not bits:
        return interleave(codes, TILE)
    codes = np.ascontiguousarray(_as_words(pad(codes, BLOCK))) if are_floats else pad(codes, BLOCK)
    tiles = codes.shape[0] // TILE
    blocks = codes.shape[1] // BLOCK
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


def unpack_codes(packed: Array, bits: int, are_floats: bool = False) -> Array:
    if not bits:
        return separate(packed)
    vectors = packed.view(np.uint32)
    tiles, blocks = packed.shape[:2]
    quads = np.zeros((_QUADS, tiles, blocks, TILE), np.uint32)
    for quad, low, vector, shift, mask in _fields(bits):
        quads[quad] |= (vectors[:, :, vector] >> shift & mask) << low
    codes = np.ascontiguousarray(quads.transpose(1, 3, 2, 0)).view(np.uint8).reshape(tiles * TILE, blocks * BLOCK)
    return _from_words(codes) if are_floats else codes
