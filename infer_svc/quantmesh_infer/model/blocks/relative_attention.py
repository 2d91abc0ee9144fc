"""Attention whose scores have a bias by distance, and whose keys and values pass short convolutions."""

import numpy as np

from quantmesh_infer.model.blocks.convolution import add_convolution, conv_state, delay
from quantmesh_infer.model.blocks.scope import Mixer, Scope
from quantmesh_infer.model.shard import Shard
from quantmesh_kernels.ops import Attention, KvCache, StateCache, V
from quantmesh_protos.v1.model_pb2 import ModelSpec


def _declare(
    model: ModelSpec, layer: int, shard: Shard | None, spec: ModelSpec.RelativeAttention
) -> list[KvCache | StateCache]:
    width = shard.matrices[f"layers.{layer}.key"].shape[0] if shard else spec.kv_heads * spec.head_size
    caches: list[KvCache | StateCache] = [KvCache(layer, width // spec.head_size, spec.head_size, spec.window)]
    for role in ("key", "value"):
        caches.append(conv_state(layer, f"{role}_filter", spec.taps, width))
        if spec.has_token_taps:
            caches += [conv_state(layer, f"{role}_delay.{tap}", 2, width) for tap in range(1, spec.taps)]
    return caches


def _attend(scope: Scope[V], x: V, spec: ModelSpec.RelativeAttention) -> V:
    ops = scope.extended
    queries, features, sinks, gates = scope.linear(x, "query", "features", "sink", "query_gate")

    def scale_and_clip(heads: V, role: str, size: int, limit: float) -> V:
        clipped = ops.clip_length(scope.times(heads, scope.floats(f"{role}_scale")), size, limit)
        return ops.scale_by_log_position(clipped, spec.growth, spec.growth_start) if spec.growth else clipped

    queries = scale_and_clip(queries, "query", spec.head_size, spec.head_limit)
    features = scale_and_clip(features, "features", spec.features, spec.features_limit)
    keys = ops.clip_length(_project_and_convolve(scope, "key", spec), spec.head_size, spec.head_limit)
    values = scope.norm(_project_and_convolve(scope, "value", spec), "value_norm", spec.value_norm, spec.head_size)

    kv_heads = scope.weights("key").weight.shape[0] // spec.head_size
    cache = ops.kv_cache(KvCache(scope.layer, kv_heads, spec.head_size, spec.window))
    scoring = Attention(spec.head_size**-0.5)
    table = scope.floats("distance_table")
    heads = ops.attention_by_distance(queries, keys, values, cache, scoring, features, table, sinks)
    return ops.gate(heads, gates, "sigmoid")


def _project_and_convolve(scope: Scope[V], role: str, spec: ModelSpec.RelativeAttention) -> V:
    ops = scope.ops
    assert scope.read_input
    x = scope.read_input(role)
    if not spec.has_token_taps:
        [heads] = scope.linear(x, role)
        return add_convolution(scope, heads, f"{role}_filter", spec.taps + 1)

    heads, token_taps = scope.linear(x, role, f"{role}_taps")
    terms = 2 * spec.taps + 1
    total = add_convolution(scope, heads, f"{role}_filter", terms)
    token_taps = ops.scale(token_taps, terms**-0.5)
    width = scope.weights(role).weight.shape[0]
    first_taps = np.arange(width // spec.head_size) * spec.taps
    for tap in range(spec.taps):
        if tap:
            heads = delay(scope, heads, f"{role}_delay.{tap}", width, 1)
        total = ops.add(total, ops.gate(heads, ops.columns(token_taps, (first_taps + tap).tolist()), "identity"))
    return total


RELATIVE_ATTENTION = Mixer(_declare, _attend, lambda scope, heads, _: scope.project(heads, "output", "query"))
