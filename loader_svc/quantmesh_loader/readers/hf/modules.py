"""Hands out a folder's arrays module by module, checking their types and shapes."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from quantmesh_kernels.weight import Array, QuantWeight
from quantmesh_loader.checkpoint import Rows, StoredArray, Tensor
from quantmesh_loader.quant.recipe import USER, Recipe
from quantmesh_loader.readers.binding import check_shape, pop_tensor
from quantmesh_loader.readers.bit_fields import has_nan
from quantmesh_loader.readers.hf.files import FLOATS
from quantmesh_loader.spec.family import Transposed
from quantmesh_loader.spec.tensor_spec import Shape
from quantmesh_protos.errors import InvalidArgumentError

_FORMATS = {dtype: name for name, dtype in FLOATS.items()}


@dataclass(frozen=True)
class Module:
    """One module of a checkpoint. Its "parts" are its arrays, such as "weight" or "qzeros"."""

    origin: str
    name: str
    # These are the arrays of the whole checkpoint that have not been taken yet.
    unused: dict[str, StoredArray]
    # This says whether a stack of experts is stored as `[expert, in, out]`.
    transposed: Transposed = "never"

    def __contains__(self, part: str) -> bool:
        return f"{self.name}.{part}" in self.unused

    def peek(self, part: str) -> StoredArray | None:
        return self.unused.get(f"{self.name}.{part}")

    def drop(self, *parts: str) -> None:
        for part in parts:
            self.unused.pop(f"{self.name}.{part}", None)

    def take(self, part: str, dtypes: Collection[Any], shapes: Collection[Shape], asked_by: str) -> StoredArray:
        """Takes one of the module's arrays, and checks it.

        An error shows the first of `shapes`, and blames the settings that `asked_by` names.
        """
        array = pop_tensor(self.origin, self.unused, f"{self.name}.{part}")
        if array.dtype not in dtypes:
            raise self.contradiction(asked_by, f"{part} has type {array.dtype}")
        if array.shape not in shapes:
            wanted = next(iter(shapes))
            raise self.contradiction(asked_by, f"{part} has shape {list(array.shape)}, not {list(wanted)}")
        return array

    def take_rows(self, part: str, dtypes: Collection[Any], rows: int) -> StoredArray:
        """Takes an array as a matrix of that many rows. Its first axes may be those of a stack of experts."""
        array = pop_tensor(self.origin, self.unused, f"{self.name}.{part}")
        if array.dtype not in dtypes:
            raise self.contradiction("the config", f"{part} has type {array.dtype}")
        if rows not in (math.prod(array.shape[:1]), math.prod(array.shape[:2])) or not array.nbytes:
            raise self.contradiction("the config", f"{part} has shape {list(array.shape)}, and not {rows} rows")
        return array.reshape(rows, math.prod(array.shape) // rows)

    def contradiction(self, setting: str, fact: str) -> InvalidArgumentError:
        return InvalidArgumentError(f"{setting} contradicts the stored tensors: {self.name}.{fact}")

    def refuse_nan(self, *arrays: Array) -> None:
        if any(map(has_nan, arrays)):
            raise InvalidArgumentError(f"{self.origin}: {self.name} holds a NaN; the checkpoint is damaged")

    def order_by_group(self, part: str, group_index: Array, group_size: int, asked_by: str) -> Array | None:
        """Gives the permutation that sorts the inputs by their group, or None if they are in order."""
        in_order = np.arange(len(group_index)) // group_size
        if np.array_equal(group_index, in_order):
            return None
        order = np.argsort(group_index, kind="stable").astype(np.int32)
        if not np.array_equal(group_index[order], in_order):
            raise self.contradiction(asked_by, f"{part} does not make groups of {group_size}")
        return order

    def dense(self, part: str, shape: Shape) -> Tensor:
        # Stacked experts are parameters of their parent, so their names have no last part.
        name = self.name if self.name in self.unused else f"{self.name}.{part}"
        array = pop_tensor(self.origin, self.unused, name)
        transposed = self.is_transposed(name, array.shape, shape)
        stored = (array.shape[0], array.shape[2], array.shape[1]) if transposed else array.shape
        check_shape(self.origin, name, stored, shape)
        if array.dtype not in _FORMATS:
            raise InvalidArgumentError(
                f"{self.origin}: the tensor {name} has type {array.dtype}, and no quantization config explains that"
            )

        def read(rows: Rows) -> QuantWeight:
            values = array.map().swapaxes(1, 2) if transposed else array.map()
            # The rows of a stack of experts are numbered across its first two axes.
            row_axes = stored[:-1] if len(shape) > 1 else stored
            return QuantWeight(values[np.unravel_index(rows, row_axes)].reshape(len(rows), -1))

        return Tensor(name, shape, _FORMATS[array.dtype], read, 8 * array.dtype.itemsize)

    def is_transposed(self, name: str, found: Shape, wanted: Shape) -> bool:
        if self.transposed == "never" or len(found) != 3:
            return False
        if self.transposed == "always":
            return True
        if found[1] == found[2]:
            raise InvalidArgumentError(f"{self.origin}: {name} is square, so whether it is transposed cannot be told")
        return found[1] == wanted[-1]


# Such a function reads one module's weight, which may turn out to be dense.
Reader = Callable[[Module, Shape], Tensor]


def fixed_reader(recipe: Recipe, marker: str, decode: Reader) -> Reader:
    """Makes the reader for a method that has no options. A module is quantized if it has the part `marker`."""

    def read(module: Module, shape: Shape) -> Tensor:
        ignored = recipe.ignores([module.name])
        # The result is not needed, but the call makes the layer's rules count as matched.
        recipe.for_layer([module.name])
        if marker not in module:
            return module.dense("weight", shape)
        if ignored:
            raise module.contradiction(f"ignore in {USER}", f"{marker} shows that it is quantized")
        return decode(module, shape)

    return read
