"""Turns the inputs and gradients of a stage's matrix products into the statistics that rounding needs.

Each token is weighted by the loss's squared gradient at the product's output. So a column is protected where an error
would reach the logits, and not merely where its values are large.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from quantmesh.calibration.tracing import Product
from quantmesh_kernels.rotation import rotate
from quantmesh_loader.quant.scheme import SEARCHED_GROUPS
from quantmesh_loader.quant.statistics import InputStatistics, MatrixStatistics, Statistics

# A matrix that saw fewer tokens, such as a rare expert, gets no statistics and is rounded to nearest.
_MIN_TOKENS = 32
# Error feedback needs this many tokens, or half as many as the matrix has columns. With fewer, only each column's
# importance is kept.
_MIN_TOKENS_FOR_FEEDBACK = 4096
# A token's weight is its squared gradient to this power. At 1, a few tokens would outweigh all the others.
_TOKEN_WEIGHT_POWER = 0.5
# Correlations between columns are shrunk by this fraction, times `columns / (columns + tokens)`.
_SHRINKAGE = 0.5
# This fraction of the Hessian's median diagonal entry is added to its diagonal.
_DAMPING = 0.01
# Large tensors are processed this many rows or columns at a time, to bound the temporaries.
_BLOCK = 1024


@dataclass
class _InputRecord:
    """The values of one input, and the squared gradients of the matrices that read it, by the matrices' names."""

    batches: list[Tensor] = field(default_factory=list)
    squares_by_token: dict[str, list[Tensor]] = field(default_factory=lambda: defaultdict(list))
    squares_by_row: dict[str, Tensor] = field(default_factory=dict)

    @property
    def token_count(self) -> int:
        return sum(len(batch) for batch in self.batches)

    def add_squared_gradients(self, name: str, by_token: Tensor, by_row: Tensor) -> None:
        self.squares_by_token[name].append(by_token)
        self.squares_by_row[name] = self.squares_by_row[name] + by_row if name in self.squares_by_row else by_row

    def total_squared_gradient(self) -> Tensor:
        return sum(map(torch.sum, self.squares_by_row.values()), torch.tensor(1e-30))

    def token_weights(self) -> Tensor:
        """Gives a weight for each token, in which all the matrices count alike. The weights sum to 1."""
        by_matrix = [torch.cat(batches) + 1e-30 for batches in self.squares_by_token.values()]
        weights = torch.stack([squares / squares.mean() for squares in by_matrix]).mean(0) ** _TOKEN_WEIGHT_POWER
        return weights / weights.sum()


class Collector:
    """Accumulates the products of one stage over all batches."""

    def __init__(
        self, shapes: Mapping[str, tuple[int, ...]], rotations: Mapping[str, int], tokens: int, dtype: torch.dtype
    ) -> None:
        self._shapes = shapes
        self._rotations = rotations
        self._tokens = tokens
        self._dtype = dtype
        # The key is the first matrix that reads an input. A tied embedding has both a "lookup" and a "product" record.
        self._records: dict[str, dict[str, _InputRecord]] = defaultdict(lambda: defaultdict(_InputRecord))

    def add(self, products: Sequence[Product], gradients: Sequence[Tensor | None]) -> None:
        """Takes one batch's products, and the gradient at the output of each."""
        # Matrices that read the same tensor, such as Q, K and V, share one record.
        records_by_input: dict[tuple[int, int], _InputRecord] = {}
        for (name, x, y), gradient in zip(products, gradients, strict=True):
            if gradient is None:
                gradient = torch.zeros_like(y)
            rows = self._shapes[name][0]
            rotation = self._rotations.get(name, 0)
            if not x.is_floating_point():
                # An error in an embedding's row is multiplied by the gradient, so that takes the place of the input.
                record = self._records[name]["lookup"]
                record.batches.append(self._rotated(gradient, rotation))
                record.add_squared_gradients(name, torch.ones(len(x)), x.bincount(minlength=rows).float())
                continue
            key = (id(x), rotation)
            if key not in records_by_input:
                records_by_input[key] = self._records[name]["product"]
                records_by_input[key].batches.append(self._rotated(x.detach(), rotation))
            squares = gradient.square()
            records_by_input[key].add_squared_gradients(name, squares.sum(1), squares.reshape(-1, rows).sum(0))

    def _rotated(self, x: Tensor, block_size: int) -> Tensor:
        return torch.from_numpy(rotate(x.float().numpy(), block_size)).to(self._dtype)

    def finish(self) -> Statistics:
        """Computes the statistics, and frees each input's memory as soon as it is done."""
        statistics = {}
        for first_reader in list(self._records):
            records = list(self._records.pop(first_reader).values())
            if min(record.token_count for record in records) < _MIN_TOKENS:
                continue
            inputs = replace(_input_statistics(records), rotation=self._rotations.get(first_reader, 0))
            for name in records[0].squares_by_row:
                row_importance = torch.stack([record.squares_by_row[name] for record in records]).sum(0) / self._tokens
                statistics[name] = MatrixStatistics(inputs, row_importance.numpy())
        return statistics


