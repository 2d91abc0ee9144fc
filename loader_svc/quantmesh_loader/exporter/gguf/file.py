"""Writes a checkpoint as one GGUF file, which appears whole or not at all."""

import contextlib
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import gguf
import numpy as np

from quantmesh_kernels.weight import Array
from quantmesh_loader import writing
from quantmesh_loader.checkpoint import Checkpoint, Tensor
from quantmesh_loader.exporter.bands import map_bands
from quantmesh_loader.exporter.gguf.blocks import to_blocks
from quantmesh_loader.exporter.gguf.metadata import first_difference, model_metadata
from quantmesh_loader.exporter.gguf.vocabulary import vocabulary_metadata
from quantmesh_loader.progress import Report
from quantmesh_loader.readers.gguf.model import read_checkpoint
from quantmesh_loader.sources.source import Source
from quantmesh_loader.spec.family import Gguf
from quantmesh_loader.spec.tensor_spec import TensorSpec
from quantmesh_protos.errors import InvalidArgumentError, QuantmeshError
from quantmesh_protos.v1.model_pb2 import TextSpec

# llama.cpp runs these architectures without a sliding window, even if the file has one.
_WINDOW_IGNORED_BY_LLAMA_CPP = ("llama", "mistral3", "phi3")


@dataclass
class _FileTensor:
    """A tensor of the file. Its rows are those of its parts, and it may stack a number of experts."""

    parts: list[Tensor] = field(default_factory=list)
    experts: int = 0


def write_gguf(checkpoint: Checkpoint, text: TextSpec, target: Path, report: Report) -> list[str]:
    """Writes the file, checks that it reads back as the same model, and returns notices for the user."""
    family = checkpoint.family
    naming = (family.exported_as or family).gguf
    if not family.exports or naming is None:
        raise InvalidArgumentError(f"a {family.model_type} model cannot be written as GGUF; export it to a folder")

    writer = gguf.GGUFWriter(None, naming.architecture)
    metadata, rope_factors = model_metadata(checkpoint, naming)
    values = {f"{naming.architecture}.{key}": value for key, value in metadata.items()}
    values |= vocabulary_metadata(text, checkpoint.spec.vocab_size)
    for key, value in values.items():
        _add_value(writer, key, value)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for name, factors in rope_factors.items():
        writer.add_tensor_info(f"{name}.weight", factors.shape, factors.dtype, factors.nbytes)
    tensors = _file_tensors(checkpoint, naming)
    sizes = [_declare(writer, name, tensor) for name, tensor in tensors.items()]

    with writing.new_file(target) as partial:
        with contextlib.closing(writer):
            writer.write_header_to_file(partial)
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
        with partial.open("ab") as file:
            for factors in rope_factors.values():
                _append(file, [factors], writer.data_alignment)
            for tensor, done in zip(tensors.values(), itertools.accumulate(sizes), strict=True):
                _append(file, [band for part in tensor.parts for band in _encode(part)], writer.data_alignment)
                report("convert", done, sum(sizes))
        read_back = read_checkpoint(Source(partial, (partial,)))
        if setting := first_difference(checkpoint.spec, read_back.spec):
            raise InvalidArgumentError(f"GGUF cannot hold this model's {setting}; export it to a folder")

    window = metadata.get("attention.sliding_window", checkpoint.spec.max_positions)
    if naming.architecture in _WINDOW_IGNORED_BY_LLAMA_CPP and window < checkpoint.spec.max_positions:
        return [f"llama.cpp leaves out this model's sliding window, so its answers differ beyond {window:,} tokens"]
    return []


def _append(file: IO[bytes], bands: Sequence[Array], alignment: int) -> None:
    """Writes a tensor between paddings. The library would use NumPy's `tofile`, which hides why a write fails."""
    file.write(bytes(-file.tell() % alignment))
    for band in bands:
        file.write(np.ascontiguousarray(band).data)
    file.write(bytes(-file.tell() % alignment))


def _add_value(writer: gguf.GGUFWriter, key: str, value: Any) -> None:
    if isinstance(value, np.ndarray):
        value = value.tolist()
    is_unsigned = type(value) is int and not key.startswith("general.sampling.")
    writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if is_unsigned else gguf.GGUFValueType.get_type(value))


def _file_tensors(checkpoint: Checkpoint, naming: Gguf) -> dict[str, _FileTensor]:
    """Gathers the checkpoint's tensors under the names that they have in the file."""
    gathered: dict[str, _FileTensor] = defaultdict(_FileTensor)
    for spec in checkpoint.tensor_specs:
        module = spec.modules(naming.names)[naming.written_as.get(spec.role, 0)]
        for name, suffix in ((spec.name, "weight"), (spec.bias_name, "bias")):
            if name not in checkpoint.tensors:
                continue
            tensor = checkpoint.tensors[name]
            if spec.kind == "router" or len(tensor.shape) == 1:
                # llama.cpp wants these in float32.
                tensor = tensor.dequantized()
            if naming.interleaved_rope:
                tensor = _interleave_rope_pairs(spec, tensor)
            file_tensor = gathered[f"{module}.{suffix}"]
            file_tensor.parts.append(tensor)
            if spec.expert is not None:
                file_tensor.experts += 1
    return gathered


def _interleave_rope_pairs(spec: TensorSpec, tensor: Tensor) -> Tensor:
    """Moves the rows that RoPE rotates together next to each other."""
    if not spec.rotary:
        return tensor
    head_size, rotated = spec.rotary
    order_in_head = np.argsort(np.r_[0:rotated:2, 1:rotated:2, rotated:head_size])
    rows_by_head = np.arange(spec.shape[0]).reshape(-1, head_size)
    return tensor.take_rows(rows_by_head[:, order_in_head].ravel())


def _declare(writer: gguf.GGUFWriter, name: str, tensor: _FileTensor) -> int:
    """Adds a tensor to the header, and returns its size in bytes."""
    first = tensor.parts[0]
    samples = [to_blocks(part, part.sample()) for part in tensor.parts]
    gguf_type, first_row = samples[0]
    if any(other_type != gguf_type for other_type, _ in samples):
        raise QuantmeshError(f"GGUF joins {first.name} with tensors of another type in {name}; give them one")
    rows = sum(part.shape[0] for part in tensor.parts)
    outer_shape = (tensor.experts, rows // tensor.experts) if tensor.experts else (rows,)
    size = math.prod(outer_shape) * first_row.size
    shape = (*outer_shape, *first.shape[1:])
    writer.add_tensor_info(name, shape, np.dtype(np.float32), size, gguf.GGMLQuantizationType[gguf_type])
    return size


def _encode(tensor: Tensor) -> list[Array]:
    """Returns a tensor's bytes, in bands of rows."""
    if len(tensor.shape) == 1:
        return [tensor.read_vector().view(np.uint8)]
    return [data.ravel() for _, data in map_bands(tensor, functools.partial(to_blocks, tensor))]
