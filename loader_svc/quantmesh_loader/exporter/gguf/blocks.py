"""Puts weights into GGUF's blocks. `readers/gguf/blocks.py` gives each layout, and checks the result here."""

from collections.abc import Callable

import numpy as np

from quantmesh_kernels.weight import BFLOAT16, Array, Grouped, QuantWeight
from quantmesh_loader.checkpoint import Tensor
from quantmesh_loader.exporter.bands import regroup
from quantmesh_loader.readers.gguf.blocks import READERS
from quantmesh_protos.errors import QuantmeshError

_DENSE_TYPES = {np.dtype(np.float32): "F32", np.dtype(np.float16): "F16", BFLOAT16: "BF16"}

# A block has this many weights. The K-quants and IQ4_XS have super-blocks, with scales of two levels.
_BLOCK = 32
_SUPER_BLOCK = 256


def _pack_bits(values: Array, width: int, run: int) -> Array:
    """Packs the low `width` bits of `[row, block, value]` into bytes. Values that lie `run` apart share a byte."""
    low_bits = values.astype(np.uint8) & ((1 << width) - 1)
    fields = low_bits.reshape(*values.shape[:2], -1, 8 // width, run)
    shifts = np.arange(0, 8, width, dtype=np.uint8)[:, None]
    packed: Array = np.bitwise_or.reduce(fields << shifts, axis=3)
    return packed.reshape(*values.shape[:2], -1)


def _into_blocks(values: Array, size: int) -> Array:
    return values.reshape(len(values), -1, size)


def _float16_bytes(level: Grouped, block_size: int, columns: int) -> Array:
    """Returns a level's value for each block, as two bytes."""
    return regroup(level, block_size, columns).astype(np.float16)[..., None].view(np.uint8)


def _two_levels(levels: tuple[Grouped, ...], group_size: int, columns: int) -> tuple[Array, Array]:
    """Returns each super-block's integers for its groups, and the bytes of the float16 that multiplies them."""
    fine = _into_blocks(regroup(levels[0], group_size, columns), _SUPER_BLOCK // group_size)
    return fine, _float16_bytes(levels[1], _SUPER_BLOCK, columns)


def _small_blocks(weight: QuantWeight) -> list[Array]:
    """Returns the fields of Q4_0, IQ4_NL, Q5_0 or Q8_0."""
    codes = _into_blocks(weight.codes, _BLOCK)
    scale = _float16_bytes(weight.scale[0], _BLOCK, weight.shape[1])
    if weight.bits == 8:
        return [scale, codes ^ 0x80]
    high_bits = [np.packbits(codes >> 4, axis=2, bitorder="little")] if weight.bits == 5 else []
    return [scale, *high_bits, _pack_bits(codes, 4, 16)]


def _q3_k(weight: QuantWeight) -> list[Array]:
    codes = _into_blocks(weight.codes, _SUPER_BLOCK)
    scales, super_scale = _two_levels(weight.scale, 16, weight.shape[1])
    unsigned_scales = scales + 32
    return [
        _pack_bits(codes >> 2, 1, 32),
        _pack_bits(codes, 2, 32),
        _pack_bits(unsigned_scales, 4, 8),
        _pack_bits(unsigned_scales >> 4, 2, 4),
        super_scale,
    ]


def _q6_k(weight: QuantWeight) -> list[Array]:
    codes = _into_blocks(weight.codes, _SUPER_BLOCK)
    scales, super_scale = _two_levels(weight.scale, 16, weight.shape[1])
    return [_pack_bits(codes, 4, 64), _pack_bits(codes >> 4, 2, 32), scales.astype(np.uint8), super_scale]


def _iq4_xs(weight: QuantWeight) -> list[Array]:
    codes = _into_blocks(weight.codes, _SUPER_BLOCK)
    scales, super_scale = _two_levels(weight.scale, 32, weight.shape[1])
    unsigned_scales = scales + 32
    return [
        super_scale,
        _pack_bits(unsigned_scales >> 4, 2, 1),
        _pack_bits(unsigned_scales, 4, 1),
        _pack_bits(codes, 4, 16),
    ]


def _with_minimums(weight: QuantWeight) -> list[Array]:
    """Returns the fields of Q4_K or Q5_K.

    Eight scales and eight minimums of 6 bits take 12 bytes. The first four of each have a byte to themselves, whose
    top two bits belong to one of the last four. The low four bits of those share the last four bytes.
    """
    codes = _into_blocks(weight.codes, _SUPER_BLOCK)
    scales, super_scale = _two_levels(weight.scale, 32, weight.shape[1])
    minimums, super_minimum = _two_levels(weight.minimum, 32, weight.shape[1])
    first_four = [values[..., :4] | ((values[..., 4:] >> 4) << 6) for values in (scales, minimums)]
    last_four = (scales[..., 4:] & 15) | (minimums[..., 4:] << 4)
    high_bits = [_pack_bits(codes >> 4, 1, 32)] if weight.bits == 5 else []
    return [super_scale, super_minimum, *first_four, last_four, *high_bits, _pack_bits(codes, 4, 32)]


# The key is the codes' width, whether they have a table, and the number of levels of scale and of minimum.
_WRITERS: dict[tuple[int, bool, int, int], tuple[str, Callable[[QuantWeight], list[Array]]]] = {
    (4, False, 1, 0): ("Q4_0", _small_blocks),
    (4, True, 1, 0): ("IQ4_NL", _small_blocks),
    (5, False, 1, 0): ("Q5_0", _small_blocks),
    (8, False, 1, 0): ("Q8_0", _small_blocks),
    (3, False, 2, 0): ("Q3_K", _q3_k),
    (6, False, 2, 0): ("Q6_K", _q6_k),
    (4, True, 2, 0): ("IQ4_XS", _iq4_xs),
    (4, False, 2, 2): ("Q4_K", _with_minimums),
    (5, False, 2, 2): ("Q5_K", _with_minimums),
}


def to_blocks(tensor: Tensor, weight: QuantWeight) -> tuple[str, Array]:
    """Gives the type that holds some of a tensor's rows exactly, and their bytes."""
    if weight.is_dense:
        return _DENSE_TYPES[weight.codes.dtype], np.ascontiguousarray(weight.codes).view(np.uint8)
    layout = (weight.bits, weight.table is not None, len(weight.scale), len(weight.minimum))
    block_size = _SUPER_BLOCK if len(weight.scale) == 2 else _BLOCK
    if layout in _WRITERS and weight.shape[1] % block_size == 0:
        gguf_type, make_fields = _WRITERS[layout]
        with np.errstate(over="ignore", invalid="ignore"):
            blocks = np.concatenate([field.astype(np.uint8) for field in make_fields(weight)], axis=2)
            if np.array_equal(READERS[gguf_type](blocks).dequantize(), weight.dequantize()):
                return gguf_type, blocks.reshape(len(blocks), -1)
    raise QuantmeshError(
        f"{tensor.name} is {tensor.format}, which none of these GGUF types holds exactly: "
        f"{', '.join(name for name, _ in _WRITERS.values())}; --quantization auto with gguf_types=true in "
        "--quant-kwargs keeps to them"
    )
