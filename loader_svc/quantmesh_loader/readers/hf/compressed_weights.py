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
from dataclasses import dataclass

import numpy as np
from compressed_tensors import CompressionFormat
from compressed_tensors.quantization import QuantizationArgs, QuantizationStrategy, QuantizationType

from quantmesh_kernels.weight import E4M3, E8M0, Array, Grouped, QuantWeight, minifloat_table
from quantmesh_loader.checkpoint import Rows, StoredArray, Tensor, bits_per_weight, group_label
from quantmesh_loader.readers.bit_fields import DOUBLED_FP4, unpack_stream, unpack_words
from quantmesh_loader.readers.hf.files import FLOATS
from quantmesh_loader.readers.hf.modules import Module
from quantmesh_loader.spec.tensor_spec import Shape
from quantmesh_protos.errors import InvalidArgumentError

# "dense" is for groups without weights; a module that is stored unrounded beside its scales is refused below.
READABLE = [kind.value for kind in CompressionFormat if kind.value.endswith(("-quantized", "precision", "dense"))]

_INT8 = np.dtype(np.int8)
_UINT8 = np.dtype(np.uint8)
_INT32 = np.dtype(np.int32)
_FLOAT_TABLES = {8: minifloat_table(4, 3), 6: minifloat_table(2, 3), 4: DOUBLED_FP4}
_Unpack = Callable[[Array, int, int], Array]


