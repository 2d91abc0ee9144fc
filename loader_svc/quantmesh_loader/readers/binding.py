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
from quantmesh_loader.spec.tensor_spec import Shape, TensorSpec
from quantmesh_loader.spec.tensors import head_spec, tensor_specs
from quantmesh_protos.errors import InvalidArgumentError
from quantmesh_protos.v1.model_pb2 import ModelSpec

T = TypeVar("T")
# Takes a module's "weight" or "bias", of a given shape, out of a checkpoint's unused tensors. The last argument says
# whether it is a matrix, which may be quantized.
Take = Callable[[str, str, Shape, bool], Tensor]


def modules_of(tensor_names: Collection[str]) -> set[str]:
    return {*tensor_names, *(name.rpartition(".")[0] for name in tensor_names)}


def biased_roles(spec: ModelSpec, names: Names, stored: Collection[str]) -> set[str]:
    """Finds the projections and filters that have a bias in any layer, for checkpoints whose config does not say."""
    kinds = ("linear", "head", "filter")
    projections = (each for each in tensor_specs(spec) if each.kind in kinds and each.expert is None)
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
        layout = form.for_module(module)
        shapes = [layout.stored_shape(spec, part) for part in parts]
        heights = [shape[0] for shape in shapes]
        ends = list(itertools.accumulate(heights))
        weight = take(module, "weight", (ends[-1], *shapes[0][1:]), parts[0].is_matrix)
        bias = take(module, "bias", (ends[-1],), False) if parts[0].role in biased else None
        if (order := role_by_role(spec, parts, heights, layout.interleaving)) is not None:
            weight, bias = weight.take_rows(order), bias and bias.take_rows(order)
        for part, height, end in zip(parts, heights, ends, strict=True):
            alike = [part, head_spec(spec)] if part.role == "embedding" and spec.tied_embedding else [part]
            known = (name for each in alike for table in (names, other_names) for name in each.modules(table))
            tensor = layout.adjust(spec, part, weight.slice_rows(end - height, end))
            bound[part.name] = replace(tensor, modules=tuple(dict.fromkeys(known)))
            if bias:
                bound[part.bias_name] = bias.slice_rows(end - height, end)
    if unused:
        others = f" (and {len(unused) - 1} more)" if len(unused) > 1 else ""
        raise InvalidArgumentError(
            f"{origin}: nothing in this {spec.architecture} model uses the tensor {next(iter(unused))}{others}, "
            "and running without it could give wrong answers"
        )
    return bound


def separate_pairs(spec: ModelSpec, tensors: dict[str, Tensor]) -> None:
    """Moves the pairs that RoPE rotates from rows (2i, 2i + 1) of each head to rows (i, i + n)."""
    for each in tensor_specs(spec):
        if not each.rotary:
            continue
        head_size, rotated = each.rotary
        order = np.arange(each.shape[0]).reshape(-1, head_size)[:, np.r_[0:rotated:2, 1:rotated:2, rotated:head_size]]
        for name in tensors.keys() & {each.name, each.bias_name}:
            tensors[name] = tensors[name].take_rows(order.ravel())


def role_by_role(
    spec: ModelSpec, parts: list[TensorSpec], heights: list[int], interleaving: Interleaving
) -> Rows | None:
    """Orders a module's rows so that each role's are together, or gives None if they already are."""
    roles, starts, order = tuple(part.role for part in parts), [0, *itertools.accumulate(heights)], None
    for (run, count_groups), first in itertools.product(interleaving.items(), range(len(parts))):
        last = first + len(run)
        if roles[first:last] != run:
            continue
        groups = count_groups(spec.layers[parts[first].layer or 0])
        stored = np.arange(starts[first], starts[last]).reshape(groups, -1)
        shares = np.split(stored, np.cumsum(heights[first : last - 1]) // groups, axis=1)
        order = np.arange(starts[-1]) if order is None else order
        order[starts[first] : starts[last]] = np.concatenate([share.ravel() for share in shares])
    return order


def pop_tensor(origin: str, unused: dict[str, T], name: str) -> T:
    if name not in unused:
        raise InvalidArgumentError(f"{origin}: the tensor {name} is missing")
    return unused.pop(name)


def check_shape(origin: str, name: str, found: Shape, wanted: Shape) -> None:
    """Refuses a tensor of the wrong shape. A stack of matrices counts as one matrix, and a stack of vectors as one."""
    if wanted not in (found, (math.prod(found[:2]), *found[2:])):
        raise InvalidArgumentError(
            f"{origin}: the tensor {name} has shape {list(found)}, and the config asks for {list(wanted)}"
        )
