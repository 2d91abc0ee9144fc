"""Routing, and the experts as grouped products. No shape depends on the routing, so a CUDA graph can hold both."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from quantmesh_kernels.gpu.device import Device
from quantmesh_kernels.gpu.matrices import Stack, upload
from quantmesh_kernels.gpu.product import Grouping, multiply
from quantmesh_kernels.ops import Activation, Mlp

_PAIRS_AT_ONCE = 1024


@triton.jit
def _top_k(
    scores: tl.tensor, chosen: tl.tensor, weights: tl.tensor, EXPERTS: tl.constexpr, ACTIVE: tl.constexpr
) -> None:
    token, experts = tl.program_id(0), tl.arange(0, triton.next_power_of_2(EXPERTS))
    own = scores + token * EXPERTS
    left = tl.load(own + experts, experts < EXPERTS, -1.0)
    left = tl.where(left != left, 2.0, left)  # a NaN is chosen first, so that it reaches the result
    for slot in tl.static_range(ACTIVE):
        best = tl.argmax(left, 0)
        tl.store(chosen + token * ACTIVE + slot, best)
        tl.store(weights + token * ACTIVE + slot, tl.load(own + best))
        left = tl.where(experts == best, -1.0, left)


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


def route(device: Device, active: int, renormalize: bool, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Gives each token's experts, as int32, and their weights."""
    chosen, weights = device.empty(len(logits), active, dtype=torch.int32), device.empty(len(logits), active)
    if len(logits):
        scores = logits.float().softmax(1).contiguous()
        _top_k[len(logits),](scores, chosen, weights, logits.shape[1], active, num_warps=1)
    return chosen, weights / weights.sum(1, True) if renormalize else weights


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
