"""What calibration has found out about each matrix, and the folder that keeps it.

    PART.safetensors    the small arrays of one part of the model; it is written last
    PART.feedback       its triangles of float16, end to end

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
    order: Array  # in which the columns are rounded; those of any group of 16, 32, 64 or 128 come together
    importance: Floats  # D
    feedback: Array | None = None  # the part of U' below its diagonal, row after row

    @classmethod
    def of_columns(cls, importance: Floats) -> "InputStatistics":
        return cls(np.arange(len(importance), dtype=np.int32), importance)


@dataclass(frozen=True, eq=False)
class MatrixStatistics:
    inputs: InputStatistics  # which several matrices may share
    row_importance: Floats | None = None


Statistics = Mapping[str, MatrixStatistics]  # by the matrices' names; one that saw too few tokens is missing


def part_file(folder: Path, part: str) -> Path:
    return folder / f"{part}.safetensors"


def write_part(folder: Path, part: str, statistics: Statistics) -> None:
    arrays: dict[str, Array] = {}
    index = {}
    places: dict[InputStatistics, tuple[str, int | None]] = {}
    with (folder / f"{part}.feedback").open("wb") as file:
        for name, own in statistics.items():
            if (inputs := own.inputs) not in places:
                places[inputs] = name, None if inputs.feedback is None else file.tell() // 2
                arrays |= {f"{name}.order": inputs.order, f"{name}.importance": inputs.importance}
                if inputs.feedback is not None:
                    file.write(inputs.feedback.data)
            assert own.row_importance is not None
            arrays[f"{name}.rows"], index[name] = own.row_importance, places[inputs]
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
            for name, (owner, start) in json.loads(file.metadata()["matrices"]).items():
                order, importance = (file.get_tensor(f"{owner}.{key}") for key in ("order", "importance"))
                feedback = None if start is None else mapped[start : start + len(order) * (len(order) - 1) // 2]
                inputs = InputStatistics(order, importance, feedback)
                statistics[name] = MatrixStatistics(inputs, file.get_tensor(f"{name}.rows"))
    return statistics


def digest_statistics(folder: Path) -> str:
    """Tells apart the results of two runs. The importances depend on all that the triangles do."""
    digest = hashlib.sha256()
    for path in sorted(folder.glob("*.safetensors")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]
