"""Adds a checkpoint's prediction head (MTP) to its model, as one more layer."""

from collections.abc import Collection, Mapping
from typing import TypeVar

from quantmesh_loader.readers.binding import modules_of
from quantmesh_loader.spec.names import Names
from quantmesh_loader.spec.tensors import tensor_specs
from quantmesh_protos.errors import InvalidArgumentError
from quantmesh_protos.v1.model_pb2 import ModelSpec

T = TypeVar("T")


def stores_prediction_head(spec: ModelSpec, names: Names, stored: Collection[str]) -> bool:
    """Says whether the stored tensors have a head for a model that is still without one."""
    modules = [template.format(layer=len(spec.layers)) for template in names.get("prediction_input", ())]
    return bool(modules) and not modules_of(stored).isdisjoint(modules)


def add_prediction_head(spec: ModelSpec, names: Names, stored: Mapping[str, T]) -> dict[str, T]:
    """Appends the head to `spec`, and picks its tensors out of all that are stored. Only the first head is used."""
    if "prediction_input" not in names:
        raise InvalidArgumentError(f"no prediction head is known for {spec.architecture} models")
    if not stores_prediction_head(spec, names, stored):
        raise InvalidArgumentError("this checkpoint was saved without its prediction head")
    head = spec.layers.add()
    head.CopyFrom([layer for layer in spec.layers if layer.HasField("attention")][-1])
    head.prediction.CopyFrom(spec.final_norm)
    modules = {module for wanted in tensor_specs(spec) if wanted.predicts for module in wanted.modules(names)}
    prefixes = tuple(f"{module}." for module in modules)
    return {name: tensor for name, tensor in stored.items() if name in modules or name.startswith(prefixes)}
