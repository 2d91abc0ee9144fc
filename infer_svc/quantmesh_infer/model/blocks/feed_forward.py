"""The parts of a layer that take each token alone: the MLP, the experts, and Gemma's per-layer inputs."""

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
    ModelSpec.Mlp.LIMITED_SWIGLU: "limited_swiglu",
    ModelSpec.Mlp.CAPPED_SWIGLU: "capped_swiglu",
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

    # What follows is applied to each term by itself, so the ranks must add up each one first.
    dense, routed = map(scope.all_reduce, terms)
    if layer.experts.latent_size:
        [routed] = scope.linear(routed, "experts_output")
    if layer.HasField("post_experts_norm"):
        dense = scope.norm(dense, "post_dense_norm", layer.post_dense_norm)
        routed = scope.norm(routed, "post_experts_norm", layer.post_experts_norm)
    return scope.ops.add(dense, routed)


def join_layer_inputs(scope: Scope[V], embedded: V, layer_embedded: V, model: ModelSpec) -> V:
    """Gives all layers' inputs side by side, from the tokens' embeddings and their rows of "layer_embedding"."""
    ops = scope.ops
    spec = model.layer_inputs
    [projected] = scope.linear(embedded, "layer_projection")
    projected = ops.scale(projected, model.hidden_size**-0.5)
    projected = scope.norm(projected, "layer_projection_norm", spec.norm)
    joined = ops.add(projected, ops.scale(layer_embedded, math.sqrt(spec.size)))
    return ops.scale(joined, math.sqrt(0.5))


def layer_input_update(scope: Scope[V], residual: V, layer_inputs: V, spec: ModelSpec.LayerInputs) -> V:
    """Gives the update that a layer makes from its part of the per-layer inputs."""
    layer_input = scope.ops.columns(layer_inputs, range(scope.layer * spec.size, (scope.layer + 1) * spec.size))
    [gates] = scope.linear(residual, "input_gate")
    gated = scope.ops.gate(layer_input, gates, _ACTIVATIONS[spec.activation])
    [update] = scope.linear(gated, "input_projection")
    return scope.norm(update, "post_input_norm", spec.norm)


def _mlp(scope: Scope[V], x: V, spec: ModelSpec.Mlp) -> V:
    """Gives this rank's term of the MLP's output."""
    mlp = _mlp_weights(scope, spec)
    activations = scope.ops.gated_linear(x, mlp.first, mlp.second, mlp.activation)
    [output] = scope.ops.linear(activations, [mlp.down])
    if not spec.output_gate:
        return output
    [gates] = scope.linear(x, "mlp_gate")
    return scope.ops.gate(output, gates, "sigmoid")


def _experts(scope: Scope[V], residual: V, x: V, layer: ModelSpec.Layer) -> V:
    """Gives this rank's term of the routed experts' output. They take two ops, however many they are."""
    spec = layer.experts
    router_input = scope.norm(residual, "router_norm", layer.router_norm) if layer.HasField("router_norm") else x
    [router_logits] = scope.linear(router_input, "router")
    if spec.root_softplus:
        scores = scope.extended.activate(router_logits, "root_softplus")
        by_token = scope.floats("token_experts") if spec.by_token else None
        routes = scope.extended.route_scores(scores, _routing(scope, spec), by_token)
    else:
        routes = scope.ops.route(router_logits, _routing(scope, spec))
    if layer.HasField("experts_norm"):
        x = scope.norm(residual, "experts_norm", layer.experts_norm)
    if spec.latent_size:
        [x] = scope.linear(x, "experts_input")
    experts = [_mlp_weights(scope.under(f"experts.{index}."), spec.mlp) for index in range(spec.count)]
    return scope.ops.moe(x, routes, experts)


def _routing(scope: Scope[V], spec: ModelSpec.Experts) -> Routing:
    scales = scope.floats("route_scales") if spec.scaled_by_expert else None
    if spec.HasField("scale"):
        scales = np.float32(spec.scale) * (np.ones(spec.count, np.float32) if scales is None else scales)
    bias = scope.floats("route_bias") if spec.biased_choice else None
    groups = spec.groups or 1
    active_groups = spec.active_groups or 1
    return Routing(spec.active, spec.renormalize, spec.epsilon, spec.sigmoid, bias, groups, active_groups, scales)


def _mlp_weights(scope: Scope[V], spec: ModelSpec.Mlp) -> Mlp:
    activation = _ACTIVATIONS[spec.activation]
    if spec.gated:
        return Mlp(scope.weights("gate"), scope.weights("up"), activation, scope.weights("down"))
    return Mlp(scope.weights("up"), None, activation, scope.weights("down"))
