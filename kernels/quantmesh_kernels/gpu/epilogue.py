"""What a product does with its sums before it stores them: the bias, an adapter's term, the activation and the gate.

In a short step, the RMS norm between two products takes no launch of its own. The first adds the residual, and leaves
the sum times the norm's weight, with each program's sum of squares. The second scales its sums by the norm's factor.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from quantmesh_kernels.gpu.instructions import store
from quantmesh_kernels.ops import SWIGLU_LIMIT, SWIGLU_SLOPE

_LIMIT = tl.constexpr(SWIGLU_LIMIT)
_SLOPE = tl.constexpr(SWIGLU_SLOPE)


class Epilogue(NamedTuple):
    """An argument of each product's kernel. All of its tensors are contiguous."""

    out: Tensor  # [token, width]
    width: int
    height: int  # The stored rows of one matrix, which for a gated one are twice as many as its results.
    bias: Tensor | None  # [expert, height]
    addend: Tensor | None  # [token, height]
    factors: Tensor | None  # [token, width]: the up projection's results, if it is not in the same stack.
    # For the product before a norm.
    residual: Tensor | None = None  # [token, width]
    norm_weight: Tensor | None = None
    weighted: Tensor | None = None  # [token, width]
    new_squares: Tensor | None = None  # [token, program]
    # For the product after one.
    squares: Tensor | None = None


class EpilogueConstants(NamedTuple):
    activation: str | None
    is_gated: bool
    square_count: int = 0  # For each token.
    norm_width: int = 0
    epsilon: float = 0.0


@triton.jit
def _activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        x *= tl.sigmoid(x)
    elif ACTIVATION == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.70710678)
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh u) / 2 is the logistic function of 2u.
        x *= tl.sigmoid(1.59576912 * (x + 0.044715 * x * x * x))
    elif ACTIVATION == "sigmoid":
        x = tl.sigmoid(x)
    elif ACTIVATION == "relu_squared":
        x = tl.where(x < 0, 0, x * x)
    elif ACTIVATION == "clamped_swiglu":  # A NaN passes each comparison.
        x = tl.where(x > _LIMIT, _LIMIT, x)
        x *= tl.sigmoid(x * _SLOPE)
    return x


@triton.jit
def _gate(gates: tl.tensor, factors: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "clamped_swiglu":
        factors = tl.where(factors > _LIMIT, _LIMIT, tl.where(factors < -_LIMIT, -_LIMIT, factors)) + 1
    return _activate(gates, ACTIVATION) * factors


@triton.jit
def load_norm_inputs(
    epilogue: tl.tuple, first_row: tl.tensor, tokens: tl.tensor, is_live: tl.tensor, ROWS: tl.constexpr, E: tl.constexpr
) -> tl.tuple:
    """Starts the loads that `finish` needs for a norm, so that they arrive while the last weights are multiplied."""
    if epilogue.residual is not None:
        rows = first_row + tl.arange(0, ROWS)[:, None]
        is_wanted = is_live[None, :] & (rows < epilogue.width)
        residual = tl.load(epilogue.residual + tokens[None, :] * epilogue.width + rows, is_wanted, 0)
        norm_weight = tl.load(epilogue.norm_weight + rows, rows < epilogue.width, 0)
    else:
        residual = 0
        norm_weight = 0
    if epilogue.squares is not None:
        programs = tl.arange(0, triton.next_power_of_2(E.square_count))[:, None]
        is_stored = is_live[None, :] & (programs < E.square_count)
        squares = tl.load(epilogue.squares + tokens[None, :] * E.square_count + programs, is_stored, 0)
    else:
        squares = 0
    return residual, norm_weight, squares


@triton.jit
def finish(
    epilogue: tl.tuple,
    sums: tl.tensor,
    norm_inputs: tl.tuple,
    expert: tl.tensor,
    first_row: tl.tensor,
    tokens: tl.tensor,
    is_live: tl.tensor,
    E: tl.constexpr,
) -> None:
    """Completes and stores `[row, token]` sums. `first_row` counts from the start of the expert's matrix."""
    ROWS: tl.constexpr = sums.shape[0]
    TOKENS: tl.constexpr = sums.shape[1]
    ACTIVATION: tl.constexpr = E.activation
    rows = first_row + tl.arange(0, ROWS)[:, None]
    starts = tokens.to(tl.int64)[None, :]
    if epilogue.squares is not None:
        sums *= tl.rsqrt(tl.sum(norm_inputs[2], 0) / E.norm_width + E.epsilon)[None, :]
    if epilogue.bias is not None:
        sums += tl.load(epilogue.bias + expert * epilogue.height + rows)
    if epilogue.addend is not None:
        sums += tl.load(epilogue.addend + starts * epilogue.height + rows, is_live[None, :], 0).to(tl.float32)

    if E.is_gated:
        rows = first_row // 2 + tl.arange(0, ROWS // 2)[:, None]
    places = starts * epilogue.width + rows
    is_wanted = is_live[None, :] & (rows < epilogue.width)
    if E.is_gated:
        gates, factors = tl.split(sums.reshape(ROWS // 16, 2, 8, TOKENS).permute(0, 2, 3, 1))
        results = _gate(gates, factors, ACTIVATION).reshape(ROWS // 2, TOKENS)
    elif epilogue.factors is not None:
        results = _gate(sums, tl.load(epilogue.factors + places, is_wanted, 0), ACTIVATION)
    else:
        results = _activate(sums, ACTIVATION)

    if epilogue.residual is not None:
        results = tl.where(is_wanted, results + norm_inputs[0], 0)
        store(epilogue.weighted + places, results * norm_inputs[1], is_wanted)
        square_places = tokens * (epilogue.height // ROWS) + first_row // ROWS
        tl.store(epilogue.new_squares + square_places, tl.sum(results * results, 0), is_live)
    store(epilogue.out + places, results, is_wanted)
