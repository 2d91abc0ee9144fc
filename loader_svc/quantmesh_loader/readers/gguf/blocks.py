"""GGUF's weight types, each read into a `QuantWeight` without loss. A new type is one function and one row.

A function takes bytes `[row, block, byte]`. Its docstring gives the block's fields, with their sizes in bytes.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType
from gguf.quants import IQ4_NL

from quantmesh_kernels.weight import BFLOAT16, E4M3, E8M0, Array, Grouped, QuantWeight, minifloat_table
from quantmesh_loader.readers.bit_fields import DOUBLED_FP4, has_nan, unpack_stream
from quantmesh_loader.readers.gguf import grids
from quantmesh_loader.readers.gguf.fields import flat, float16_field, unpack_fields, unpack_planes, view_as
from quantmesh_protos.errors import InvalidArgumentError

_IQ4_TABLE = np.array(IQ4_NL.kvalues, np.float32)


def _dense(dtype: Any) -> Callable[[Array], QuantWeight]:
    return lambda blocks: QuantWeight(flat(blocks).view(dtype))


def _q4_0(blocks: Array) -> QuantWeight:
    """scale 2 | codes 16"""
    return QuantWeight(unpack_planes(blocks[..., 2:], 4, 16), 4, (float16_field(blocks, 0, 32),), zero=8)


def _with_offset(codes: Array, bits: int, blocks: Array) -> QuantWeight:
    """scale 2 | offset 2"""
    minimum = Grouped(-float16_field(blocks, 2, 32).values, 32)
    return QuantWeight(codes, bits, (float16_field(blocks, 0, 32),), minimum=(minimum,))


def _q4_1(blocks: Array) -> QuantWeight:
    """scale and offset 4 | codes 16"""
    return _with_offset(unpack_planes(blocks[..., 4:], 4, 16), 4, blocks)


def _five_bit_codes(data: Array) -> Array:
    """high bits 4 | low bits 16"""
    high = np.unpackbits(flat(data[..., :4]), axis=1, bitorder="little")
    return flat(unpack_planes(data[..., 4:], 4, 16) | high << 4)


def _q5_0(blocks: Array) -> QuantWeight:
    """scale 2 | codes 20"""
    return QuantWeight(_five_bit_codes(blocks[..., 2:]), 5, (float16_field(blocks, 0, 32),), zero=16)


def _q5_1(blocks: Array) -> QuantWeight:
    """scale and offset 4 | codes 20"""
    return _with_offset(_five_bit_codes(blocks[..., 4:]), 5, blocks)


def _q8_0(blocks: Array) -> QuantWeight:
    """scale 2 | signed codes 32"""
    return QuantWeight(flat(blocks[..., 2:] ^ 0x80), 8, (float16_field(blocks, 0, 32),), zero=128)


def _q2_k(blocks: Array) -> QuantWeight:
    """sixteen 4-bit scales and minimums 16 | codes 64 | scale 2 | minimum 2"""
    return QuantWeight(
        unpack_planes(blocks[..., 16:80], 2, 32),
        2,
        scale=(Grouped(flat(blocks[..., :16] & 15), 16), float16_field(blocks, 80, 256)),
        minimum=(Grouped(flat(blocks[..., :16] >> 4), 16), float16_field(blocks, 82, 256)),
    )


def _signed_6_bit_scales(low: Array, high: Array, size: int) -> Grouped:
    """Joins the low 4 and the high 2 bits of each scale, and subtracts the bias of 32."""
    return Grouped((low | high << 4).astype(np.int8) - np.int8(32), size)


def _q3_k(blocks: Array) -> QuantWeight:
    """high bits 32 | low bits 64 | the scales' low bits 8 | their high bits 4 | scale 2"""
    codes = unpack_planes(blocks[..., 32:96], 2, 32) | unpack_planes(blocks[..., :32], 1, 32) << 2
    fine = _signed_6_bit_scales(unpack_planes(blocks[..., 96:104], 4, 8), unpack_planes(blocks[..., 104:108], 2, 4), 16)
    return QuantWeight(codes, 3, (fine, float16_field(blocks, 108, 256)), zero=4)


