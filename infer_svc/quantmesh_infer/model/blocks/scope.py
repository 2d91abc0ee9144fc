"""What a block works with, and what the decoder needs of a mixer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Generic, Self

import numpy as np

from quantmesh_infer.model.shard import Shard
from quantmesh_kernels.extended_ops import ExtendedOps
from quantmesh_kernels.ops import Floats, Linear, Norm, Ops, PagedCache, StateCache, UnsupportedOpError, V
from quantmesh_protos.entry import ASSISTANT_PREFIX
from quantmesh_protos.v1.model_pb2 import ModelSpec
from quantmesh_protos.v1.vision_pb2 import VisionSpec

if TYPE_CHECKING:
    from quantmesh_kernels.communicator import Communicator


@dataclass(frozen=True)
class Scope(Generic[V]):
    """A block's view of the model: the ops, this rank's tensors under a prefix of their names, and the other ranks."""

    ops: Ops[V]
    shard: Shard
    comm: "Communicator | None"
    # There is a table for each of the spec's ropes, with a row for each token that the layer works on.
    rope_tables: Mapping[int, V] = field(default_factory=dict)
    # The caches are kept under this number. In a later pass of a loop, it is beyond the model's layers.
    layer: int = 0
    prefix: str = ""
    # Whether the tensors are those of the model's assistant.
    is_assistant: bool = False
    # This says in which layers an image's tokens see each other both ways.
    two_way: VisionSpec.TwoWay.ValueType = VisionSpec.NOWHERE
    # Some mixers read the residual again for their keys and values. This takes "key" or "value", and gives that input.
    read_input: Callable[[str], V] | None = None

    @property
    def extended(self) -> ExtendedOps[V]:
        if not isinstance(self.ops, ExtendedOps):
            raise UnsupportedOpError(f"only the CPU back end has the blocks of {self.shard.manifest.spec.architecture}")
        return self.ops

    def in_layer(self, layer: int, cache_number: int | None = None) -> Self:
        root = ASSISTANT_PREFIX if self.is_assistant else ""
        return replace(self, layer=layer if cache_number is None else cache_number, prefix=f"{root}layers.{layer}.")

    def in_assistant(self) -> Self:
        return replace(self, prefix=ASSISTANT_PREFIX, is_assistant=True)

    def under(self, prefix: str) -> Self:
        return replace(self, prefix=self.prefix + prefix)

    def weights(self, name: str) -> Linear:
        return Linear(self.shard.matrices[self.prefix + name], self.bias(name), self.prefix + name)

    def floats(self, name: str) -> Floats:
        return self.shard.vectors[self.prefix + name]

    def bias(self, name: str) -> Floats | None:
        return self.shard.vectors.get(f"{self.prefix}{name}.bias")

    def linear(self, x: V, *names: str) -> list[V]:
        """Multiplies one input by several matrices. They stay separate, so their formats may differ."""
        return self.ops.linear(x, [self.weights(name) for name in names])

    def norm(self, x: V, name: str, spec: ModelSpec.Norm, width: int = 0, groups: int = 1) -> V:
        """Applies a norm. Only a weightless one needs the `width`."""
        weight = np.ones(width, np.float32) if spec.weightless else self.floats(name)
        is_layer_norm = spec.kind == ModelSpec.Norm.LAYER
        return self.ops.norm(x, Norm(weight, self.bias(name), spec.epsilon, is_layer_norm, groups))

    def times(self, x: V, factors: Floats) -> V:
        """Multiplies each column by its factor."""
        return self.ops.gate(x, self.extended.constant(x, factors), "identity")

    def all_reduce(self, x: V) -> V:
        return self.ops.all_reduce(x, self.comm) if self.comm else x

    def all_gather(self, x: V, matrix: str) -> V:
        """Joins the ranks' outputs of a matrix that is split by rows."""
        return self.ops.all_gather(x, self.shard.rows_by_rank(self.prefix + matrix), self.comm) if self.comm else x

    def project(self, heads: V, output: str, by_heads: str) -> V:
        """Projects the ranks' heads to one update of the residual. `by_heads` names a matrix that is split like them.

        The `output` matrix is usually split by heads too. One whose columns are permuted, as by act-order, is split by
        rows instead, since a split by heads would leave ragged groups. Every rank then reads all heads.
        """
        model = self.shard.manifest.spec
        hidden_size = (model.assistant if self.is_assistant else model).hidden_size
        has_all_rows = self.weights(output).weight.shape[0] == hidden_size
        if has_all_rows:
            [partial_sum] = self.linear(heads, output)
            return self.all_reduce(partial_sum)
        [local_rows] = self.linear(self.all_gather(heads, by_heads), output)
        return self.all_gather(local_rows, output)


@dataclass(frozen=True)
class Mixer:
    """One kind of block that mixes tokens, such as attention. Each function ends with its message of `ModelSpec`."""

    # Declares what a layer keeps between steps: on a shard's rank, or without a shard in all.
    declare: Callable[[ModelSpec, int, Shard | None, Any], Sequence[PagedCache | StateCache]]
    # Takes the normalized residual, and gives this rank's heads.
    mix: Callable[[Scope[Any], Any, Any], Any]
    # Takes this rank's heads, and gives the update of the residual.
    project: Callable[[Scope[Any], Any, Any], Any]
