"""A GGUF file as a `Checkpoint`, from its own metadata alone."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from quantmesh_loader.checkpoint import Checkpoint, Tensor, infer_dtype
from quantmesh_loader.families.spec import make_spec
from quantmesh_loader.readers.binding import Shape, biased_roles, bind, check_shape, pop_tensor
from quantmesh_loader.readers.gguf.metadata import find_architecture, make_config
from quantmesh_loader.readers.gguf.tensors import list_tensors
from quantmesh_loader.settings import Settings
from quantmesh_loader.sources.gguf_header import Header, read_header
from quantmesh_loader.sources.source import Source
from quantmesh_protos.v1.model_pb2 import ModelSpec


def read_checkpoint(source: Source) -> Checkpoint:
    headers = _read_parts(source.weights)
    metadata, origin = headers[0].metadata, str(source.path)
    if metadata.values.get("general.type") == "adapter" or "adapter.type" in metadata:
        raise metadata.error(
            "this file is an adapter, and adapters are not supported; merge it into its model with llama-export-lora"
        )
    architecture = find_architecture(metadata)
    if transformed := [key for key in metadata.values if key.startswith("prism.hadamard.")]:
        raise metadata.error(f"{transformed[0]:.80} marks weights that need transformed inputs, which is not supported")
    unused = list_tensors(headers, source.headers_only)
    config = make_config(architecture, metadata, unused)
    spec = make_spec(architecture, config)

    def take(module: str, part: str, shape: Shape) -> Tensor:
        tensor = pop_tensor(origin, unused, f"{module}.{part}")
        check_shape(origin, tensor.name, tensor.shape, shape)
        if tensor.format == "NVFP4":
            unused.pop(f"{module}.input_scale", None)  # for 4-bit activations
            if factors := unused.pop(f"{module}.scale", None):
                check_shape(origin, factors.name, factors.shape, tensor.shape[:-2] or (1,))
                tensor = _scaled(tensor, factors)
        return replace(tensor, shape=shape)

    names = architecture.gguf_names
    biased = [*architecture.biased, *biased_roles(spec, names, unused)]
    tensors = bind(origin, spec, names, architecture.names, biased, unused, take)
    if architecture.interleaved_rope:
        for name, tensor in tensors.items():
            if name.removesuffix(".bias").endswith((".query", ".key")):
                tensors[name] = _separate_pairs(tensor, spec)
    return Checkpoint(architecture, config, spec, infer_dtype(tensors), tensors, Settings("", {}))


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


def _scaled(tensor: Tensor, factors: Tensor) -> Tensor:
    """There is a factor for each expert, or just one."""
    return replace(
        tensor, read=lambda rows: tensor.read(rows).scale_rows(factors.read_vector()[rows // tensor.shape[-2]])
    )


def _separate_pairs(tensor: Tensor, spec: ModelSpec) -> Tensor:
    """Move the turned pairs of each head from rows (2i, 2i + 1) to rows (i, i + n)."""
    turned = 2 * len(spec.ropes[0].frequencies)
    order = np.r_[0:turned:2, 1:turned:2, turned : spec.head_size]
    return tensor.take_rows(np.arange(tensor.shape[0]).reshape(-1, spec.head_size)[:, order].ravel())
