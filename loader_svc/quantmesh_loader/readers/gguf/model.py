"""Reads a GGUF file as a `Checkpoint`, from its own metadata alone."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from quantmesh_kernels.weight import QuantWeight
from quantmesh_loader.checkpoint import Checkpoint, Tensor, infer_dtype
from quantmesh_loader.readers.binding import biased_roles, bind, check_shape, pop_tensor, separate_pairs
from quantmesh_loader.readers.gguf import ollama
from quantmesh_loader.readers.gguf.metadata import find_gguf_family, make_config
from quantmesh_loader.readers.gguf.tensors import list_tensors
from quantmesh_loader.readers.prediction_head import add_prediction_head, stores_prediction_head
from quantmesh_loader.settings import Settings
from quantmesh_loader.sources import companions
from quantmesh_loader.sources.gguf_header import Header, read_header
from quantmesh_loader.sources.source import Source
from quantmesh_loader.spec.family import Family, Gguf
from quantmesh_loader.spec.tensor_spec import Shape
from quantmesh_loader.spec.tensors import tensor_specs
from quantmesh_protos.v1.model_pb2 import ModelSpec

_POOLINGS = {1: ModelSpec.Pooling.MEAN, 2: ModelSpec.Pooling.FIRST, 3: ModelSpec.Pooling.LAST}


def read_checkpoint(source: Source, prediction_head: bool = False) -> Checkpoint:
    """Reads a model. Its `prediction_head` comes from the source's `head_file`, if it has one."""
    headers = _read_parts(source.weights)
    metadata = headers[0].metadata
    _refuse_companion_file(headers[0])
    ollama.check_architecture(metadata)
    family, form = find_gguf_family(metadata)
    _refuse_transformed_weights(metadata)

    unused = form.adapt_tensors(metadata.under(form.architecture), list_tensors(headers, source.headers_only))
    notices = ollama.translate(metadata, form, unused)
    # The next steps leave out the prediction head's tensors, so the full list is kept for that.
    stored = dict(unused)
    config = make_config(form, metadata, unused)
    spec = family.make_spec(config)
    unused = family.used(config, unused)
    _read_pooling(metadata.under(form.architecture), spec, unused)
    has_head = stores_prediction_head(spec, form.names, stored)
    if prediction_head:
        if source.head_file:
            stored = _list_head_tensors(source.head_file, form, source.headers_only)
        unused |= add_prediction_head(spec, form.names, stored)
    tensors = _bind_tensors(str(source.path), family, form, spec, unused)
    dtype = infer_dtype(tensors)
    return Checkpoint(family, config, spec, dtype, tensors, Settings("", {}), notices, stores_prediction_head=has_head)


def read_assistant(source: Source, family: Family) -> Checkpoint:
    """Reads an assistant, whose family is no model's."""
    form = family.gguf
    assert form
    headers = _read_parts(source.weights)
    _refuse_transformed_weights(headers[0].metadata)
    # The converter counts every one of an assistant's layers as a prediction head.
    metadata = headers[0].metadata.updated({f"{form.architecture}.nextn_predict_layers": 0})
    unused = list_tensors(headers, source.headers_only)
    config = make_config(form, metadata, unused)
    spec = family.make_spec(config)
    tensors = _bind_tensors(str(source.path), family, form, spec, family.used(config, unused))
    return Checkpoint(family, config, spec, infer_dtype(tensors), tensors, Settings("", {}))


def _list_head_tensors(path: Path, form: Gguf, headers_only: bool) -> dict[str, Tensor]:
    [header] = _read_parts([path])
    architecture = header.metadata.get("general.architecture", str)
    if architecture != form.architecture:
        raise header.metadata.error(f"this head is for a {architecture:.60} model, and not for {form.architecture}")
    _refuse_transformed_weights(header.metadata)
    return list_tensors([header], headers_only)


def _refuse_transformed_weights(metadata: Settings) -> None:
    if transformed := [key for key in metadata.values if key.startswith("prism.hadamard.")]:
        raise metadata.error(f"{transformed[0]:.80} marks weights that need transformed inputs, which is not supported")


