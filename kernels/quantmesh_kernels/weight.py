"""The one representation that every checkpoint format is read into."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from quantmesh_kernels.rotation import BLOCK_SIZES, rotate

Array = NDArray[Any]

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
E4M3 = np.dtype(ml_dtypes.float8_e4m3fn)
E8M0 = np.dtype(ml_dtypes.float8_e8m0fnu)
DENSE_TYPES = (np.dtype(np.float32), np.dtype(np.float16), BFLOAT16)


@functools.cache
def minifloat_table(exponent_bits: int, mantissa_bits: int) -> NDArray[np.float32]:
    """The value of each code of a small float type, such as E4M3. It has subnormals, and no infinity or NaN."""
    exponent, mantissa = np.divmod(np.arange(1 << (exponent_bits + mantissa_bits)), 1 << mantissa_bits)
    bias = (1 << (exponent_bits - 1)) - 1
    magnitudes = np.ldexp((exponent > 0) + mantissa / (1 << mantissa_bits), np.maximum(exponent, 1) - bias)
    return np.concatenate([magnitudes, -magnitudes]).astype(np.float32)


@dataclass(frozen=True, eq=False)
class Grouped:
    """One value for each run of `size` columns: column c has `values[row, (c + offset) // size]`.

    The values keep the type that the checkpoint gave them. `offset` is non-zero once a slice has cut a group.
    """

    values: Array
    size: int
    offset: int = 0

    def groups(self, columns: int) -> int:
        return -(-(columns + self.offset) // self.size)

    def expand(self, columns: int) -> NDArray[np.float32]:
        return self.values.astype(np.float32)[:, (np.arange(columns) + self.offset) // self.size]

    def slice_columns(self, start: int, stop: int) -> Self:
        first, offset = divmod(start + self.offset, self.size)
        return replace(self, values=self.values[:, first : self.groups(stop)], offset=offset)


@dataclass(frozen=True, eq=False)
class QuantWeight:
    """A matrix `[out, in]`, exactly as its checkpoint stores it:

        weight = scale * (table[code] - zero) - minimum

    `scale` and `minimum` are products of up to two levels, the finer first. A dense matrix has `bits` 0, its values
    in `codes`, and nothing else.
    """

    codes: Array  # uint8 below 2**bits, or one of DENSE_TYPES
    bits: int = 0
    scale: tuple[Grouped, ...] = ()
    zero: Grouped | int = 0
    minimum: tuple[Grouped, ...] = ()
    table: NDArray[np.float32] | None = None  # [2**bits]; None maps each code to itself
    permutation: NDArray[np.int32] | None = None  # Column c of `codes` multiplies input permutation[c].
    # If this is not zero, the formula gives the matrix with its columns rotated in blocks of this size.
    rotation: int = 0

    def __post_init__(self) -> None:
        if self.codes.ndim != 2 or not self.codes.size:
            raise ValueError(f"a weight is a matrix, not of shape {self.codes.shape}")
        rows, columns = self.shape
        if self.is_dense:
            if self.codes.dtype not in DENSE_TYPES or self.levels or self.zero or self.table is not None:
                raise ValueError("a dense weight holds float32, float16 or bfloat16 values and nothing else")
        elif not 1 <= self.bits <= 8 or self.codes.dtype != np.uint8:
            raise ValueError(f"codes are uint8 of 1 to 8 bits, not {self.codes.dtype} of {self.bits}")
        elif not 1 <= len(self.scale) <= 2 or len(self.minimum) > 2:
            raise ValueError("a quantized weight has one or two levels of scale, and at most two of minimum")
        for level in self.levels:
            if level.values.shape != (rows, level.groups(columns)):
                raise ValueError(f"groups of {level.size} in shape {level.values.shape} do not fit {self.shape}")
        if self.table is not None and self.table.shape != (1 << self.bits,):
            raise ValueError(f"a table of shape {self.table.shape} does not fit {self.bits} bits")
        if self.permutation is not None and not np.array_equal(np.sort(self.permutation), np.arange(columns)):
            raise ValueError(f"not a permutation of {columns} columns")
        if self.rotation and (self.rotation not in BLOCK_SIZES or columns % self.rotation):
            raise ValueError(f"{columns} columns cannot be rotated in blocks of {self.rotation}")
        if self.rotation and self.permutation is not None:
            raise ValueError("a weight cannot be both rotated and permuted")

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[0], self.codes.shape[1]

    @property
    def is_dense(self) -> bool:
        return self.bits == 0

    @property
    def levels(self) -> tuple[Grouped, ...]:
        return (*self.scale, *self.minimum, *([self.zero] if isinstance(self.zero, Grouped) else []))

    def take_rows(self, rows: slice | Array) -> Self:
        """A slice, selection or permutation of the outputs."""
        return self._map(self.codes[rows], lambda level: replace(level, values=level.values[rows]))

    def slice_columns(self, start: int, stop: int) -> Self:
        """A range of the inputs, which may cut a group."""
        if self.permutation is not None:
            raise ValueError("a range of permuted columns is no range of inputs; fold the permutation away first")
        if self.rotation and (start % self.rotation or stop % self.rotation):
            raise ValueError(f"columns {start} to {stop} cut a rotated block of {self.rotation}")
        return self._map(self.codes[:, start:stop], lambda level: level.slice_columns(start, stop))

    def scale_rows(self, factors: Array | float) -> Self:
        """Each row of a weight without minimums, times a factor. The factors join the coarse level."""
        if self.is_dense or self.minimum:
            raise ValueError("only a quantized weight without minimums can be scaled")
        rows, columns = self.shape
        coarse = self.scale[1] if len(self.scale) == 2 else Grouped(np.ones((rows, 1), np.float32), columns)
        values = coarse.values.astype(np.float32) * np.asarray(factors, np.float32).reshape(-1, 1)
        return replace(self, scale=(self.scale[0], replace(coarse, values=values)))

    def dequantize(self) -> NDArray[np.float32]:
        """The float32 matrix, with its columns unrotated and in the order of the inputs."""
        columns = self.shape[1]

        def product(levels: tuple[Grouped, ...]) -> Array:
            return functools.reduce(np.multiply, (level.expand(columns) for level in levels))

        values = self.codes.astype(np.float32) if self.table is None else self.table[self.codes]
        if not self.is_dense:
            values -= self.zero.expand(columns) if isinstance(self.zero, Grouped) else np.float32(self.zero)
            values *= product(self.scale)
        if self.minimum:
            values -= product(self.minimum)
        if self.rotation:
            return rotate(values, self.rotation)
        return values if self.permutation is None else values[:, np.argsort(self.permutation)]

    def _map(self, codes: Array, change: Callable[[Grouped], Grouped]) -> Self:
        return replace(
            self,
            codes=codes,
            scale=tuple(map(change, self.scale)),
            zero=change(self.zero) if isinstance(self.zero, Grouped) else self.zero,
            minimum=tuple(map(change, self.minimum)),
        )
