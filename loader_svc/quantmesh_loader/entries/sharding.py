"""Splits a checkpoint among ranks, before packing, so that no format needs code of its own.

Attention is split by heads, the MLP by its hidden units, and the embedding and head by vocabulary. The ranks' outputs
of "output" and "down" are then summed. Everything else is copied to every rank.
"""

import itertools
from collections.abc import Mapping
from dataclasses import replace

from quantmesh_kernels.cpu_codes import TILE
from quantmesh_kernels.panels import PANEL
from quantmesh_loader.checkpoint import Tensor
from quantmesh_protos.errors import InvalidArgumentError
from quantmesh_protos.v1.model_pb2 import ModelSpec

Range = tuple[int, int]


def split(spec: ModelSpec, tensors: Mapping[str, Tensor], ranks: int) -> list[Mapping[str, Tensor]]:
    if ranks == 1:
        return [tensors]
    if ranks > (most := min(spec.heads, spec.mlp_size // TILE, spec.hidden_size // TILE, spec.vocab_size // TILE)):
        raise InvalidArgumentError(
            f"tensor_parallel_size: this model can be split among at most {most} ranks, not {ranks}"
        )
    tensors = _fold_permutations(tensors)
    queries, keys = ([(a * spec.head_size, b * spec.head_size) for a, b in each] for each in _heads(spec, ranks))
    vocabulary, units, hidden = (_aligned(size, ranks) for size in (spec.vocab_size, spec.mlp_size, spec.hidden_size))
    by_rows = {"embedding": vocabulary, "head": vocabulary, "query": queries, "key": keys, "value": keys}
    by_rows |= {"gate": units, "up": units}
    by_columns = {"output": queries, "down": units}

    shards: list[dict[str, Tensor]] = [{} for _ in range(ranks)]
    for name, tensor in tensors.items():
        weight = name.removesuffix(".bias")
        role = weight.rpartition(".")[2]
        # Heads would cut an act-order projection into ragged groups, so it reads all heads and is split by rows.
        gathers = role == "output" and tensors[weight].sample().permutation is not None
        for rank, shard in enumerate(shards):
            if gathers or role in by_rows:
                shard[name] = tensor.slice_rows(*(hidden if gathers else by_rows[role])[rank])
            elif role not in by_columns:
                shard[name] = tensor
            elif name == weight:
                shard[name] = _slice_columns(tensor, *by_columns[role][rank])
            elif rank == 0:  # a bias joins the sum once
                shard[name] = tensor
    return list(shards)


def _even(count: int, parts: int) -> list[Range]:
    return list(itertools.pairwise(-(-count * part // parts) for part in range(parts + 1)))


def _aligned(size: int, ranks: int) -> list[Range]:
    unit = PANEL if size >= PANEL * ranks else TILE
    return [(start * unit, min(stop * unit, size)) for start, stop in _even(-(-size // unit), ranks)]


def _heads(spec: ModelSpec, ranks: int) -> tuple[list[Range], list[Range]]:
    """Each rank's query heads and KV heads. With fewer KV heads than ranks, several ranks hold a copy of one."""
    group = spec.heads // spec.kv_heads
    if ranks <= spec.kv_heads:
        keys = _even(spec.kv_heads, ranks)
        return [(start * group, stop * group) for start, stop in keys], keys
    sharers = [stop - start for start, stop in _even(ranks, spec.kv_heads)]
    parts = [(head, part) for head, count in enumerate(sharers) for part in _even(group, count)]
    return [(head * group + a, head * group + b) for head, (a, b) in parts], [(head, head + 1) for head, _ in parts]


def _slice_columns(tensor: Tensor, start: int, stop: int) -> Tensor:
    return replace(tensor.map(lambda weight: weight.slice_columns(start, stop)), shape=(tensor.shape[0], stop - start))


def _fold_permutations(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Puts the rows of gate and up in the order in which an act-order down projection reads them."""
    folded = dict(tensors)
    for name, tensor in tensors.items():
        if name.endswith(".down") and (order := tensor.sample().permutation) is not None:
            folded[name] = tensor.map(lambda weight: replace(weight, permutation=None))
            for source in (name.removesuffix("down") + part for part in ("gate", "up", "gate.bias", "up.bias")):
                if source in tensors:
                    folded[source] = tensors[source].take_rows(order.astype("intp"))
    return folded
