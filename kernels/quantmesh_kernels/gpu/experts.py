"""Routing, and the experts as grouped products. No shape depends on the routing, so a CUDA graph can hold both."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from quantmesh_kernels.gpu.device import Device
from quantmesh_kernels.gpu.grouping import Grouping
from quantmesh_kernels.gpu.instructions import await_inputs, let_next_start
from quantmesh_kernels.gpu.matrices import Stack, upload, upload_gated
from quantmesh_kernels.gpu.product import multiply
from quantmesh_kernels.ops import Activation, Mlp, Routing
from quantmesh_kernels.reference import keep_best_groups

_MIXED_COLUMNS = tl.constexpr(512)


@triton.jit
def _route(
    logits: tl.tensor,
    stride: tl.tensor,
    offsets: tl.tensor,
    offset_stride: tl.tensor,
    scales: tl.tensor,
    chosen: tl.tensor,
    weights: tl.tensor,
    epsilon: tl.tensor,
    EXPERTS: tl.constexpr,
    ACTIVE: tl.constexpr,
    SIGMOID: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    """Picks one token's experts. `offsets` are added to the scores for the choice, and not for the weights."""
    let_next_start(FEATURES)
    await_inputs(FEATURES)
    token = tl.program_id(0)
    experts = tl.arange(0, triton.next_power_of_2(EXPERTS))
    exists = experts < EXPERTS
    scores = tl.load(logits + token * stride + experts, exists, float("-inf")).to(tl.float32)
    if SIGMOID:
        scores = tl.sigmoid(scores)
    else:
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    merits = scores if offsets is None else scores + tl.load(offsets + token * offset_stride + experts, exists, 0)
    merits = tl.where(merits != merits, float("inf"), merits)  # A NaN is chosen first, so that it reaches the result.
    merits = tl.where(exists, merits, float("-inf"))

    slots = tl.full(experts.shape, -1, tl.int32)
    for slot in tl.static_range(ACTIVE):
        is_best = experts == tl.argmax(merits, 0)
        slots = tl.where(is_best, slot, slots)
        merits = tl.where(is_best, float("-inf"), merits)
    is_chosen = slots >= 0
    if RENORMALIZE:
        scores /= tl.sum(tl.where(is_chosen, scores, 0)) + epsilon
    if scales is not None:
        scores *= tl.load(scales + experts, exists, 0)
    tl.store(chosen + token * ACTIVE + slots, experts, is_chosen)
    tl.store(weights + token * ACTIVE + slots, scores, is_chosen)


@triton.jit
def _mix(
    results: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    ACTIVE: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    """Gives the weighted sum of one token's experts."""
    let_next_start(FEATURES)
    await_inputs(FEATURES)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * _MIXED_COLUMNS + tl.arange(0, _MIXED_COLUMNS)
    total = tl.zeros((_MIXED_COLUMNS,), tl.float32)
    for slot in tl.static_range(ACTIVE):
        row = token * ACTIVE + slot
        total += tl.load(results + row * WIDTH + columns, columns < WIDTH, 0) * tl.load(weights + row)
    tl.store(out + token * WIDTH + columns, total, columns < WIDTH)


class Router:
    """Gives each token's experts, as int32, and their weights."""

    def __init__(self, device: Device, routing: Routing) -> None:
        self._routing = routing
        self._bias = None if routing.bias is None else device.upload(routing.bias)
        self._scales = None if routing.scales is None else device.upload(routing.scales)

    def __call__(self, device: Device, logits: Tensor) -> tuple[Tensor, Tensor]:
        routing = self._routing
        chosen = device.empty(len(logits), routing.active, dtype=torch.int32)
        weights = device.empty(len(logits), routing.active)
        offsets = self._bias
        if routing.groups > 1 and len(logits):
            bias = 0 if self._bias is None else self._bias
            scores = logits.float().sigmoid() if routing.sigmoid else logits.float().softmax(1)
            is_barred = keep_best_groups(scores + bias, routing).isneginf()
            offsets = torch.zeros_like(scores).masked_fill_(is_barred, -torch.inf) + bias
        device.launch(
            _route,
            (len(logits),),
            logits,
            logits.stride(0),
            offsets,
            offsets.stride(0) if offsets is not None and offsets.ndim == 2 else 0,
            self._scales,
            chosen,
            weights,
            float(routing.epsilon),
            logits.shape[1],
            routing.active,
            routing.sigmoid,
            routing.renormalize,
            num_warps=1,
        )
        return chosen, weights


def split_by_head(stack: Stack, heads: int) -> Stack:
    """Makes an expert of each head's rows of a matrix."""
    height = stack.width // heads
    return replace(stack, parts=tuple(slice(head * height, (head + 1) * height) for head in range(heads)))


def multiply_by_head(device: Device, stack: Stack, x: Tensor) -> Tensor:
    """Routes each head of every token to its own part of a stack."""
    tokens = len(x)
    heads = len(stack.parts)
    chosen = torch.arange(heads, dtype=torch.int32, device=x.device).repeat(tokens)
    by_head = x.reshape(tokens * heads, x.shape[1] // heads)
    return multiply(device, stack, by_head, grouping=Grouping(chosen, heads, tokens)).view(tokens, stack.width)


class Experts:
    """A layer's experts on the device. Neighbours of one layout are stacked, and take one launch."""

    def __init__(self, device: Device, experts: Sequence[Mlp]) -> None:
        self._count = len(experts)
        self._activation = experts[0].activation
        gates = [expert.first for expert in experts]
        ups = [expert.second for expert in experts if expert.second]
        gated = upload_gated(device, gates, ups) if ups else None
        self._gates = [gated] if gated else upload(device, gates)
        self._ups = [] if gated else upload(device, ups)
        self._downs = upload(device, [expert.down for expert in experts])
        self.stacks = [*self._gates, *self._ups, *self._downs]

    def __call__(self, device: Device, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        tokens, active = chosen.shape
        by_slot = Grouping(chosen.flatten(), self._count, tokens)
        by_token = replace(by_slot, repeat=active)
        factors = _multiply_grouped(device, self._ups, x, by_token, torch.float32) if self._ups else None
        hidden = _multiply_grouped(device, self._gates, x, by_token, device.dtype, self._activation, factors)
        results = _multiply_grouped(device, self._downs, hidden, by_slot, torch.float32)
        width = results.shape[1]
        out = device.empty(tokens, width)
        device.launch(_mix, (tokens, triton.cdiv(width, _MIXED_COLUMNS.value)), results, weights, out, width, active)
        return out


def _multiply_grouped(
    device: Device,
    stacks: Sequence[Stack],
    x: Tensor,
    grouping: Grouping,
    dtype: torch.dtype,
    activation: Activation | None = None,
    factors: Tensor | None = None,
) -> Tensor:
    out = device.empty(len(grouping.chosen), stacks[0].parts[0].stop, dtype=dtype)
    for stack in stacks:
        multiply(device, stack, x, activation=activation, factors=factors, grouping=grouping, out=out)
        grouping = replace(grouping, first_expert=grouping.first_expert + len(stack.parts))
    return out
