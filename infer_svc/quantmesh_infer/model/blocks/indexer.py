"""The indexer of sparse attention, which chooses the groups of positions that a token sees. Every rank runs it all."""

import numpy as np

from quantmesh_infer.model.blocks.convolution import conv_state, convolve, delay
from quantmesh_infer.model.blocks.scope import Scope
from quantmesh_kernels.ops import EntryCache, StateCache, V
from quantmesh_protos.v1.model_pb2 import ModelSpec


def declare(model: ModelSpec, layer: int, attention: ModelSpec.Attention) -> list[EntryCache | StateCache]:
    spec = attention.indexer
    return [
        _keys_cache(layer, spec),
        conv_state(layer, "index_mean", spec.period, spec.head_size),
        conv_state(layer, "index_rope", spec.period, _table_width(model, attention)),
    ]


def choose_groups(scope: Scope[V], x: V, attention: ModelSpec.Attention) -> V:
    ops = scope.extended
    spec = attention.indexer
    table = scope.rope_tables[attention.rope]
    queries, keys = scope.linear(x, "index_query", "index_key")
    queries = ops.rope(scope.norm(queries, "index_query_norm", attention.qk_norm), table, spec.head_size)

    # Each token works as if it ended a group, and only the rows of those that do are stored.
    averaging = np.full((spec.head_size, spec.period), 1 / spec.period, np.float32)
    keys = scope.norm(convolve(scope, keys, "index_mean", "identity", averaging), "index_key_norm", attention.qk_norm)
    # A key is rotated as its group's first token is, which in an image does not follow from the position.
    width = _table_width(scope.shard.manifest.spec, attention)
    first_table = delay(scope, table, "index_rope", width, spec.period - 1)
    cache = ops.entry_cache(_keys_cache(scope.layer, spec))
    ops.store_entries(ops.rope(keys, first_table, spec.head_size), cache)
    return ops.choose_entries(queries, ops.constant(x, np.ones(spec.heads, np.float32)), cache, spec.count)


def _keys_cache(layer: int, spec: ModelSpec.Indexer) -> EntryCache:
    return EntryCache(layer, "index", spec.period, spec.head_size)


def _table_width(model: ModelSpec, attention: ModelSpec.Attention) -> int:
    return 2 * len(model.ropes[attention.rope].frequencies)
