"""The IQ1 to IQ3 types, whose indexes into a grid of short vectors become one code for each weight.

As in blocks.py, a function takes bytes `[row, block, byte]`, and its docstring gives the block's fields.
"""

import functools

import numpy as np
from gguf import quants

from quantmesh_kernels.weight import Array, Grouped, QuantWeight
from quantmesh_loader.readers.gguf.fields import flat, float16_field, unpack_fields, unpack_planes, view_as

# The values are in eighths. Each of -1, 0 and 1 is moved up by an eighth, or down if the code's high bit is set.
_IQ1_TABLE = np.array([-7, 1, 9, 0, -9, -1, 7, 0], np.float32)


@functools.cache
def _grid(kind: str) -> tuple[Array, Array]:
    """Gives the distinct values in a type's grid, and the grid's vectors as indexes into those."""
    source = getattr(quants, kind)
    source.init_grid()
    values, indexes = np.unique(source.grid, return_inverse=True)
    return values, indexes.reshape(source.grid_shape).astype(np.uint8)


def _scales(fine: Array, coarse: Grouped, fraction: float) -> tuple[Grouped, Grouped]:
    """Decodes the scales. The stored n stands for 2n + 1, times the block's scale, times a fraction."""
    fine = flat(2 * fine + 1).astype(np.uint8)
    size = 256 * coarse.values.shape[1] // fine.shape[1]
    return Grouped(fine, size), Grouped(coarse.values.astype(np.float32) * np.float32(fraction), 256)


def _signed(kind: str, indexes: Array, signs: Array, scales: tuple[Grouped, Grouped]) -> QuantWeight:
    """Joins magnitudes and signs. `signs` has a bit for each weight. It becomes the code's high bit."""
    magnitudes, vectors = _grid(kind)
    low_bits = (len(magnitudes) - 1).bit_length()
    codes = flat(vectors[indexes]) | np.unpackbits(flat(signs), axis=1, bitorder="little") << low_bits
    positive = np.resize(magnitudes, 1 << low_bits)
    return QuantWeight(codes, low_bits + 1, scales, table=np.concatenate([positive, -positive]))


def _with_parity(seven_signs: Array) -> Array:
    """Completes seven signs. The eighth sign makes the number of negative weights even."""
    signs = seven_signs.astype(np.uint8)
    return np.asarray(signs | np.bitwise_count(signs) << 7, np.uint8)


def iq2_xxs(blocks: Array) -> QuantWeight:
    """scale 2 | eight times: indexes 4, then 28 bits of signs and a 4-bit scale"""
    parts = blocks[..., 2:].reshape(*blocks.shape[:2], 8, 8)
    tail = view_as(parts[..., 4:], np.uint32)
    scales = _scales(tail >> 28, float16_field(blocks, 0, 256), 1 / 8)
    return _signed("IQ2_XXS", parts[..., :4], _with_parity(unpack_fields(tail, 7, 4)), scales)


def iq2_xs(blocks: Array) -> QuantWeight:
    """scale 2 | 32 times: a 9-bit index and 7 signs | 4-bit scales 8"""
    entries = view_as(blocks[..., 2:66], np.uint16)
    scales = _scales(unpack_fields(blocks[..., 66:], 4, 2), float16_field(blocks, 0, 256), 1 / 8)
    return _signed("IQ2_XS", entries & 511, _with_parity(entries >> 9), scales)


def iq2_s(blocks: Array) -> QuantWeight:
    """scale 2 | indexes 32 | signs 32 | two more bits of each index 8 | 4-bit scales 8"""
    indexes = flat(blocks[..., 2:34]) | unpack_fields(blocks[..., 66:74], 2, 4).astype(np.uint16) << 8
    scales = _scales(unpack_fields(blocks[..., 74:], 4, 2), float16_field(blocks, 0, 256), 1 / 8)
    return _signed("IQ2_S", indexes, blocks[..., 34:66], scales)


def iq3_xxs(blocks: Array) -> QuantWeight:
    """scale 2 | indexes 64 | eight times: 28 bits of signs and a 4-bit scale"""
    tail = view_as(blocks[..., 66:], np.uint32)
    scales = _scales(tail >> 28, float16_field(blocks, 0, 256), 1 / 4)
    return _signed("IQ3_XXS", blocks[..., 2:66], _with_parity(unpack_fields(tail, 7, 4)), scales)


def iq3_s(blocks: Array) -> QuantWeight:
    """scale 2 | indexes 64 | one more bit of each index 8 | signs 32 | 4-bit scales 4"""
    indexes = flat(blocks[..., 2:66]) | unpack_planes(blocks[..., 66:74], 1, 1).astype(np.uint16) << 8
    scales = _scales(unpack_fields(blocks[..., 106:], 4, 2), float16_field(blocks, 0, 256), 1)
    return _signed("IQ3_S", indexes, blocks[..., 74:106], scales)


def _ternary(indexes: Array, lowered: Array, fine: Array, coarse: Grouped) -> QuantWeight:
    codes = flat(_grid("IQ1_S")[1][indexes])
    codes |= np.repeat(flat(lowered).astype(np.uint8) << 2, codes.size // lowered.size, axis=1)
    return QuantWeight(codes, 3, _scales(fine, coarse, 1 / 8), table=_IQ1_TABLE)


def iq1_s(blocks: Array) -> QuantWeight:
    """scale 2 | indexes 32 | eight times: three more bits of four indexes, a 3-bit scale and the shift's sign"""
    tail = view_as(blocks[..., 34:], np.uint16)
    indexes = flat(blocks[..., 2:34]) | unpack_fields(tail, 3, 4) << 8
    return _ternary(indexes, tail >> 15, tail >> 12 & 7, float16_field(blocks, 0, 256))


def iq1_m(blocks: Array) -> QuantWeight:
    """indexes 32 | for each, 3 more bits and the shift's sign 16 | four times: four 3-bit scales, 4 bits of scale"""
    nibbles = unpack_fields(blocks[..., 32:48], 4, 2)
    tail = view_as(blocks[..., 48:], np.uint16)
    coarse = np.bitwise_or.reduce(tail >> 12 << np.arange(0, 16, 4, dtype=np.uint16), axis=2).view(np.float16)
    indexes = flat(blocks[..., :32]) | (nibbles & 7).astype(np.uint16) << 8
    return _ternary(indexes, nibbles >> 3, unpack_fields(tail, 3, 4), Grouped(coarse, 256))
