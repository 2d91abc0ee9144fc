"""Each kind of block, described in `Ops`. The loader has a function for each that lists its tensors."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Generic, Self

import numpy as np

from quantmesh_infer.model.shard import Shard
from quantmesh_kernels.ops import (
    Activation,
    Attention,
    DeltaRule,
    Floats,
    KvCache,
    Linear,
    Mlp,
    Norm,
    Ops,
    StateCache,
    V,
)
from quantmesh_protos.v1.model_pb2 import ModelSpec

if TYPE_CHECKING:
    from quantmesh_kernels.communicator import Communicator

_ACTIVATIONS: dict[int, Activation] = {ModelSpec.Mlp.SILU: "silu", ModelSpec.Mlp.GELU_TANH: "gelu_tanh"}
_LENGTH_EPSILON = 1e-6  # added to a head's sum of squares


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

    def floats(self, name: str) -> Floats:
        return self.shard.vectors[self.prefix + name]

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
    gate_name = ["query_gate"] if spec.output_gate else []
    queries, *gates, keys, values = scope.linear(x, "query", *gate_name, "key", "value")
    if spec.HasField("qk_norm"):
        queries = scope.norm(queries, "query_norm", spec.qk_norm)
        keys = scope.norm(keys, "key_norm", spec.qk_norm)
    if spec.HasField("rope"):
        queries = ops.rope(queries, rope_tables[spec.rope], spec.head_size)
        keys = ops.rope(keys, rope_tables[spec.rope], spec.head_size)
    if spec.query_growth:
        queries = ops.scale_by_position(queries, spec.query_growth, spec.query_growth_period)
    heads = ops.attention(queries, keys, values, ops.kv_cache(cache), Attention(spec.scale, spec.soft_cap))
    return ops.gate(heads, gates[0], "sigmoid") if gates else heads


def declare_delta_states(layer: int, spec: ModelSpec.DeltaNet, shard: Shard | None) -> list[StateCache]:
    """Declares a delta net's states, for its three convolutions and then its rule: one rank's, or the whole of them."""
    keys, values = spec.key_heads * spec.key_size, spec.value_heads * spec.value_size
    if shard:
        keys, values = (shard.matrices[f"layers.{layer}.delta_{role}"].shape[0] for role in ("key", "value"))
    widths = {"query": keys, "key": keys, "value": values}
    histories = [StateCache(layer, role, spec.taps - 1, width) for role, width in widths.items()]
    return [*histories, StateCache(layer, "rule", values // spec.value_size * spec.key_size, spec.value_size)]


def delta_net(scope: Scope[V], x: V, spec: ModelSpec.DeltaNet, states: Sequence[StateCache]) -> V:
    """Gives this rank's value heads, before the output projection."""
    ops, (*histories, memory) = scope.ops, states
    roles = ("query", "key", "value", "gate", "beta", "alpha")
    *projected, gates, beta, alpha = scope.linear(x, *(f"delta_{role}" for role in roles))
    queries, keys, values = (
        ops.causal_conv(each, scope.floats(f"delta_{history.name}_filter"), ops.state_cache(history))
        for each, history in zip(projected, histories, strict=True)
    )
    queries = ops.norm(queries, _to_length(spec.key_size, spec.key_size**-0.5))
    keys = ops.norm(keys, _to_length(spec.key_size, 1))
    rule = DeltaRule(scope.floats("delta_decay"), scope.floats("delta_time_bias"), spec.key_size)
    heads = ops.delta_rule(queries, keys, values, alpha, beta, rule, ops.state_cache(memory))
    return ops.gate(scope.norm(heads, "delta_norm", spec.norm), gates, "silu")


def _to_length(size: int, length: float) -> Norm:
    """Makes the RMS norm that scales each head to a Euclidean length."""
    return Norm(np.full(size, length * size**-0.5, np.float32), None, _LENGTH_EPSILON / size)


def output_projection(scope: Scope[V], heads: V, hidden_size: int, output: str, by_heads: str) -> V:
    """Projects the ranks' heads to one update of the residual. `by_heads` names a matrix whose rows are split alike."""
    if scope.weights(output).weight.shape[0] == hidden_size:
        [partial] = scope.linear(heads, output)
        return scope.all_reduce(partial)
    [own_rows] = scope.linear(scope.all_gather(heads, by_heads), output)  # its input is permuted: it is split by rows
    return scope.all_gather(own_rows, output)


def mlp(scope: Scope[V], x: V, spec: ModelSpec.Mlp) -> V:
    """Gives this rank's term of the MLP's output."""
    own = _mlp_weights(scope, spec)
    [result] = scope.ops.linear(scope.ops.gated_linear(x, own.first, own.second, own.activation), [own.down])
    return scope.ops.gate(result, scope.linear(x, "mlp_gate")[0], "sigmoid") if spec.output_gate else result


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
