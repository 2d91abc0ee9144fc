"""Codes as the Triton kernels read them. Columns are padded to a *block* of 128.

Codes, `[panel, block, 256 * bits]` 32-bit words. A code is cut into fields of 8, 4, 2 and 1 bits, lowest bits in the
widest field. A field of w bits takes `[64 rows, 4w]` words. The low half of a word has even columns and the high half
odd ones, so that one shift and one mask give two neighbours, each where a 16-bit float has its mantissa. For 4 bits,
word i of a row holds these columns:

    bits      31-28   27-24   23-20   19-16   15-12   11-8    7-4     3-0
    column    2i+97   2i+65   2i+33   2i+1    2i+96   2i+64   2i+32   2i

Dense values, `[panel, block, 64, 128]`.
"""

from collections.abc import Iterator

import numpy as np

from quantmesh_kernels.panels import PANEL, pad
from quantmesh_kernels.weight import Array

BLOCK = 128


def _fields(bits: int) -> Iterator[tuple[int, int, slice]]:
    """The width of each, its lowest bit in the code, and its 16-bit halves within a block."""
    low = 0
    for width in (8, 4, 2, 1):
        if bits & width:
            yield width, low, slice(8 * PANEL * low, 8 * PANEL * (low + width))
            low += width


def pack_codes(codes: Array, bits: int) -> Array:
    padded = pad(codes, BLOCK)
    blocks = padded.reshape(len(padded) // PANEL, PANEL, -1, BLOCK).swapaxes(1, 2)
    if not bits:
        return np.ascontiguousarray(blocks)
    halves = np.empty((*blocks.shape[:2], 8 * PANEL * bits), np.uint16)
    for width, low, place in _fields(bits):
        field = np.zeros((*blocks.shape[:3], 8 * width), np.uint16)
        for shift in range(0, 16, width):
            own = blocks[..., 8 * shift : 8 * (shift + width)] >> low & (1 << width) - 1
            field |= own.astype(np.uint16) << shift
        halves[..., place] = field.reshape(*blocks.shape[:2], -1)
    return halves.view(np.int32)


def unpack_codes(packed: Array, bits: int) -> Array:
    blocks = np.zeros((*packed.shape[:2], PANEL, BLOCK), np.uint8) if bits else packed
    for width, low, place in _fields(bits):
        field = packed.view(np.uint16)[..., place].reshape(*blocks.shape[:3], -1)
        for shift in range(0, 16, width):
            blocks[..., 8 * shift : 8 * (shift + width)] |= (field >> shift & (1 << width) - 1).astype(np.uint8) << low
    return blocks.swapaxes(1, 2).reshape(len(packed) * PANEL, -1)
