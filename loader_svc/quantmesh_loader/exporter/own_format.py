"""Writes quantmesh's own format: a checkpoint's tensors as they are, under the names of model.proto.

`readers/own_format.py` reads it.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from quantmesh_kernels.tensors import to_torch
from quantmesh_kernels.weight import Array, Grouped, QuantWeight
from quantmesh_loader.checkpoint import Checkpoint, Tensor
from quantmesh_loader.exporter.bands import map_bands
from quantmesh_loader.progress import Report
from quantmesh_loader.readers import own_format


class QuantmeshFormatWriter:
    def __init__(self, checkpoint: Checkpoint, report: Report) -> None:
        self._checkpoint = checkpoint
        self._report = report
        self._layouts: dict[str, dict[str, Any]] = {}

    def modules(self) -> Iterator[dict[str, torch.Tensor]]:
        """Yields the arrays of one tensor at a time."""
        tensors = self._checkpoint.tensors
        sizes = {name: round(np.prod(tensor.shape) * tensor.file_bits / 8) for name, tensor in tensors.items()}
        done = 0
        total = sum(sizes.values())
        for name, tensor in tensors.items():
            if name in self._checkpoint.matrices:
                arrays = self._convert_matrix(name, tensor)
            else:
                arrays = {name if name.endswith(".bias") else f"{name}.weight": tensor.read_floats()}
            yield {key: to_torch(np.ascontiguousarray(array)) for key, array in arrays.items()}
            done += sizes[name]
            self._report("convert", done, total)

    def config(self) -> dict[str, Any]:
        """Builds config.json. Call it once the modules are written."""
        checkpoint = self._checkpoint
        return {
            "model_type": own_format.NAME,
            "format_version": own_format.VERSION,
            "family": checkpoint.family.model_type,
            "dtype": checkpoint.dtype,
            "tied_embedding": checkpoint.spec.tied_embedding,
            "config": {key: value for key, value in checkpoint.config.values.items() if key != "quantization_config"},
            "matrices": self._layouts,
        }

    def _convert_matrix(self, name: str, tensor: Tensor) -> dict[str, Array]:
        """Returns a matrix's arrays, and records its layout for the config."""
        sample = tensor.sample()
        bands = map_bands(tensor, _row_arrays)
        arrays = {key: np.concatenate([band[key] for band in bands]) for key in bands[0]}
        if sample.table is not None:
            arrays["table"] = sample.table.copy()
        if sample.permutation is not None:
            arrays["permutation"] = sample.permutation.copy()
        if not sample.is_dense:
            layout: dict[str, Any] = {"format": tensor.format, "bits": sample.bits}
            if not isinstance(sample.zero, Grouped):
                layout["zero"] = int(sample.zero)
            layout["groups"] = {key: level.size for key, level in _grouped_values(sample).items()}
            self._layouts[name] = layout
        return {f"{name}.{key}": array for key, array in arrays.items()}


def _grouped_values(weight: QuantWeight) -> dict[str, Grouped]:
    """Names each level of a weight's scales and minimums, and its zero points if they differ between groups."""
    # Only a rank's slice has an offset, and the format has no place for one.
    assert not any(level.offset for level in weight.levels)
    named = {f"scale{index}": level for index, level in enumerate(weight.scale)}
    named |= {f"minimum{index}": level for index, level in enumerate(weight.minimum)}
    if isinstance(weight.zero, Grouped):
        named["zero"] = weight.zero
    return named


def _row_arrays(weight: QuantWeight) -> dict[str, Array]:
    """Returns the arrays that have one entry for each row. The codes become bit planes, `[row, bit, column / 8]`."""
    if weight.is_dense:
        return {"weight": weight.codes}
    shifts = np.arange(weight.bits, dtype=np.uint8)[:, None]
    planes = (weight.codes[:, None] >> shifts) & 1
    codes = np.packbits(planes, axis=2, bitorder="little")
    return {"codes": codes, **{name: level.values for name, level in _grouped_values(weight).items()}}
