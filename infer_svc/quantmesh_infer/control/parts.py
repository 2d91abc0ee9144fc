"""Works out what each node has to store of a replica."""

import collections
import math
from collections.abc import Sequence
from dataclasses import dataclass

from quantmesh_protos.v1.loader_pb2 import Part

# A stage's share is rounded to this many parts of the largest, so that nodes of nearly one size get the same layers.
_SHARE_STEPS = 16


@dataclass(frozen=True)
class NodePart:
    """One node's part of a replica. Its last two fields are those of `Part`."""

    node_id: str
    ranks: tuple[int, ...] = ()
    stage_shares: tuple[int, ...] = ()

    @property
    def content(self) -> str:
        """Says what it holds, on whichever node."""
        return f"{list(self.ranks)} of {list(self.stage_shares)}"

    @property
    def key(self) -> str:
        return f"{self.node_id}/{self.content}"

    def to_message(self) -> Part:
        return Part(ranks=self.ranks, stage_shares=self.stage_shares)


def node_of(key: str) -> str:
    return key.partition("/")[0]


def parts_by_rank(rank_nodes: Sequence[str], stage_shares: Sequence[int]) -> list[NodePart]:
    """Gives the part that holds each rank. A node that has all the ranks stores the entry that `pull` and `LLM` do."""
    ranks_by_node = collections.defaultdict(list)
    for rank, node_id in enumerate(rank_nodes):
        ranks_by_node[node_id].append(rank)
    is_split = len(ranks_by_node) > 1
    return [
        NodePart(node_id, tuple(ranks_by_node[node_id]) if is_split else (), tuple(stage_shares))
        for node_id in rank_nodes
    ]


def share_stages(rank_nodes: Sequence[str], device_bytes: Sequence[int], stages: int, uses_gpu: bool) -> list[int]:
    """Gives each stage a share of the layers, by the memory of its smallest rank. A node's ranks share its memory."""
    neighbours = collections.Counter(rank_nodes)
    by_rank = [
        size / (1 if uses_gpu else neighbours[node_id]) for node_id, size in zip(rank_nodes, device_bytes, strict=True)
    ]
    stage_size = len(by_rank) // stages
    by_stage = [min(by_rank[first : first + stage_size]) for first in range(0, len(by_rank), stage_size)]
    shares = [max(1, round(_SHARE_STEPS * size / max(by_stage))) for size in by_stage]
    return [share // math.gcd(*shares) for share in shares]
