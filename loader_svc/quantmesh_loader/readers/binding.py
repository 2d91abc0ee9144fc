"""Matches a checkpoint's tensors to those that its `ModelSpec` needs, leaving none out on either side."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import TypeVar

import numpy as np

from quantmesh_loader.checkpoint import Rows, Tensor
from quantmesh_loader.spec.family import Family, Gguf, Interleaving
from quantmesh_loader.spec.names import Names
from quantmesh_loader.spec.tensors import Shape, TensorSpec, head_spec, tensor_specs
from quantmesh_protos.errors import InvalidArgumentError
from quantmesh_protos.v1.model_pb2 import ModelSpec

T = TypeVar("T")
# Takes a module's "weight" or "bias", of a given shape, out of a checkpoint's unused tensors. The last argument says
# whether it is a matrix, which may be quantized.
Take = Callable[[str, str, Shape, bool], Tensor]


def modules_of(tensor_names: Collection[str]) -> set[str]:
    return {*tensor_names, *(name.rpartition(".")[0] for name in tensor_names)}


def biased_roles(spec: ModelSpec, names: Names, stored: Collection[str]) -> set[str]:
    """Finds the projections that have a bias in any layer, for checkpoints whose config does not say."""
    projections = (each for each in tensor_specs(spec) if each.kind in ("linear", "head") and each.expert is None)
    return {each.role for each in projections if any(f"{module}.bias" in stored for module in each.modules(names))}


def bind(
    origin: str,
    spec: ModelSpec,
    form: Family | Gguf,
    other_names: Names,
    biased: Collection[str],
    unused: Collection[str],
    take: Take,
) -> dict[str, Tensor]:
    """Gives the tensors under the names of model.proto. A user's patterns may also know them by `other_names`."""
    names, present = form.names, modules_of(unused)
    sharing: dict[str, list[TensorSpec]] = defaultdict(list)
    for wanted in tensor_specs(spec):
        modules = wanted.modules(names)
        if not (module := next(filter(present.__contains__, modules), None)):
            raise InvalidArgumentError(f"{origin}: the tensor {modules[0]}.weight is missing")
        sharing[module].append(wanted)

    bound: dict[str, Tensor] = {}
    for module, parts in sharing.items():
        ends = list(itertools.accumulate(part.shape[0] for part in parts))
        weight = take(module, "weight", (ends[-1], *parts[0].shape[1:]), parts[0].is_matrix)
        bias = take(module, "bias", (ends[-1],), False) if parts[0].role in biased else None
        if (order := _role_by_role(spec, parts, form.interleaving)) is not None:
            weight, bias = weight.take_rows(order), bias and bias.take_rows(order)
        for part, end in zip(parts, ends, strict=True):
            alike = [part, head_spec(spec)] if part.kind == "embedding" and spec.tied_embedding else [part]
            known = (name for each in alike for table in (names, other_names) for name in each.modules(table))
            own = form.adjust(spec, part, weight.slice_rows(end - part.shape[0], end))
            bound[part.name] = replace(own, modules=tuple(dict.fromkeys(known)))
            if bias:
                bound[part.bias_name] = bias.slice_rows(end - part.shape[0], end)
    if unused:
        others = f" (and {len(unused) - 1} more)" if len(unused) > 1 else ""
        raise InvalidArgumentError(
            f"{origin}: nothing in this {spec.architecture} model uses the tensor {next(iter(unused))}{others}, "
            "and running without it could give wrong answers"
        )
    return bound


def _role_by_role(spec: ModelSpec, parts: list[TensorSpec], interleaving: Interleaving) -> Rows | None:
    """Orders a module's rows so that each role's are together, or gives None if they already are."""
    roles, order = [part.role for part in parts], None
    for run, count_groups in interleaving.items():
        if not set(run) <= set(roles):
            continue
        first = roles.index(run[0])
        heights = [part.shape[0] for part in parts]
        start, own = sum(heights[:first]), heights[first : first + len(run)]
        groups = count_groups(spec.layers[parts[first].layer or 0])
        stored = np.arange(start, start + sum(own)).reshape(groups, -1)
        shares = np.split(stored, np.cumsum(own)[:-1] // groups, axis=1)
        order = np.arange(sum(heights)) if order is None else order
        order[start : start + sum(own)] = np.concatenate([share.ravel() for share in shares])
    return order


def pop_tensor(origin: str, unused: dict[str, T], name: str) -> T:
    if name not in unused:
        raise InvalidArgumentError(f"{origin}: the tensor {name} is missing")
    return unused.pop(name)


def check_shape(origin: str, name: str, found: Shape, wanted: Shape) -> None:
    """Refuses a tensor of the wrong shape. Stacked experts, `[expert, out, in]`, count as one matrix."""
    if wanted != ((math.prod(found[:2]), found[2]) if len(found) == 3 else found):
        raise InvalidArgumentError(
            f"{origin}: the tensor {name} has shape {list(found)}, and the config asks for {list(wanted)}"
        )
