"""Samples where the logits are. With the same noise it picks the host sampler's token, up to rounding."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from quantmesh_kernels.gpu.device import Device
from quantmesh_kernels.ops import Draws

ON_HOST = -1
_SORTED = 1024  # the likeliest tokens, which nearly always hold all of top_k and top_p
_GREEDY = (0.0, 0.0, 1.0, 0.0, 0.0)


class Sampler:
    """One step's draws, on the device. It launches only what some row needs, and never waits."""

    def __init__(self, draws: Draws, device: Device) -> None:
        table = np.array([draw or _GREEDY for draw in draws], np.float64)
        self._random = table[table[:, 0] > 0]
        self._table = device.upload(table) if len(self._random) else None

    def __call__(self, logits: Tensor) -> Tensor:
        """Gives each row's token, or `ON_HOST` if its logits are not finite or it needs more of them sorted."""
        peak, tokens = logits.max(1, keepdim=True)
        if self._table is not None:
            factor, top_k, top_p, min_p, noise = self._table.split(1, dim=1)
            weights = (logits - peak).mul_(factor.float()).exp_()
            if self._random[:, 3].any():  # the likeliest token's weight is 1
                weights.masked_fill_(weights < min_p.float(), 0)
            are_cut = _has_top_k(self._random[:, 1], logits) | (self._random[:, 2] < 1)
            drawn = tokens if are_cut.all() else _draw(weights.cumsum(1, dtype=torch.float64), noise)
            if are_cut.any():
                has_top_k = _has_top_k(top_k, logits)
                among_likeliest = _draw_sorted(weights, top_k, has_top_k, top_p, noise)
                drawn = (
                    among_likeliest if are_cut.all() else torch.where(has_top_k | (top_p < 1), among_likeliest, drawn)
                )
            tokens = torch.where(factor > 0, drawn, tokens)
        return torch.where(peak.isfinite(), tokens, ON_HOST)[:, 0]


def _has_top_k(top_k: Any, logits: Tensor) -> Any:
    return (top_k > 0) & (top_k < logits.shape[1])


def _draw(totals: Tensor, noise: Tensor, total: Tensor | None = None) -> Tensor:
    """Finds where the noise falls among running totals."""
    point = noise * (totals[:, -1:] if total is None else total)
    return torch.searchsorted(totals, point, right=True).clamp_(max=totals.shape[1] - 1)


def _draw_sorted(weights: Tensor, top_k: Tensor, has_top_k: Tensor, top_p: Tensor, noise: Tensor) -> Tensor:
    count = min(_SORTED, weights.shape[1])
    likeliest, tokens = weights.topk(count)
    totals = likeliest.cumsum(1, dtype=torch.float64)
    of_top_k = totals.gather(1, top_k.long().clamp_(1, count) - 1)
    wanted = top_p * torch.where(has_top_k, of_top_k, weights.sum(1, keepdim=True, dtype=torch.float64))
    last = torch.searchsorted(totals, wanted)
    is_within = (last < count) & ~(has_top_k & (top_k > count))
    place = _draw(totals, noise, totals.gather(1, last.clamp_(max=count - 1)))
    return torch.where(is_within, tokens.gather(1, place), ON_HOST)
