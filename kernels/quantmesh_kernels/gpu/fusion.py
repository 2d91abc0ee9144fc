"""The fusions that span several ops: a head's norm and RoPE into attention, and a norm into the product before it."""

import collections
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torch import Tensor

from quantmesh_kernels.gpu import heads
from quantmesh_kernels.gpu.product import HalfNormed, can_fuse_norm, multiply_into_norm
from quantmesh_kernels.gpu.program import Context, Op, Value


class HeadSource(NamedTuple):
    """Where heads come from, for a kernel that can apply their norm and RoPE itself."""

    value: Value
    norm_weight: Tensor | None = None
    epsilon: float = 0.0
    rope_table: Value | None = None
    head_size: int = 0

    @property
    def inputs(self) -> list[Value]:
        return [self.value, self.rope_table or self.value]

    def bind(self, values: Tensor, rope_table: Tensor) -> heads.Heads:
        table = rope_table if self.rope_table else None
        return heads.Heads(values, values.stride(0), self.norm_weight, self.epsilon, table)


class SumAndNorm(NamedTuple):
    """The op of a residual's sum and its RMS norm, which the product before it may take over."""

    op: Op
    weight: Tensor
    epsilon: float


@dataclass
class NormFusions:
    """What the recorder notes about its products and norms, from which `fuse_norms` finds the pairs to join."""

    # The products that are not grouped by expert.
    dense_products: set[Op] = field(default_factory=set)
    # The products of one matrix with no activation, by their results.
    projections: dict[Value, Op] = field(default_factory=dict)
    sums_and_norms: list[SumAndNorm] = field(default_factory=list)


def fuse_norms(ops: Sequence[Op], notes: NormFusions, outputs: set[Value]) -> list[Op]:
    """Joins each product to the sum and norm that follow it, if only further products read that norm."""
    readers = collections.defaultdict(list)
    for op in ops:
        for value in op.inputs:
            readers[value].append(op)
    replacements: dict[Op, Op | None] = {}
    for norm in notes.sums_and_norms:
        residual, update = norm.op.inputs
        normed = norm.op.outputs[1]
        product = notes.projections.get(update)
        if product is None or readers[update] != [norm.op] or not outputs.isdisjoint([update, normed]):
            continue
        if all(reader in notes.dense_products and reader.inputs[0] is normed for reader in readers[normed]):
            run = functools.partial(_multiply_into_norm, product, norm)
            inputs = [product.inputs[0], residual]
            kind = ("into a norm", product.kind)
            replacements[norm.op] = replace(product, run=run, inputs=inputs, outputs=norm.op.outputs, kind=kind)
            replacements[product] = None
    return [kept for op in ops if (kept := replacements.get(op, op))]


def _multiply_into_norm(
    product: Op, norm: SumAndNorm, context: Context, x: Tensor | HalfNormed, residual: Tensor
) -> tuple[Tensor, Tensor | HalfNormed]:
    # An adapter's kernels read a norm's result too, so they need all of it.
    if isinstance(x, Tensor) and can_fuse_norm(context.device, len(x)) and "adapters" not in context.inputs.arrays:
        return multiply_into_norm(context.device, product.stacks[0], x, residual, norm.weight, norm.epsilon)
    [update] = product.run(context, x)
    total, normed = norm.op.run(context, residual, update)
    return total, normed
