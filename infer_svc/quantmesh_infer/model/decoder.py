"""The one decoder: it joins the blocks that a `ModelSpec` names for each layer."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np

from quantmesh_infer.model.blocks.feed_forward import join_layer_inputs, layer_input_update
from quantmesh_infer.model.blocks.scope import Scope
from quantmesh_infer.model.layer import declare_layer, run_layer
from quantmesh_infer.model.residuals import residual_kind
from quantmesh_infer.model.residuals.plain import Residual
from quantmesh_infer.model.shard import Shard
from quantmesh_infer.model.tower import IMAGE_ROPE, features_name
from quantmesh_kernels.ops import Ops, PagedCache, StateCache, V
from quantmesh_protos.entry import has_head
from quantmesh_protos.v1.model_pb2 import ModelSpec

if TYPE_CHECKING:
    from quantmesh_kernels.communicator import Communicator

# One stage of a pipeline passes these on to the next.
_RESIDUAL = "residual"
_LAYER_INPUTS = "layer_inputs"


class _LayerRun(NamedTuple):
    """A layer runs once in a step, or if it is in a loop once for each pass."""

    layer: int
    loop_pass: int
    # Its caches are kept under this number.
    cache_number: int


def declare_caches(spec: ModelSpec, shard: Shard | None = None) -> list[PagedCache]:
    """Lists the paged caches that the decoder asks for, on a shard's rank or in all. Every size follows from these."""
    return [cache for cache in _declare(spec, shard) if not isinstance(cache, StateCache)]


def declare_states(spec: ModelSpec, shard: Shard | None = None) -> list[StateCache]:
    """Lists the recurrent states that the decoder asks for, on a shard's rank or in all."""
    return [cache for cache in _declare(spec, shard) if isinstance(cache, StateCache)]


def rope_switches(spec: ModelSpec) -> list[int]:
    """Lists the lengths beyond which LongRoPE takes its long factors, for all of a sequence's positions."""
    return sorted({rope.short_positions for rope in spec.ropes if _has_long_factors(rope)})


def _has_long_factors(rope: ModelSpec.Rope) -> bool:
    return bool(rope.long_frequencies) and rope.long_frequencies != rope.frequencies


def _layer_runs(spec: ModelSpec, layers: range) -> Iterator[_LayerRun]:
    loop = spec.block_residual
    for layer in layers:
        yield _LayerRun(layer, 0, layer)
        if layer + 1 == loop.loop_end:
            for loop_pass, looped in itertools.product(range(1, loop.passes), range(loop.loop_start, loop.loop_end)):
                yield _LayerRun(looped, loop_pass, loop_pass * len(spec.layers) + looped)


def _declare(spec: ModelSpec, shard: Shard | None) -> Iterator[PagedCache | StateCache]:
    layers = shard.layers if shard else range(len(spec.layers))
    # All of an encoder's layers take turns in the first one's cache.
    for run in _layer_runs(spec, layers[:1] if spec.HasField("encoder") else layers):
        yield from (replace(cache, layer=run.cache_number) for cache in declare_layer(spec, run.layer, shard))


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
        layer_count = len(spec.layers) - self.has_prediction_head
        residual = residual_kind(spec)(scope, spec, x, stage.start)
        # Once the last cache or state is written, the tokens that are not selected have nothing left to do. So later
        # layers that only share a cache, as Gemma 4's do, cost a prompt next to nothing.
        writers = [run for run in _layer_runs(spec, range(layer_count)) if any(declare_layer(spec, run.layer, None))]
        last_writer = None if spec.head_reads_prompt else writers[-1]
        for run in _layer_runs(spec, range(stage.start, min(stage.stop, layer_count))):
            layer = spec.layers[run.layer]
            layer_scope = scope.in_layer(run.layer, run.cache_number)
            residual.enter_layer(layer_scope, run.layer, run.loop_pass)
            run_layer(layer_scope, residual, layer, selects=run == last_writer)
            if run == last_writer:
                scope = replace(scope, rope_tables={key: ops.select(table) for key, table in scope.rope_tables.items()})
                layer_inputs = None if layer_inputs is None else ops.select(layer_inputs)
            residual.x = self._end_layer(layer_scope, layer, residual.x, layer_inputs)
            if run.layer + 1 < len(spec.vision.projectors):
                residual.x = ops.overlay(residual.x, features_name(run.layer + 1), adds=True)
        if stage.stop < layer_count:
            x = residual.pack(ops)
            # The per-layer inputs stay in the batch, once the first stage has added them.
            has_new_inputs = layer_inputs is not None and stage.start == 0
            return {_RESIDUAL: x, _LAYER_INPUTS: cast(V, layer_inputs)} if has_new_inputs else {_RESIDUAL: x}
        hidden = residual.read(scope, "final")
        if spec.HasField("final_norm"):
            hidden = scope.norm(hidden, "final_norm", spec.final_norm)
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
        x = self._run_plain_layer(head_scope, x, layer, None, selects=True)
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
            x = assistant._run_plain_layer(scope.in_layer(index), x, layer, None)
        final = scope.norm(x, "final_norm", spec.final_norm)
        [hidden] = scope.linear(final, "post_projection")
        return {"logits": assistant._logits(scope, final), "hidden": hidden}

    # Calibration runs the same model in the next three parts. Every token goes through each of them.

    def first_stage(self, ops: Ops[V]) -> tuple[V, V | None]:
        """Gives the first residual, and the per-layer inputs if the model has any."""
        return self._embed(self._scope(ops))

    def layer_stage(self, ops: Ops[V], index: int, x: V, layer_inputs: V | None) -> V:
        scope = self._with_rope_tables(self._scope(ops)).in_layer(index)
        return self._run_plain_layer(scope, x, self.spec.layers[index], layer_inputs)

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
        x = scope.ops.input(_RESIDUAL, residual_kind(spec).packed_width(spec, self.shard.layers.start))
        if not spec.HasField("layer_inputs"):
            return x, None
        return x, scope.ops.input(_LAYER_INPUTS, len(spec.layers) * spec.layer_inputs.size)

    def _run_plain_layer(
        self, scope: Scope[V], x: V, layer: ModelSpec.Layer, layer_inputs: V | None, selects: bool = False
    ) -> V:
        """Runs one layer of a model that has the usual residual."""
        residual = Residual(scope, self.spec, x, scope.layer)
        run_layer(scope, residual, layer, selects)
        return self._end_layer(scope, layer, residual.x, layer_inputs)

    def _end_layer(self, scope: Scope[V], layer: ModelSpec.Layer, x: V, layer_inputs: V | None) -> V:
        """Adds the layer's part of the per-layer inputs, and scales its output, in models that do either."""
        if layer_inputs is not None:
            x = scope.ops.add(x, layer_input_update(scope, x, layer_inputs, self.spec.layer_inputs))
        if layer.scales_output:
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
