"""Reads a block of any layout into registers. `gpu_codes.py` draws the layout."""

import triton
import triton.language as tl
from torch import Tensor

from quantmesh_kernels.gpu.device import Device, operand
from quantmesh_kernels.gpu.matrices import Stack
from quantmesh_kernels.gpu_codes import BLOCK


@triton.jit
def _field(block: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr, LOW: tl.constexpr) -> tl.tensor:
    """`[row, 64]`: one field of two neighbouring codes, in the halves of each word."""
    words = tl.load((block + LOW * 256 + rows % 64 * (4 * WIDTH))[:, None] + tl.arange(0, 4 * WIDTH)[None, :])
    shifts = tl.arange(0, 16 // WIDTH) * WIDTH
    fields = words[:, None, :] >> shifts[None, :, None] & ((1 << WIDTH) - 1) * 0x10001
    return tl.reshape(fields, (rows.shape[0], 64)) << LOW


@triton.jit
def _minifloat(code: tl.tensor, EXPONENT: tl.constexpr, MANTISSA: tl.constexpr) -> tl.tensor:
    """The fields go into a float32's, and a product corrects the exponent's bias, of subnormals too."""
    bits = (code >> EXPONENT + MANTISSA << 31) | (code & (1 << EXPONENT + MANTISSA) - 1) << 23 - MANTISSA
    return bits.to(tl.float32, bitcast=True) * 2.0 ** (128 - (1 << EXPONENT - 1))


@triton.jit
def _level(values: tl.tensor, rows: tl.tensor, block: tl.tensor, L: tl.constexpr, NAME: tl.constexpr) -> tl.tensor:
    """`[row, span, 1]`."""
    LEVEL: tl.constexpr = getattr(L, NAME)
    columns = block * 128 + tl.arange(0, 128 // L.span) * L.span
    groups = tl.minimum((columns + LEVEL.offset) // LEVEL.size, LEVEL.groups - 1)
    stored = tl.load(values + (rows // 64 * (LEVEL.groups * 64) + rows % 64)[:, None] + groups[None, :] * 64)
    if LEVEL.exponent_bits == 8:
        value = (stored.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    elif LEVEL.exponent_bits == 4:
        value = _minifloat(stored.to(tl.int32), 4, 3)
    else:
        value = stored.to(tl.float32)
    return value[:, :, None]


@triton.jit
def dequantize(arrays: tl.tuple, rows: tl.tensor, block: tl.tensor, L: tl.constexpr, TYPE: tl.constexpr) -> tl.tensor:
    """`[row, 128]` of `TYPE`."""
    ROWS: tl.constexpr = rows.shape[0]
    place = (rows // 64).to(tl.int64) * ((L.columns + 127) // 128) + block
    if L.bits == 0:
        weight = tl.load((arrays[0] + place * (64 * 128) + rows % 64 * 128)[:, None] + tl.arange(0, 128)[None, :])
    else:
        start = arrays[0] + place * (256 * L.bits)
        pairs = tl.zeros((ROWS, 64), tl.int32)
        for power in tl.static_range(4):
            if L.bits & 1 << power:
                pairs |= _field(start, rows, 1 << power, L.bits >> power + 1 << power + 1)

        # Converting an integer is slow, so a code becomes the low bits of a float, `BASE` plus the code. Narrow codes
        # stay in 16 bits, two to an instruction. Wider ones have scales that float16 would hold too coarsely.
        NARROW: tl.constexpr = L.bits <= 6 and not L.has_table and TYPE.primitive_bitwidth == 16
        MATH: tl.constexpr = TYPE if NARROW else tl.float32
        BASE: tl.constexpr = 0 if L.has_table else 1 << MATH.fp_mantissa_width
        ONE: tl.constexpr = MATH.exponent_bias + MATH.fp_mantissa_width << MATH.fp_mantissa_width
        if NARROW:
            pairs |= ONE * 0x10001
            weight = operand(tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(MATH, bitcast=True), MATH)
        else:
            codes = tl.join(pairs & 0xFFFF, pairs >> 16)
            if L.mantissa_bits:
                weight = _minifloat(codes, L.bits - 1 - L.mantissa_bits, L.mantissa_bits)
            elif L.has_table:
                weight = tl.load(arrays[6] + codes)
            else:
                weight = (codes | ONE).to(tl.float32, bitcast=True)
        weight = tl.reshape(weight, (ROWS, 128 // L.span, L.span))

        if L.zeros.groups:
            weight -= operand(_level(arrays[5], rows, block, L, "zeros") + BASE, MATH)
        else:
            weight -= BASE + L.zero
        scale = _level(arrays[1], rows, block, L, "scale0")
        if L.scale1.groups:
            scale *= _level(arrays[2], rows, block, L, "scale1")
        weight *= operand(scale, MATH)
        if L.minimum0.groups:
            minimum = _level(arrays[3], rows, block, L, "minimum0")
            if L.minimum1.groups:
                minimum *= _level(arrays[4], rows, block, L, "minimum1")
            weight -= operand(minimum, MATH)
        weight = tl.reshape(weight, (ROWS, 128))
    return operand(weight, TYPE)


@triton.jit(do_not_specialize=["first", "height"])
def _embed(
    arrays: tl.tuple,
    tokens: tl.tensor,
    out: tl.tensor,
    first: tl.tensor,
    height: tl.tensor,
    L: tl.constexpr,
) -> None:
    token, block = tl.program_id(0), tl.program_id(1)
    row = tl.load(tokens + token + tl.arange(0, 1)) - first
    own = (row >= 0) & (row < height)
    values = tl.where(own[:, None], dequantize(arrays, tl.where(own, row, 0), block, L, tl.float32), 0)
    columns = block * 128 + tl.arange(0, 128)[None, :]
    tl.store(out + token * L.columns + columns, values, columns < L.columns)


def embed(device: Device, table: Stack, tokens: Tensor, first: int) -> Tensor:
    """In the order of the stored columns."""
    out = device.empty(len(tokens), table.layout.columns)
    grid = (len(tokens), triton.cdiv(table.layout.columns, BLOCK))
    _embed[grid](table.arrays, tokens, out, first, table.rows, table.layout, num_warps=1, enable_fp_fusion=True)
    return out
