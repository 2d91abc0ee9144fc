"""llama.cpp's importance matrices: the mean square of each input of each matrix, as GGUF or in the older layout."""

import struct
from pathlib import Path

import numpy as np

from quantmesh_kernels.ops import Floats
from quantmesh_loader.checkpoint import Checkpoint
from quantmesh_loader.quant.statistics import InputStatistics, MatrixStatistics, Statistics
from quantmesh_loader.readers.binding import known_names
from quantmesh_loader.readers.gguf.tensors import list_tensors
from quantmesh_loader.sources.gguf_header import read_header
from quantmesh_loader.spec.tensor_spec import TensorSpec
from quantmesh_protos.errors import InvalidArgumentError

# The entry of an expert that saw fewer tokens is not used.
_MIN_TOKENS = 32
# This fraction of the median importance is added to each column's, so that none is ignored altogether.
_DAMPING = 0.01


def is_importance_matrix(path: Path) -> bool:
    """Tells an importance matrix from a text. The older layout has no magic number, so it is known by its suffix."""
    with path.open("rb") as file:
        return file.read(4) == b"GGUF" or path.suffix.lower() in (".dat", ".imatrix")


def read_importance_matrix(path: Path, checkpoint: Checkpoint) -> Statistics:
    # Values that are not finite are refused below, so NumPy need not warn of them.
    with path.open("rb") as file, np.errstate(all="ignore"):
        stored = _read_gguf(path) if file.read(4) == b"GGUF" else _read_older(path)
    statistics = {}
    used = set()
    for spec in checkpoint.tensor_specs:
        name = next((name for name in _entry_names(checkpoint, spec) if name in stored), None)
        if name is None:
            continue
        used.add(name)
        _check_entry(path, name, stored[name], spec.shape[1])
        importance = _column_importance(stored[name], spec)
        if importance is not None:
            statistics[spec.name] = MatrixStatistics(InputStatistics.of_columns(importance))
    if unused := sorted(stored.keys() - used):
        raise InvalidArgumentError(f"{path} is of another model: this one has no matrix {unused[0]:.80}")
    if not statistics:
        raise InvalidArgumentError(f"{path} has no entries")
    return statistics


def _entry_names(checkpoint: Checkpoint, spec: TensorSpec) -> list[str]:
    """Lists the names under which an importance matrix may have a tensor's entry."""
    names = checkpoint.family.gguf.names if checkpoint.family.gguf else {}
    if not spec.is_matrix or spec.role not in names:
        return []
    # An embedding has inputs only where it also serves as the head.
    if spec.role == "embedding" and not checkpoint.spec.tied_embedding:
        return []
    return [f"{module}.weight" for module in known_names(checkpoint.spec, spec, names)]


def _check_entry(path: Path, name: str, values: Floats, columns: int) -> None:
    if not values.size or values.size % columns or not np.isfinite(values).all() or (values < 0).any():
        raise InvalidArgumentError(f"{path}: the entry {name} is damaged, or is that of another model")


def _column_importance(values: Floats, spec: TensorSpec) -> Floats | None:
    """Gives a matrix's importances, of which the largest is 1, or None if it saw no input."""
    # The entry of a stack of experts has a row for each.
    rows = values.reshape(-1, spec.shape[1]) / (values.max() or 1)
    mean_squares = rows.mean(axis=0) if spec.expert is None else rows[spec.expert % len(rows)]
    if not mean_squares.any():
        return None
    damped = mean_squares + np.float32(_DAMPING) * np.median(mean_squares[mean_squares > 0])
    importance: Floats = damped / damped.max()
    return importance


def _read_gguf(path: Path) -> dict[str, Floats]:
    header = read_header(path)
    if header.metadata.values.get("general.type") != "imatrix":
        raise InvalidArgumentError(f"{path} is a GGUF file, and no importance matrix; llama-imatrix writes one")
    tensors = list_tensors([header], headers_only=False)
    means = {}
    for name in (tensor.removesuffix(".in_sum2") for tensor in tensors if tensor.endswith(".in_sum2")):
        sums = tensors[f"{name}.in_sum2"].read_floats()
        counts = tensors[f"{name}.counts"].read_floats().reshape(-1, 1) if f"{name}.counts" in tensors else None
        if counts is None or sums.size % len(counts):
            raise InvalidArgumentError(f"{path}: the entry {name:.80} is damaged")
        by_expert = sums.reshape(len(counts), -1) / np.maximum(counts, 1)
        means[name] = np.where(counts >= _MIN_TOKENS, by_expert, 0).ravel()
    return means


def _read_older(path: Path) -> dict[str, Floats]:
    """Reads the older layout, in which every integer has 32 bits:

    entries | for each: length of the name | name | calls | length of the values | float32 values
    """
    data = path.read_bytes()
    means = {}
    try:
        [entries] = struct.unpack_from("<I", data)
        offset = 4
        for _ in range(entries):
            [name_length] = struct.unpack_from("<I", data, offset)
            head = struct.Struct(f"<I{name_length}sII")
            _, name, _, count = head.unpack_from(data, offset)
            means[name.decode()] = np.frombuffer(data, "<f4", count, offset + head.size)
            offset += head.size + 4 * count
    except (struct.error, ValueError):
        raise InvalidArgumentError(
            f"{path} is truncated, or is no importance matrix; give a text the suffix .txt"
        ) from None
    return means
