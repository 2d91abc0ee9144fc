"""Divides a model's layers among the stages of a pipeline, in proportion to their memory.

A step passes stages 1, 2 and so on, and ends in stage 0, whose first rank schedules and samples. So stage 1 has the
embedding, and stage 0 has the last layers, the head, and whatever else only rank 0 uses. A tied embedding is on both.
"""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from quantmesh_loader.checkpoint import Tensor
from quantmesh_loader.entries.shard import Contents, Matrix, Plan
from quantmesh_loader.quant.budget import memory_bytes
from quantmesh_protos.entry import has_head, stage_layers
from quantmesh_protos.errors import invalid
from quantmesh_protos.v1.model_pb2 import Manifest, ModelSpec

_EMBEDDING = ("embedding", "embedding_norm")
_LAYER_INPUTS = ("layer_embedding", "layer_projection", "layer_projection_norm")


@dataclass(frozen=True)
class LayerSizes:
    """What a stage has to store for each of its layers."""

    # The keys are sets of layers. A stage that has any of those stores that many bytes.
    by_layers: Mapping[frozenset[int], int]
    count: int
    # The layers can be cut before each of these.
    possible_cuts: Sequence[int]

    @classmethod
    def measure(cls, spec: ModelSpec, contents: Contents) -> "LayerSizes":
        """Reads a row of one matrix of each shape and format."""
        by_layers: dict[frozenset[int], int] = {}
        by_kind: dict[object, int] = {}
        for name, item in contents.items():
            tensor = item.tensor if isinstance(item, Matrix) else item
            assert isinstance(tensor, Tensor)
            kind = (tensor.format, tensor.shape, isinstance(item, Matrix))
            if kind not in by_kind:
                by_kind[kind] = memory_bytes(tensor, isinstance(item, Matrix))
            layers = _layers_that_need(spec, name)
            by_layers[layers] = by_layers.get(layers, 0) + by_kind[kind]
        return cls(by_layers, len(spec.layers), _possible_cuts(spec))

    def stage_bytes(self, start: int, stop: int) -> int:
        return sum(size for layers, size in self.by_layers.items() if any(start <= layer < stop for layer in layers))

    def largest_stage(self, stages: int) -> int:
        """Gives the bytes of the largest of so many stages, if they have equal shares."""
        bounds = [0, *self.choose_cuts([1] * stages), self.count]
        return max(itertools.starmap(self.stage_bytes, itertools.pairwise(bounds)))

    def choose_cuts(self, shares: Sequence[int]) -> list[int]:
        """Finds the cuts that come nearest to the stages' shares, which is where the sum of bytes² / share is least."""
        if len(shares) > (most := len(self.possible_cuts) + 1):
            raise invalid("pipeline_parallel_size", f"this model has at most {most} stages, not {len(shares)}")
        stage_bytes = functools.cache(self.stage_bytes)
        *earlier_shares, last_share = [*shares[1:], shares[0]]
        # For each place at which the stages so far may end, this has the least sum, and the cuts that give it.
        best: dict[int, tuple[float, list[int]]] = {0: (0, [])}

        def best_ending_at(stop: int, share: int) -> tuple[float, list[int]]:
            choices = (
                (cost + stage_bytes(start, stop) ** 2 / share, [*cuts, stop])
                for start, (cost, cuts) in best.items()
                if start < stop
            )
            return min(choices, default=(math.inf, []))

        for share in earlier_shares:
            best = {cut: best_ending_at(cut, share) for cut in self.possible_cuts}
        return best_ending_at(self.count, last_share)[1][:-1]


def plan_with_stages(plan: Plan, shares: Sequence[int]) -> Plan:
    """Takes a plan whose ranks have all the layers, and gives one that has such ranks for each stage."""
    if len(shares) == 1:
        return plan
    spec = plan.manifest.spec
    sizes = LayerSizes.measure(spec, plan.ranks[0])
    cuts = sizes.choose_cuts(shares)
    plan.manifest.total_bytes = len(plan.ranks) * sum(sizes.by_layers.values())
    plan.manifest.layer_cuts[:] = cuts
    one_rank_each = Manifest(spec=spec, layer_cuts=cuts, shards=[Manifest.Shard()] * len(shares))
    ranks = []
    for stage in range(len(shares)):
        layers = set(stage_layers(one_rank_each, stage))
        for contents in plan.ranks:
            ranks.append({name: item for name, item in contents.items() if _layers_that_need(spec, name) & layers})
    return replace(plan, ranks=ranks)


def _layers_that_need(spec: ModelSpec, name: str) -> frozenset[int]:
    """A tensor outside the layers goes with the first one, with the last one, or with both."""
    module, _, rest = name.partition(".")
    last = len(spec.layers) - 1
    if module == "layers":
        return frozenset([int(rest.partition(".")[0])])
    if module in _EMBEDDING and (spec.tied_embedding or has_head(spec)):
        return frozenset([0, last])
    return frozenset([0 if module in _EMBEDDING + _LAYER_INPUTS else last])


def _possible_cuts(spec: ModelSpec) -> list[int]:
    """A layer that reads another's cache stays in that one's stage, and so does an assistant. A loop stays whole.

    The last stage also needs the last layer that writes a cache, after which only the selected tokens go on.
    """
    readers = [layer for layer in (*spec.layers, *spec.assistant.layers) if layer.attention.HasField("cache_of")]
    mixers = [
        index
        for index, layer in enumerate(spec.layers)
        if layer.WhichOneof("mixer") and not layer.HasField("prediction")
    ]
    last_cut = min([mixers[-1], *(layer.attention.cache_of for layer in readers)])
    loop = spec.block_residual
    return [cut for cut in range(1, last_cut + 1) if not loop.loop_start < cut < loop.loop_end]
