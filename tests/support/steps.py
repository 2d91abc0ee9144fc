"""Short ways to describe and run a step with one cache group and one output."""

from quantmesh_kernels.batch import PageTable, Segment, make_batch
from quantmesh_kernels.ops import Attention, KvCache


def batch_of(tokens, segments, selected):
    """A segment is its position, its length and its pages. Its state's slot has the number of its first page."""

    def segment(position, length, pages):
        state = (pages[0] if position else -1, pages[0]) if len(pages) else None
        return Segment(position, length, [PageTable(pages)], state)

    return make_batch(tokens, [segment(*fields) for fields in segments], selected)


def compile_value(backend, describe, config):
    """For a description that returns one value. The step returns that one's array."""
    step = backend(lambda ops: {"value": describe(ops)}, config)
    return lambda batch: step(batch)["value"]


def attend(ops, queries, keys, values, kv_heads, head_size, scale=1, window=0, cap=0):
    cache = ops.kv_cache(KvCache(0, kv_heads, head_size, window))
    return ops.attention(queries, keys, values, cache, Attention(scale, cap))
