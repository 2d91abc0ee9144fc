"""The parts of a layer that take each token alone."""

import functools
import math

import numpy as np

from quantmesh_infer.model.blocks.scope import Scope
from quantmesh_kernels.ops import Activation, Mlp, Routing, V
from quantmesh_protos.v1.model_pb2 import ModelSpec

_ACTIVATIONS: dict[int, Activation] = {
    ModelSpec.Mlp.SILU: "silu",
    ModelSpec.Mlp.GELU: "gelu",
    ModelSpec.Mlp.GELU_TANH: "gelu_tanh",
    ModelSpec.Mlp.RELU_SQUARED: "relu_squared",
    ModelSpec.Mlp.CLAMPED_SWIGLU: "clamped_swiglu",
}


def feed_forward(scope: Scope[V], residual: V, x: V, layer: ModelSpec.Layer) -> V:
    """Gives the sum of the layer's MLP and experts. `x` is the normalized residual."""
    terms = []
    if layer.HasField("mlp"):
        terms.append(_mlp(scope, x, layer.mlp))
    if layer.HasField("experts"):
        terms.append(_experts(scope, residual, x, layer))
    if not layer.experts.latent_size and not layer.HasField("post_experts_norm"):
        return scope.all_reduce(functools.reduce(scope.ops.add, terms))

    dense, routed = map(scope.all_reduce, terms)
    if layer.experts.latent_size:
        [routed] = scope.linear(routed, "experts_output")
    if layer.HasField("post_experts_norm"):
        dense = scope.norm(dense, "post_dense_norm", layer.post_dense_norm)
        routed = scope.norm(routed, "post_experts_norm", layer.post_experts_norm)
    return scope.ops.add(dense, routed)


def join_layer_inputs(scope: Scope[V], embedded: V, rows: V, model: ModelSpec) -> V:
    """Gives all layers' own inputs side by side, from the tokens' embeddings and their rows of "layer_embedding"."""
    ops, spec = scope.ops, model.layer_inputs
    projected = ops.scale(scope.linear(embedded, "layer_projection")[0], model.hidden_size**-0.5)
    joined = ops.add(scope.norm(projected, "layer_projection_norm", spec.norm), ops.scale(rows, math.sqrt(spec.size)))
    return ops.scale(joined, math.sqrt(0.5))


def layer_input(scope: Scope[V], residual: V, inputs: V, spec: ModelSpec.LayerInputs) -> V:
    """Gives the update that a layer makes of its own part of the inputs."""
    own = scope.ops.columns(inputs, range(scope.layer * spec.size, (scope.layer + 1) * spec.size))
    gated = scope.ops.gate(own, scope.linear(residual, "input_gate")[0], _ACTIVATIONS[spec.activation])
    return scope.norm(scope.linear(gated, "input_projection")[0], "post_input_norm", spec.norm)


def _mlp(scope: Scope[V], x: V, spec: ModelSpec.Mlp) -> V:
    """Gives this rank's term of the MLP's output."""
    own = _mlp_weights(scope, spec)
    [result] = scope.ops.linear(scope.ops.gated_linear(x, own.first, own.second, own.activation), [own.down])
    return scope.ops.gate(result, scope.linear(x, "mlp_gate")[0], "sigmoid") if spec.output_gate else result


def _experts(scope: Scope[V], residual: V, x: V, layer: ModelSpec.Layer) -> V:
    """Gives this rank's term of the routed experts' output."""
    spec = layer.experts
    routed_by = scope.norm(residual, "router_norm", layer.router_norm) if layer.HasField("router_norm") else x
    routes = scope.ops.route(scope.linear(routed_by, "router")[0], _routing(scope, spec))
    if layer.HasField("experts_norm"):
        x = scope.norm(residual, "experts_norm", layer.experts_norm)
    if spec.latent_size:
        [x] = scope.linear(x, "experts_input")
    each = [_mlp_weights(scope.under(f"experts.{index}."), spec.mlp) for index in range(spec.count)]
    return scope.ops.moe(x, routes, each)


def _routing(scope: Scope[V], spec: ModelSpec.Experts) -> Routing:
    scales = scope.floats("route_scales") if spec.scaled_by_expert else None
    if spec.HasField("scale"):
        scales = np.float32(spec.scale) * (np.ones(spec.count, np.float32) if scales is None else scales)
    bias = scope.floats("route_bias") if spec.biased_choice else None
    groups = spec.groups or 1, spec.active_groups or 1
    return Routing(spec.active, spec.renormalize, spec.epsilon, spec.sigmoid, bias, *groups, scales)


def _mlp_weights(scope: Scope[V], spec: ModelSpec.Mlp) -> Mlp:
    up = scope.weights("up")
    first, second = (scope.weights("gate"), up) if spec.gated else (up, None)
    return Mlp(first, second, _ACTIVATIONS[spec.activation], scope.weights("down"))
