"""Matches a checkpoint's tensors to those that its `ModelSpec` needs.

It cuts fused projections and stacked experts apart, and refuses a tensor that is missing, misshapen or unused.
"""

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
from quantmesh_loader.spec.tensors import tensor_specs, tied_specs
from quantmesh_protos.errors import InvalidArgumentError
from quantmesh_protos.v1.model_pb2 import ModelSpec

T = TypeVar("T")
# Such a function removes a tensor from the checkpoint's unused ones, and returns it. Its arguments are the module's
# name, "weight" or "bias", the expected shape, and whether the tensor is a matrix, which may be quantized.
Take = Callable[[str, str, Shape, bool], Tensor]


def modules_of(tensor_names: Collection[str]) -> set[str]:
    """Lists the names of the tensors and of their modules. A bare parameter counts as a module of its own."""
    return {*tensor_names, *(name.rpartition(".")[0] for name in tensor_names)}


def biased_roles(spec: ModelSpec, names: Names, stored: Collection[str]) -> set[str]:
    """Finds the projections and filters that have a bias in any layer, for checkpoints whose config does not say."""
    kinds = ("linear", "head", "filter")
    return {
        wanted.role
        for wanted in tensor_specs(spec)
        if wanted.kind in kinds
        and wanted.expert is None
        and any(f"{module}.bias" in stored for module in wanted.modules(names))
    }


def bind(
    origin: str,
    spec: ModelSpec,
    form: Family | Gguf,
    other_names: Names,
    biased: Collection[str],
    unused: Collection[str],
    take: Take,
) -> dict[str, Tensor]:
    """Gives the tensors under the names of model.proto.

    `form` says how they are stored. `take` must remove each from `unused`, which has to end up empty. A user's patterns
    may also know the tensors by `other_names`.
    """
    bound: dict[str, Tensor] = {}
    for module, parts in _specs_by_module(origin, spec, form.names, modules_of(unused)).items():
        layout = form.for_module(module)
        shapes = [layout.stored_shape(spec, part) for part in parts]
        heights = [shape[0] for shape in shapes]
        weight = take(module, "weight", (sum(heights), *shapes[0][1:]), parts[0].is_matrix)
        bias = take(module, "bias", (sum(heights),), False) if parts[0].role in biased else None
        order = role_by_role(spec, parts, heights, layout.interleaving)
        if order is not None:
            weight = weight.take_rows(order)
            bias = bias and bias.take_rows(order)

        row_ranges = itertools.pairwise([0, *itertools.accumulate(heights)])
        for part, (start, stop) in zip(parts, row_ranges, strict=True):
            tensor = layout.adjust(spec, part, weight.slice_rows(start, stop))
            bound[part.name] = replace(tensor, modules=known_names(spec, part, form.names, other_names))
            if bias:
                bound[part.bias_name] = bias.slice_rows(start, stop)
    if unused:
        others = f" (and {len(unused) - 1} more)" if len(unused) > 1 else ""
        raise InvalidArgumentError(
            f"{origin}: nothing in this {spec.architecture} model uses the tensor {next(iter(unused))}{others}, "
            "and running without it could give wrong answers"
        )
    return bound


def _specs_by_module(origin: str, spec: ModelSpec, names: Names, present: set[str]) -> dict[str, list[TensorSpec]]:
    """Finds the module that holds each of the model's tensors. A fused module holds several."""
    by_module = defaultdict(list)
    for wanted in tensor_specs(spec):
        candidates = wanted.modules(names)
        module = next((name for name in candidates if name in present), None)
        if module is None:
            raise InvalidArgumentError(f"{origin}: the tensor {candidates[0]}.weight is missing")
        by_module[module].append(wanted)
    return by_module


def known_names(spec: ModelSpec, wanted: TensorSpec, *tables: Names) -> tuple[str, ...]:
    """Lists the module names by which a user's patterns may refer to a tensor."""
    names = (name for tied in tied_specs(spec, wanted) for table in tables for name in tied.modules(table))
    return tuple(dict.fromkeys(names))


def separate_pairs(spec: ModelSpec, tensors: dict[str, Tensor]) -> None:
    """Moves the pairs that RoPE rotates from rows (2i, 2i + 1) of each head to rows (i, i + n)."""
    for wanted in tensor_specs(spec):
        if not wanted.rotary:
            continue
        head_size, rotated = wanted.rotary
        order_in_head = np.r_[0:rotated:2, 1:rotated:2, rotated:head_size]
        order = np.arange(wanted.shape[0]).reshape(-1, head_size)[:, order_in_head].ravel()
        for name in tensors.keys() & {wanted.name, wanted.bias_name}:
            tensors[name] = tensors[name].take_rows(order)


def role_by_role(
    spec: ModelSpec, parts: list[TensorSpec], heights: list[int], interleaving: Interleaving
) -> Rows | None:
    """Gives the order of a fused module's rows in which each role's are together, or None if they already are."""
    roles = tuple(part.role for part in parts)
    starts = [0, *itertools.accumulate(heights)]
    order = None
    for (run, count_groups), first in itertools.product(interleaving.items(), range(len(parts))):
        end = first + len(run)
        if roles[first:end] != run:
            continue
        groups = count_groups(spec.layers[parts[first].layer or 0])
        rows_by_group = np.arange(starts[first], starts[end]).reshape(groups, -1)
        rows_by_role = np.split(rows_by_group, np.cumsum(heights[first : end - 1]) // groups, axis=1)
        if order is None:
            order = np.arange(starts[-1])
        order[starts[first] : starts[end]] = np.concatenate([rows.ravel() for rows in rows_by_role])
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
