"""Embeddings of hashed n-grams, which are added to a residual's streams. Each rank has some rows of each table."""

import itertools

import numpy as np

from quantmesh_infer.model.blocks.convolution import conv_state, convolve
from quantmesh_infer.model.blocks.scope import Scope
from quantmesh_kernels.extended_ops import NgramHash
from quantmesh_kernels.ops import StateCache, V
from quantmesh_protos.v1.model_pb2 import ModelSpec


def declare(model: ModelSpec, layer: int, spec: ModelSpec.Ngrams) -> list[StateCache]:
    width = model.gated_streams.count * model.hidden_size
    return [_history(layer, spec), conv_state(layer, "ngram_filter", _reach(spec), width)]


def update(scope: Scope[V], streams: V, model: ModelSpec, spec: ModelSpec.Ngrams) -> V:
    ops = scope.extended
    size = model.hidden_size

    def norm(x: V, role: str) -> V:
        return scope.norm(x, role, model.gated_streams.norm, groups=model.gated_streams.count)

    keys, value = scope.linear(_embed(scope, spec), "ngram_key", "ngram_value")
    scores = ops.dot_heads(norm(keys, "ngram_key_norm"), norm(streams, "ngram_query_norm"), size)
    gates = ops.activate(ops.activate(ops.scale(scores, size**-0.5), "signed_root"), "sigmoid")
    gated = ops.weighted_sum(value, gates, size)
    # A dilated filter is an ordinary one with zeros between its taps.
    taps = scope.floats("ngram_filter")
    dilated = np.zeros((len(taps), _reach(spec)), np.float32)
    dilated[:, :: len(spec.multipliers)] = taps
    return ops.add(gated, convolve(scope, norm(gated, "ngram_filter_norm"), "ngram_filter", "silu", dilated))


def _embed(scope: Scope[V], spec: ModelSpec.Ngrams) -> V:
    parts = []
    for part, first_row in enumerate(itertools.accumulate(spec.part_rows[:-1], initial=0)):
        name = f"{scope.prefix}ngram_table.{part}"
        on_earlier_ranks = sum(scope.shard.rows_by_rank(name)[: scope.comm.rank]) if scope.comm else 0
        parts.append((first_row + on_earlier_ranks, scope.shard.matrices[name]))
    hashing = NgramHash(list(spec.multipliers), list(spec.table_sizes), spec.end_token)
    history = scope.ops.state_cache(_history(scope.layer, spec))
    return scope.all_reduce(scope.extended.embed_ngrams(parts, hashing, history))


def _history(layer: int, spec: ModelSpec.Ngrams) -> StateCache:
    return StateCache(layer, "ngram_history", 1, len(spec.multipliers) - 1)


def _reach(spec: ModelSpec.Ngrams) -> int:
    """Counts the positions from the filter's first tap to its last."""
    return (spec.taps - 1) * len(spec.multipliers) + 1