def _with_k_scales(codes: Array, bits: int, blocks: Array) -> QuantWeight:
    """scale 2 | minimum 2 | eight 6-bit scales and minimums 12

    Bytes 0-3 hold the first four scales, and 4-7 the first four minimums. The last four of each have their low bits
    in bytes 8-11, and their two high bits on top of the first four.
    """
    scales = blocks[..., 4:8]
    minimums = blocks[..., 8:12]
    rest = blocks[..., 12:16]
    fine_scale = np.concatenate([scales & 63, (rest & 15) | (scales >> 6 << 4)], axis=2)
    fine_minimum = np.concatenate([minimums & 63, (rest >> 4) | (minimums >> 6 << 4)], axis=2)
    return QuantWeight(
        codes,
        bits,
        scale=(Grouped(flat(fine_scale), 32), float16_field(blocks, 0, 256)),
        minimum=(Grouped(flat(fine_minimum), 32), float16_field(blocks, 2, 256)),
    )


def _q4_k(blocks: Array) -> QuantWeight:
    """scales 16 | codes 128"""
    return _with_k_scales(unpack_planes(blocks[..., 16:], 4, 32), 4, blocks)


def _q5_k(blocks: Array) -> QuantWeight:
    """scales 16 | high bits 32 | low bits 128"""
    codes = unpack_planes(blocks[..., 48:], 4, 32) | unpack_planes(blocks[..., 16:48], 1, 32) << 4
    return _with_k_scales(codes, 5, blocks)


def _q6_k(blocks: Array) -> QuantWeight:
    """low bits 128 | high bits 64 | signed scales 16 | scale 2"""
    codes = unpack_planes(blocks[..., :128], 4, 64) | unpack_planes(blocks[..., 128:192], 2, 32) << 4
    fine = Grouped(flat(blocks[..., 192:208]).view(np.int8), 16)
    return QuantWeight(codes, 6, (fine, float16_field(blocks, 208, 256)), zero=32)


def _iq4_nl(blocks: Array) -> QuantWeight:
    """scale 2 | codes 16"""
    return QuantWeight(unpack_planes(blocks[..., 2:], 4, 16), 4, (float16_field(blocks, 0, 32),), table=_IQ4_TABLE)


def _iq4_xs(blocks: Array) -> QuantWeight:
    """scale 2 | the scales' high bits 2 | their low bits 4 | codes 128"""
    fine = _signed_6_bit_scales(unpack_fields(blocks[..., 4:8], 4, 2), unpack_fields(blocks[..., 2:4], 2, 4), 32)
    return QuantWeight(
        unpack_planes(blocks[..., 8:], 4, 16), 4, (fine, float16_field(blocks, 0, 256)), table=_IQ4_TABLE
    )


def _tq1_0(blocks: Array) -> QuantWeight:
    """runs of 32 and 16 bytes with five digits each 48 | bytes with four 4 | scale 2

    A byte is a fraction of 256, and the codes are its first digits in base 3.
    """
    digits = []
    for start, stop, count in ((0, 32, 5), (32, 48, 5), (48, 52, 4)):
        fraction = blocks[..., start:stop].astype(np.uint16)
        for _ in range(count):
            digit, fraction = np.divmod(3 * fraction, 256)
            digits.append(digit.astype(np.uint8))
    return QuantWeight(flat(np.concatenate(digits, axis=2)), 2, (float16_field(blocks, 52, 256),), zero=1)


def _tq2_0(blocks: Array) -> QuantWeight:
    """codes 64 | scale 2"""
    return QuantWeight(unpack_planes(blocks[..., :64], 2, 32), 2, (float16_field(blocks, 64, 256),), zero=1)


def _fp4(codes: Array, scale: Grouped) -> QuantWeight:
    return QuantWeight(codes, 4, (scale,), table=DOUBLED_FP4).scale_rows(0.5)


