"""The one decoder: it joins the blocks that a `ModelSpec` names for each layer."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, cast

import numpy as np

from quantmesh_infer.model.blocks import attention, recurrent
from quantmesh_infer.model.blocks.feed_forward import feed_forward, join_layer_inputs, layer_input_update
from quantmesh_infer.model.blocks.scope import Mixer, Scope
from quantmesh_infer.model.shard import Shard
from quantmesh_infer.model.tower import IMAGE_ROPE, features_name
from quantmesh_kernels.ops import KvCache, Ops, StateCache, V
from quantmesh_protos.entry import has_head
from quantmesh_protos.v1.model_pb2 import ModelSpec

if TYPE_CHECKING:
    from quantmesh_kernels.communicator import Communicator

# One stage of a pipeline passes these on to the next.
_RESIDUAL = "residual"
_LAYER_INPUTS = "layer_inputs"

# The keys are the mixers' field names in `ModelSpec.Layer`.
_MIXERS = {
    "attention": attention.ATTENTION,
    "latent_attention": attention.LATENT_ATTENTION,
    "delta_net": recurrent.DELTA_NET,
    "mamba": recurrent.MAMBA,
    "short_conv": recurrent.SHORT_CONV,
}


def declare_caches(spec: ModelSpec, shard: Shard | None = None) -> list[KvCache]:
    """Lists the KV caches that the decoder asks for, on a shard's rank or in all. Every size follows from these."""
    return [cache for cache in _declare(spec, shard) if isinstance(cache, KvCache)]


def declare_states(spec: ModelSpec, shard: Shard | None = None) -> list[StateCache]:
    """Lists the recurrent states that the decoder asks for, on a shard's rank or in all."""
    return [cache for cache in _declare(spec, shard) if isinstance(cache, StateCache)]


def rope_switches(spec: ModelSpec) -> list[int]:
    """Lists the lengths beyond which LongRoPE takes its long factors, for all of a sequence's positions."""
    return sorted({rope.short_positions for rope in spec.ropes if _has_long_factors(rope)})


def _has_long_factors(rope: ModelSpec.Rope) -> bool:
    return bool(rope.long_frequencies) and rope.long_frequencies != rope.frequencies


def _declare(spec: ModelSpec, shard: Shard | None) -> Iterator[KvCache | StateCache]:
    # All of an encoder's layers take turns in the first one's cache.
    layers = spec.layers[:1] if spec.HasField("encoder") else spec.layers
    for index, layer in enumerate(layers):
        if (shard is None or index in shard.layers) and (found := _mixer_of(layer)):
            mixer, mixer_spec = found
            yield from mixer.declare(spec, index, shard, mixer_spec)


def _mixer_of(layer: ModelSpec.Layer) -> tuple[Mixer, Any] | None:
    """Gives a layer's mixer and its message of the spec, unless the layer has only a feed-forward part."""
    kind = layer.WhichOneof("mixer")
    return (_MIXERS[kind], getattr(layer, kind)) if kind else None


