"""Attention over a short window, and over pooled entries of everything before it. The ranks divide only the queries."""

from typing import Any, NamedTuple

import numpy as np

from quantmesh_infer.model.blocks.scope import Mixer, Scope
from quantmesh_infer.model.shard import Shard
from quantmesh_kernels.extended_ops import POOL_STATE_ROWS
from quantmesh_kernels.ops import Attention, EntryCache, KvCache, PagedCache, StateCache, V
from quantmesh_protos.v1.model_pb2 import ModelSpec


class _Pool(NamedTuple):
    entries: EntryCache
    state: StateCache


def _pools(layer: int, spec: ModelSpec.PooledAttention) -> list[_Pool]:
    """Lists the pool of the entries that are attended to, and then that of the indexer's keys, if there are such."""
    sizes = {"pool": spec.head_size} if spec.period else {}
    if spec.HasField("indexer"):
        sizes["index_pool"] = spec.indexer.head_size
    rows = POOL_STATE_ROWS * (2 if spec.HasField("indexer") else 1)
    return [
        _Pool(EntryCache(layer, name, spec.period, size), StateCache(layer, name, rows, size))
        for name, size in sizes.items()
    ]


def _window_cache(layer: int, spec: ModelSpec.PooledAttention) -> KvCache:
    return KvCache(layer, 1, spec.head_size, spec.window)


def _declare(
    model: ModelSpec, layer: int, shard: Shard | None, spec: ModelSpec.PooledAttention
) -> list[PagedCache | StateCache]:
    pools = _pools(layer, spec)
    return [_window_cache(layer, spec), *(pool.entries for pool in pools), *(pool.state for pool in pools)]


def _attend(scope: Scope[V], x: V, spec: ModelSpec.PooledAttention) -> V:
    ops = scope.extended
    table = scope.rope_tables[spec.rope]
    latent, keys = scope.linear(x, "query_latent", "key")
    latent = scope.norm(latent, "query_latent_norm", spec.norm)
    [queries] = scope.linear(latent, "query")
    weightless = ModelSpec.Norm(epsilon=spec.norm.epsilon, weightless=True)
    queries = ops.rope_at_end(scope.norm(queries, "query_norm", weightless, spec.head_size), table, spec.head_size)
    keys = ops.rope_at_end(scope.norm(keys, "key_norm", spec.norm), table, spec.head_size)

    cache = ops.kv_cache(_window_cache(scope.layer, spec))
    scoring = Attention(spec.head_size**-0.5, sinks=scope.floats("sinks"))
    if entry_caches := [_store_entries(scope, x, pool, spec) for pool in _pools(scope.layer, spec)]:
        chosen = _choose(scope, x, latent, entry_caches[1], spec) if spec.HasField("indexer") else None
        heads = ops.attention_with_entries(queries, keys, cache, scoring, entry_caches[0], chosen)
    else:
        heads = ops.attention(queries, keys, keys, cache, scoring)
    return ops.rope_at_end(heads, table, spec.head_size, undoes=True)


def _store_entries(scope: Scope[V], x: V, pool: _Pool, spec: ModelSpec.PooledAttention) -> Any:
    """Stores the entries of the groups that end in this step, and gives the handle of their cache."""
    ops = scope.extended
    name = pool.entries.name
    values, gates = scope.linear(x, f"{name}_value", f"{name}_gate")
    pooled = ops.pool_groups(values, gates, scope.floats(f"{name}_bias"), ops.state_cache(pool.state))
    rope = scope.shard.manifest.spec.ropes[spec.rope]
    table = ops.group_rope_table(np.array(rope.frequencies, np.float32), rope.magnitude, spec.period)
    cache = ops.entry_cache(pool.entries)
    ops.store_entries(ops.rope_at_end(scope.norm(pooled, f"{name}_norm", spec.norm), table, pool.entries.size), cache)
    return cache


def _choose(scope: Scope[V], x: V, latent: V, cache: Any, spec: ModelSpec.PooledAttention) -> V:
    ops = scope.extended
    [queries] = scope.linear(latent, "index_query")
    [weights] = scope.linear(x, "index_weights")
    queries = ops.rope_at_end(queries, scope.rope_tables[spec.rope], spec.indexer.head_size)
    return ops.choose_entries(queries, weights, cache, spec.indexer.count)


def _project(scope: Scope[V], heads: V, spec: ModelSpec.PooledAttention) -> V:
    matrix = scope.weights("group_output").weight
    reduced = scope.ops.linear_by_head(heads, matrix, matrix.shape[0] // spec.output_rank)
    return scope.project(reduced, "output", "group_output")


POOLED_ATTENTION = Mixer(_declare, _attend, _project)