def _mxfp4(blocks: Array) -> QuantWeight:
    """exponent 1 | codes 16"""
    return _fp4(unpack_planes(blocks[..., 1:], 4, 16), Grouped(view_as(blocks[..., 0], E8M0), 32))


def _nvfp4(blocks: Array) -> QuantWeight:
    """four unsigned E4M3 scales, with NaN for zero 4 | codes 32"""
    scales = flat(blocks[..., :4] & 0x7F)
    return _fp4(unpack_planes(blocks[..., 4:], 4, 8), Grouped((scales * (scales != 0x7F)).view(E4M3), 16))


def _stream_codes(blocks: Array, bits: int) -> Array:
    """scale 2 | codes, which fill each byte from its low bits"""
    data = flat(blocks[..., 2:])
    return unpack_stream(data, bits, 8 * data.shape[1] // bits)


def _q1_0(blocks: Array) -> QuantWeight:
    """scale 2 | signs 16"""
    codes = _stream_codes(blocks, 1)
    rows, columns = codes.shape
    # A sign is 2 * (code - 0.5).
    two = Grouped(np.full((rows, 1), 2, np.float16), columns)
    half = Grouped(np.full((rows, 1), 0.5, np.float16), columns)
    return QuantWeight(codes, 1, (float16_field(blocks, 0, 128), two), zero=half)


def _q2_0(blocks: Array) -> QuantWeight:
    """scale 2 | codes 16"""
    return QuantWeight(_stream_codes(blocks, 2), 2, (float16_field(blocks, 0, 64),), zero=1)


def _f8_e4m3(blocks: Array) -> QuantWeight:
    """value 1; a tensor of its own may hold a scale for the whole matrix"""
    codes = flat(blocks)
    if has_nan(codes.view(E4M3)):
        raise InvalidArgumentError("a tensor of type F8_E4M3 holds a NaN; the file is damaged")
    scale = Grouped(np.ones((len(codes), 1), np.float32), codes.shape[1])
    return QuantWeight(codes, 8, (scale,), table=minifloat_table(4, 3))


def _i32(blocks: Array) -> QuantWeight:
    """value 4; such a tensor is a table of indexes, which floats hold exactly"""
    return QuantWeight(flat(blocks).view(np.int32).astype(np.float32))


class BlockType(NamedTuple):
    name: str
    block_size: int
    block_bytes: int
    read: Callable[[Array], QuantWeight]


READERS: dict[str, Callable[[Array], QuantWeight]] = {
    "F32": _dense(np.float32),
    "F16": _dense(np.float16),
    "BF16": _dense(BFLOAT16),
    "Q4_0": _q4_0,
    "Q4_1": _q4_1,
    "Q5_0": _q5_0,
    "Q5_1": _q5_1,
    "Q8_0": _q8_0,
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": _q4_k,
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
    "IQ1_S": grids.iq1_s,
    "IQ1_M": grids.iq1_m,
    "IQ2_XXS": grids.iq2_xxs,
    "IQ2_XS": grids.iq2_xs,
    "IQ2_S": grids.iq2_s,
    "IQ3_XXS": grids.iq3_xxs,
    "IQ3_S": grids.iq3_s,
    "IQ4_NL": _iq4_nl,
    "IQ4_XS": _iq4_xs,
    "TQ1_0": _tq1_0,
    "TQ2_0": _tq2_0,
    "MXFP4": _mxfp4,
    "NVFP4": _nvfp4,
}
# The keys are the ids in a file. The gguf package does not know the sizes of all these types, so some are given here.
BLOCK_TYPES = {
    **{
        kind.value: BlockType(kind.name, *GGML_QUANT_SIZES[kind], READERS[kind.name])
        for kind in GGMLQuantizationType
        if kind.name in READERS
    },
    26: BlockType("I32", 1, 4, _i32),
    41: BlockType("Q1_0", 128, 18, _q1_0),
    42: BlockType("Q2_0", 64, 18, _q2_0),
    43: BlockType("F8_E4M3", 1, 1, _f8_e4m3),
}
