"""Causal convolutions over the positions, whose state is their last inputs."""

import math

import numpy as np

from quantmesh_infer.model.blocks.scope import Scope
from quantmesh_kernels.ops import Activation, Convolution, Floats, StateCache, V


def conv_state(layer: int, role: str, taps: int, width: int) -> StateCache:
    """Declares the earlier inputs that a causal convolution still needs."""
    return StateCache(layer, role, taps - 1, width)


def convolve(scope: Scope[V], x: V, role: str, activation: Activation, filters: Floats | None = None) -> V:
    """Applies `filters`, which are `[column, tap]` with the oldest tap first, or else the tensor of that role."""
    filters = scope.floats(role) if filters is None else filters
    width, taps = filters.shape
    state = scope.ops.state_cache(conv_state(scope.layer, role, taps, width))
    return scope.ops.causal_conv(x, Convolution(filters, scope.bias(role), activation), state)


def delay(scope: Scope[V], x: V, role: str, width: int, positions: int) -> V:
    """Gives each token the row of the one so many positions before it, or zeros."""
    filters = np.zeros((width, positions + 1), np.float32)
    filters[:, 0] = 1
    return convolve(scope, x, role, "identity", filters)


def add_convolution(scope: Scope[V], x: V, role: str, terms: int) -> V:
    """Gives `(x + convolution(x)) / sqrt(terms)`."""
    filters = scope.floats(role).copy()
    filters[:, -1] += 1
    return convolve(scope, x, role, "identity", filters / np.float32(math.sqrt(terms)))
