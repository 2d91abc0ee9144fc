"""A residual that keeps the sum of each block of layers apart, and that the parts of a layer read by attention."""

import functools
import math

import numpy as np

from quantmesh_infer.model.blocks.scope import Scope
from quantmesh_infer.model.residuals.plain import Residual
from quantmesh_kernels.ops import Norm, Ops, V
from quantmesh_protos.v1.model_pb2 import ModelSpec

# The norm of the sums has this epsilon, whatever the model's other norms have.
_SUM_EPSILON = 1e-6


class BlockResidual(Residual[V]):
    """`x` is the sum of the current block. The embedding counts as a block before the first."""

    def __init__(self, scope: Scope[V], model: ModelSpec, x: V, layer: int) -> None:
        size = model.hidden_size
        starts = range(0, self.packed_width(model, layer), size)
        current, *finished = (scope.ops.columns(x, range(start, start + size)) for start in starts)
        super().__init__(scope, model, current, layer)
        self._spec = model.block_residual
        # These are the sums of the finished blocks, normalized.
        self._finished = finished
        self._begins_block = False
        self._is_embedding = layer == 0
        # Each pass of the loop begins with this sum and these finished blocks.
        self._before_loop = (current, finished)
        # In a later pass, these are the loop's normalized sums from the pass before. Otherwise there are none.
        self._last_pass: list[V] = []

    @staticmethod
    def packed_width(model: ModelSpec, layer: int) -> int:
        return (1 + math.ceil(layer / model.block_residual.block_layers)) * model.hidden_size

    def pack(self, ops: Ops[V]) -> V:
        return functools.reduce(ops.concat, [self.x, *self._finished])

    def enter_layer(self, scope: Scope[V], layer: int, loop_pass: int) -> None:
        self._begins_block = layer % self._spec.block_layers == 0
        if not loop_pass:
            self._last_pass = []
        if layer != self._spec.loop_start:
            return
        if loop_pass:
            # The first block that the loop has finished is the one before it.
            first_in_loop = len(self._before_loop[1]) + 1
            self._last_pass = self._sums(scope.ops)[first_in_loop:]
            self.x, self._finished = self._before_loop
        self._before_loop = (self.x, self._finished)

    def read(self, scope: Scope[V], part: str) -> V:
        if self._is_embedding:
            return self.x
        has_source = f"{scope.prefix}{part}_source" in scope.shard.vectors
        x = self._attend(scope, self._sums(scope.ops), f"{part}_source" if has_source else "mixer_source")
        if part == "final" or not self._last_pass:
            return x
        return self._join(scope, x, self._attend(scope, self._last_pass, f"{part}_message_source"), part)

    def add(self, scope: Scope[V], update: V) -> None:
        if self._begins_block:
            self._finished = self._sums(scope.ops)
            self.x = update
        else:
            super().add(scope, update)
        self._begins_block = False
        self._is_embedding = False

    def select(self, ops: Ops[V]) -> None:
        super().select(ops)
        self._finished = [ops.select(block) for block in self._finished]

    def _sums(self, ops: Ops[V]) -> list[V]:
        norm = Norm(np.ones(self.model.hidden_size, np.float32), None, _SUM_EPSILON)
        return [*self._finished, ops.norm(self.x, norm)]

    def _attend(self, scope: Scope[V], sums: list[V], query: str) -> V:
        ops = scope.extended
        size = self.model.hidden_size
        stack = functools.reduce(ops.concat, sums)
        scores = ops.dot_heads(stack, ops.constant(stack, scope.floats(query) * np.float32(size**-0.5)), size)
        return ops.weighted_sum(stack, ops.softmax(scores, len(sums)), size)

    def _join(self, scope: Scope[V], x: V, message: V, part: str) -> V:
        """Gives `(1 - tanh(forget)) * x + tanh(gain) * message`."""
        ops = scope.ops
        name = f"{part}_message"
        both = scope.norm(ops.concat(x, message), f"{name}_norm", self._spec.gate_norm, self.model.hidden_size)
        [reduced] = scope.linear(both, f"{name}_down")
        forget, gain = scope.linear(reduced, f"{name}_forget", f"{name}_gain")
        kept = ops.add(x, ops.gate(x, ops.scale(forget, -1, cap=1), "identity"))
        return ops.add(kept, ops.gate(message, ops.scale(gain, 1, cap=1), "identity"))
