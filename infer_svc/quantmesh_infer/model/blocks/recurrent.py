"""The mixers that keep a state of a fixed size."""

import numpy as np

from quantmesh_infer.model.blocks.scope import Mixer, Scope
from quantmesh_infer.model.shard import Shard
from quantmesh_kernels.ops import Activation, Convolution, Norm, Recurrence, StateCache, V
from quantmesh_protos.v1.model_pb2 import ModelSpec

_LENGTH_EPSILON = 1e-6  # added to a head's sum of squares
_SCANNED = ("query", "key", "value")


def _history(layer: int, role: str, taps: int, width: int) -> StateCache:
    return StateCache(layer, role, taps - 1, width)


def _convolve(scope: Scope[V], x: V, role: str, activation: Activation) -> V:
    taps = scope.floats(role)
    state = scope.ops.state_cache(_history(scope.layer, role, taps.shape[1], len(taps)))
    return scope.ops.causal_conv(x, Convolution(taps, scope.bias(role), activation), state)


def _declare_scan(
    layer: int, shard: Shard | None, kind: str, taps: int, keys: tuple[int, int], values: tuple[int, int]
) -> list[StateCache]:
    """Declares the states of three convolutions, then the scan's. `keys` and `values` are (heads, head size)."""
    key_width, value_width = keys[0] * keys[1], values[0] * values[1]
    if shard:
        key_width, value_width = (shard.matrices[f"layers.{layer}.{kind}_{role}"].shape[0] for role in _SCANNED[1:])
    widths = zip(_SCANNED, (key_width, key_width, value_width), strict=True)
    histories = [_history(layer, f"{kind}_{role}_filter", taps, width) for role, width in widths]
    return [*histories, _memory(layer, value_width // values[1], keys[1], values[1])]


def _memory(layer: int, heads: int, key_size: int, value_size: int) -> StateCache:
    return StateCache(layer, "scan", heads * key_size, value_size)


def _declare_delta(model: ModelSpec, layer: int, shard: Shard | None, spec: ModelSpec.DeltaNet) -> list[StateCache]:
    keys, values = (spec.key_heads, spec.key_size), (spec.value_heads, spec.value_size)
    return _declare_scan(layer, shard, "delta", spec.taps, keys, values)


def _delta_net(scope: Scope[V], x: V, spec: ModelSpec.DeltaNet) -> V:
    ops = scope.ops
    *projected, gates, beta, alpha = scope.linear(
        x, *(f"delta_{role}" for role in (*_SCANNED, "gate", "beta", "alpha"))
    )
    queries, keys, values = (
        _convolve(scope, each, f"delta_{role}_filter", "silu") for each, role in zip(projected, _SCANNED, strict=True)
    )
    queries = ops.norm(queries, _to_length(spec.key_size, spec.key_size**-0.5))
    keys = ops.norm(keys, _to_length(spec.key_size, 1))
    rule = Recurrence(scope.floats("delta_decay"), scope.floats("delta_time_bias"), spec.key_size)
    state = ops.state_cache(_memory(scope.layer, len(rule.decay), spec.key_size, spec.value_size))
    heads = ops.delta_rule(queries, keys, values, alpha, beta, rule, state)
    return ops.gate(scope.norm(heads, "delta_norm", spec.norm), gates, "silu")


def _to_length(size: int, length: float) -> Norm:
    """Makes the RMS norm that scales each head to a Euclidean length."""
    return Norm(np.full(size, length * size**-0.5, np.float32), None, _LENGTH_EPSILON / size)


def _declare_mamba(model: ModelSpec, layer: int, shard: Shard | None, spec: ModelSpec.Mamba) -> list[StateCache]:
    return _declare_scan(layer, shard, "mamba", spec.taps, (spec.groups, spec.state_size), (spec.heads, spec.head_size))


def _mamba(scope: Scope[V], x: V, spec: ModelSpec.Mamba) -> V:
    ops = scope.ops
    *projected, gates, times = scope.linear(x, *(f"mamba_{role}" for role in (*_SCANNED, "gate", "time")))
    queries, keys, values = (
        _convolve(scope, each, f"mamba_{role}_filter", "silu") for each, role in zip(projected, _SCANNED, strict=True)
    )
    rule = Recurrence(scope.floats("mamba_decay"), scope.floats("mamba_time_bias"), spec.state_size)
    state = ops.state_cache(_memory(scope.layer, len(rule.decay), spec.state_size, spec.head_size))
    heads = ops.selective_scan(queries, keys, values, times, rule, scope.floats("mamba_skip"), state)
    return ops.gate(heads, gates, "silu")


def _project_mamba(scope: Scope[V], heads: V, spec: ModelSpec.Mamba) -> V:
    """Gathers the heads first, since a group of the norm may span several ranks."""
    normed = scope.norm(scope.all_gather(heads, "mamba_value"), "mamba_norm", spec.norm, groups=spec.groups)
    return scope.all_gather(scope.linear(normed, "mamba_output")[0], "mamba_output")


def _declare_conv(model: ModelSpec, layer: int, shard: Shard | None, spec: ModelSpec.ShortConv) -> list[StateCache]:
    width = len(shard.vectors[f"layers.{layer}.conv_filter"]) if shard else model.hidden_size
    return [_history(layer, "conv_filter", spec.taps, width)]


def _short_conv(scope: Scope[V], x: V, spec: ModelSpec.ShortConv) -> V:
    input_gates, output_gates, values = scope.linear(x, "conv_input_gate", "conv_output_gate", "conv_value")
    mixed = _convolve(scope, scope.ops.gate(values, input_gates, "identity"), "conv_filter", "identity")
    return scope.ops.gate(mixed, output_gates, "identity")


DELTA_NET = Mixer(_declare_delta, _delta_net, lambda scope, x, _: scope.project(x, "delta_output", "delta_value"))
MAMBA = Mixer(_declare_mamba, _mamba, _project_mamba)
SHORT_CONV = Mixer(_declare_conv, _short_conv, lambda scope, x, _: scope.project(x, "conv_output", "conv_value"))
