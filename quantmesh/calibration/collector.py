"""Turns the inputs and gradients of a stage's products into the statistics that rounding needs.

A token counts by how much the loss feels the product's outputs there. So a column is protected where an error would
reach the logits, and not merely where its values are large.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from quantmesh.calibration.tracing import Product
from quantmesh_loader.quant.scheme import SEARCHED_GROUPS
from quantmesh_loader.quant.statistics import InputStatistics, MatrixStatistics, Statistics

_LEAST_TOKENS = 32  # an expert that saw fewer is rounded plainly
_FEEDBACK_TOKENS = 4096  # these, or half as many as its columns, are needed for more than the columns' importance
_TEMPERING = 0.5  # the power of its squared gradient that a token counts with; at 1, a few tokens are all that counts
_SHRINKAGE = 0.5  # of the correlations, times the columns' share of the columns and tokens together
_DAMPING = 0.01
_BLOCK = 1024


@dataclass
class _Use:
    """One input, and the matrices that read it."""

    xs: list[Tensor] = field(default_factory=list)
    felt: dict[str, list[Tensor]] = field(default_factory=lambda: defaultdict(list))  # each token's squared gradient
    rows: dict[str, Tensor] = field(default_factory=dict)  # each row's, summed over the tokens

    def note(self, name: str, by_token: Tensor, by_row: Tensor) -> None:
        self.felt[name].append(by_token)
        self.rows[name] = self.rows[name] + by_row if name in self.rows else by_row

    def token_weights(self) -> Tensor:
        felt = [torch.cat(parts) + 1e-30 for parts in self.felt.values()]
        weights = torch.stack([each / each.mean() for each in felt]).mean(0) ** _TEMPERING
        return weights / weights.sum()


class Collector:
    def __init__(self, shapes: Mapping[str, tuple[int, ...]], tokens: int, dtype: torch.dtype) -> None:
        self._shapes, self._tokens, self._dtype = shapes, tokens, dtype
        self._uses: dict[str, dict[bool, _Use]] = defaultdict(lambda: defaultdict(_Use))  # a tied embedding has two

    def add(self, products: Sequence[Product], gradients: Sequence[Tensor | None]) -> None:
        by_input: dict[int, _Use] = {}
        for (name, x, y), given in zip(products, gradients, strict=True):
            gradient = torch.zeros_like(y) if given is None else given
            if not x.is_floating_point():  # a look-up's error meets the gradient as a product's meets the input
                use = self._uses[name][True]
                use.xs.append(gradient.to(self._dtype))
                use.note(name, torch.ones(len(x)), x.bincount(minlength=self._shapes[name][0]).float())
                continue
            if id(x) not in by_input:
                by_input[id(x)] = self._uses[name][False]
                by_input[id(x)].xs.append(x.detach().to(self._dtype))
            squares = gradient.square()
            by_input[id(x)].note(name, squares.sum(1), squares.reshape(-1, self._shapes[name][0]).sum(0))

    def finish(self) -> Statistics:
        statistics = {}
        while self._uses:
            uses = list(self._uses.pop(next(iter(self._uses))).values())
            if min(sum(map(len, use.xs)) for use in uses) < _LEAST_TOKENS:
                continue
            masses = torch.stack([sum(map(torch.sum, use.rows.values()), torch.tensor(1e-30)) for use in uses])
            weights = [use.token_weights() for use in uses]
            effective = float(max(1 / each.square().sum() for each in weights))
            shares = torch.cat([each * mass / masses.sum() for each, mass in zip(weights, masses, strict=True)])
            x = torch.cat([part for use in uses for part in use.xs])
            for use in uses:
                use.xs.clear()
            inputs = _factor(x.mul_(shares.sqrt()[:, None]), effective)
            for name in uses[0].rows:
                rows = torch.stack([use.rows[name] for use in uses]).sum(0) / self._tokens
                statistics[name] = MatrixStatistics(inputs, rows.numpy())
        return statistics


def _order(importance: np.ndarray) -> np.ndarray:
    """Puts the important columns first, where most others can make up for them, and keeps each group together."""
    keys = [-importance]
    for size in SEARCHED_GROUPS:
        groups = np.arange(len(importance)) // size
        keys += [groups, -np.maximum.reduceat(importance, np.arange(0, len(importance), size))[groups]]
    return np.lexsort(keys).astype(np.int32)


def _factor(x: Tensor, effective_tokens: float) -> InputStatistics:
    """Factors `x' x`. With few tokens for its columns, much of a correlation is chance, so those are shrunk."""
    tokens, columns = x.shape
    diagonal = torch.stack([part.float().square().sum(0) for part in x.split(_BLOCK)]).sum(0)
    if not diagonal.isfinite().all():
        raise FloatingPointError
    diagonal += _DAMPING * diagonal.median() + 1e-6 * diagonal.mean() + 1e-30
    if tokens < min(_FEEDBACK_TOKENS, columns / 2):
        return InputStatistics.of_columns(diagonal.numpy())
    order = _order(diagonal.numpy())
    backwards = torch.from_numpy(order[::-1].astype(np.int64))  # which makes Cholesky's lower factor the upper one
    x, products = x[:, backwards], torch.zeros(columns, columns)
    for start in range(0, columns, _BLOCK):
        products[start : start + _BLOCK, : start + _BLOCK] = x[:, start : start + _BLOCK].T @ x[:, : start + _BLOCK]
    del x
    kept, failed = 1 - _SHRINKAGE * columns / (columns + effective_tokens), True
    while failed:  # rounding may leave it short of positive definite
        products.mul_(kept).diagonal().copy_(diagonal[backwards])
        (lower, failed), kept = torch.linalg.cholesky_ex(products), 0.9
    del products
    roots = lower.diagonal().clone()
    shares = lower.div_(roots).clamp_(-6e4, 6e4).half().T.contiguous().numpy()[::-1, ::-1]
    feedback = np.concatenate([shares[column, :column] for column in range(columns)])
    return InputStatistics(order, roots.square().flip(0).numpy(), feedback)
