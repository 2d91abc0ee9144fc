"""A GGUF file's tensors, checked against the file's size."""

import math

import numpy as np
from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType

from quantmesh_loader.checkpoint import StoredArray, Tensor
from quantmesh_loader.gguf_reader.blocks import READERS
from quantmesh_loader.gguf_reader.header import Header, TensorEntry

_TYPE_NAMES = {kind.value: kind.name for kind in GGMLQuantizationType}


def list_tensors(header: Header) -> dict[str, Tensor]:
    size = header.path.stat().st_size
    tensors: dict[str, Tensor] = {}
    end = 0
    for entry in sorted(header.tensors, key=lambda entry: entry.offset):
        stored = _locate(header, entry)
        if entry.name in tensors or entry.offset < end:
            raise header.metadata.error(f"the tensor {entry.name} repeats or overlaps another; the file is corrupt")
        end = entry.offset + math.prod(stored.shape)
        if end > size:
            raise header.metadata.error(
                f"the file is truncated: {entry.name} ends at byte {end:,}, and there are {size:,}; download it again"
            )
        tensors[entry.name] = _tensor(entry, stored)
    return tensors


def _locate(header: Header, entry: TensorEntry) -> StoredArray:
    kind = _TYPE_NAMES.get(entry.type_id, f"id {entry.type_id}")
    if kind not in READERS:
        raise header.metadata.error(
            f"the tensor {entry.name} has type {kind}, which is not supported; these are: {', '.join(READERS)}"
        )
    block_size, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType(entry.type_id)]
    *outer, columns = entry.shape if len(entry.shape) > 1 else (*entry.shape, 1)
    if columns % block_size or not all(entry.shape):
        raise header.metadata.error(f"the tensor {entry.name} cannot be {kind} with shape {list(entry.shape)}")
    shape = (math.prod(outer), columns // block_size, block_bytes)
    return StoredArray(header.path, entry.offset, np.dtype(np.uint8), shape)


def _tensor(entry: TensorEntry, stored: StoredArray) -> Tensor:
    kind = _TYPE_NAMES[entry.type_id]
    return Tensor(entry.name, entry.shape, kind, lambda rows: READERS[kind](stored.map()[rows]))
