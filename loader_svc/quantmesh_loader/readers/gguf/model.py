"""A GGUF file as a `Checkpoint`, from its own metadata alone."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from quantmesh_kernels.weight import QuantWeight
from quantmesh_loader.checkpoint import Checkpoint, Tensor, infer_dtype
from quantmesh_loader.readers.binding import biased_roles, bind, check_shape, pop_tensor
from quantmesh_loader.readers.gguf.metadata import find_gguf_family, make_config
from quantmesh_loader.readers.gguf.tensors import list_tensors
from quantmesh_loader.settings import Settings
from quantmesh_loader.sources.gguf_header import Header, read_header
from quantmesh_loader.sources.source import Source
from quantmesh_loader.spec.tensors import Shape, tensor_specs


def read_checkpoint(source: Source) -> Checkpoint:
    headers = _read_parts(source.weights)
    metadata, origin = headers[0].metadata, str(source.path)
    if metadata.values.get("general.type") == "adapter" or "adapter.type" in metadata:
        raise metadata.error(
            "this file is an adapter, and adapters are not supported; merge it into its model with llama-export-lora"
        )
    family, form = find_gguf_family(metadata)
    if transformed := [key for key in metadata.values if key.startswith("prism.hadamard.")]:
        raise metadata.error(f"{transformed[0]:.80} marks weights that need transformed inputs, which is not supported")
    unused = list_tensors(headers, source.headers_only)
    if any(name.startswith(("v.", "mm.")) or name.endswith(".ssm_dt") for name in unused):
        raise metadata.error(
            "this file is in Ollama's own dialect of GGUF, whose metadata does not say all that is needed; "
            "use a GGUF file from the Hub"
        )
    config = make_config(form, metadata, unused)
    spec = family.make_spec(config)

    def take(module: str, part: str, shape: Shape, is_matrix: bool) -> Tensor:
        tensor = pop_tensor(origin, unused, module if module in unused else f"{module}.{part}")
        if is_matrix and (1, *tensor.shape) == shape:
            return _as_row(tensor)
        check_shape(origin, tensor.name, tensor.shape, shape)
        if tensor.format == "NVFP4":
            unused.pop(f"{module}.input_scale", None)  # for 4-bit activations
            if factors := unused.pop(f"{module}.scale", None):
                check_shape(origin, factors.name, factors.shape, tensor.shape[:-2] or (1,))
                tensor = _scaled(tensor, factors)
        return replace(tensor, shape=shape)

    biased = {*family.biased, *biased_roles(spec, form.names, unused)}
    tensors = bind(origin, spec, form, family.names, biased, unused, take)
    if form.interleaved_rope:
        for each in tensor_specs(spec):
            for name in (each.name, each.bias_name):
                if each.rotary and name in tensors:
                    tensors[name] = _separate_pairs(tensors[name], *each.rotary)
    return Checkpoint(family, config, spec, infer_dtype(tensors), tensors, Settings("", {}))


def _read_parts(paths: Sequence[Path]) -> list[Header]:
    headers = [read_header(path) for path in paths]
    for index, header in enumerate(headers):
        own = header.metadata.count("split.no", 0, least=0) + 1, header.metadata.count("split.count", 0, least=0) or 1
        if own != (index + 1, len(paths)):
            raise header.metadata.error(
                f"this is part {own[0]} of {own[1]}; the parts must keep their names, "
                f"as in NAME-{own[0]:05}-of-{own[1]:05}.gguf"
            )
    return headers


def _as_row(vector: Tensor) -> Tensor:
    """Reads a vector as a matrix of one row, which is how GGUF stores such a matrix."""
    return replace(vector, shape=(1, *vector.shape), read=lambda rows: QuantWeight(vector.read_vector()[None][rows]))


def _scaled(tensor: Tensor, factors: Tensor) -> Tensor:
    """Multiplies a tensor by its stored factors. There is a factor for each expert, or just one."""
    return replace(
        tensor, read=lambda rows: tensor.read(rows).scale_rows(factors.read_vector()[rows // tensor.shape[-2]])
    )


def _separate_pairs(tensor: Tensor, head_size: int, rotated: int) -> Tensor:
    """Moves the rotated pairs of each head from rows (2i, 2i + 1) to rows (i, i + n)."""
    order = np.r_[0:rotated:2, 1:rotated:2, rotated:head_size]
    return tensor.take_rows(np.arange(tensor.shape[0]).reshape(-1, head_size)[:, order].ravel())
