"""Puts weights into GGUF's blocks. `readers/gguf/blocks.py` gives each layout, and checks the result here."""

from collections.abc import Callable

import numpy as np

from quantmesh_kernels.weight import BFLOAT16, Array, Grouped, QuantWeight
from quantmesh_loader.checkpoint import Tensor
from quantmesh_loader.readers.gguf.blocks import READERS
from quantmesh_protos.errors import QuantmeshError

_DENSE = {np.dtype(np.float32): "F32", np.dtype(np.float16): "F16", BFLOAT16: "BF16"}


def _gather(values: Array, width: int, run: int) -> Array:
    """The opposite of `spread`, for `[row, block, value]`."""
    fields = (values.astype(np.uint8) & (1 << width) - 1).reshape(*values.shape[:2], -1, 8 // width, run)
    packed: Array = np.bitwise_or.reduce(fields << np.arange(0, 8, width, dtype=np.uint8)[:, None], axis=3)
    return packed.reshape(*values.shape[:2], -1)


def _cut(values: Array, size: int) -> Array:
    return values.reshape(len(values), -1, size)


def _each(level: Grouped, size: int, columns: int) -> Array:
    """A level's value for each `size` columns."""
    return level.values[:, np.arange(0, columns, size) // level.size]


def _halves(level: Grouped, size: int, columns: int) -> Array:
    return _each(level, size, columns).astype(np.float16)[..., None].view(np.uint8)


def _small_blocks(weight: QuantWeight) -> list[Array]:
    """Q4_0, IQ4_NL, Q5_0 and Q8_0."""
    codes, scale = _cut(weight.codes, 32), _halves(weight.scale[0], 32, weight.shape[1])
    if weight.bits == 8:
        return [scale, codes ^ 0x80]
    high = [np.packbits(codes >> 4, axis=2, bitorder="little")] if weight.bits == 5 else []
    return [scale, *high, _gather(codes, 4, 16)]


def _parts(weight: QuantWeight, fine: int, levels: tuple[Grouped, ...]) -> tuple[Array, Array, Array]:
    columns = weight.shape[1]
    return _cut(weight.codes, 256), _cut(_each(levels[0], fine, columns), 256 // fine), _halves(levels[1], 256, columns)


def _q3_k(weight: QuantWeight) -> list[Array]:
    codes, fine, coarse = _parts(weight, 16, weight.scale)
    return [
        _gather(codes >> 2, 1, 32),
        _gather(codes, 2, 32),
        _gather(fine + 32, 4, 8),
        _gather(fine + 32 >> 4, 2, 4),
        coarse,
    ]


def _q6_k(weight: QuantWeight) -> list[Array]:
    codes, fine, coarse = _parts(weight, 16, weight.scale)
    return [_gather(codes, 4, 64), _gather(codes >> 4, 2, 32), fine.astype(np.uint8), coarse]


def _iq4_xs(weight: QuantWeight) -> list[Array]:
    codes, fine, coarse = _parts(weight, 32, weight.scale)
    return [coarse, _gather(fine + 32 >> 4, 2, 1), _gather(fine + 32, 4, 1), _gather(codes, 4, 16)]


def _with_minimums(weight: QuantWeight) -> list[Array]:
    """Q4_K and Q5_K."""
    (codes, scales, scale), (_, minimums, minimum) = (
        _parts(weight, 32, each) for each in (weight.scale, weight.minimum)
    )
    firsts = [each[..., :4] | each[..., 4:] >> 4 << 6 for each in (scales, minimums)]
    rest = scales[..., 4:] & 15 | minimums[..., 4:] << 4
    high = [_gather(codes >> 4, 1, 32)] if weight.bits == 5 else []
    return [scale, minimum, *firsts, rest, *high, _gather(codes, 4, 32)]


# By the codes' width, whether they have a table, and the levels of scale and of minimum.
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
        return _DENSE[weight.codes.dtype], np.ascontiguousarray(weight.codes).view(np.uint8)
    kind, write = _WRITERS.get(
        (weight.bits, weight.table is not None, len(weight.scale), len(weight.minimum)), ("", None)
    )
    if write and weight.shape[1] % (256 if len(weight.scale) == 2 else 32) == 0:
        with np.errstate(over="ignore", invalid="ignore"):
            blocks = np.concatenate([part.astype(np.uint8) for part in write(weight)], axis=2)
            if np.array_equal(READERS[kind](blocks).dequantize(), weight.dequantize()):
                return kind, blocks.reshape(len(blocks), -1)
    raise QuantmeshError(
        f"{tensor.name} is {tensor.format}, which none of these GGUF types holds exactly: "
        f"{', '.join(name for name, _ in _WRITERS.values())}; --quantization auto with gguf_types=true in "
        "--quant-kwargs keeps to them"
    )
