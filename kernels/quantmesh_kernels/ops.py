"""The ops that a model is described in, and what a back end makes of a description."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from quantmesh_kernels.packing import PackedWeight

if TYPE_CHECKING:  # it needs the native extension
    from quantmesh_kernels.communicator import Communicator

PAGE = 16  # positions in a page of the KV cache

Floats = NDArray[np.float32]
Activation = Literal["silu", "gelu_tanh"]
V = TypeVar("V")


@dataclass(frozen=True, eq=False)
class Linear:
    weight: PackedWeight
    bias: Floats | None = None


@dataclass(frozen=True, eq=False)
class Norm:
    """RMS norm, or layer norm with `centre`. A weight narrower than the input applies to each head."""

    weight: Floats
    bias: Floats | None
    epsilon: float
    centre: bool = False


@dataclass(frozen=True)
class Attention:
    layer: int  # names its KV cache
    head_size: int
    scale: float
    window: int = 0  # positions that a token sees, its own included; 0: all
    cap: float = 0.0


class Ops(Protocol[V]):
    """A value `V` is a float32 matrix with a row for each token of the step."""

    def embed(self, table: PackedWeight, first: int = 0, vocabulary: int = 0) -> V:
        """The table's row for each token. If it is a part of a vocabulary, from `first` on, other tokens get zeros."""

    def select(self, x: V) -> V:
        """Only the rows of the batch's selected tokens."""

    def linear(self, x: V, linears: Sequence[Linear]) -> list[V]:
        """Several products of one input. Their formats may differ."""

    def gated_linear(self, x: V, first: Linear, second: Linear | None, activation: Activation) -> V:
        """`activation(first(x))`, times `second(x)` if there is one."""

    def norm(self, x: V, norm: Norm) -> V: ...

    def add(self, a: V, b: V) -> V: ...

    def scale(self, x: V, factor: float, cap: float = 0.0) -> V:
        """`x * factor`, then `cap * tanh(x / cap)` unless `cap` is zero."""

    def rope_table(self, frequencies: Floats, magnitude: float) -> V:
        """The cosines, then the sines, of each token's position times the frequencies."""

    def rope(self, x: V, table: V, head_size: int) -> V:
        """Turn the pairs (i, i + n) of each head, where n is the number of frequencies."""

    def attention(self, queries: V, keys: V, values: V, attention: Attention) -> V:
        """Store the keys and values in the cache, then attend causally over what it holds."""

    def moe(self, x: V, logits: V, experts: Sequence["Mlp"], active: int, renormalize: bool) -> V:
        """The sum of each token's `active` likeliest experts, by their softmax. `renormalize` makes that sum to one."""

    def all_reduce(self, x: V, comm: "Communicator") -> V:
        """The sum over the ranks."""

    def all_gather(self, x: V, widths: Sequence[int], comm: "Communicator") -> V:
        """The ranks' values side by side."""


@dataclass(frozen=True, eq=False)
class Mlp:
    first: Linear
    second: Linear | None
    activation: Activation
    down: Linear

    def __call__(self, ops: Ops[V], x: V) -> V:
        return ops.linear(ops.gated_linear(x, self.first, self.second, self.activation), [self.down])[0]


class Segment(NamedTuple):
    """The part of one sequence that a step computes."""

    position: int  # of its first token
    tokens: int
    pages: Sequence[int]  # the whole sequence's, in order


@dataclass(frozen=True)
class Batch:
    tokens: Sequence[int]  # segment after segment
    segments: Sequence[Segment]
    selected: Sequence[int]  # the indexes in `tokens` whose results are wanted


@dataclass(frozen=True)
class StepConfig:
    max_tokens: int  # in one step
    pages: int
    kv_dtype: str = "float16"
    int8_activations: bool = True
    threads: int = 1


# Describes a model, and returns its result for the selected tokens.
Description = Callable[[Ops[Any]], Any]
# Runs a description on one batch. It owns the KV cache.
Step = Callable[[Batch], Floats]