def _input_statistics(records: Sequence[_InputRecord]) -> InputStatistics:
    """Weights the tokens of the records and factors their Hessian. It empties the records."""
    totals = torch.stack([record.total_squared_gradient() for record in records])
    weights_by_record = [record.token_weights() for record in records]
    effective_tokens = float(max(1 / weights.square().sum() for weights in weights_by_record))
    token_weights = torch.cat(
        [weights * total / totals.sum() for weights, total in zip(weights_by_record, totals, strict=True)]
    )
    x = torch.cat([batch for record in records for batch in record.batches])
    for record in records:
        record.batches.clear()
    return _factor_hessian(x.mul_(token_weights.sqrt()[:, None]), effective_tokens)


def _rounding_order(importance: np.ndarray) -> np.ndarray:
    """Puts the important columns first, where most others can make up for their errors.

    The columns of each group stay together, so the rounded matrix needs no stored permutation.
    """
    # The last key is the most significant one for `lexsort`.
    keys = [-importance]
    for size in SEARCHED_GROUPS:
        group_of_column = np.arange(len(importance)) // size
        group_importance = np.maximum.reduceat(importance, np.arange(0, len(importance), size))
        keys += [group_of_column, -group_importance[group_of_column]]
    return np.lexsort(keys).astype(np.int32)


def _factor_hessian(x: Tensor, effective_tokens: float) -> InputStatistics:
    """Factors `H = x' x` as `U D U'`, for `x` of shape [token, column]."""
    tokens, columns = x.shape
    diagonal = torch.stack([block.float().square().sum(0) for block in x.split(_BLOCK)]).sum(0)
    if not diagonal.isfinite().all():
        raise FloatingPointError
    diagonal += _DAMPING * diagonal.median() + 1e-6 * diagonal.mean() + 1e-30
    if tokens < min(_MIN_TOKENS_FOR_FEEDBACK, columns / 2):
        return InputStatistics.of_columns(diagonal.numpy())

    # With the columns in reverse order, Cholesky's lower factor is the upper one that we need.
    order = _rounding_order(diagonal.numpy())
    reverse_order = torch.from_numpy(order[::-1].astype(np.int64))
    x = x[:, reverse_order]
    # Cholesky reads only the lower triangle.
    hessian = torch.zeros(columns, columns)
    for start in range(0, columns, _BLOCK):
        end = start + _BLOCK
        hessian[start:end, :end] = x[:, start:end].T @ x[:, :end]
    del x

    # With few tokens for each column, much of a correlation is chance, so the correlations are shrunk. If rounding
    # errors have left the matrix short of positive definite, they are shrunk further.
    shrink_factor = 1 - _SHRINKAGE * columns / (columns + effective_tokens)
    while True:
        hessian.mul_(shrink_factor).diagonal().copy_(diagonal[reverse_order])
        lower, failed = torch.linalg.cholesky_ex(hessian)
        if not failed:
            break
        shrink_factor = 0.9
    del hessian

    pivots = lower.diagonal().clone()
    # The clamp keeps the entries within the range of float16.
    unit_lower = lower.div_(pivots).clamp_(-6e4, 6e4).half()
    transposed_upper = unit_lower.T.contiguous().numpy()[::-1, ::-1]
    feedback = np.concatenate([transposed_upper[column, :column] for column in range(columns)])
    return InputStatistics(order, pivots.square().flip(0).numpy(), feedback)
