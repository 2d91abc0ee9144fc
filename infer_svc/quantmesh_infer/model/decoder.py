"""The one decoder. A `ModelSpec` says which of its parts a model has."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from quantmesh_infer.model.shard import Shard
from quantmesh_kernels.ops import Activation, Attention, Linear, Mlp, Norm, Ops, V
from quantmesh_protos.v1.model_pb2 import ModelSpec

if TYPE_CHECKING:
    from quantmesh_kernels.communicator import Communicator

_ACTIVATIONS: dict[int, Activation] = {ModelSpec.SILU: "silu", ModelSpec.GELU_TANH: "gelu_tanh"}


@dataclass(frozen=True)
class Decoder:
    spec: ModelSpec
    shard: Shard
    max_model_len: int
    comm: "Communicator | None" = None  # to the other ranks, if there are any

    def __call__(self, ops: Ops[V]) -> V:
        """The logits of the selected tokens."""
        spec = self.spec
        first = sum(self.shard.rows_by_rank("embedding")[: self.comm.rank if self.comm else 0])
        x = self._reduce(ops, ops.embed(self.shard.matrices["embedding"], first, spec.vocab_size))
        if spec.embedding_scale != 1:
            x = ops.scale(x, spec.embedding_scale)
        turns = [self._turns(ops, rope) for rope in spec.ropes]
        for index, layer in enumerate(spec.layers):
            x = self._layer(ops, x, index, turns[layer.rope])
        head = "embedding" if spec.tied_embedding else "head"
        [logits] = ops.linear(ops.norm(x, self._norm("final_norm")), [self._linear(head)])
        logits = self._concatenate(ops, logits, head)
        return ops.scale(logits, 1, spec.logit_cap) if spec.logit_cap else logits

    def _layer(self, ops: Ops[V], x: V, index: int, turns: V) -> V:
        spec, prefix = self.spec, f"layers.{index}."
        normed = ops.norm(x, self._norm(prefix + "attention_norm"))
        mixed = self._attention(ops, normed, index, turns)
        if index == len(spec.layers) - 1:  # the cache is now complete, so the other tokens have nothing left to do
            x, mixed = ops.select(x), ops.select(mixed)
            normed = ops.select(normed) if spec.parallel_block else normed
        x = self._join(ops, x, self._output(ops, mixed, prefix), prefix + "post_attention_norm")
        if not spec.parallel_block:
            normed = ops.norm(x, self._norm(prefix + "mlp_norm"))
        update = self._experts(ops, normed, prefix) if spec.experts.count else self._mlp(prefix)(ops, normed)
        return self._join(ops, x, self._reduce(ops, update), prefix + "post_mlp_norm")

    def _attention(self, ops: Ops[V], x: V, index: int, turns: V) -> V:
        spec, prefix = self.spec, f"layers.{index}."
        queries, keys, values = ops.linear(x, [self._linear(prefix + role) for role in ("query", "key", "value")])
        if spec.qk_norm:
            queries = ops.norm(queries, self._norm(prefix + "query_norm"))
            keys = ops.norm(keys, self._norm(prefix + "key_norm"))
        queries, keys = (ops.rope(each, turns, spec.head_size) for each in (queries, keys))
        attention = Attention(
            index, spec.head_size, spec.attention_scale, spec.layers[index].window, spec.attention_cap
        )
        return ops.attention(queries, keys, values, attention)

    def _output(self, ops: Ops[V], x: V, prefix: str) -> V:
        output = self._linear(prefix + "output")
        if output.weight.shape[0] == self.spec.hidden_size:
            return self._reduce(ops, ops.linear(x, [output])[0])
        [own] = ops.linear(self._concatenate(ops, x, prefix + "query"), [output])  # it is split by rows, not by heads
        return self._concatenate(ops, own, prefix + "output")

    def _reduce(self, ops: Ops[V], x: V) -> V:
        return ops.all_reduce(x, self.comm) if self.comm else x

    def _concatenate(self, ops: Ops[V], x: V, matrix: str) -> V:
        """`x` is as wide as this rank's part of the matrix is tall."""
        return ops.all_gather(x, self.shard.rows_by_rank(matrix), self.comm) if self.comm else x

    def _mlp(self, prefix: str) -> Mlp:
        up = self._linear(prefix + "up")
        first, second = (self._linear(prefix + "gate"), up) if self.spec.gated_mlp else (up, None)
        return Mlp(first, second, _ACTIVATIONS[self.spec.activation], self._linear(prefix + "down"))

    def _experts(self, ops: Ops[V], x: V, prefix: str) -> V:
        experts = self.spec.experts
        [logits] = ops.linear(x, [self._linear(prefix + "router")])
        each = [self._mlp(f"{prefix}experts.{index}.") for index in range(experts.count)]
        return ops.moe(x, logits, each, experts.active, experts.renormalize)

    def _join(self, ops: Ops[V], residual: V, update: V, norm: str) -> V:
        return ops.add(residual, ops.norm(update, self._norm(norm)) if self.spec.post_norms else update)

    def _turns(self, ops: Ops[V], rope: ModelSpec.Rope) -> V:
        long = rope.long_frequencies and self.max_model_len > rope.short_positions
        return ops.rope_table(np.array(rope.long_frequencies if long else rope.frequencies, np.float32), rope.magnitude)

    def _linear(self, name: str) -> Linear:
        return Linear(self.shard.matrices[name], self.shard.vectors.get(f"{name}.bias"))

    def _norm(self, name: str) -> Norm:
        vectors, spec = self.shard.vectors, self.spec
        return Norm(vectors[name], vectors.get(f"{name}.bias"), spec.norm_epsilon, spec.norm == ModelSpec.LAYER)
