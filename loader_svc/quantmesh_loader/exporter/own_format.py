"""A checkpoint's tensors as they are, under the names of model.proto. `readers/own_format.py` reads them."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from quantmesh_kernels.tensors import to_torch
from quantmesh_kernels.weight import Array, Grouped, QuantWeight
from quantmesh_loader.checkpoint import Checkpoint
from quantmesh_loader.exporter.bands import map_bands
from quantmesh_loader.progress import Report
from quantmesh_loader.readers import own_format


class OwnWriter:
    def __init__(self, checkpoint: Checkpoint, report: Report) -> None:
        self._checkpoint, self._report = checkpoint, report
        self._layouts: dict[str, dict[str, Any]] = {}

    def modules(self) -> Iterator[dict[str, torch.Tensor]]:
        tensors = self._checkpoint.tensors
        sizes = {name: round(np.prod(tensor.shape) * tensor.file_bits / 8) for name, tensor in tensors.items()}
        done, total = 0, sum(sizes.values())
        for name, tensor in tensors.items():
            if name not in self._checkpoint.matrices:
                arrays = {name if name.endswith(".bias") else f"{name}.weight": tensor.read_floats()}
            else:
                sample, bands = tensor.sample(), map_bands(tensor, _by_row)
                own = {key: np.concatenate([band[key] for band in bands]) for key in bands[0]}
                own |= {
                    key: each.copy() for key in ("table", "permutation") if (each := getattr(sample, key)) is not None
                }
                arrays = {f"{name}.{key}": array for key, array in own.items()}
                if not sample.is_dense:
                    zero = {} if isinstance(sample.zero, Grouped) else {"zero": int(sample.zero)}
                    groups = {key: level.size for key, level in _levels(sample).items()}
                    self._layouts[name] = {"format": tensor.format, "bits": sample.bits, **zero, "groups": groups}
            yield {key: to_torch(np.ascontiguousarray(array)) for key, array in arrays.items()}
            self._report("convert", done := done + sizes[name], total)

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


def _levels(weight: QuantWeight) -> dict[str, Grouped]:
    levels = {
        f"{kind}{index}": level for kind in ("scale", "minimum") for index, level in enumerate(getattr(weight, kind))
    }
    assert not any(level.offset for level in weight.levels)  # only a rank's slice has one
    return levels | ({"zero": weight.zero} if isinstance(weight.zero, Grouped) else {})


def _by_row(weight: QuantWeight) -> dict[str, Array]:
    if weight.is_dense:
        return {"weight": weight.codes}
    planes = weight.codes[:, None] >> np.arange(weight.bits, dtype=np.uint8)[:, None] & 1
    codes = np.packbits(planes, axis=2, bitorder="little")
    return {"codes": codes, **{name: level.values for name, level in _levels(weight).items()}}
