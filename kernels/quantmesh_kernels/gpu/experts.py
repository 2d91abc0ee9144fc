"""A mixture of experts as grouped products. No shape depends on the routing, so a CUDA graph can hold it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from quantmesh_kernels.gpu.device import Device
from quantmesh_kernels.gpu.matrices import Stack, upload
from quantmesh_kernels.gpu.product import Routes, multiply
from quantmesh_kernels.ops import Activation, Mlp


class Experts:
    def __init__(self, device: Device, experts: Sequence[Mlp], active: int, renormalize: bool) -> None:
        self._device, self._active, self._renormalize = device, active, renormalize
        self._activation = experts[0].activation
        self._first, self._down = upload(device, [e.first for e in experts]), upload(device, [e.down for e in experts])
        self._second = upload(device, [e.second for e in experts if e.second])
        self._ids = torch.arange(len(experts) + 1, device=device.place)

    def __call__(self, x: Tensor, logits: Tensor) -> Tensor:
        device, active = self._device, self._active
        weights, chosen = logits.softmax(1).topk(active)
        weights = weights / weights.sum(1, True) if self._renormalize else weights
        ids, order = chosen.flatten().sort()
        order, bounds = order.int(), torch.searchsorted(ids, self._ids, out_int32=True)

        def grouped(
            stacks: list[Stack],
            x: Tensor,
            repeat: int,
            dtype: torch.dtype,
            activation: Activation | None = None,
            factors: Tensor | None = None,
        ) -> Tensor:
            out, first = device.empty(len(order), stacks[0].parts[0].stop, dtype=dtype), 0
            for stack in stacks:
                multiply(device, stack, x, out, activation, factors, Routes(order, bounds[first:], repeat))
                first += len(stack.parts)
            return out

        factors = grouped(self._second, x, active, torch.float32) if self._second else None
        hidden = grouped(self._first, x, active, device.dtype, self._activation, factors)
        results = grouped(self._down, hidden, 1, torch.float32)
        return torch.sum(results.unflatten(0, (len(x), active)) * weights[:, :, None], 1)
