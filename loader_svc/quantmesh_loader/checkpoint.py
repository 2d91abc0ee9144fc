"""What every reader makes of a checkpoint's headers. No weights are read until a tensor is asked for its rows."""

import functools
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from quantmesh_kernels.panels import PANEL
from quantmesh_kernels.weight import Array, QuantWeight
from quantmesh_loader.settings import Settings
from quantmesh_loader.spec.family import Family
from quantmesh_loader.spec.tensor_spec import TensorSpec
from quantmesh_loader.spec.tensors import tensor_specs
from quantmesh_protos.v1.model_pb2 import ModelSpec

Rows = NDArray[np.intp]
_BAND_WEIGHTS = 1 << 20


@dataclass(frozen=True)
class StoredArray:
    """An array in a file, or one that a library has opened. With neither, it is a header alone, and reads as ones."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    path: Path | None = None
    offset: int = 0
    opened: Array | None = field(default=None, compare=False)

    @property
    def is_blank(self) -> bool:
        return self.path is None and self.opened is None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def blank(self) -> Self:
        """Returns the header alone, without any values."""
        return replace(self, path=None, opened=None)

    def reshape(self, *shape: int) -> Self:
        return replace(self, shape=shape, opened=None if self.opened is None else self.opened.reshape(shape))

    def map(self) -> Array:
        """Maps the array anew, so that its pages leave the process's memory once it is dropped."""
        if self.opened is not None:
            return self.opened
        if self.path is None or not self.nbytes:
            return np.broadcast_to(np.ones((), self.dtype), self.shape)
        return np.asarray(np.memmap(self.path, self.dtype, "r", self.offset, self.shape or (1,))).reshape(self.shape)


@dataclass(frozen=True)
class Tensor:
    """A matrix that can be read by rows. A vector is read as a matrix of one column."""

    # This is the name that the checkpoint gives it.
    name: str
    shape: tuple[int, ...]
    # This is the format as its users know it, such as "Q4_K" or "BF16".
    format: str
    read: Callable[[Rows], QuantWeight]
    # Each weight takes this many bits in the file.
    file_bits: float
    # A user's patterns may match any of these names.
    modules: tuple[str, ...] = ()
    # Its scheme may ask for the input to be quantized in this way.
    activations: str = ""

    @classmethod
    def of_floats(cls, values: NDArray[np.float32]) -> Self:
        return cls("", values.shape, "F32", lambda rows: QuantWeight(values.reshape(len(values), -1)[rows]), 32)

    def take_rows(self, rows: Rows) -> Self:
        return replace(self, shape=(len(rows), *self.shape[1:]), read=lambda wanted: self.read(rows[wanted]))

    def slice_rows(self, start: int, stop: int) -> Self:
        return replace(self, shape=(stop - start, *self.shape[1:]), read=lambda wanted: self.read(wanted + start))

    def map(self, change: Callable[[QuantWeight], QuantWeight]) -> Self:
        """Returns a tensor that applies `change` to whichever rows are read."""
        return replace(self, read=lambda rows: change(self.read(rows)))

    def dequantized(self) -> Self:
        """Returns a tensor whose rows are read as float32."""
        return self.map(lambda weight: QuantWeight(weight.dequantize()))

    def plus(self, addend: float) -> Self:
        return self.map(lambda weight: QuantWeight(weight.dequantize() + addend))

    def band_ranges(self) -> list[range]:
        """Cuts a matrix's rows into whole panels that are few enough for a read's temporaries to stay in cache."""
        rows, columns = self.shape
        band_rows = max(1, _BAND_WEIGHTS // columns // PANEL) * PANEL
        return [range(start, min(start + band_rows, rows)) for start in range(0, rows, band_rows)]

    def bands(self) -> list[Rows]:
        return [np.arange(band.start, band.stop) for band in self.band_ranges()]

    def sample(self) -> QuantWeight:
        """Reads the first row, which shows the layout of all rows."""
        return self.read(np.arange(1))

    def read_floats(self) -> NDArray[np.float32]:
        return self.read(np.arange(self.shape[0])).dequantize().reshape(self.shape)

    def read_vector(self) -> NDArray[np.float32]:
        return self.read(np.arange(self.shape[0])).dequantize()[:, 0]


class StoredTower(Protocol):
    """The tensors of a vision tower, which are handed out once each."""

    @property
    def origin(self) -> str: ...

    @property
    def unused(self) -> Collection[str]:
        """The names of those that have not been taken."""

    def take_matrix(self, module: str, shape: tuple[int, ...]) -> Tensor:
        """Takes a module's weight, in whatever format it has."""

    def take_floats(self, name: str) -> NDArray[np.float32]:
        """Takes a tensor, and reads all of it."""


@dataclass(frozen=True)
class Checkpoint:
    """A model of any file format, with tensors that are read on demand."""

    family: Family
    # The keys are those of config.json, even for a GGUF file.
    config: Settings
    spec: ModelSpec
    # This is the type that `dtype="auto"` stands for.
    dtype: str
    # The keys are the tensor names of model.proto.
    tensors: Mapping[str, Tensor]
    # These are the quantization settings that took effect, with the origin of each.
    quantization: Settings
    notices: tuple[str, ...] = ()
    # If statistics were gathered for the rounding, this is their digest.
    calibration: str = ""
    # This says whether the files hold a prediction head that its family knows, even if it was not read.
    stores_prediction_head: bool = False
    # These matrices' columns are rotated in blocks of these sizes, if quantization at load rounds them.
    rotations: Mapping[str, int] = field(default_factory=dict)
    is_quantized_at_load: bool = False
    # A folder may also hold a vision tower, which is bound only for an entry that wants it.
    tower: StoredTower | None = None

    @functools.cached_property
    def tensor_specs(self) -> list[TensorSpec]:
        """The specs of the model's weights. Any of them may also have a bias."""
        return list(tensor_specs(self.spec))

    @functools.cached_property
    def matrices(self) -> set[str]:
        """The names of the tensors that are packed for the kernels."""
        return {spec.name for spec in self.tensor_specs if spec.is_matrix}

    @property
    def example_module(self) -> str:
        """A name to show a user who has mistyped one."""
        first = next(spec for spec in self.tensor_specs if spec.kind == "linear")
        return self.tensors[first.name].modules[0]


def bits_per_weight(arrays: Iterable[StoredArray], shape: tuple[int, ...]) -> float:
    return 8 * sum(array.nbytes for array in arrays) / math.prod(shape)


def group_label(size: int, columns: int) -> str:
    return "per row" if size >= columns else f"g{size}"


def infer_dtype(tensors: Mapping[str, Tensor]) -> str:
    formats = {tensor.format for tensor in tensors.values()}
    if "BF16" in formats:
        return "bfloat16"
    return "float32" if formats == {"F32"} else "float16"
