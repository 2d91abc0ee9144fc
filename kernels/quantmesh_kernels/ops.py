"""The ops that a model is described in, and what a back end makes of a description."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from quantmesh_kernels.batch import Batch
from quantmesh_kernels.packing import PackedWeight

# The communicator needs the native extension.
if TYPE_CHECKING:
    from quantmesh_kernels.communicator import Communicator

PAGE = 16  # The positions in one page of the KV cache.

Floats = NDArray[np.float32]
# "clamped_swiglu" of x, with a factor y, is x' * sigmoid(1.702 * x') * (clamp(y, -7, 7) + 1), where x' is min(x, 7).
# Only a back end with `ExtendedOps` has the last four:
# - "limited_swiglu" is silu(min(x, 10)) * clamp(y, -10, 10).
# - "capped_swiglu" is 4 tanh(x / 4) * sigmoid(x) * 25 tanh(y / 25).
# - "signed_root" is sign(x) * sqrt(max(|x|, 1e-6)), and "root_softplus" is sqrt(softplus(x)).
Activation = Literal[
    "identity",
    "silu",
    "gelu",
    "gelu_tanh",
    "sigmoid",
    "relu_squared",
    "clamped_swiglu",
    "limited_swiglu",
    "capped_swiglu",
    "signed_root",
    "root_softplus",
]
SWIGLU_SLOPE = 1.702
SWIGLU_LIMIT = 7.0
LIMITED_SWIGLU_LIMIT = 10.0
SWIGLU_GATE_CAP = 4.0
SWIGLU_UP_CAP = 25.0
V = TypeVar("V")


@dataclass(frozen=True, eq=False)
class Linear:
    weight: PackedWeight
    bias: Floats | None = None
    name: str = ""  # An adapter finds the matrix by this name. Experts have none.


@dataclass(frozen=True, eq=False)
class Norm:
    """RMS norm, or layer norm with `centre`. A weight narrower than the input applies to each head."""

    weight: Floats
    bias: Floats | None
    epsilon: float
    centre: bool = False
    groups: int = 1  # The weight has this many equal parts, which are normalized separately.


@dataclass(frozen=True, eq=False)
class Mlp:
    """`down(activation(first(x)) * second(x))`, or without `second` the same with no factor."""

    first: Linear
    second: Linear | None
    activation: Activation
    down: Linear


@dataclass(frozen=True)
class KvCache:
    """Declares the keys and values that one layer keeps."""

    layer: int
    heads: int
    head_size: int
    window: int = 0  # The positions that a token sees, itself included. Zero means all.

    @property
    def key(self) -> Hashable:
        return self.layer

    @property
    def shape(self) -> tuple[str, int, int]:
        """Only caches of one shape can share memory."""
        return "kv", self.heads, self.head_size

    def page_bytes(self, dtype: str) -> int:
        """Gives the size of one page of it. A head of integers has a float32 scale."""
        head = {"int8": 1, "float32": 4}.get(dtype, 2) * self.head_size + (4 if dtype.startswith("int") else 0)
        return 2 * PAGE * self.heads * head


@dataclass(frozen=True)
class EntryCache:
    """Declares a row of float32 that a layer keeps for each group of `period` neighbouring positions."""

    layer: int
    name: str
    period: int
    size: int
    window: ClassVar[int] = 0

    @property
    def key(self) -> Hashable:
        return self.layer, self.name

    @property
    def shape(self) -> tuple[str, int, int]:
        return "entries", self.period, self.size

    def page_bytes(self, dtype: str) -> int:
        return 4 * math.ceil(PAGE / self.period) * self.size


PagedCache = KvCache | EntryCache


@dataclass(frozen=True)
class StateCache:
    """Declares a float32 matrix that a recurrent layer keeps for each sequence. It begins as zeros."""

    layer: int
    name: str
    rows: int
    columns: int

    @property
    def slot_bytes(self) -> int:
        return 4 * self.rows * self.columns


@dataclass(frozen=True, eq=False)
class Convolution:
    """A filter for each column, over the positions."""

    taps: Floats  # [column, tap], the oldest first
    bias: Floats | None = None
    activation: Activation = "silu"


@dataclass(frozen=True, eq=False)
class Recurrence:
    """The constants of a recurrent layer's scan, with an entry for each value head."""

    decay: Floats  # Each is negative.
    time_bias: Floats
    key_size: int


