"""The mixers that keep a KV cache."""

import numpy as np

from quantmesh_infer.model.blocks import indexer
from quantmesh_infer.model.blocks.scope import Mixer, Scope
from quantmesh_infer.model.shard import Shard
from quantmesh_kernels.ops import Attention, KvCache, PagedCache, StateCache, V
from quantmesh_protos.v1.model_pb2 import ModelSpec
from quantmesh_protos.v1.vision_pb2 import VisionSpec


def _declare(
    model: ModelSpec, layer: int, shard: Shard | None, spec: ModelSpec.Attention
) -> list[PagedCache | StateCache]:
    if spec.HasField("cache_of"):
        return []
    index_caches = indexer.declare(model, layer, spec) if spec.HasField("indexer") else []
    return [_cache(layer, shard, spec), *index_caches]


def _cache(layer: int, shard: Shard | None, spec: ModelSpec.Attention) -> KvCache:
    heads = shard.matrices[f"layers.{layer}.key"].shape[0] // spec.head_size if shard else spec.kv_heads
    return KvCache(layer, heads, spec.head_size, spec.window)


def _attend(scope: Scope[V], x: V, spec: ModelSpec.Attention) -> V:
    ops = scope.ops
    shares_cache = spec.HasField("cache_of")
    roles = ["query"]
    if spec.output_gate:
        roles.append("query_gate")
    if not shares_cache:
        roles += ["key"] if spec.values_are_keys else ["key", "value"]
    projected = dict(zip(roles, scope.linear(x, *roles), strict=True))

    def norm_and_rotate(role: str) -> V:
        heads = projected[role]
        if spec.HasField("qk_norm"):
            heads = scope.norm(heads, f"{role}_norm", spec.qk_norm, spec.head_size)
        return ops.rope(heads, scope.rope_tables[spec.rope], spec.head_size) if spec.HasField("rope") else heads

    queries = norm_and_rotate("query")
    if spec.query_growth:
        queries = ops.scale_by_position(queries, spec.query_growth, spec.query_growth_period)
    cache = ops.kv_cache(_cache(spec.cache_of if shares_cache else scope.layer, scope.shard, spec))
    sees_spans = scope.two_way == VisionSpec.ALL_LAYERS or (
        scope.two_way == VisionSpec.SLIDING_LAYERS and spec.window > 0
    )
    scoring = Attention(spec.scale, spec.soft_cap, scope.floats("sinks") if spec.sinks else None, sees_spans=sees_spans)
    if shares_cache:
        heads = ops.attend_selected(queries, cache, scoring)
    else:
        values = projected["key" if spec.values_are_keys else "value"]
        if spec.HasField("value_norm"):
            values = scope.norm(values, "value_norm", spec.value_norm, spec.head_size)
        keys = norm_and_rotate("key")
        if spec.HasField("indexer"):
            chosen = indexer.choose_groups(scope, x, spec)
            heads = scope.extended.attention_to_groups(
                queries, keys, values, cache, scoring, chosen, spec.indexer.period
            )
        else:
            heads = ops.attention(queries, keys, values, cache, scoring)
    return ops.gate(heads, projected["query_gate"], "sigmoid") if spec.output_gate else heads


def _declare_latent(
    model: ModelSpec, layer: int, shard: Shard | None, spec: ModelSpec.LatentAttention
) -> list[KvCache]:
    return [_latent_cache(layer, spec)]


def _latent_cache(layer: int, spec: ModelSpec.LatentAttention) -> KvCache:
    return KvCache(layer, 1, spec.latent_size + spec.rotary_size)


def _attend_latent(scope: Scope[V], x: V, spec: ModelSpec.LatentAttention) -> V:
    """Runs multi-head latent attention (MLA) as ordinary attention over one wide head.

    That head is the latent beside its rotary key, and serves as both key and value. The queries are taken into its
    space and the results out of it, in prefill too, so no head's keys or values are ever formed.
    """
    ops = scope.ops
    rope_table = scope.rope_tables[0]
    if spec.query_rank:
        query_latent, latent, rotary_key = scope.linear(x, "query_latent", "latent", "rotary_key")
        query_latent = scope.norm(query_latent, "query_latent_norm", spec.norm)
        queries, rotary_queries = scope.linear(query_latent, "query", "rotary_query")
    else:
        queries, rotary_queries, latent, rotary_key = scope.linear(x, "query", "rotary_query", "latent", "rotary_key")
    heads = scope.weights("query").weight.shape[0] // spec.key_size
    queries = ops.linear_by_head(queries, scope.weights("latent_key").weight, heads)
    queries = ops.concat(queries, ops.rope(rotary_queries, rope_table, spec.rotary_size))
    # The columns are reordered so that each head's latent part lies beside its rotary part.
    latent_columns = np.arange(heads * spec.latent_size).reshape(heads, -1)
    rotary_columns = np.arange(heads * spec.rotary_size).reshape(heads, -1) + latent_columns.size
    queries = ops.columns(queries, np.hstack([latent_columns, rotary_columns]).ravel().tolist())

    cache = _latent_cache(scope.layer, spec)
    latent = scope.norm(latent, "latent_norm", spec.norm)
    keys = ops.concat(latent, ops.rope(rotary_key, rope_table, spec.rotary_size))
    attended = ops.attention(queries, keys, keys, ops.kv_cache(cache), Attention(spec.scale))
    # Only the latent part of each head's result is a value.
    value_columns = np.arange(heads * cache.head_size).reshape(heads, -1)[:, : spec.latent_size]
    values = ops.columns(attended, value_columns.ravel().tolist())
    return ops.linear_by_head(values, scope.weights("latent_value").weight, heads)


ATTENTION = Mixer(_declare, _attend, lambda scope, heads, _: scope.project(heads, "output", "query"))
LATENT_ATTENTION = Mixer(
    _declare_latent, _attend_latent, lambda scope, heads, _: scope.project(heads, "output", "latent_value")
)
