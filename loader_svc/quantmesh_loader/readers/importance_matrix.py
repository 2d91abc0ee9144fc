"""llama.cpp's importance matrices: the mean square of each input of each matrix, as GGUF or in the older layout."""

import struct
from pathlib import Path

import numpy as np

from quantmesh_kernels.ops import Floats
from quantmesh_loader.checkpoint import Checkpoint
from quantmesh_loader.quant.statistics import InputStatistics, MatrixStatistics, Statistics
from quantmesh_loader.readers.gguf.tensors import list_tensors
from quantmesh_loader.sources.gguf_header import read_header
from quantmesh_protos.errors import InvalidArgumentError

_LEAST_TOKENS = 32  # that an expert must have seen
_DAMPING = 0.01


def is_importance_matrix(path: Path) -> bool:
    """The older layout has no mark of its own, so it is known by its name."""
    with path.open("rb") as file:
        return file.read(4) == b"GGUF" or path.suffix.lower() in (".dat", ".imatrix")


def read_importance_matrix(path: Path, checkpoint: Checkpoint) -> Statistics:
    with path.open("rb") as file, np.errstate(all="ignore"):  # what is not finite is refused below
        stored = _read_gguf(path) if file.read(4) == b"GGUF" else _read_older(path)
    names, statistics, used = checkpoint.family.gguf.names if checkpoint.family.gguf else {}, {}, set()
    for spec in checkpoint.tensor_specs:
        modules = spec.modules(names) if spec.is_matrix and spec.role in names else ()
        if spec.role == "embedding":  # only its use as the head has inputs
            modules = (*modules, *names["head"]) if checkpoint.spec.tied_embedding else ()
        if name := next((f"{module}.weight" for module in modules if f"{module}.weight" in stored), None):
            columns, values = spec.shape[1], stored[name]
            if not values.size or values.size % columns or not np.isfinite(values).all() or (values < 0).any():
                raise InvalidArgumentError(f"{path}: the entry {name} is damaged, or is that of another model")
            used.add(name)
            rows = values.reshape(-1, columns) / (values.max() or 1)
            own = rows.mean(axis=0) if spec.expert is None else rows[spec.expert % len(rows)]
            if own.any():
                importance = own + np.float32(_DAMPING) * np.median(own[own > 0])
                statistics[spec.name] = MatrixStatistics(InputStatistics.of_columns(importance / importance.max()))
    if unused := sorted(stored.keys() - used):
        raise InvalidArgumentError(f"{path} is of another model: this one has no matrix {unused[0]:.80}")
    if not statistics:
        raise InvalidArgumentError(f"{path} has no entries")
    return statistics


def _read_gguf(path: Path) -> dict[str, Floats]:
    header = read_header(path)
    if header.metadata.values.get("general.type") != "imatrix":
        raise InvalidArgumentError(f"{path} is a GGUF file, and no importance matrix; llama-imatrix writes one")
    tensors, means = list_tensors([header], headers_only=False), {}
    for name in (each.removesuffix(".in_sum2") for each in tensors if each.endswith(".in_sum2")):
        sums = tensors[f"{name}.in_sum2"].read_floats()
        counts = tensors[f"{name}.counts"].read_floats().reshape(-1, 1) if f"{name}.counts" in tensors else None
        if counts is None or sums.size % len(counts):
            raise InvalidArgumentError(f"{path}: the entry {name:.80} is damaged")
        means[name] = np.where(
            counts >= _LEAST_TOKENS, sums.reshape(len(counts), -1) / np.maximum(counts, 1), 0
        ).ravel()
    return means


def _read_older(path: Path) -> dict[str, Floats]:
    """A count, then for each entry: its name's length, its name, its calls, its length, and its float32 values."""
    data, means, at = path.read_bytes(), {}, 4
    try:
        for _ in range(struct.unpack_from("<I", data)[0]):
            [length] = struct.unpack_from("<I", data, at)
            name, _, count = struct.unpack_from(f"<{length}sII", data, at + 4)
            means[name.decode()] = np.frombuffer(data, "<f4", count, at + length + 12)
            at += length + 12 + 4 * count
    except (struct.error, ValueError):
        raise InvalidArgumentError(
            f"{path} is truncated, or is no importance matrix; give a text the suffix .txt"
        ) from None
    return means
