"""Splits a checkpoint among ranks, as each tensor's spec says.

This comes before packing, so no format needs code of its own for it.

An act-order matrix reads its inputs in a permuted order, and a split by its inputs would leave ragged groups. In a down
projection, the permutation is therefore folded into the rows of gate and up. An output projection has no such sources:
it reads all heads, and is split by rows instead.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from quantmesh_loader.checkpoint import Checkpoint, Tensor
from quantmesh_loader.spec.splits import ByColumns, ByRows, Copied, Split, Units
from quantmesh_loader.spec.tensor_spec import TensorSpec
from quantmesh_protos.errors import invalid

# If a matrix's permutation was folded into its sources, each rank keeps it under the matrix's name and this suffix.
# Adapters need it.
ORDER_SUFFIX = ".order"


def split(checkpoint: Checkpoint, ranks: int) -> Sequence[Mapping[str, Tensor]]:
    """Gives each rank's tensors, by name."""
    if ranks == 1:
        return [checkpoint.tensors]
    axes = [spec.split.axis for spec in checkpoint.tensor_specs if not isinstance(spec.split, Copied)]
    max_ranks = min(axis.most_ranks for axis in (*axes, Units(checkpoint.spec.hidden_size)))
    if ranks > max_ranks:
        raise invalid("tensor_parallel_size", f"this model can be split among at most {max_ranks} ranks, not {ranks}")
    tensors = _fold_permutations(checkpoint)
    shards: list[dict[str, Tensor]] = [{} for _ in range(ranks)]
    for spec in checkpoint.tensor_specs:
        weight = tensors[spec.name]
        bias = tensors.get(spec.bias_name)
        weight_split = _usable_split(spec, weight)
        if order := tensors.get(spec.name + ORDER_SUFFIX):
            for shard in shards:
                shard[spec.name + ORDER_SUFFIX] = order
        for shard, part in zip(shards, _parts(weight, weight_split, ranks), strict=True):
            shard[spec.name] = part
        if bias and isinstance(weight_split, ByColumns):
            # The ranks' results are summed, so only one of them may add the bias.
            shards[0][spec.bias_name] = bias
        elif bias:
            for shard, part in zip(shards, _parts(bias, weight_split, ranks), strict=True):
                shard[spec.bias_name] = part
    return shards


def _usable_split(spec: TensorSpec, weight: Tensor) -> Split:
    """Splits an act-order matrix by rows, since a split by its inputs would leave ragged groups."""
    if isinstance(spec.split, ByColumns) and weight.sample().permutation is not None:
        return ByRows(Units(spec.shape[0]))
    return spec.split


def _parts(tensor: Tensor, tensor_split: Split, ranks: int) -> list[Tensor]:
    match tensor_split:
        case Copied():
            return [tensor] * ranks
        case ByRows(axis):
            return [tensor.slice_rows(start, stop) for start, stop in axis.ranges(ranks)]
        case ByColumns(axis):
            return [_slice_columns(tensor, start, stop) for start, stop in axis.ranges(ranks)]


def _slice_columns(tensor: Tensor, start: int, stop: int) -> Tensor:
    sliced = tensor.map(lambda weight: weight.slice_columns(start, stop))
    return replace(sliced, shape=(tensor.shape[0], stop - start))


def _fold_permutations(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Puts the rows of an act-order matrix's sources in the order in which it reads them, so it needs no order."""
    tensors = dict(checkpoint.tensors)
    for spec in checkpoint.tensor_specs:
        if not isinstance(spec.split, ByColumns) or not spec.split.sources:
            continue
        order = tensors[spec.name].sample().permutation
        if order is None:
            continue
        tensors[spec.name] = tensors[spec.name].map(lambda weight: replace(weight, permutation=None))
        tensors[spec.name + ORDER_SUFFIX] = Tensor.of_floats(order.astype("float32"))
        for source in map(spec.sibling, spec.split.sources):
            for name in (source, f"{source}.bias"):
                if name in tensors:
                    tensors[name] = tensors[name].take_rows(order.astype("intp"))
    return tensors