@dataclass(frozen=True)
class Decoder:
    """A `Description` of one rank's part of a model."""

    spec: ModelSpec
    shard: Shard
    comm: "Communicator | None" = None

    @property
    def has_prediction_head(self) -> bool:
        return self.spec.layers[-1].HasField("prediction")

    def __call__(self, ops: Ops[V]) -> dict[str, V]:
        """Gives the logits of the selected tokens, or if the model pools their hidden states.

        For a prediction head or an assistant, it also gives their hidden states, or every token's for a head that reads
        the prompt. An earlier stage of a pipeline gives the inputs that later ones read instead.
        """
        spec = self.spec
        scope = replace(self._scope(ops), two_way=spec.vision.two_way)
        stage = self.shard.layers
        x, layer_inputs = self._stage_inputs(scope)
        scope = self._with_rope_tables(scope)
        if spec.vision.rope_axes:
            scope = replace(scope, rope_tables={0: ops.overlay(scope.rope_tables[0], IMAGE_ROPE)})
        layers = spec.layers[: len(spec.layers) - self.has_prediction_head]
        # Once the last cache or state is written, the tokens that are not selected have nothing left to do. So later
        # layers that only share a cache, as Gemma 4's do, cost a prompt next to nothing.
        writers = [cache.layer for cache in _declare(spec, None) if cache.layer < len(layers)]
        last_writer = None if spec.head_reads_prompt else max(writers)
        for index, layer in enumerate(layers[stage.start : stage.stop], stage.start):
            layer_scope = scope.in_layer(index)
            x = _run_layer(layer_scope, x, layer, selects=index == last_writer)
            if index == last_writer:
                scope = replace(scope, rope_tables={key: ops.select(table) for key, table in scope.rope_tables.items()})
                layer_inputs = None if layer_inputs is None else ops.select(layer_inputs)
            x = self._end_layer(layer_scope, x, layer_inputs)
            if index + 1 < len(spec.vision.projectors):
                x = ops.overlay(x, features_name(index + 1), adds=True)
        if stage.stop < len(layers):
            # The per-layer inputs stay in the batch, once the first stage has added them.
            has_new_inputs = layer_inputs is not None and stage.start == 0
            return {_RESIDUAL: x, _LAYER_INPUTS: cast(V, layer_inputs)} if has_new_inputs else {_RESIDUAL: x}
        hidden = scope.norm(x, "final_norm", spec.final_norm)
        if spec.HasField("pooling"):
            return {"hidden": hidden}
        logits = self._logits(scope, ops.select(hidden) if spec.head_reads_prompt else hidden)
        return {"logits": logits, "hidden": hidden} if has_head(spec) else {"logits": logits}

    def predict(self, ops: Ops[V]) -> dict[str, V]:
        """Describes the prediction head.

        At each position, the batch has the token that follows, and the model's hidden state as the input "hidden".
        """
        layer = self.spec.layers[-1]
        scope = self._with_rope_tables(self._scope(ops))
        head_scope = scope.in_layer(len(self.spec.layers) - 1)
        embedded, _ = self._embed(scope)
        embedded = head_scope.norm(embedded, "prediction_embedding_norm", layer.prediction)
        model_hidden = ops.input("hidden", self.spec.hidden_size)
        model_hidden = head_scope.norm(model_hidden, "prediction_hidden_norm", layer.prediction)
        [x] = head_scope.linear(ops.concat(embedded, model_hidden), "prediction_input")
        x = _run_layer(head_scope, x, layer, selects=True)
        hidden = head_scope.norm(x, "prediction_norm", layer.prediction)
        return {"logits": self._logits(scope, hidden), "hidden": hidden}

    def assist(self, ops: Ops[V]) -> dict[str, V]:
        """Describes the assistant.

        A token is the last one of a text, and the input "hidden" is the state that it came from. Its position says up
        to where it sees the model's caches. Its queries are rotated for a later one, by the inputs "rope.N".
        """
        spec = self.spec.assistant
        assistant = replace(self, spec=spec)
        embedded, _ = self._embed(self._scope(ops), with_layer_inputs=False)
        joined = ops.select(ops.concat(embedded, ops.input("hidden", spec.backbone_size)))
        tables = {
            index: ops.select(ops.input(f"rope.{index}", 2 * len(rope.frequencies)))
            for index, rope in enumerate(spec.ropes)
        }
        scope = replace(self._scope(ops).in_assistant(), rope_tables=tables)
        [x] = scope.linear(joined, "pre_projection")
        for index, layer in enumerate(spec.layers):
            layer_scope = scope.in_layer(index)
            x = assistant._end_layer(layer_scope, _run_layer(layer_scope, x, layer, selects=False), None)
        final = scope.norm(x, "final_norm", spec.final_norm)
        [hidden] = scope.linear(final, "post_projection")
        return {"logits": assistant._logits(scope, final), "hidden": hidden}

    # Calibration runs the same model in the next three parts. Every token goes through each of them.

    def first_stage(self, ops: Ops[V]) -> tuple[V, V | None]:
        """Gives the first residual, and the per-layer inputs if the model has any."""
        return self._embed(self._scope(ops))

    def layer_stage(self, ops: Ops[V], index: int, x: V, layer_inputs: V | None) -> V:
        scope = self._with_rope_tables(self._scope(ops)).in_layer(index)
        x = _run_layer(scope, x, self.spec.layers[index], selects=False)
        return self._end_layer(scope, x, layer_inputs)

    def last_stage(self, ops: Ops[V], x: V) -> V:
        scope = self._scope(ops)
        return self._logits(scope, scope.norm(x, "final_norm", self.spec.final_norm))

    def _scope(self, ops: Ops[V]) -> Scope[V]:
        return Scope(ops, self.shard, self.comm)

    def _stage_inputs(self, scope: Scope[V]) -> tuple[V, V | None]:
        """Gives the residual before the stage's first layer, and the per-layer inputs if the model has any."""
        spec = self.spec
        if self.shard.layers.start == 0:
            return self._embed(scope, with_images=spec.HasField("vision"))
        x = scope.ops.input(_RESIDUAL, spec.hidden_size)
        if not spec.HasField("layer_inputs"):
            return x, None
        return x, scope.ops.input(_LAYER_INPUTS, len(spec.layers) * spec.layer_inputs.size)

    def _end_layer(self, scope: Scope[V], x: V, layer_inputs: V | None) -> V:
        """Adds the layer's part of the per-layer inputs, and scales its output, in models that do either."""
        if layer_inputs is not None:
            x = scope.ops.add(x, layer_input_update(scope, x, layer_inputs, self.spec.layer_inputs))
        if self.spec.layers[scope.layer].scales_output:
            x = scope.ops.scale(x, float(scope.floats("output_scale")[0]))
        return x

    def _with_rope_tables(self, scope: Scope[V]) -> Scope[V]:
        tables = {index: self._rope_table(scope.ops, rope) for index, rope in enumerate(self.spec.ropes)}
        return replace(scope, rope_tables=tables)

    def _embed(self, scope: Scope[V], with_layer_inputs: bool = True, with_images: bool = False) -> tuple[V, V | None]:
        """Gives the first residual, and the per-layer inputs if the model has any."""
        spec = self.spec
        x = self._look_up(scope, "embedding")
        if spec.HasField("embedding_norm"):
            x = scope.norm(x, "embedding_norm", spec.embedding_norm, spec.hidden_size)
        if spec.embedding_scale != 1:
            x = scope.ops.scale(x, spec.embedding_scale)
        if with_images:
            x = scope.ops.overlay(x, features_name(0))
        if not with_layer_inputs or not spec.HasField("layer_inputs"):
            return x, None
        return x, join_layer_inputs(scope, x, self._look_up(scope, "layer_embedding"), spec)

    def _look_up(self, scope: Scope[V], table: str) -> V:
        """Embeds the tokens. Each rank has some of the table's rows and gives zeros for the rest, so they add up."""
        first_row = sum(self.shard.rows_by_rank(table)[: self.comm.rank]) if self.comm else 0
        return scope.all_reduce(scope.ops.embed(self.shard.matrices[table], first_row, self.spec.vocab_size))

    def _rope_table(self, ops: Ops[V], rope: ModelSpec.Rope) -> V:
        table = ops.rope_table(np.array(rope.frequencies, np.float32), rope.magnitude)
        if not _has_long_factors(rope):
            return table
        long_table = ops.rope_table(np.array(rope.long_frequencies, np.float32), rope.magnitude)
        return ops.choose_by_length(table, long_table, rope.short_positions)

    def _logits(self, scope: Scope[V], hidden: V) -> V:
        spec = self.spec
        head = "embedding" if spec.tied_embedding else "head"
        [logits] = scope.linear(hidden, head)
        logits = scope.all_gather(logits, head)
        if spec.logit_cap or spec.HasField("logit_scale"):
            logits = scope.ops.scale(logits, spec.logit_scale if spec.HasField("logit_scale") else 1, spec.logit_cap)
        return logits


