"""The arrays in a folder's weight files: safetensors, or PyTorch's own format."""

import json
import pickle
import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import safetensors

from quantmesh_kernels.weight import BFLOAT16, E4M3, E8M0
from quantmesh_loader.checkpoint import StoredArray
from quantmesh_loader.sources.lfs import refuse_lfs_pointer
from quantmesh_protos.errors import InvalidArgumentError

FLOATS = {"F32": np.dtype(np.float32), "F16": np.dtype(np.float16), "BF16": BFLOAT16}
_DTYPES = FLOATS | {
    "F8_E4M3": E4M3,
    "F8_E8M0": E8M0,
    "BOOL": np.dtype(bool),
    **{f"{kind.upper()}{8 * size}": np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)},
}


def list_arrays(files: Sequence[Path]) -> dict[str, StoredArray]:
    arrays: dict[str, StoredArray] = {}
    for path in files:
        refuse_lfs_pointer(path)
        for name, array in (_read_header(path) if path.suffix == ".safetensors" else _read_pickle(path)).items():
            if name in arrays:
                raise InvalidArgumentError(f"the tensor {name} is in both {arrays[name].path} and {path}")
            arrays[name] = array
    return arrays


def _read_header(path: Path) -> dict[str, StoredArray]:
    with path.open("rb") as file:
        try:
            # The library checks every offset, but does not reveal them, so the header is parsed again below.
            safetensors.safe_open(path, "numpy")
        except safetensors.SafetensorError as error:
            raise InvalidArgumentError(f"{path} is truncated or corrupt ({error}); download it again") from None
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size))
    header.pop("__metadata__", None)
    arrays = {}
    for name, entry in header.items():
        if entry["dtype"] not in _DTYPES:
            raise _unknown_type(path, name, entry["dtype"])
        offset = 8 + size + entry["data_offsets"][0]
        arrays[name] = StoredArray(_DTYPES[entry["dtype"]], tuple(entry["shape"]), path, offset)
    return arrays


def _read_pickle(path: Path) -> dict[str, StoredArray]:
    import torch

    try:
        tensors = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        raise InvalidArgumentError(
            f"{path} is corrupt, or holds objects other than tensors, which could run code; use safetensors"
        ) from None
    except Exception as error:  # A damaged pickle can raise anything.
        raise InvalidArgumentError(f"{path} is truncated or corrupt ({error!s:.200}); download it again") from None
    if not isinstance(tensors, dict) or not all(isinstance(value, torch.Tensor) for value in tensors.values()):
        raise InvalidArgumentError(f"{path} does not hold a model's tensors by name")
    known = {f"torch.{dtype.name}": dtype for dtype in _DTYPES.values()}
    arrays = {}
    for name, tensor in tensors.items():
        dtype = known.get(str(tensor.dtype))
        if dtype is None or tensor.layout != torch.strided:
            raise _unknown_type(path, name, str(tensor.dtype))
        if tensor.numel() * dtype.itemsize > tensor.untyped_storage().nbytes():
            raise InvalidArgumentError(f"{path}: the tensor {name} is larger than its data")
        # torch cannot hand bfloat16 or FP8 to NumPy, so the values pass as integers of the same size.
        values = tensor.detach().view(getattr(torch, f"int{8 * dtype.itemsize}")).numpy().view(dtype)
        arrays[str(name)] = StoredArray(dtype, values.shape, path, tensor.data_ptr(), values)
    return arrays


def _unknown_type(path: Path, name: str, kind: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"{path}: the tensor {name} has type {kind}; these are supported: {', '.join(_DTYPES)}")
