"""Reads one compressed-tensors module, given its `QuantizationArgs`. With N outputs, K inputs and b bits:

weight                 [N, K] int8 or FP8; or
weight_packed          [N, K b / 32] int32, offset by 2^(b-1); or [N, K b / 8] uint8 of FP4 or FP6
weight_scale           one value, or [N, 1], [N, groups], or one for each block
weight_zero_point      like the scale, and packed along N when the weight is packed
weight_global_scale    divides the scale
weight_g_idx           [K], each input's group
"""

import math
from collections.abc import Callable

import numpy as np
from compressed_tensors import CompressionFormat
from compressed_tensors.quantization import QuantizationArgs, QuantizationStrategy, QuantizationType

from quantmesh_kernels.weight import E4M3, E8M0, Array, Grouped, QuantWeight, minifloat_table
from quantmesh_loader.checkpoint import Rows, StoredArray, Tensor, bits_per_weight, group_label
from quantmesh_loader.readers.bit_fields import DOUBLED_FP4, has_nan, unpack_stream, unpack_words
from quantmesh_loader.readers.hf.files import FLOATS
from quantmesh_loader.readers.hf.modules import Module
from quantmesh_loader.spec.tensor_spec import Shape
from quantmesh_protos.errors import InvalidArgumentError

# "dense" is for groups without weights; a module that is stored unrounded beside its scales is refused below.
READABLE = [kind.value for kind in CompressionFormat if kind.value.endswith(("-quantized", "precision", "dense"))]

_INT8, _UINT8, _INT32 = np.dtype(np.int8), np.dtype(np.uint8), np.dtype(np.int32)
_TABLES = {8: minifloat_table(4, 3), 6: minifloat_table(2, 3), 4: DOUBLED_FP4}
_Unpack = Callable[[Array, int, int], Array]


