"""Writes a checkpoint as one GGUF file, which appears whole or not at all."""

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import gguf
import numpy as np

from quantmesh_kernels.weight import Array, QuantWeight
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

_WINDOWLESS = ("llama", "mistral3", "phi3")  # as llama.cpp runs them


def write_gguf(checkpoint: Checkpoint, words: TextSpec, target: Path, report: Report) -> list[str]:
    """Gives the notices."""
    family, form = checkpoint.family, (checkpoint.family.exported_as or checkpoint.family).gguf
    if not family.exports or form is None:
        raise InvalidArgumentError(f"a {family.model_type} model cannot be written as GGUF; export it to a folder")
    writer = gguf.GGUFWriter(None, form.architecture)
    metadata, vectors = model_metadata(checkpoint, form)
    values = {f"{form.architecture}.{key}": value for key, value in metadata.items()}
    for key, value in (values | vocabulary_metadata(words, checkpoint.spec.vocab_size)).items():
        _add_value(writer, key, value)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for name, vector in vectors.items():
        writer.add_tensor_info(f"{name}.weight", vector.shape, vector.dtype, vector.nbytes)
    modules = _modules(checkpoint, form)
    sizes = [_declare(writer, name, parts, stacked) for name, (parts, stacked) in modules.items()]
    with writing.new_file(target) as partial:
        with contextlib.closing(writer):
            writer.write_header_to_file(partial)
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
        with partial.open("ab") as file:
            for vector in vectors.values():
                _append(file, [vector], writer.data_alignment)
            for index, (parts, _) in enumerate(modules.values()):
                _append(file, [band for part in parts for band in _bytes(part)], writer.data_alignment)
                report("convert", sum(sizes[: index + 1]), sum(sizes))
        if differing := first_difference(checkpoint.spec, read_checkpoint(Source(partial, (partial,))).spec):
            raise InvalidArgumentError(f"GGUF cannot hold this model's {differing}; export it to a folder")
    window = metadata.get("attention.sliding_window", checkpoint.spec.max_positions)
    if form.architecture in _WINDOWLESS and window < checkpoint.spec.max_positions:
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


def _modules(checkpoint: Checkpoint, form: Gguf) -> dict[str, tuple[list[Tensor], int]]:
    """Gives each tensor of the file its parts, and the number of experts that it stacks."""
    parts: dict[str, list[Tensor]] = defaultdict(list)
    experts: dict[str, int] = defaultdict(int)
    for spec in checkpoint.tensor_specs:
        module = spec.modules(form.names)[form.written_as.get(spec.role, 0)]
        for name, suffix in ((spec.name, "weight"), (spec.bias_name, "bias")):
            if name in checkpoint.tensors:
                tensor = checkpoint.tensors[name]
                if spec.kind == "router" or len(tensor.shape) == 1:  # llama.cpp wants these in float32
                    tensor = tensor.map(lambda weight: QuantWeight(weight.dequantize()))
                parts[f"{module}.{suffix}"].append(_in_pairs(spec, tensor) if form.interleaved_rope else tensor)
                experts[f"{module}.{suffix}"] += spec.expert is not None
    return {name: (own, experts[name]) for name, own in parts.items()}


def _in_pairs(spec: TensorSpec, tensor: Tensor) -> Tensor:
    """Moves the pairs that RoPE rotates next to each other."""
    if not spec.rotary:
        return tensor
    head_size, rotated = spec.rotary
    within = np.argsort(np.r_[0:rotated:2, 1:rotated:2, rotated:head_size])
    return tensor.take_rows(np.arange(spec.shape[0]).reshape(-1, head_size)[:, within].ravel())


def _declare(writer: gguf.GGUFWriter, name: str, parts: Sequence[Tensor], experts: int) -> int:
    """Gives its size."""
    samples = [to_blocks(part, part.sample()) for part in parts]
    (kind, row), rows = samples[0], sum(part.shape[0] for part in parts)
    if any(other != kind for other, _ in samples):
        raise QuantmeshError(f"GGUF joins {parts[0].name} with tensors of another type in {name}; give them one")
    outer = (experts, rows // experts) if experts else (rows,)
    size = math.prod(outer) * row.size
    writer.add_tensor_info(
        name, (*outer, *parts[0].shape[1:]), np.dtype(np.float32), size, gguf.GGMLQuantizationType[kind]
    )
    return size


def _bytes(tensor: Tensor) -> list[Array]:
    if len(tensor.shape) == 1:
        return [tensor.read_vector().view(np.uint8)]
    return [data.ravel() for _, data in map_bands(tensor, functools.partial(to_blocks, tensor))]
