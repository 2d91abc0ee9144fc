"""Each kind of block, described in `Ops`. The loader has a function for each that lists its tensors."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Generic, Self

from quantmesh_infer.model.shard import Shard
from quantmesh_kernels.ops import Activation, Attention, KvCache, Linear, Mlp, Norm, Ops, V
from quantmesh_protos.v1.model_pb2 import ModelSpec

if TYPE_CHECKING:
    from quantmesh_kernels.communicator import Communicator

_ACTIVATIONS: dict[int, Activation] = {ModelSpec.Mlp.SILU: "silu", ModelSpec.Mlp.GELU_TANH: "gelu_tanh"}


@dataclass(frozen=True)
class Scope(Generic[V]):
    """What a block works with: the ops, this rank's tensors under a prefix, and the other ranks if there are any."""

    ops: Ops[V]
    shard: Shard
    comm: "Communicator | None"
    prefix: str = ""

    def under(self, prefix: str) -> Self:
        return replace(self, prefix=self.prefix + prefix)

    def weights(self, name: str) -> Linear:
        return Linear(self.shard.matrices[self.prefix + name], self.shard.vectors.get(f"{self.prefix}{name}.bias"))

    def linear(self, x: V, *names: str) -> list[V]:
        return self.ops.linear(x, [self.weights(name) for name in names])

    def norm(self, x: V, name: str, spec: ModelSpec.Norm) -> V:
        weight, bias = self.shard.vectors[self.prefix + name], self.shard.vectors.get(f"{self.prefix}{name}.bias")
        return self.ops.norm(x, Norm(weight, bias, spec.epsilon, spec.kind == ModelSpec.Norm.LAYER))

    def all_reduce(self, x: V) -> V:
        return self.ops.all_reduce(x, self.comm) if self.comm else x

    def all_gather(self, x: V, matrix: str) -> V:
        """Joins the ranks' outputs of a matrix that is split by rows."""
        return self.ops.all_gather(x, self.shard.rows_by_rank(self.prefix + matrix), self.comm) if self.comm else x


def declare_kv_cache(layer: int, spec: ModelSpec.Attention, shard: Shard | None) -> KvCache:
    """Declares an attention layer's cache: one rank's, or without a shard the whole of it."""
    heads = shard.matrices[f"layers.{layer}.key"].shape[0] // spec.head_size if shard else spec.kv_heads
    return KvCache(layer, heads, spec.head_size, spec.window)


def attention(scope: Scope[V], x: V, spec: ModelSpec.Attention, cache: KvCache, rope_tables: Sequence[V]) -> V:
    """Gives this rank's heads, before the output projection."""
    ops = scope.ops
    queries, keys, values = scope.linear(x, "query", "key", "value")
    if spec.HasField("qk_norm"):
        queries = scope.norm(queries, "query_norm", spec.qk_norm)
        keys = scope.norm(keys, "key_norm", spec.qk_norm)
    if spec.HasField("rope"):
        queries = ops.rope(queries, rope_tables[spec.rope], spec.head_size)
        keys = ops.rope(keys, rope_tables[spec.rope], spec.head_size)
    if spec.query_growth:
        queries = ops.scale_by_position(queries, spec.query_growth, spec.query_growth_period)
    return ops.attention(queries, keys, values, ops.kv_cache(cache), Attention(spec.scale, spec.soft_cap))


def output_projection(scope: Scope[V], heads: V, hidden_size: int) -> V:
    """Projects the ranks' heads to one update of the residual."""
    if scope.weights("output").weight.shape[0] == hidden_size:
        [partial] = scope.linear(heads, "output")
        return scope.all_reduce(partial)
    [own_rows] = scope.linear(scope.all_gather(heads, "query"), "output")  # act-order: it is split by rows
    return scope.all_gather(own_rows, "output")


def mlp(scope: Scope[V], x: V, spec: ModelSpec.Mlp) -> V:
    """Gives this rank's term of the MLP's output."""
    own = _mlp_weights(scope, spec)
    [result] = scope.ops.linear(scope.ops.gated_linear(x, own.first, own.second, own.activation), [own.down])
    return result


def experts(scope: Scope[V], x: V, spec: ModelSpec.Experts) -> V:
    """Gives this rank's term of the routed experts' output."""
    [logits] = scope.linear(x, "router")
    routes = scope.ops.route(logits, spec.active, spec.renormalize)
    each = [_mlp_weights(scope.under(f"experts.{index}."), spec.mlp) for index in range(spec.count)]
    return scope.ops.moe(x, routes, each)


def _mlp_weights(scope: Scope[V], spec: ModelSpec.Mlp) -> Mlp:
    up = scope.weights("up")
    first, second = (scope.weights("gate"), up) if spec.gated else (up, None)
    return Mlp(first, second, _ACTIVATIONS[spec.activation], scope.weights("down"))
