"""What every reader makes of a checkpoint's headers. No weights are read until a tensor is asked for its rows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from quantmesh_kernels.weight import Array, QuantWeight
from quantmesh_protos.v1.model_pb2 import ModelSpec

Rows = NDArray[np.intp]


@dataclass(frozen=True)
class StoredArray:
    """An array in a file."""

    path: Path
    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    def map(self) -> Array:
        """A mapping of its own, so that its pages leave the process's memory once it is dropped."""
        return np.asarray(np.memmap(self.path, self.dtype, "r", self.offset, self.shape))


@dataclass(frozen=True)
class Tensor:
    """A matrix that can be read by rows. A vector is read as a matrix of one column."""

    name: str  # in the checkpoint
    shape: tuple[int, ...]
    format: str  # as its users know it, such as "Q4_K" or "BF16"
    read: Callable[[Rows], QuantWeight]

    def take_rows(self, rows: Rows) -> Self:
        return replace(self, shape=(len(rows), *self.shape[1:]), read=lambda some: self.read(rows[some]))

    def read_vector(self) -> NDArray[np.float32]:
        return self.read(np.arange(self.shape[0])).dequantize()[:, 0]


@dataclass(frozen=True)
class Checkpoint:
    spec: ModelSpec
    dtype: str  # what `dtype="auto"` means
    tensors: Mapping[str, Tensor]  # under the names of model.proto


def infer_dtype(tensors: Mapping[str, Tensor]) -> str:
    formats = {tensor.format for tensor in tensors.values()}
    return "bfloat16" if "BF16" in formats else "float32" if formats == {"F32"} else "float16"