@dataclass(frozen=True)
class _ScaleGrid:
    """The tiles of a matrix that share a scale. `shape` counts the tiles along each axis."""

    tile_rows: int
    tile_columns: int
    shape: tuple[int, int]

    @classmethod
    def of(cls, arguments: QuantizationArgs, matrix: Shape) -> "_ScaleGrid":
        outputs, inputs = matrix
        if arguments.strategy == QuantizationStrategy.TENSOR:
            rows, columns = matrix
        elif arguments.block_structure:
            rows, columns = map(min, arguments.block_structure, matrix)
        else:
            rows = 1
            columns = min(arguments.group_size, inputs) if (arguments.group_size or 0) > 0 else inputs
        return cls(rows, columns, (math.ceil(outputs / rows), math.ceil(inputs / columns)))

    @property
    def stored_shapes(self) -> list[Shape]:
        """The shapes in which the scales may be stored, since writers drop axes of length 1."""
        if self.shape == (1, 1):
            return [self.shape, (), (1,)]
        return [self.shape, self.shape[:1]] if self.shape[1] == 1 else [self.shape]

    def for_rows(self, values: Array, rows: Rows) -> Grouped:
        return Grouped(values.reshape(self.shape)[rows // self.tile_rows], self.tile_columns)

    def label(self, inputs: int) -> str:
        if self.shape == (1, 1):
            return "per tensor"
        if self.tile_rows > 1:
            return f"block {self.tile_rows}x{self.tile_columns}"
        return group_label(self.tile_columns, inputs)


def read_weight(module: Module, shape: Shape, arguments: QuantizationArgs, asked_by: str) -> Tensor:
    """Takes a module's arrays. `asked_by` names the settings to blame if those do not fit the arguments."""
    inputs = shape[1]
    bits = arguments.num_bits
    is_float = arguments.type == QuantizationType.FLOAT
    is_integer = arguments.type == QuantizationType.INT
    if not ((is_float and bits in _FLOAT_TABLES) or (is_integer and 1 <= bits <= 8)):
        raise InvalidArgumentError(
            f"{module.origin}: {module.name} has {bits}-bit {arguments.type} weights, which are not supported"
        )
    grid = _ScaleGrid.of(arguments, shape)
    stored, unpack = _take_codes(module, shape, bits, is_float, asked_by)
    scales = module.take("weight_scale", [*FLOATS.values(), E4M3, E8M0, _UINT8], grid.stored_shapes, asked_by)
    global_scale = None
    if "weight_global_scale" in module:
        global_scale = module.take("weight_global_scale", FLOATS.values(), [(1,), ()], asked_by)
    group_index = None
    if "weight_g_idx" in module:
        group_index = module.take("weight_g_idx", [_INT32, np.dtype(np.int64)], [(inputs,)], asked_by)
    zeros = _take_zero_points(module, arguments, grid, asked_by)
    module.drop("weight_shape")

    def read(rows: Rows) -> QuantWeight:
        codes = unpack(stored.map()[rows], bits, inputs)
        permutation = _permutation(module, group_index, grid.tile_columns, asked_by)
        scale = grid.for_rows(scales.map().view(E8M0) if scales.dtype == _UINT8 else scales.map(), rows)
        module.refuse_nan(scale.values, codes.view(E4M3) if stored.dtype == E4M3 else codes)
        if stored.dtype == _INT8 and int(codes.max()) >> bits and not stored.is_blank:
            raise module.contradiction(asked_by, f"weight has values beyond {bits} bits")
        weight = QuantWeight(
            codes if permutation is None else codes.take(permutation, axis=1),
            bits,
            (scale,),
            zero=_read_zero_points(module, zeros, arguments, grid, rows, asked_by),
            table=_FLOAT_TABLES[bits] if is_float else None,
            permutation=permutation,
        )
        is_doubled = weight.table is DOUBLED_FP4
        if not global_scale and not is_doubled:
            return weight
        divisor = global_scale.map().astype(np.float32) if global_scale else 1
        return weight.scale_rows((0.5 if is_doubled else 1) / divisor)

    if global_scale and bits == 4:
        number_type = "NVFP"
    elif scales.dtype in (_UINT8, E8M0):
        number_type = "MXFP"
    else:
        number_type = "FP" if is_float else "int"
    label = f"{number_type}{bits} {grid.label(inputs)}{'' if arguments.symmetric else ' asymmetric'}"
    arrays = [array for array in (stored, scales, zeros, group_index) if array]
    return Tensor(f"{module.name}.weight", shape, label, read, bits_per_weight(arrays, shape))


def _take_zero_points(
    module: Module, arguments: QuantizationArgs, grid: _ScaleGrid, asked_by: str
) -> StoredArray | None:
    if "weight_zero_point" not in module:
        if not arguments.symmetric:
            raise module.contradiction(asked_by, "weight_zero_point is not there")
        return None
    dtypes = [E4M3] if arguments.type == QuantizationType.FLOAT else [_INT8, _INT32]
    packed_shapes = [(words, grid.shape[1]) for words in _word_counts(grid.shape[0], arguments.num_bits)]
    return module.take("weight_zero_point", dtypes, [*grid.stored_shapes, *packed_shapes], asked_by)


def _read_zero_points(
    module: Module, zeros: StoredArray | None, arguments: QuantizationArgs, grid: _ScaleGrid, rows: Rows, asked_by: str
) -> Grouped | int:
    """Gives the zero points of some rows. Those of a symmetric scheme are only checked, and given as one number."""
    bits = arguments.num_bits
    is_float = arguments.type == QuantizationType.FLOAT
    is_symmetric = is_float or arguments.symmetric
    middle = 0 if is_float else 1 << (bits - 1)
    if zeros is None or (zeros.is_blank and is_symmetric):
        return middle
    if zeros.dtype == _INT32 and zeros.shape not in grid.stored_shapes:
        stream_words, _ = _word_counts(grid.shape[0], bits)
        unpack = unpack_stream if zeros.shape[0] == stream_words else unpack_words
        values = unpack(zeros.map().T, bits, grid.shape[0]).T
    else:
        values = (zeros.map().astype(np.int32) + middle).astype(np.uint8)
    if not is_symmetric:
        return grid.for_rows(values, rows)
    if (values != middle).any():
        raise module.contradiction(asked_by, "weight_zero_point is not zero")
    return middle


def _word_counts(fields: int, bits: int) -> tuple[int, int]:
    """Gives the two numbers of 32-bit words that may hold a row.

    The first is for one stream of bits. The second is for older releases, in which no field crosses into the next word.
    """
    return math.ceil(fields * bits / 32), math.ceil(fields / (32 // bits))


def _take_codes(module: Module, shape: Shape, bits: int, is_float: bool, asked_by: str) -> tuple[StoredArray, _Unpack]:
    """Takes the array of codes, and gives the function that unpacks its rows."""
    outputs, inputs = shape
    plain = module.peek("weight")
    if plain is not None:
        if plain.dtype in FLOATS.values():
            raise InvalidArgumentError(
                f"{module.origin}: {module.name} was saved before its rounding; save it with save_compressed=True"
            )
        # Floats of fewer than 8 bits are always packed.
        float_types = [E4M3] if bits == 8 else []
        stored = module.take("weight", float_types if is_float else [_INT8], [shape], asked_by)
        offset = np.uint8(0 if is_float else 1 << (bits - 1))
        return stored, lambda values, *_: values.view(np.uint8) + offset
    if is_float:
        return module.take(
            "weight_packed", [_UINT8], [(outputs, math.ceil(inputs * bits / 8))], asked_by
        ), unpack_stream
    counts = _word_counts(inputs, bits)
    stored = module.take("weight_packed", [_INT32], [(outputs, count) for count in counts], asked_by)
    return stored, unpack_stream if stored.shape[1] == counts[0] else unpack_words


def _permutation(module: Module, group_index: StoredArray | None, group_size: int, asked_by: str) -> Array | None:
    """Gives the order that sorts the inputs by group. An index that is all -1 was never filled in."""
    if group_index is None or group_index.is_blank or (group_index.map() == -1).all():
        return None
    return module.order_by_group("weight_g_idx", group_index.map(), group_size, asked_by)
