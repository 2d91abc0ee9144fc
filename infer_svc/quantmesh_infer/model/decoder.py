"""The one decoder: it joins the blocks that a `ModelSpec` names for each layer."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np

from quantmesh_infer.model import blocks
from quantmesh_infer.model.blocks import Scope
from quantmesh_infer.model.shard import Shard
from quantmesh_kernels.ops import KvCache, Ops, StateCache, V
from quantmesh_protos.v1.model_pb2 import ModelSpec

if TYPE_CHECKING:
    from quantmesh_kernels.communicator import Communicator

# Each mixer's output projection, and a matrix whose rows are split among the ranks as its input is.
_OUTPUTS: dict[str | None, tuple[str, str]] = {
    "attention": ("output", "query"),
    "delta_net": ("delta_output", "delta_value"),
}


def declare_caches(spec: ModelSpec, shard: Shard | None = None) -> list[KvCache]:
    """Lists the KV caches that the decoder asks for, on a shard's rank or in all. Every size follows from these."""
    layers = [(index, layer) for index, layer in enumerate(spec.layers) if layer.HasField("attention")]
    return [blocks.declare_kv_cache(index, layer.attention, shard) for index, layer in layers]


def declare_states(spec: ModelSpec, shard: Shard | None = None) -> list[StateCache]:
    """Lists the recurrent states likewise."""
    layers = [(index, layer) for index, layer in enumerate(spec.layers) if layer.HasField("delta_net")]
    return [each for index, layer in layers for each in blocks.declare_delta_states(index, layer.delta_net, shard)]


@dataclass(frozen=True)
class Decoder:
    """A `Description` of one rank's part of a model."""

    spec: ModelSpec
    shard: Shard
    max_model_len: int
    comm: "Communicator | None" = None

    def __call__(self, ops: Ops[V]) -> dict[str, V]:
        """Gives the logits of the selected tokens."""
        spec, scope = self.spec, Scope(ops, self.shard, self.comm)
        x = self._embed(scope)
        rope_tables = [self._rope_table(ops, rope) for rope in spec.ropes]
        for index in range(len(spec.layers)):
            x = self._layer(scope.under(f"layers.{index}."), x, index, rope_tables)
        head = "embedding" if spec.tied_embedding else "head"
        [logits] = scope.linear(scope.norm(x, "final_norm", spec.final_norm), head)
        logits = scope.all_gather(logits, head)
        if spec.logit_cap or spec.HasField("logit_scale"):
            logits = ops.scale(logits, spec.logit_scale if spec.HasField("logit_scale") else 1, spec.logit_cap)
        return {"logits": logits}

    def _embed(self, scope: Scope[V]) -> V:
        rank = self.comm.rank if self.comm else 0
        first_row = sum(self.shard.rows_by_rank("embedding")[:rank])
        x = scope.all_reduce(scope.ops.embed(self.shard.matrices["embedding"], first_row, self.spec.vocab_size))
        return x if self.spec.embedding_scale == 1 else scope.ops.scale(x, self.spec.embedding_scale)

    def _layer(self, scope: Scope[V], x: V, index: int, rope_tables: Sequence[V]) -> V:
        ops, layer = scope.ops, self.spec.layers[index]
        is_parallel = not layer.HasField("mlp_norm")
        normed = scope.norm(x, "mixer_norm", layer.mixer_norm)
        mixed = self._mixer(scope, normed, index, rope_tables)
        if index == len(self.spec.layers) - 1:  # the caches are now complete, so other tokens have nothing left to do
            x, mixed = ops.select(x), ops.select(mixed)
            if is_parallel:
                normed = ops.select(normed)

        update = blocks.output_projection(scope, mixed, self.spec.hidden_size, *_OUTPUTS[layer.WhichOneof("mixer")])
        x = _add_update(scope, x, update, layer, "post_mixer_norm")

        if not is_parallel:
            normed = scope.norm(x, "mlp_norm", layer.mlp_norm)
        return _add_update(scope, x, self._feed_forward(scope, normed, layer), layer, "post_mlp_norm")

    def _mixer(self, scope: Scope[V], x: V, index: int, rope_tables: Sequence[V]) -> V:
        layer = self.spec.layers[index]
        if layer.HasField("delta_net"):
            states = blocks.declare_delta_states(index, layer.delta_net, self.shard)
            return blocks.delta_net(scope, x, layer.delta_net, states)
        cache = blocks.declare_kv_cache(index, layer.attention, self.shard)
        return blocks.attention(scope, x, layer.attention, cache, rope_tables)

    def _feed_forward(self, scope: Scope[V], x: V, layer: ModelSpec.Layer) -> V:
        terms = []
        if layer.HasField("mlp"):
            terms.append(blocks.mlp(scope, x, layer.mlp))
        if layer.HasField("experts"):
            terms.append(blocks.experts(scope, x, layer.experts))
        return scope.all_reduce(functools.reduce(scope.ops.add, terms))

    def _rope_table(self, ops: Ops[V], rope: ModelSpec.Rope) -> V:
        is_long = rope.long_frequencies and self.max_model_len > rope.short_positions
        frequencies = rope.long_frequencies if is_long else rope.frequencies
        return ops.rope_table(np.array(frequencies, np.float32), rope.magnitude)


def _add_update(
    scope: Scope[V], residual: V, update: V, layer: ModelSpec.Layer, norm: Literal["post_mixer_norm", "post_mlp_norm"]
) -> V:
    if layer.HasField(norm):
        update = scope.norm(update, norm, getattr(layer, norm))
    if layer.HasField("update_scale"):
        update = scope.ops.scale(update, layer.update_scale)
    return scope.ops.add(residual, update)
