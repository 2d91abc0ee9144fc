"""Residuals of several streams side by side, which are also called hyper-connections. Each begins as the embedding."""

import numpy as np

from quantmesh_infer.model.blocks.scope import Scope
from quantmesh_infer.model.residuals.plain import Residual
from quantmesh_kernels.ops import Ops, V
from quantmesh_protos.v1.model_pb2 import ModelSpec


class _Streams(Residual[V]):
    def __init__(self, scope: Scope[V], model: ModelSpec, x: V, layer: int) -> None:
        self._count = _stream_count(model)
        if layer == 0:
            x = scope.ops.columns(x, list(range(model.hidden_size)) * self._count)
        super().__init__(scope, model, x, layer)
        # A read works out these weights, with which the part's update is then added.
        self._update_weights: list[V] = []

    @staticmethod
    def packed_width(model: ModelSpec, layer: int) -> int:
        return _stream_count(model) * model.hidden_size

    def select(self, ops: Ops[V]) -> None:
        super().select(ops)
        self._update_weights = [ops.select(weights) for weights in self._update_weights]


class GatedStreams(_Streams[V]):
    def read(self, scope: Scope[V], part: str) -> V:
        ops = scope.extended
        name = f"{part}_streams"
        share = 1 / self._count
        normed = scope.norm(self.x, f"{name}_norm", self.model.gated_streams.norm, groups=self._count)
        roles = [f"{name}_down"] if part == "final" else [f"{name}_down", f"{name}_inject"]
        reduced, *injections = (ops.scale(product, share) for product in scope.linear(normed, *roles))
        self._update_weights = [ops.scale(ops.activate(logits, "sigmoid"), 2) for logits in injections]
        [gates] = scope.linear(ops.activate(reduced, "silu"), f"{name}_up")
        shares = ops.constant(normed, np.full(self._count, share, np.float32))
        return ops.weighted_sum(ops.gate(normed, gates, "sigmoid"), shares, self.model.hidden_size)

    def add(self, scope: Scope[V], update: V) -> None:
        [shares] = self._update_weights
        self._update_weights = []
        self.x = scope.extended.weighted_sum(update, shares, self.model.hidden_size, onto=self.x)


class MixedStreams(_Streams[V]):
    def read(self, scope: Scope[V], part: str) -> V:
        ops = scope.extended
        spec = self.model.mixed_streams
        count = self._count
        name = f"{part}_streams"
        [logits] = scope.linear(scope.norm(self.x, f"{name}_norm", spec.norm, count * self.model.hidden_size), name)
        # Each of the logits' sections has one scale.
        sections = [count] if part == "final" else [count, count, count * count]
        logits = scope.times(logits, np.repeat(scope.floats(f"{name}_scale"), sections))
        logits = ops.add(logits, ops.constant(logits, scope.floats(f"{name}_bias")))
        if part != "final":
            shares = ops.scale(ops.activate(ops.columns(logits, range(count, 2 * count)), "sigmoid"), 2)
            mixing = ops.softmax(ops.columns(logits, range(2 * count, sum(sections))), count)
            self._update_weights = [shares, ops.sinkhorn(mixing, count, spec.sinkhorn_rounds, spec.epsilon)]
        weights = ops.activate(ops.columns(logits, range(count)), "sigmoid")
        weights = ops.add(weights, ops.constant(weights, np.full(count, spec.epsilon, np.float32)))
        return ops.weighted_sum(self.x, weights, self.model.hidden_size)

    def add(self, scope: Scope[V], update: V) -> None:
        ops = scope.extended
        shares, mixing = self._update_weights
        self._update_weights = []
        mixed = ops.weighted_sum(self.x, mixing, self.model.hidden_size)
        self.x = ops.weighted_sum(update, shares, self.model.hidden_size, onto=mixed)


def _stream_count(model: ModelSpec) -> int:
    return model.gated_streams.count or model.mixed_streams.count
