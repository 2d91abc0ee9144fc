"""Routing, and the experts as grouped products. No shape depends on the routing, so a CUDA graph can hold both."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from quantmesh_kernels.gpu.device import Device
from quantmesh_kernels.gpu.matrices import Stack, upload
from quantmesh_kernels.gpu.product import Grouping, multiply
from quantmesh_kernels.ops import Activation, Mlp, Routing
from quantmesh_kernels.reference import keep_best_groups

_PAIRS_AT_ONCE = 1024


@triton.jit
def _top_k(
    merits: tl.tensor,
    scores: tl.tensor,
    chosen: tl.tensor,
    weights: tl.tensor,
    EXPERTS: tl.constexpr,
    ACTIVE: tl.constexpr,
) -> None:
    token, experts = tl.program_id(0), tl.arange(0, triton.next_power_of_2(EXPERTS))
    left = tl.load(merits + token * EXPERTS + experts, experts < EXPERTS, float("-inf"))
    left = tl.where(left != left, float("inf"), left)  # a NaN is chosen first, so that it reaches the result
    for slot in tl.static_range(ACTIVE):
        best = tl.argmax(left, 0)
        tl.store(chosen + token * ACTIVE + slot, best)
        tl.store(weights + token * ACTIVE + slot, tl.load(scores + token * EXPERTS + best))
        left = tl.where(experts == best, float("-inf"), left)


@triton.jit(do_not_specialize=["count"])
def _group(chosen: tl.tensor, order: tl.tensor, bounds: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Sorts the (token, slot) pairs by expert. A program places one expert's, and the last writes only the end."""
    expert = tl.program_id(0)
    earlier = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, count, BLOCK):
        pairs = start + tl.arange(0, BLOCK)
        earlier += (tl.load(chosen + pairs, pairs < count, expert) < expert).to(tl.int32)
    place = tl.sum(earlier)
    tl.store(bounds + expert, place)
    for start in range(0, count, BLOCK):
        pairs = start + tl.arange(0, BLOCK)
        own = (tl.load(chosen + pairs, pairs < count, -1) == expert).to(tl.int32)
        tl.store(order + place + tl.cumsum(own, 0) - 1, pairs, own > 0)
        place += tl.sum(own)


class Router:
    """Gives each token's experts, as int32, and their weights."""

    def __init__(self, device: Device, routing: Routing) -> None:
        self._device, self._routing = device, routing
        self._bias = None if routing.bias is None else device.upload(routing.bias)
        self._scales = None if routing.scales is None else device.upload(routing.scales)

    def __call__(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        routing, shape = self._routing, (len(logits), self._routing.active)
        chosen, weights = self._device.empty(*shape, dtype=torch.int32), self._device.empty(*shape)
        if not len(logits):
            return chosen, weights
        scores = (logits.float().sigmoid() if routing.sigmoid else logits.float().softmax(1)).contiguous()
        merits = scores if self._bias is None else scores + self._bias
        if routing.groups > 1:
            merits = keep_best_groups(merits, routing)
        _top_k[len(logits),](merits, scores, chosen, weights, logits.shape[1], routing.active, num_warps=1)
        if routing.renormalize:
            weights /= weights.sum(1, True) + routing.epsilon
        return chosen, weights if self._scales is None else weights * self._scales[chosen]


def multiply_by_head(device: Device, stack: Stack, heads: int, x: Tensor) -> Tensor:
    """Treats each head's rows of a matrix as an expert, which that head of every token is routed to."""
    tokens, height = len(x), stack.rows // heads
    parts = tuple(slice(head * height, (head + 1) * height) for head in range(heads))
    order = torch.arange(tokens * heads, dtype=torch.int32, device=x.device).view(tokens, heads).T.flatten()
    bounds = torch.arange(heads + 1, dtype=torch.int32, device=x.device) * tokens
    by_head, out = x.reshape(tokens * heads, x.shape[1] // heads), device.empty(tokens * heads, height)
    multiply(device, replace(stack, parts=parts), by_head, out, grouping=Grouping(order, bounds, 1))
    return out.view(tokens, stack.rows)


class Experts:
    """A layer's experts on the device. Neighbours of one layout are stacked, and take one launch."""

    def __init__(self, device: Device, experts: Sequence[Mlp]) -> None:
        self._device, self._count, self._activation = device, len(experts), experts[0].activation
        self._first = upload(device, [expert.first for expert in experts])
        self._second = upload(device, [expert.second for expert in experts if expert.second])
        self._down = upload(device, [expert.down for expert in experts])

    def __call__(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        device, active, pairs = self._device, chosen.shape[1], chosen.numel()
        order, bounds = device.empty(pairs, dtype=torch.int32), device.empty(self._count + 1, dtype=torch.int32)
        if pairs:
            _group[self._count + 1,](chosen, order, bounds, pairs, _PAIRS_AT_ONCE)

        def grouped(
            stacks: list[Stack],
            x: Tensor,
            repeat: int,
            dtype: torch.dtype,
            activation: Activation | None = None,
            factors: Tensor | None = None,
        ) -> Tensor:
            out, first = device.empty(pairs, stacks[0].parts[0].stop, dtype=dtype), 0
            for stack in stacks:
                multiply(device, stack, x, out, activation, factors, Grouping(order, bounds[first:], repeat))
                first += len(stack.parts)
            return out

        factors = grouped(self._second, x, active, torch.float32) if self._second else None
        hidden = grouped(self._first, x, active, device.dtype, self._activation, factors)
        results = grouped(self._down, hidden, 1, torch.float32)
        return torch.sum(results.unflatten(0, (len(x), active)) * weights[:, :, None], 1)