def _run_layer(scope: Scope[V], x: V, layer: ModelSpec.Layer, selects: bool) -> V:
    """Runs a layer's mixer and its feed-forward part. If it `selects`, only the selected tokens go on after the mixer.

    In a layer without an `mlp_norm`, the two parts are parallel: both read the output of the mixer's norm.
    """
    ops = scope.ops
    has_feed_forward = layer.HasField("mlp") or layer.HasField("experts")
    if found := _mixer_of(layer):
        mixer, mixer_spec = found
        normed = scope.norm(x, "mixer_norm", layer.mixer_norm)
        heads = mixer.mix(scope, normed, mixer_spec)
        if selects:
            x = ops.select(x)
            heads = ops.select(heads)
            if has_feed_forward and not layer.HasField("mlp_norm"):
                normed = ops.select(normed)
        x = _add_update(scope, x, mixer.project(scope, heads, mixer_spec), layer, "post_mixer_norm")
    if not has_feed_forward:
        return x
    if layer.HasField("mlp_norm"):
        normed = scope.norm(x, "mlp_norm", layer.mlp_norm)
    return _add_update(scope, x, feed_forward(scope, x, normed, layer), layer, "post_mlp_norm")


def _add_update(
    scope: Scope[V], residual: V, update: V, layer: ModelSpec.Layer, norm: Literal["post_mixer_norm", "post_mlp_norm"]
) -> V:
    if layer.HasField(norm):
        update = scope.norm(update, norm, getattr(layer, norm))
    if layer.HasField("update_scale"):
        update = scope.ops.scale(update, layer.update_scale)
    return scope.ops.add(residual, update)
