"""The ways in which a tensor is split among ranks."""

import itertools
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
        units = -(-self.size // unit)
        return [(start * unit, min(stop * unit, self.size)) for start, stop in _even(units, ranks)]


@dataclass(frozen=True)
class Heads:
    """An axis of query heads, or of KV heads. With fewer KV heads than ranks, several ranks hold a copy of one."""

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
            keys = _even(self.kv_heads, ranks)
            queries = [(start * group, stop * group) for start, stop in keys]
        else:
            keys, queries = [], []
            for head, (first_rank, end_rank) in enumerate(_even(ranks, self.kv_heads)):
                for start, stop in _even(group, end_rank - first_rank):
                    keys.append((head, head + 1))
                    queries.append((head * group + start, head * group + stop))
        return [(a * self.head_size, b * self.head_size) for a, b in (queries if self.of_queries else keys)]


@dataclass(frozen=True)
class Copied:
    """Every rank holds all of it."""


@dataclass(frozen=True)
class ByRows:
    """Each rank computes some of the outputs."""

    axis: Units | Heads


@dataclass(frozen=True)
class ByColumns:
    """Each rank reads some of the inputs, and the ranks' outputs are summed."""

    axis: Units | Heads
    # The roles in its block whose rows give its inputs, one for one. Reordering those can undo an activation order.
    sources: tuple[str, ...] = ()


Split = Copied | ByRows | ByColumns


def _even(count: int, parts: int) -> list[Range]:
    return list(itertools.pairwise(-(-count * part // parts) for part in range(parts + 1)))
