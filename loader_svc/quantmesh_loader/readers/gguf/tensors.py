"""A GGUF file's tensors, checked against the file's size."""

import math
from collections.abc import Sequence

import numpy as np
from gguf.constants import GGMLQuantizationType

from quantmesh_kernels.weight import QuantWeight
from quantmesh_loader.checkpoint import Rows, StoredArray, Tensor, bits_per_weight
from quantmesh_loader.readers.gguf.blocks import BLOCK_TYPES
from quantmesh_loader.sources.gguf_header import Header, TensorEntry

_TYPE_NAMES = {kind.value: kind.name for kind in GGMLQuantizationType}


def list_tensors(headers: Sequence[Header], headers_only: bool) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for header in headers:
        size = header.path.stat().st_size
        end = 0
        for entry in sorted(header.tensors, key=lambda entry: entry.offset):
            stored = _locate(header, entry)
            if entry.name in tensors or entry.offset < end:
                raise header.metadata.error(f"the tensor {entry.name} repeats or overlaps another; the file is corrupt")
            end = entry.offset + stored.nbytes
            _refuse_truncation(header, entry.name, end, size)
            tensors[entry.name] = _tensor(entry, stored.blank() if headers_only else stored)
    return tensors


def _refuse_truncation(header: Header, tensor: str, end: int, file_size: int) -> None:
    if end > file_size:
        raise header.metadata.error(
            f"the file is truncated: {tensor} ends at byte {end:,}, and there are {file_size:,}; download it again"
        )


def _locate(header: Header, entry: TensorEntry) -> StoredArray:
    """Gives a tensor's bytes in the file, as `[row, block, byte]`."""
    # Plain integers are no weights. They serve only a table that gives each token's experts.
    is_misplaced = _TYPE_NAMES.get(entry.type_id) == "I32" and "tid2eid" not in entry.name
    if entry.type_id not in BLOCK_TYPES or is_misplaced:
        kind = _TYPE_NAMES.get(entry.type_id, f"id {entry.type_id}")
        known = ", ".join(block_type.name for block_type in BLOCK_TYPES.values() if block_type.name != "I32")
        raise header.metadata.error(
            f"the tensor {entry.name} has type {kind}, which is not supported; these are: {known}"
        )
    kind, block_size, block_bytes, _ = BLOCK_TYPES[entry.type_id]
    *outer, columns = entry.shape if len(entry.shape) > 1 else (*entry.shape, 1)
    if columns % block_size or not all(entry.shape):
        raise header.metadata.error(f"the tensor {entry.name} cannot be {kind} with shape {list(entry.shape)}")
    shape = (math.prod(outer), columns // block_size, block_bytes)
    return StoredArray(np.dtype(np.uint8), shape, header.path, entry.offset)


def _tensor(entry: TensorEntry, stored: StoredArray) -> Tensor:
    block_type = BLOCK_TYPES[entry.type_id]

    def read(rows: Rows) -> QuantWeight:
        return block_type.read(stored.map()[rows])

    return Tensor(entry.name, entry.shape, block_type.name, read, bits_per_weight([stored], entry.shape))
