"""Further ops, which the newest families need and only the CPU back end has.

They serve residual streams, sparse and pooled attention, attention with a bias by distance, and embeddings of n-grams.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from quantmesh_kernels.ops import Activation, Attention, EntryCache, Floats, Ops, Routes, Routing, V
from quantmesh_kernels.packing import PackedWeight

# The state of `pool_groups` has this many rows for each group that is being pooled.
POOL_STATE_ROWS = 3


@dataclass(frozen=True)
class NgramHash:
    """An n-gram's hash is the XOR of its tokens times their multipliers, of which the latest token has the first.

    The heads are divided evenly among the lengths from 2 on. Each has a range of the table, and takes the hash modulo
    the size of that. Whatever comes before the text, or before its last `end_token`, counts as that token.
    """

    multipliers: Sequence[int]
    table_sizes: Sequence[int]
    end_token: int


@runtime_checkable
class ExtendedOps(Ops[V], Protocol[V]):
    def constant(self, like: V, values: Floats) -> V:
        """The same values in each row that `like` has."""

    def activate(self, x: V, activation: Activation) -> V: ...

    def dot_heads(self, a: V, b: V, head_size: int) -> V:
        """The dot product of each head of `a` with the same head of `b`, or with its only one."""

    def weighted_sum(self, parts: V, weights: V, width: int, onto: V | None = None) -> V:
        """Sums of parts of that width, side by side, plus any `onto`. A token's weights are `[part, sum]`."""

    def softmax(self, x: V, size: int) -> V:
        """The softmax of each run of so many columns."""

    def sinkhorn(self, x: V, size: int, rounds: int, epsilon: float) -> V:
        """Adds `epsilon` to each token's square matrix, and scales its rows and its columns in turn to sum to one.

        The first round leaves the rows as they are. Each sum has `epsilon` added.
        """

    def clip_length(self, x: V, head_size: int, limit: float) -> V:
        """Scales each head that is longer than `limit` down to that Euclidean length."""

    def scale_by_log_position(self, x: V, growth: float, start: int) -> V:
        """`x * (1 + growth * ln(max(1, (position + 1) / start)))`."""

    def group_rope_table(self, frequencies: Floats, magnitude: float, period: int) -> V:
        """As `rope_table`, for the first position of each token's group of `period`."""

    def rope_at_end(self, x: V, table: V, head_size: int, undoes: bool = False) -> V:
        """Rotates neighbouring pairs at the end of each head, or if it `undoes` rotates them back."""

    def route_scores(self, scores: V, routing: Routing, by_token: Floats | None) -> Routes[V]:
        """As `route`, for scores that are already computed. `by_token` fixes the experts of each token id."""

    def pool_groups(self, values: V, gates: V, bias: Floats, state: Any) -> V:
        """For each column, the mean of the values so far in a token's group, weighted by the softmax of the gates.

        `bias` has a row for each place in a group, which is added to the gates. If the values are twice as wide as
        the state, the groups overlap: their first half joins the next group, and only the second their own.
        """

    def entry_cache(self, cache: EntryCache) -> Any:
        """A handle to the cache. The description must already have a recurrent state, which rules trees out."""

    def store_entries(self, x: V, cache: Any) -> None:
        """Stores the row of each token that ends a group, as that group's entry."""

    def choose_entries(self, queries: V, weights: V, cache: Any, count: int) -> V:
        """The indexes of a token's `count` best whole groups, in their order, and then -1 if there are fewer.

        A group's score is the weighted sum over the heads of `relu(query . entry)`.
        """

    def attention_to_groups(
        self, queries: V, keys: V, values: V, cache: Any, attention: Attention, chosen: V, period: int
    ) -> V:
        """As `attention`, but a token sees only its chosen groups of `period` positions, and the unfinished one."""

    def attention_with_entries(
        self, queries: V, keys: V, cache: Any, attention: Attention, entries: Any, chosen: V | None
    ) -> V:
        """As `attention`, where keys are values too. A token also sees its chosen entries, or those of all groups."""

    def attention_by_distance(
        self, queries: V, keys: V, values: V, cache: Any, attention: Attention, features: V, table: Floats, sinks: V
    ) -> V:
        """As `attention`, with a sink for each token and head, and a bias for each score.

        That is the product of the head's features and the `table`, which is `[feature, distance]`. Beyond it, it is 0.
        """

    def embed_ngrams(self, parts: Sequence[tuple[int, PackedWeight]], hashing: NgramHash, state: Any) -> V:
        """Each head's row for the n-gram that ends with a token. The state has a value for each earlier token.

        The parts of the table are in order, each with its first row. A row that none of them has gives zeros.
        """