def _bind_tensors(
    origin: str, family: Family, form: Gguf, spec: ModelSpec, unused: dict[str, Tensor]
) -> dict[str, Tensor]:
    # Gemma 4 has vectors whose names look like those of NVFP4's scales.
    vectors = {name for wanted in tensor_specs(spec) if not wanted.is_matrix for name in wanted.modules(form.names)}

    def take(module: str, part: str, shape: Shape, is_matrix: bool) -> Tensor:
        tensor = pop_tensor(origin, unused, module if module in unused else f"{module}.{part}")
        if (1, *tensor.shape) == shape and len(shape) == 2:
            return _as_row(tensor)
        check_shape(origin, tensor.name, tensor.shape, shape)
        if len(shape) == 1:
            return _as_vector(tensor)
        if tensor.format in ("NVFP4", "F8_E4M3"):
            # The input scale is for activations of the same type, which are not used.
            unused.pop(f"{module}.input_scale", None)
            if f"{module}.scale" not in vectors and (factors := unused.pop(f"{module}.scale", None)):
                check_shape(origin, factors.name, factors.shape, tensor.shape[:-2] or (1,))
                tensor = _scaled(tensor, factors)
        return replace(tensor, shape=shape)

    biased = {*family.biased, *biased_roles(spec, form.names, unused)}
    tensors = bind(origin, spec, form, family.names, biased, unused, take)
    if form.interleaved_rope:
        separate_pairs(spec, tensors)
    return tensors


def _refuse_companion_file(header: Header) -> None:
    kind = companions.kind_by_header(header)
    if kind == companions.ADAPTER:
        raise header.metadata.error(
            "this file is an adapter; give it in --lora-modules, or merge it into its model with llama-export-lora"
        )
    if kind:
        raise header.metadata.error(f"this file is {kind}, and cannot run on its own; give the model's file")


def _read_pooling(model_keys: Settings, spec: ModelSpec, unused: dict[str, Tensor]) -> None:
    """Adds an embedding model's pooling to `spec`. GGUF has no key for normalizing, so it is on, as in llama-server."""
    kind = model_keys.count("pooling_type", 0, least=0)
    if spec.pooling.scores or not (kind or spec.HasField("encoder")):
        return
    if kind and kind not in _POOLINGS:
        raise model_keys.error(f"pooling_type {kind} is not supported for this architecture; mean, cls and last are")
    spec.pooling.CopyFrom(ModelSpec.Pooling(kind=_POOLINGS[kind or 1], dimensions=spec.hidden_size, normalize=True))
    spec.tied_embedding = True
    unused.pop("output.weight", None)


def _read_parts(paths: Sequence[Path]) -> list[Header]:
    headers = [read_header(path) for path in paths]
    for index, header in enumerate(headers):
        number = header.metadata.count("split.no", 0, least=0) + 1
        total = header.metadata.count("split.count", 0, least=0) or 1
        if (number, total) != (index + 1, len(paths)):
            raise header.metadata.error(
                f"this is part {number} of {total}; the parts must keep their names, "
                f"as in NAME-{number:05}-of-{total:05}.gguf"
            )
    return headers


def _as_row(vector: Tensor) -> Tensor:
    """Reads a vector as a matrix of one row, which is how GGUF stores such a matrix."""
    return replace(vector, shape=(1, *vector.shape), read=lambda rows: QuantWeight(vector.read_vector()[None][rows]))


def _as_vector(tensor: Tensor) -> Tensor:
    """Reads a stack of vectors as one."""
    if len(tensor.shape) == 1:
        return tensor
    flat = (math.prod(tensor.shape),)
    return replace(tensor, shape=flat, read=lambda rows: QuantWeight(tensor.read_floats().reshape(-1, 1)[rows]))


def _scaled(tensor: Tensor, factors: Tensor) -> Tensor:
    """Multiplies a tensor by its stored factors. There is a factor for each expert, or just one."""
    return replace(
        tensor, read=lambda rows: tensor.read(rows).scale_rows(factors.read_vector()[rows // tensor.shape[-2]])
    )
