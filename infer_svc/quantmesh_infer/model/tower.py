"""The one vision tower, over the decoder's ops. It has two descriptions, since its rows change between them.

The first has a row for each patch of a tile. The host then joins neighbouring patches, and the second has a row for
each token.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from quantmesh_infer.model.blocks.scope import Scope
from quantmesh_infer.model.shard import Shard
from quantmesh_kernels.ops import Activation, Attention, KvCache, Norm, Ops, V
from quantmesh_protos.entry import VISION_PREFIX
from quantmesh_protos.v1.vision_pb2 import VisionSpec

# These name the inputs of the first description: the pixels, the position embeddings and RoPE's table.
PATCHES = "patches"
PATCH_POSITIONS = "patch_positions"
PATCH_ROPE = "patch_rope"
# The decoder's batch has this table for the tokens of images, if the model has M-RoPE.
IMAGE_ROPE = "image.rope"


def features_name(projector: int) -> str:
    """Names a projector's input and its result, which the decoder's batch has under the same name."""
    return f"image.{projector}"


@dataclass(frozen=True)
class Tower:
    spec: VisionSpec
    shard: Shard

    def read_patches(self, ops: Ops[V]) -> dict[str, V]:
        """Gives what each projector reads, with a row for each patch."""
        spec = self.spec
        blocks = spec.blocks
        scope = Scope(ops, self.shard, None, prefix=VISION_PREFIX)
        x = self._run_steps(scope, ops.input(PATCHES, 3 * spec.patch_side**2), spec.stem)
        after_block = []
        if blocks.count:
            # Nothing is kept for a later step, so all blocks take turns in one cache.
            cache = ops.kv_cache(KvCache(0, blocks.kv_heads, blocks.head_size))
            rope_table = ops.input(PATCH_ROPE, blocks.head_size) if blocks.row_frequencies else None
        for layer in range(blocks.count):
            block = scope.under(f"layers.{layer}.")
            x = self._add(block, x, self._attend(block, x, cache, rope_table), "post_mixer_norm")
            x = self._add(block, x, self._mlp(block, x), "post_mlp_norm")
            after_block.append(x)
        final = self._run_steps(scope, x, spec.final_steps)
        return {
            features_name(index): after_block[projector.block] if projector.HasField("block") else final
            for index, projector in enumerate(spec.projectors)
        }

    def project(self, ops: Ops[V]) -> dict[str, V]:
        """Takes the joined patches to the decoder's width."""
        spec = self.spec
        scope = Scope(ops, self.shard, None, prefix=VISION_PREFIX)
        width = spec.hidden_size if spec.join == VisionSpec.AVERAGE else spec.hidden_size * spec.merge**2
        return {
            features_name(index): self._run_steps(scope, ops.input(features_name(index), width), projector.steps)
            for index, projector in enumerate(spec.projectors)
        }

    def _run_steps(self, scope: Scope[V], x: V, steps: Sequence[VisionSpec.Step]) -> V:
        ops = scope.ops
        for step in steps:
            if step.HasField("norm"):
                x = _norm(scope, x, step.name, step.norm, self.spec.hidden_size)
            elif step.HasField("positions"):
                x = ops.add(x, ops.input(PATCH_POSITIONS, self.spec.hidden_size))
            elif step.linear.activation:
                x = ops.gated_linear(x, scope.weights(step.name), None, cast(Activation, step.linear.activation))
            else:
                [x] = scope.linear(x, step.name)
        return x

    def _attend(self, scope: Scope[V], residual: V, cache: object, rope_table: V | None) -> V:
        ops = scope.ops
        blocks = self.spec.blocks
        x = _norm(scope, residual, "mixer_norm", blocks.norm)
        queries, keys, values = self._linear(scope, x, "query", "key", "value")
        if blocks.head_norms:
            queries = _norm(scope, queries, "query_norm", blocks.norm)
            keys = _norm(scope, keys, "key_norm", blocks.norm)
            weightless = VisionSpec.Norm(epsilon=blocks.norm.epsilon, weightless=True)
            values = _norm(scope, values, "value_norm", weightless, blocks.head_size)
        if rope_table is not None:
            queries = ops.rope(queries, rope_table, blocks.head_size)
            keys = ops.rope(keys, rope_table, blocks.head_size)
        heads = ops.attention(queries, keys, values, cache, Attention(blocks.scale, two_way=True))
        return self._linear(scope, heads, "output")[0]

    def _mlp(self, scope: Scope[V], residual: V) -> V:
        blocks = self.spec.blocks
        activation = cast(Activation, blocks.activation)
        x = _norm(scope, residual, "mlp_norm", blocks.norm)
        if not blocks.gated:
            x = scope.ops.gated_linear(x, scope.weights("up"), None, activation)
        elif blocks.clamps:
            gates, x = self._linear(scope, x, "gate", "up")
            x = scope.ops.gate(x, gates, activation)
        else:
            x = scope.ops.gated_linear(x, scope.weights("gate"), scope.weights("up"), activation)
        return self._linear(scope, x, "down")[0]

    def _add(self, scope: Scope[V], residual: V, update: V, post_norm: str) -> V:
        blocks = self.spec.blocks
        return scope.ops.add(residual, _norm(scope, update, post_norm, blocks.norm) if blocks.post_norms else update)

    def _linear(self, scope: Scope[V], x: V, *names: str) -> list[V]:
        if not self.spec.blocks.clamps:
            return scope.linear(x, *names)
        results = []
        for name in names:
            least_input, most_input, least_output, most_output = scope.floats(f"{name}.bounds").tolist()
            [product] = scope.linear(scope.ops.clamp(x, least_input, most_input), name)
            results.append(scope.ops.clamp(product, least_output, most_output))
        return results


def _norm(scope: Scope[V], x: V, name: str, spec: VisionSpec.Norm, width: int = 0) -> V:
    """Only a weightless norm needs the `width`."""
    weight = np.ones(width, np.float32) if spec.weightless else scope.floats(name)
    return scope.ops.norm(x, Norm(weight, scope.bias(name), spec.epsilon, spec.centres))
