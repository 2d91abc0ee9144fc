"""The mixers that keep a fixed-size state in place of a KV cache: delta nets, Mamba2 and short convolutions."""

import numpy as np

from quantmesh_infer.model.blocks.convolution import conv_state, convolve
from quantmesh_infer.model.blocks.scope import Mixer, Scope
from quantmesh_infer.model.shard import Shard
from quantmesh_kernels.ops import Norm, Recurrence, StateCache, V
from quantmesh_protos.v1.model_pb2 import ModelSpec

# This is added to a head's sum of squares when the head is scaled to a length.
_L2_EPSILON = 1e-6
# A scan's inputs, each of which first passes a convolution.
_SCAN_INPUTS = ("query", "key", "value")


def _scan_state(layer: int, heads: int, key_size: int, value_size: int) -> StateCache:
    """Declares a scan's matrix of keys by values for each head."""
    return StateCache(layer, "scan", heads * key_size, value_size)


def _convolve_scan_inputs(scope: Scope[V], kind: str, inputs: list[V]) -> list[V]:
    return [convolve(scope, x, f"{kind}_{role}_filter", "silu") for x, role in zip(inputs, _SCAN_INPUTS, strict=True)]


def _declare_scan(
    layer: int, shard: Shard | None, kind: str, taps: int, keys: tuple[int, int], values: tuple[int, int]
) -> list[StateCache]:
    """Declares the states of three convolutions, then the scan's. `keys` and `values` are (heads, head size)."""
    key_heads, key_size = keys
    value_heads, value_size = values
    if shard:
        key_width = shard.matrices[f"layers.{layer}.{kind}_key"].shape[0]
        value_width = shard.matrices[f"layers.{layer}.{kind}_value"].shape[0]
    else:
        key_width = key_heads * key_size
        value_width = value_heads * value_size
    widths = zip(_SCAN_INPUTS, (key_width, key_width, value_width), strict=True)
    conv_states = [conv_state(layer, f"{kind}_{role}_filter", taps, width) for role, width in widths]
    return [*conv_states, _scan_state(layer, value_width // value_size, key_size, value_size)]


def _declare_delta(model: ModelSpec, layer: int, shard: Shard | None, spec: ModelSpec.DeltaNet) -> list[StateCache]:
    keys = (spec.key_heads, spec.key_size)
    values = (spec.value_heads, spec.value_size)
    return _declare_scan(layer, shard, "delta", spec.taps, keys, values)


def _delta_net(scope: Scope[V], x: V, spec: ModelSpec.DeltaNet) -> V:
    ops = scope.ops
    *inputs, gates, beta, alpha = scope.linear(
        x, "delta_query", "delta_key", "delta_value", "delta_gate", "delta_beta", "delta_alpha"
    )
    queries, keys, values = _convolve_scan_inputs(scope, "delta", inputs)
    queries = ops.norm(queries, _l2_norm(spec.key_size, spec.key_size**-0.5))
    keys = ops.norm(keys, _l2_norm(spec.key_size, 1))
    rule = Recurrence(scope.floats("delta_decay"), scope.floats("delta_time_bias"), spec.key_size)
    state = ops.state_cache(_scan_state(scope.layer, len(rule.decay), spec.key_size, spec.value_size))
    heads = ops.delta_rule(queries, keys, values, alpha, beta, rule, state)
    return ops.gate(scope.norm(heads, "delta_norm", spec.norm), gates, "sigmoid" if spec.sigmoid_gate else "silu")


def _l2_norm(head_size: int, length: float) -> Norm:
    """Makes the RMS norm that scales each head to a Euclidean length."""
    return Norm(np.full(head_size, length * head_size**-0.5, np.float32), None, _L2_EPSILON / head_size)


def _declare_mamba(model: ModelSpec, layer: int, shard: Shard | None, spec: ModelSpec.Mamba) -> list[StateCache]:
    return _declare_scan(layer, shard, "mamba", spec.taps, (spec.groups, spec.state_size), (spec.heads, spec.head_size))


def _mamba(scope: Scope[V], x: V, spec: ModelSpec.Mamba) -> V:
    ops = scope.ops
    *inputs, gates, times = scope.linear(x, "mamba_query", "mamba_key", "mamba_value", "mamba_gate", "mamba_time")
    queries, keys, values = _convolve_scan_inputs(scope, "mamba", inputs)
    rule = Recurrence(scope.floats("mamba_decay"), scope.floats("mamba_time_bias"), spec.state_size)
    state = ops.state_cache(_scan_state(scope.layer, len(rule.decay), spec.state_size, spec.head_size))
    heads = ops.selective_scan(queries, keys, values, times, rule, scope.floats("mamba_skip"), state)
    return ops.gate(heads, gates, "silu")


def _project_mamba(scope: Scope[V], heads: V, spec: ModelSpec.Mamba) -> V:
    """Gathers the heads first, since a group of the norm may span several ranks."""
    normed = scope.norm(scope.all_gather(heads, "mamba_value"), "mamba_norm", spec.norm, groups=spec.groups)
    [local_rows] = scope.linear(normed, "mamba_output")
    return scope.all_gather(local_rows, "mamba_output")


def _declare_conv(model: ModelSpec, layer: int, shard: Shard | None, spec: ModelSpec.ShortConv) -> list[StateCache]:
    width = len(shard.vectors[f"layers.{layer}.conv_filter"]) if shard else model.hidden_size
    return [conv_state(layer, "conv_filter", spec.taps, width)]


def _short_conv(scope: Scope[V], x: V, spec: ModelSpec.ShortConv) -> V:
    input_gates, output_gates, values = scope.linear(x, "conv_input_gate", "conv_output_gate", "conv_value")
    gated = scope.ops.gate(values, input_gates, "identity")
    mixed = convolve(scope, gated, "conv_filter", "identity")
    return scope.ops.gate(mixed, output_gates, "identity")


DELTA_NET = Mixer(_declare_delta, _delta_net, lambda scope, x, _: scope.project(x, "delta_output", "delta_value"))
MAMBA = Mixer(_declare_mamba, _mamba, _project_mamba)
SHORT_CONV = Mixer(_declare_conv, _short_conv, lambda scope, x, _: scope.project(x, "conv_output", "conv_value"))
