"""Splits a checkpoint among ranks, as each tensor's spec says. It comes before packing, so no format needs its own."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from quantmesh_loader.checkpoint import Checkpoint, Tensor
from quantmesh_loader.spec.splits import ByColumns, ByRows, Copied, Split, Units
from quantmesh_loader.spec.tensor_spec import TensorSpec
from quantmesh_protos.errors import invalid

# After a matrix's name, on rank 0: the order of its inputs, if that was folded into their sources. Adapters need it.
ORDER_SUFFIX = ".order"


def split(checkpoint: Checkpoint, ranks: int) -> Sequence[Mapping[str, Tensor]]:
    """Gives each rank's tensors, by name."""
    if ranks == 1:
        return [checkpoint.tensors]
    axes = [spec.split.axis for spec in checkpoint.tensor_specs if not isinstance(spec.split, Copied)]
    if ranks > (most := min(axis.most_ranks for axis in (*axes, Units(checkpoint.spec.hidden_size)))):
        raise invalid("tensor_parallel_size", f"this model can be split among at most {most} ranks, not {ranks}")
    tensors = _fold_permutations(checkpoint)
    shards: list[dict[str, Tensor]] = [{} for _ in range(ranks)]
    for spec in checkpoint.tensor_specs:
        weight, bias = tensors[spec.name], tensors.get(spec.bias_name)
        way = _usable_split(spec, weight)
        if order := tensors.get(spec.name + ORDER_SUFFIX):
            shards[0][spec.name + ORDER_SUFFIX] = order
        for shard, part in zip(shards, _parts(weight, way, ranks), strict=True):
            shard[spec.name] = part
        if bias and isinstance(way, ByColumns):  # it joins the sum once
            shards[0][spec.bias_name] = bias
        elif bias:
            for shard, part in zip(shards, _parts(bias, way, ranks), strict=True):
                shard[spec.bias_name] = part
    return shards


def _usable_split(spec: TensorSpec, weight: Tensor) -> Split:
    """Splits an act-order matrix by rows, since a split by its inputs would leave ragged groups."""
    if isinstance(spec.split, ByColumns) and weight.sample().permutation is not None:
        return ByRows(Units(spec.shape[0]))
    return spec.split


def _parts(tensor: Tensor, way: Split, ranks: int) -> list[Tensor]:
    match way:
        case Copied():
            return [tensor] * ranks
        case ByRows(axis):
            return [tensor.slice_rows(start, stop) for start, stop in axis.ranges(ranks)]
        case ByColumns(axis):
            return [_slice_columns(tensor, start, stop) for start, stop in axis.ranges(ranks)]


def _slice_columns(tensor: Tensor, start: int, stop: int) -> Tensor:
    return replace(tensor.map(lambda weight: weight.slice_columns(start, stop)), shape=(tensor.shape[0], stop - start))


def _fold_permutations(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Puts the rows of an act-order matrix's sources in the order in which it reads them, so it needs no order."""
    tensors = dict(checkpoint.tensors)
    for spec in checkpoint.tensor_specs:
        if not isinstance(spec.split, ByColumns) or not spec.split.sources:
            continue
        if (order := tensors[spec.name].sample().permutation) is None:
            continue
        tensors[spec.name] = tensors[spec.name].map(lambda weight: replace(weight, permutation=None))
        tensors[spec.name + ORDER_SUFFIX] = Tensor.of_floats(order.astype("float32"))
        for source in map(spec.sibling, spec.split.sources):
            for name in (source, f"{source}.bias"):
                if name in tensors:
                    tensors[name] = tensors[name].take_rows(order.astype("intp"))
    return tensors