class Placement(NamedTuple):
    """Where a KV cache lies. Caches of different groups may share a slab, since no page is in two groups at once."""

    group: int  # The cache uses this group's page tables.
    slab: int


@dataclass(frozen=True, eq=False)
class Attention:
    scale: float
    cap: float = 0.0
    # A sink is one more score for each query head, which counts only in the softmax's sum.
    sinks: Floats | None = None
    two_way: bool = False  # Whether a token also sees the later ones of its segment.
    sees_spans: bool = False  # Whether it also sees the later ones of its span, as an image's tokens may.


@dataclass(frozen=True, eq=False)
class Routing:
    """How a token's experts are chosen, and weighted, from the router's logits."""

    active: int
    renormalize: bool  # Whether the chosen scores are divided by their sum plus `epsilon`.
    epsilon: float = 0.0
    sigmoid: bool = False  # Whether a sigmoid gives the scores, in place of a softmax.
    # It is added to sigmoid scores for the choice of experts, and not for their weights.
    bias: Floats | None = None
    # With sigmoid scores, only the experts of the best groups can be chosen. A group counts as its best two.
    groups: int = 1
    active_groups: int = 1
    scales: Floats | None = None  # Each expert's weight is finally multiplied by its scale.


class Routes(NamedTuple, Generic[V]):
    """Each token's experts and their weights, both `[token, active]`."""

    experts: V
    weights: V


class UnsupportedOpError(Exception):
    """A back end refuses an op while it records it. The message says why."""


