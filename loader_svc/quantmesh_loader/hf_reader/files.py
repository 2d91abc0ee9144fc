"""The arrays in a folder's safetensors files."""

import json
from pathlib import Path

import numpy as np
import safetensors

from quantmesh_kernels.weight import BFLOAT16
from quantmesh_loader.checkpoint import StoredArray
from quantmesh_loader.settings import Settings
from quantmesh_protos.errors import InvalidArgumentError, NotFoundError

DTYPES = {"F32": np.dtype(np.float32), "F16": np.dtype(np.float16), "BF16": BFLOAT16}


def list_arrays(folder: Path) -> dict[str, StoredArray]:
    arrays: dict[str, StoredArray] = {}
    for path in _files(folder):
        for name, array in _read_header(path).items():
            if name in arrays:
                raise InvalidArgumentError(f"the tensor {name} is in both {arrays[name].path} and {path}")
            arrays[name] = array
    return arrays


def _files(folder: Path) -> list[Path]:
    present = sorted(folder.glob("*.safetensors"))
    if (single := folder / "model.safetensors") in present:
        return [single]
    index = Settings.from_json(folder / "model.safetensors.index.json")
    listed = sorted({folder / str(name) for name in index.get("weight_map", dict, {}).values()})
    for path in listed:
        if path not in present:
            raise NotFoundError(f"{path} is missing, though {index.origin} lists it; download it again")
    if not present:
        raise NotFoundError(f"{folder} has no .safetensors file")
    return listed or present


def _read_header(path: Path) -> dict[str, StoredArray]:
    with path.open("rb") as file:
        try:
            safetensors.safe_open(path, "numpy")  # checks every offset, but does not tell them
        except safetensors.SafetensorError as error:
            if file.read(23) == b"version https://git-lfs":
                raise InvalidArgumentError(f"{path} is a Git LFS pointer, not the file; run `git lfs pull`") from None
            raise InvalidArgumentError(f"{path} is truncated or corrupt ({error}); download it again") from None
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size))
    header.pop("__metadata__", None)
    arrays = {}
    for name, entry in header.items():
        if entry["dtype"] not in DTYPES:
            raise InvalidArgumentError(
                f"{path}: the tensor {name} has type {entry['dtype']}; these are supported: {', '.join(DTYPES)}"
            )
        offset = 8 + size + entry["data_offsets"][0]
        arrays[name] = StoredArray(path, offset, DTYPES[entry["dtype"]], tuple(entry["shape"]))
    return arrays
