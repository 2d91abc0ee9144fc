"""Lists the tensors of each kind of mixer, which is the part of a layer that mixes information between tokens."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from quantmesh_loader.spec.splits import ByColumns, ByRows, Copied, Heads, Units
from quantmesh_loader.spec.tensor_spec import Rounding, TensorSpec, norm_spec, plain_spec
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
        yield _by_rows("query_gate", queries, hidden)
    if has_keys:
        yield _by_rows("key", keys, hidden, rotary=rotary)
    if has_keys and not attention.values_are_keys:
        yield _by_rows("value", keys, hidden)
    if attention.HasField("qk_norm") and not attention.qk_norm.weightless:
        for role in ("query_norm", "key_norm") if has_keys else ("query_norm",):
            yield replace(norm_spec(role, size), rotary=rotary)
    if attention.sinks:
        yield plain_spec("sinks", attention.heads, ByRows(replace(queries, head_size=1)))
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
    "delta_net": _delta_net,
    "mamba": _mamba,
    "short_conv": _short_conv,
}
