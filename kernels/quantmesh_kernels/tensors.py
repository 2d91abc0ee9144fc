"""NumPy arrays as torch tensors, in the types that only ml_dtypes gives NumPy too."""

import warnings

import numpy as np
import torch

from quantmesh_kernels.weight import Array


def to_torch(array: Array) -> torch.Tensor:
    """It shares a contiguous array's memory, which may be read-only."""
    with warnings.catch_warnings(action="ignore"):
        integers = torch.from_numpy(np.asarray(array, order="C").view(f"i{array.itemsize}"))
    return integers.view(getattr(torch, array.dtype.name))
