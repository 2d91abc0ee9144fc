"""Calibration's statistics for each matrix, and their format on disk. Each part of the model has two files:

    PART.safetensors    the small arrays; it is written last, so it marks the part as complete
    PART.feedback       the triangular factors as float16, end to end

An error `e` in row r of a matrix is taken to add `row_importance[r] * e H e' / 2` to the KL divergence. `H` is a
weighted mean of the inputs' outer products. It is stored as the factors of `H = U D U'`, with the columns in `order`.
"""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

from quantmesh_kernels.ops import Floats
from quantmesh_kernels.weight import Array


@dataclass(frozen=True, eq=False)
class InputStatistics:
    """The factors of `H` for one input, which several matrices may share."""

    # The columns are rounded in this order. Those of any group of 16, 32, 64 or 128 come together.
    order: Array
    # This is the diagonal of D.
    importance: Floats
    # This is the part of U' below its diagonal, row after row. Without it, U is the identity.
    feedback: Array | None = None
    # Unless this is zero, `H` is that of the input after a rotation in blocks of this size.
    rotation: int = 0

    @classmethod
    def of_columns(cls, importance: Floats, rotation: int = 0) -> "InputStatistics":
        return cls(np.arange(len(importance), dtype=np.int32), importance, rotation=rotation)


@dataclass(frozen=True, eq=False)
class MatrixStatistics:
    inputs: InputStatistics
    row_importance: Floats | None = None


# The keys are the matrices' names. A matrix that saw too few tokens is left out.
Statistics = Mapping[str, MatrixStatistics]


def part_file(folder: Path, part: str) -> Path:
    return folder / f"{part}.safetensors"


def write_part(folder: Path, part: str, statistics: Statistics) -> None:
    arrays: dict[str, Array] = {}
    index = {}
    # A shared input is stored once. This gives the matrix under whose name it is stored, and its feedback's offset.
    locations: dict[InputStatistics, tuple[str, int | None]] = {}
    with (folder / f"{part}.feedback").open("wb") as file:
        for name, matrix in statistics.items():
            inputs = matrix.inputs
            if inputs not in locations:
                offset = None if inputs.feedback is None else file.tell() // inputs.feedback.itemsize
                locations[inputs] = (name, offset)
                arrays[f"{name}.order"] = inputs.order
                arrays[f"{name}.importance"] = inputs.importance
                if inputs.feedback is not None:
                    file.write(inputs.feedback.data)
            assert matrix.row_importance is not None
            arrays[f"{name}.rows"] = matrix.row_importance
            index[name] = (*locations[inputs], inputs.rotation)
        file.flush()
        os.fsync(file.fileno())
    partial = folder / f"{part}.partial"
    save_file(arrays, partial, {"matrices": json.dumps(index)})
    with partial.open("rb") as written:
        os.fsync(written.fileno())
    partial.replace(part_file(folder, part))


def read_statistics(folder: Path) -> Statistics:
    statistics = {}
    for path in sorted(folder.glob("*.safetensors")):
        triangles = path.with_suffix(".feedback")
        mapped = np.memmap(triangles, np.float16, "r") if triangles.stat().st_size else np.empty(0, np.float16)
        with safe_open(path, "numpy") as file:
            for name, (owner, start, rotation) in json.loads(file.metadata()["matrices"]).items():
                order = file.get_tensor(f"{owner}.order")
                importance = file.get_tensor(f"{owner}.importance")
                triangle_size = len(order) * (len(order) - 1) // 2
                feedback = None if start is None else mapped[start : start + triangle_size]
                inputs = InputStatistics(order, importance, feedback, rotation)
                statistics[name] = MatrixStatistics(inputs, file.get_tensor(f"{name}.rows"))
    return statistics


def digest_statistics(folder: Path) -> str:
    """Identifies the result of a run. It is part of an entry's version, so a deployment's nodes cannot differ.

    The large feedback files are left out, since whatever changes them also changes the importances.
    """
    digest = hashlib.sha256()
    for path in sorted(folder.glob("*.safetensors")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]
