"""The ways in which a tensor is split among ranks."""

import itertools
import math
from dataclasses import dataclass

from quantmesh_kernels.cpu_codes import TILE
from quantmesh_kernels.panels import PANEL

Range = tuple[int, int]


@dataclass(frozen=True)
class Units:
    """An axis that may be cut between any two of the kernels' tiles."""

    size: int

    @property
    def most_ranks(self) -> int:
        return self.size // TILE

    def ranges(self, ranks: int) -> list[Range]:
        unit = PANEL if self.size >= PANEL * ranks else TILE
        units = math.ceil(self.size / unit)
        return [(start * unit, min(stop * unit, self.size)) for start, stop in _divide_evenly(units, ranks)]


@dataclass(frozen=True)
class Heads:
    """An axis of query heads if `of_queries`, and otherwise of KV heads.

    With fewer KV heads than ranks, several ranks hold a copy of each KV head, and divide its query heads.
    """

    heads: int
    kv_heads: int
    head_size: int
    of_queries: bool

    @property
    def size(self) -> int:
        return (self.heads if self.of_queries else self.kv_heads) * self.head_size

    @property
    def most_ranks(self) -> int:
        return self.heads

    def ranges(self, ranks: int) -> list[Range]:
        group = self.heads // self.kv_heads
        if ranks <= self.kv_heads:
            keys = _divide_evenly(self.kv_heads, ranks)
            queries = [(start * group, stop * group) for start, stop in keys]
        else:
            keys = []
            queries = []
            for head, (first_rank, end_rank) in enumerate(_divide_evenly(ranks, self.kv_heads)):
                for start, stop in _divide_evenly(group, end_rank - first_rank):
                    keys.append((head, head + 1))
                    queries.append((head * group + start, head * group + stop))
        head_ranges = queries if self.of_queries else keys
        return [(start * self.head_size, stop * self.head_size) for start, stop in head_ranges]


@dataclass(frozen=True)
class Copied:
    """Every rank holds all of it."""


@dataclass(frozen=True)
class ByRows:
    """Each rank computes some of the outputs. Megatron and vLLM call this column-parallel."""

    axis: Units | Heads


@dataclass(frozen=True)
class ByColumns:
    """Each rank reads some of the inputs, and the ranks' outputs are summed. Megatron calls this row-parallel."""

    axis: Units | Heads
    # The outputs of these roles of the same block are its inputs, one for one. So an act-order permutation of its
    # columns can be folded into their rows.
    sources: tuple[str, ...] = ()


Split = Copied | ByRows | ByColumns


def _divide_evenly(count: int, parts: int) -> list[Range]:
    bounds = [math.ceil(count * part / parts) for part in range(parts + 1)]
    return list(itertools.pairwise(bounds))
