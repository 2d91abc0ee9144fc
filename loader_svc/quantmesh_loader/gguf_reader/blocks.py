"""GGUF's weight types, each read into a `QuantWeight` without loss. A new type is one function and one row.

A function takes bytes `[row, block, byte]`. Its docstring gives the block's fields, with their sizes in bytes.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from quantmesh_kernels.weight import BFLOAT16, Array, Grouped, QuantWeight


def _flat(values: Array) -> Array:
    return values.reshape(len(values), -1)


def _half(blocks: Array, at: int, size: int) -> Grouped:
    return Grouped(_flat(np.ascontiguousarray(blocks[..., at : at + 2]).view(np.float16)), size)


def _spread(data: Array, width: int, run: int) -> Array:
    """Fields of `width` bits. Each `run` bytes give their lowest fields first, then the next lowest, and so on."""
    runs = data.reshape(*data.shape[:2], -1, 1, run)
    shifts = np.arange(0, 8, width, dtype=np.uint8)[:, None]
    return _flat(runs >> shifts & np.uint8((1 << width) - 1))


def _dense(dtype: Any) -> Callable[[Array], QuantWeight]:
    return lambda blocks: QuantWeight(_flat(blocks).view(dtype))


def _q4_0(blocks: Array) -> QuantWeight:
    """scale 2 | codes 16"""
    return QuantWeight(_spread(blocks[..., 2:], 4, 16), 4, (_half(blocks, 0, 32),), zero=8)


def _five_bits(data: Array) -> Array:
    """high bits 4 | low bits 16"""
    return _flat(_spread(data[..., 4:], 4, 16) | np.unpackbits(_flat(data[..., :4]), axis=1, bitorder="little") << 4)


def _q5_0(blocks: Array) -> QuantWeight:
    """scale 2 | codes 20"""
    return QuantWeight(_five_bits(blocks[..., 2:]), 5, (_half(blocks, 0, 32),), zero=16)


def _q8_0(blocks: Array) -> QuantWeight:
    """scale 2 | signed codes 32"""
    return QuantWeight(_flat(blocks[..., 2:] ^ 0x80), 8, (_half(blocks, 0, 32),), zero=128)


def _with_k_scales(codes: Array, bits: int, blocks: Array) -> QuantWeight:
    """scale 2 | minimum 2 | eight 6-bit scales and minimums 12

    Bytes 0-3 hold the first four scales, and 4-7 the first four minimums. The last four of each have their low bits
    in bytes 8-11, and their two high bits on top of the first four.
    """
    scales, minimums, rest = blocks[..., 4:8], blocks[..., 8:12], blocks[..., 12:16]
    fine_scale = np.concatenate([scales & 63, rest & 15 | scales >> 6 << 4], axis=2)
    fine_minimum = np.concatenate([minimums & 63, rest >> 4 | minimums >> 6 << 4], axis=2)
    return QuantWeight(
        codes,
        bits,
        scale=(Grouped(_flat(fine_scale), 32), _half(blocks, 0, 256)),
        minimum=(Grouped(_flat(fine_minimum), 32), _half(blocks, 2, 256)),
    )


def _q4_k(blocks: Array) -> QuantWeight:
    """scales 16 | codes 128"""
    return _with_k_scales(_spread(blocks[..., 16:], 4, 32), 4, blocks)


def _q6_k(blocks: Array) -> QuantWeight:
    """low bits 128 | high bits 64 | signed scales 16 | scale 2"""
    codes = _spread(blocks[..., :128], 4, 64) | _spread(blocks[..., 128:192], 2, 32) << 4
    fine = Grouped(_flat(blocks[..., 192:208]).view(np.int8), 16)
    return QuantWeight(codes, 6, (fine, _half(blocks, 208, 256)), zero=32)


READERS: dict[str, Callable[[Array], QuantWeight]] = {
    "F32": _dense(np.float32),
    "F16": _dense(np.float16),
    "BF16": _dense(BFLOAT16),
    "Q4_0": _q4_0,
    "Q5_0": _q5_0,
    "Q8_0": _q8_0,
    "Q4_K": _q4_k,
    "Q6_K": _q6_k,
}