class Ops(Protocol[V]):
    """What a back end provides. A value `V` is a float32 matrix with a row for each token of the step."""

    def embed(self, table: PackedWeight, first: int = 0, vocabulary: int = 0) -> V:
        """The table's row for each token. If it is a part of a vocabulary, from `first` on, other tokens get zeros."""

    def input(self, name: str, width: int) -> V:
        """The batch's array of that name."""

    def overlay(self, x: V, name: str, adds: bool = False) -> V:
        """`x`, in which each image token has its row of the batch's array of that name, or if it `adds` the sum."""

    def select(self, x: V) -> V:
        """Only the rows of the batch's selected tokens."""

    def columns(self, x: V, indexes: Sequence[int]) -> V:
        """Those columns, in that order."""

    def concat(self, a: V, b: V) -> V:
        """The columns of `a`, then those of `b`."""

    def linear(self, x: V, linears: Sequence[Linear]) -> list[V]:
        """Several products of one input. Their formats may differ."""

    def linear_by_head(self, x: V, weight: PackedWeight, heads: int) -> V:
        """Each head of `x` times its own equal share of the rows, which is a whole number of panels."""

    def gated_linear(self, x: V, first: Linear, second: Linear | None, activation: Activation) -> V:
        """`activation(first(x))`, times `second(x)` if there is one."""

    def norm(self, x: V, norm: Norm) -> V: ...

    def add(self, a: V, b: V) -> V: ...

    def scale(self, x: V, factor: float, cap: float = 0.0) -> V:
        """`x * factor`, then `cap * tanh(x / cap)` unless `cap` is zero."""

    def clamp(self, x: V, least: float, most: float) -> V: ...

    def scale_by_position(self, x: V, growth: float, period: int) -> V:
        """`x * (1 + growth * ln(1 + position // period))`."""

    def choose_by_length(self, short: V, long: V, limit: int) -> V:
        """Each token's row of `short`, or its row of `long` if its sequence has more than `limit` tokens."""

    def rope_table(self, frequencies: Floats, magnitude: float) -> V:
        """The cosines, then the sines, of each token's position times the frequencies. `rope_offsets` counts."""

    def rope(self, x: V, table: V, head_size: int) -> V:
        """Rotates the pairs (i, i + n) of each head, where n is the number of frequencies."""

    def kv_cache(self, cache: KvCache) -> Any:
        """A handle to the cache, which the step keeps from batch to batch."""

    def attention(self, queries: V, keys: V, values: V, cache: Any, attention: Attention) -> V:
        """Stores the keys and values in the cache of that handle, then attends causally over what it holds."""

    def attend_selected(self, queries: V, cache: Any, attention: Attention) -> V:
        """The selected tokens' attention, over a cache that an earlier `attention` has stored this step in."""

    def state_cache(self, cache: StateCache) -> Any:
        """A handle to the state, which the step keeps in each of the batch's state slots."""

    def causal_conv(self, x: V, convolution: Convolution, state: Any) -> V:
        """The state is the last inputs, `[taps - 1, column]`."""

    def delta_rule(self, queries: V, keys: V, values: V, alpha: V, beta: V, rule: Recurrence, state: Any) -> V:
        """For each value head, token by token, with the state `S`, which is `[heads * key size, value size]`:

            S *= exp(decay * softplus(alpha + time_bias))
            S += key (x) (sigmoid(beta) * (value - S' key))
            result = S' query

        Neighbouring value heads share a head of the queries and keys.
        """

    def selective_scan(self, queries: V, keys: V, values: V, times: V, rule: Recurrence, skip: Floats, state: Any) -> V:
        """Mamba2's scan, laid out as `delta_rule`. With `step = softplus(times + time_bias)`:

        S = S * exp(decay * step) + key (x) (step * value)
        result = S' query + skip * value
        """

    def gate(self, x: V, gates: V, activation: Activation) -> V:
        """`x * activation(gates)`. Each gate serves an equal share of the columns, such as one or a head."""

    def route(self, logits: V, routing: Routing) -> Routes[V]: ...

    def moe(self, x: V, routes: Routes[V], experts: Sequence[Mlp]) -> V:
        """The weighted sum of each token's experts. They have one shape and activation, and any formats."""

    def all_reduce(self, x: V, comm: "Communicator") -> V:
        """The sum over the ranks."""

    def all_gather(self, x: V, widths: Sequence[int], comm: "Communicator") -> V:
        """The ranks' values side by side."""


@dataclass(frozen=True)
class StepConfig:
    """The limits and choices that a description is compiled under."""

    max_tokens: int  # The most tokens in one step.
    pages: int
    kv_dtype: str = "float16"
    int8_activations: bool = True
    threads: int = 1
    placements: Mapping[Hashable, Placement] = field(default_factory=dict)  # The keys are those of the caches.
    state_slots: int = 1

    def place(self, cache: PagedCache) -> Placement:
        """Without `placements`, there is one group, and each layer has a slab of its own."""
        return self.placements[cache.key] if self.placements else Placement(0, cache.layer)


# Describes a model, and names its outputs. Each has a row for each token, or for each selected one.
Description = Callable[[Ops[Any]], Mapping[str, Any]]
# Runs a description on one batch, and gives those outputs. It owns the caches.
Step = Callable[[Batch], Mapping[str, Floats]]


class CacheMemory(Protocol):
    """The pages of a model's KV caches, or its state slots, as bytes whose layout only the back end knows.

    Any thread may copy an item that no step is writing to. A copy has ended when its call returns.
    """

    @property
    def item_bytes(self) -> int: ...

    @property
    def batch_items(self) -> int:
        """How many items are best written at once."""

    def read(self, index: int, item: NDArray[np.uint8]) -> None: ...

    def write(self, indexes: Sequence[int], items: NDArray[np.uint8]) -> None:
        """Takes a row of `items` for each index."""


class AdaptableStep(Protocol):
    """A `Step` whose batches may name adapters. `adapters.py` describes an adapter's arrays."""

    def add_adapter(self, number: int, arrays: Mapping[str, Floats]) -> None:
        """Raises `MemoryError` if the device has no room for it."""

    def remove_adapter(self, number: int) -> None: ...
