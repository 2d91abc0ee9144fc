"""Lists the tensors of each kind of mixer, which is the part of a layer that mixes information between tokens."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from quantmesh_loader.spec.splits import ByColumns, ByRows, Copied, Heads, Units
from quantmesh_loader.spec.tensor_spec import Rounding, TensorSpec, copied_matrix, norm_spec, plain_spec, plain_table
from quantmesh_protos.v1.model_pb2 import ModelSpec


def _by_rows(role: str, axis: Heads | Units, inputs: int, **fields: Any) -> TensorSpec:
    return TensorSpec(role, "linear", (axis.size, inputs), ByRows(axis), **fields)


def _output(role: str, model: ModelSpec, axis: Heads | Units) -> TensorSpec:
    return TensorSpec(role, "linear", (model.hidden_size, axis.size), ByColumns(axis))


def _filter(role: str, axis: Heads | Units, taps: int) -> TensorSpec:
    return TensorSpec(role, "filter", (axis.size, taps), ByRows(axis), Rounding.NEVER)


def _attention(model: ModelSpec, attention: ModelSpec.Attention) -> Iterator[TensorSpec]:
    hidden = model.hidden_size
    size = attention.head_size
    # A layer that reads another layer's KV cache computes no keys or values.
    has_keys = not attention.HasField("cache_of")
    queries = Heads(attention.heads, attention.kv_heads, size, of_queries=True)
    keys = replace(queries, of_queries=False)
    rotary = (size, 2 * len(model.ropes[attention.rope].frequencies)) if model.ropes else None
    yield _by_rows("query", queries, hidden, rotary=rotary)
    if attention.output_gate:
        yield _by_rows("query_gate", replace(queries, head_size=1) if attention.gates_whole_heads else queries, hidden)
    if has_keys:
        yield _by_rows("key", keys, hidden, rotary=rotary)
    if has_keys and not attention.values_are_keys:
        yield _by_rows("value", keys, hidden)
    if attention.HasField("qk_norm") and not attention.qk_norm.weightless:
        for role in ("query_norm", "key_norm") if has_keys else ("query_norm",):
            yield replace(norm_spec(role, size), rotary=rotary)
    if attention.sinks:
        yield plain_spec("sinks", attention.heads, ByRows(replace(queries, head_size=1)))
    if attention.HasField("indexer"):
        indexer = attention.indexer
        # A rounding in an indexer would change which positions are seen.
        yield copied_matrix("index_query", indexer.heads * indexer.head_size, hidden, Rounding.ONLY_BY_RULE)
        yield copied_matrix("index_key", indexer.head_size, hidden, Rounding.ONLY_BY_RULE)
        yield from (norm_spec(f"index_{role}_norm", indexer.head_size) for role in ("query", "key"))
    yield _output("output", model, queries)


def _pooled_attention(model: ModelSpec, attention: ModelSpec.PooledAttention) -> Iterator[TensorSpec]:
    hidden = model.hidden_size
    groups = attention.output_groups
    group_heads = attention.heads // groups
    has_indexer = attention.HasField("indexer")

    def by_group(size: int) -> Heads:
        return Heads(groups, groups, size, of_queries=True)

    def pool(name: str, size: int) -> Iterator[TensorSpec]:
        width = 2 * size if has_indexer else size
        yield from (copied_matrix(f"{name}_{role}", width, hidden) for role in ("value", "gate"))
        yield plain_table(f"{name}_bias", attention.period, width)
        yield norm_spec(f"{name}_norm", size)

    yield copied_matrix("query_latent", attention.query_rank, hidden)
    yield norm_spec("query_latent_norm", attention.query_rank)
    yield _by_rows("query", by_group(group_heads * attention.head_size), attention.query_rank)
    yield copied_matrix("key", attention.head_size, hidden)
    yield norm_spec("key_norm", attention.head_size)
    yield plain_spec("sinks", attention.heads, ByRows(by_group(group_heads)))
    if attention.period:
        yield from pool("pool", attention.head_size)
    if has_indexer:
        indexer = attention.indexer
        yield from pool("index_pool", indexer.head_size)
        yield copied_matrix("index_query", indexer.heads * indexer.head_size, attention.query_rank)
        yield copied_matrix("index_weights", indexer.heads, hidden, Rounding.ONLY_BY_RULE)
    reduced = by_group(attention.output_rank)
    yield replace(_by_rows("group_output", reduced, group_heads * attention.head_size), kind="by_head")
    yield _output("output", model, reduced)


def _relative_attention(model: ModelSpec, attention: ModelSpec.RelativeAttention) -> Iterator[TensorSpec]:
    hidden = model.hidden_size
    queries = Heads(attention.heads, attention.kv_heads, attention.head_size, of_queries=True)
    keys = replace(queries, of_queries=False)
    for role, axis in {"query": queries, "features": replace(queries, head_size=attention.features)}.items():
        yield _by_rows(role, axis, hidden)
        yield plain_spec(f"{role}_scale", axis.size, ByRows(axis))
    yield _by_rows("query_gate", queries, hidden)
    yield _by_rows("sink", replace(queries, head_size=1), hidden, rounding=Rounding.ONLY_BY_RULE)
    yield plain_table("distance_table", attention.features, attention.extent)
    for role in ("key", "value"):
        yield _by_rows(role, keys, hidden)
        yield _filter(f"{role}_filter", keys, attention.taps)
        if attention.has_token_taps:
            taps = replace(keys, head_size=attention.taps)
            yield _by_rows(f"{role}_taps", taps, hidden, rounding=Rounding.ONLY_BY_RULE)
    yield _output("output", model, queries)


def _latent_attention(model: ModelSpec, attention: ModelSpec.LatentAttention) -> Iterator[TensorSpec]:
    hidden = model.hidden_size
    latent = attention.latent_size
    rotary = attention.rotary_size

    def heads(size: int) -> Heads:
        return Heads(attention.heads, 1, size, of_queries=True)

    if attention.query_rank:
        yield TensorSpec("query_latent", "linear", (attention.query_rank, hidden), Copied())
        yield norm_spec("query_latent_norm", attention.query_rank)
    yield _by_rows("query", heads(attention.key_size), attention.query_rank or hidden)
    yield _by_rows("rotary_query", heads(rotary), attention.query_rank or hidden, rotary=(rotary, rotary))
    yield TensorSpec("latent", "linear", (latent, hidden), Copied())
    yield TensorSpec("rotary_key", "linear", (rotary, hidden), Copied(), rotary=(rotary, rotary))
    yield norm_spec("latent_norm", latent)
    yield replace(_by_rows("latent_key", heads(latent), attention.key_size), kind="by_head")
    yield replace(_by_rows("latent_value", heads(attention.value_size), latent), kind="by_head")
    yield _output("output", model, heads(attention.value_size))


def _delta_net(model: ModelSpec, net: ModelSpec.DeltaNet) -> Iterator[TensorSpec]:
    keys = Heads(net.value_heads, net.key_heads, net.key_size, of_queries=False)
    values = Heads(net.value_heads, net.key_heads, net.value_size, of_queries=True)
    heads = replace(values, head_size=1)
    convolved = {"query": keys, "key": keys, "value": values}
    for role, axis in (convolved | {"gate": values}).items():
        yield _by_rows(f"delta_{role}", axis, model.hidden_size)
    # These projections are tiny, and their rounding errors would add up in the state.
    for role in ("beta", "alpha"):
        yield _by_rows(f"delta_{role}", heads, model.hidden_size, rounding=Rounding.ONLY_BY_RULE)
    yield from (_filter(f"delta_{role}_filter", axis, net.taps) for role, axis in convolved.items())
    yield from (plain_spec(f"delta_{role}", heads.size, ByRows(heads)) for role in ("decay", "time_bias"))
    yield plain_spec("delta_norm", net.value_size)
    yield _output("delta_output", model, values)


def _mamba(model: ModelSpec, mamba: ModelSpec.Mamba) -> Iterator[TensorSpec]:
    hidden = model.hidden_size
    keys = Heads(mamba.heads, mamba.groups, mamba.state_size, of_queries=False)
    values = Heads(mamba.heads, mamba.groups, mamba.head_size, of_queries=True)
    heads = replace(values, head_size=1)
    convolved = {"value": values, "key": keys, "query": keys}
    yield from (_by_rows(f"mamba_{role}", axis, hidden) for role, axis in ({"gate": values} | convolved).items())
    # This projection is tiny, and its rounding errors would add up in the state.
    yield _by_rows("mamba_time", heads, hidden, rounding=Rounding.ONLY_BY_RULE)
    yield from (_filter(f"mamba_{role}_filter", axis, mamba.taps) for role, axis in convolved.items())
    yield from (plain_spec(f"mamba_{role}", heads.size, ByRows(heads)) for role in ("decay", "time_bias", "skip"))
    yield plain_spec("mamba_norm", values.size)
    # The norm may span ranks, so every rank has the whole input, and the output projection is split by rows.
    yield _by_rows("mamba_output", Units(hidden), values.size)


def _short_conv(model: ModelSpec, conv: ModelSpec.ShortConv) -> Iterator[TensorSpec]:
    channels = Units(model.hidden_size)
    for role in ("input_gate", "output_gate", "value"):
        yield _by_rows(f"conv_{role}", channels, model.hidden_size)
    yield _filter("conv_filter", channels, conv.taps)
    yield _output("conv_output", model, channels)


# The keys are the mixers' fields in `ModelSpec.Layer`.
MIXERS: Mapping[str, Callable[[ModelSpec, Any], Iterator[TensorSpec]]] = {
    "attention": _attention,
    "latent_attention": _latent_attention,
    "pooled_attention": _pooled_attention,
    "relative_attention": _relative_attention,
    "delta_net": _delta_net,
    "mamba": _mamba,
    "short_conv": _short_conv,
}