def read_weight(module: Module, shape: Shape, arguments: QuantizationArgs, asked_by: str) -> Tensor:
    (outputs, inputs), bits = shape, arguments.num_bits
    is_float = arguments.type == QuantizationType.FLOAT
    if bits not in (_TABLES if is_float else range(1, 9) if arguments.type == QuantizationType.INT else ()):
        raise InvalidArgumentError(
            f"{module.origin}: {module.name} has {bits}-bit {arguments.type} weights, which are not supported"
        )
    tall, wide = _tile(arguments, shape)
    grid = (-(-outputs // tall), -(-inputs // wide))
    grids = [grid, *([(), (1,)] if grid == (1, 1) else [grid[:1]] if grid[1] == 1 else [])]

    stored, unpack = _take_codes(module, shape, bits, is_float, asked_by)
    scales = module.take("weight_scale", [*FLOATS.values(), E4M3, E8M0, _UINT8], grids, asked_by)
    divisor = index = zeros = None
    if "weight_global_scale" in module:
        divisor = module.take("weight_global_scale", FLOATS.values(), [(1,), ()], asked_by)
    if "weight_g_idx" in module:
        index = module.take("weight_g_idx", [_INT32, np.dtype(np.int64)], [(inputs,)], asked_by)
    if not arguments.symmetric or "weight_zero_point" in module:
        if "weight_zero_point" not in module:
            raise module.contradiction(asked_by, "weight_zero_point is not there")
        packed_grids = [(rows, grid[1]) for rows in _word_counts(grid[0], bits)]
        zeros = module.take(
            "weight_zero_point", [E4M3] if is_float else [_INT8, _INT32], [*grids, *packed_grids], asked_by
        )
    module.drop("weight_shape")

    def per_row(values: Array, rows: Rows) -> Grouped:
        return Grouped(values.reshape(grid)[rows // tall], wide)

    def zero_points(rows: Rows) -> Grouped | int:
        middle = 0 if is_float else 1 << (bits - 1)
        if zeros is None or (zeros.is_blank and (is_float or arguments.symmetric)):
            return middle
        if zeros.dtype == _INT32 and zeros.shape not in grids:
            words = unpack_stream if zeros.shape[0] == _word_counts(grid[0], bits)[0] else unpack_words
            values = words(zeros.map().T, bits, grid[0]).T
        else:
            values = (zeros.map().astype(np.int32) + middle).astype(np.uint8)
        if not (is_float or arguments.symmetric):
            return per_row(values, rows)
        if (values != middle).any():
            raise module.contradiction(asked_by, "weight_zero_point is not zero")
        return middle

    def read(rows: Rows) -> QuantWeight:
        codes, permutation = unpack(stored.map()[rows], bits, inputs), _order(module, index, wide, asked_by)
        scale = per_row(scales.map().view(E8M0) if scales.dtype == _UINT8 else scales.map(), rows)
        if any(has_nan(each) for each in (scale.values, codes.view(E4M3) if stored.dtype == E4M3 else None)):
            raise InvalidArgumentError(f"{module.origin}: {module.name} holds a NaN; the checkpoint is damaged")
        if stored.dtype == _INT8 and int(codes.max()) >> bits and not stored.is_blank:
            raise module.contradiction(asked_by, f"weight has values beyond {bits} bits")
        weight = QuantWeight(
            codes if permutation is None else codes.take(permutation, axis=1),
            bits,
            (scale,),
            zero=zero_points(rows),
            table=_TABLES[bits] if is_float else None,
            permutation=permutation,
        )
        factor = (0.5 if weight.table is DOUBLED_FP4 else 1) / (divisor.map().astype(np.float32) if divisor else 1)
        return weight.scale_rows(factor) if divisor or weight.table is DOUBLED_FP4 else weight

    family = (
        "NVFP" if divisor and bits == 4 else "MXFP" if scales.dtype in (_UINT8, E8M0) else "FP" if is_float else "int"
    )
    per = "per tensor" if grid == (1, 1) else f"block {tall}x{wide}" if tall > 1 else group_label(wide, shape[1])
    kind = f"{family}{bits} {per}{'' if arguments.symmetric else ' asymmetric'}"
    arrays = [array for array in (stored, scales, zeros, index) if array]
    return Tensor(f"{module.name}.weight", shape, kind, read, bits_per_weight(arrays, shape))


def _tile(arguments: QuantizationArgs, shape: Shape) -> Shape:
    """The rows and columns that share a scale."""
    if arguments.strategy == QuantizationStrategy.TENSOR:
        return shape
    if arguments.block_structure:
        return tuple(map(min, arguments.block_structure, shape))
    return 1, min(arguments.group_size, shape[1]) if (arguments.group_size or 0) > 0 else shape[1]


def _word_counts(fields: int, bits: int) -> tuple[int, int]:
    """Gives the numbers of words that may hold a row.

    As one stream, and as older releases wrote them, with no field across two words.
    """
    return math.ceil(fields * bits / 32), math.ceil(fields / (32 // bits))


def _take_codes(module: Module, shape: Shape, bits: int, is_float: bool, asked_by: str) -> tuple[StoredArray, _Unpack]:
    outputs, inputs = shape
    if (plain := module.peek("weight")) is not None:
        if plain.dtype in FLOATS.values():
            raise InvalidArgumentError(
                f"{module.origin}: {module.name} was saved before its rounding; save it with save_compressed=True"
            )
        stored = module.take("weight", [_INT8] if not is_float else [E4M3] if bits == 8 else [], [shape], asked_by)
        offset = np.uint8(0 if is_float else 1 << (bits - 1))
        return stored, lambda values, *_: values.view(np.uint8) + offset
    if is_float:
        return module.take("weight_packed", [_UINT8], [(outputs, -(-inputs * bits // 8))], asked_by), unpack_stream
    counts = _word_counts(inputs, bits)
    stored = module.take("weight_packed", [_INT32], [(outputs, count) for count in counts], asked_by)
    return stored, unpack_stream if stored.shape[1] == counts[0] else unpack_words


def _order(module: Module, index: StoredArray | None, group: int, asked_by: str) -> Array | None:
    """The inputs sorted by group. An index of all -1 was never filled in."""
    if index is None or index.is_blank or ((owners := index.map()) == -1).all():
        return None
    return module.order_by_group("weight_g_idx", owners, group, asked_by)
