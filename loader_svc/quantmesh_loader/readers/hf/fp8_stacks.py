"""Reads FP8 experts that lie in one stack, as transformers holds them. With E experts, N outputs and K inputs:

NAME                     [E, N, K] E4M3; Qwen3-VL has [E, K, N]
NAME_scale_inv           [E, N / block, K / block], in the same order; without blocks, one value for each expert
NAME_activation_scale    [E], which is not needed

A fused gate and up projection that would have only one row of scales may have two, one for each half.
"""

import math
from collections.abc import Sequence

import numpy as np

from quantmesh_kernels.weight import E4M3, E8M0, Grouped, QuantWeight, minifloat_table
from quantmesh_loader.checkpoint import Rows, Tensor, bits_per_weight
from quantmesh_loader.readers.binding import check_shape
from quantmesh_loader.readers.hf.files import FLOATS
from quantmesh_loader.readers.hf.modules import Module
from quantmesh_loader.spec.tensor_spec import Shape


def is_fp8_stack(module: Module) -> bool:
    stack = module.unused.get(module.name)
    return stack is not None and stack.dtype == E4M3 and len(stack.shape) == 3


def read_stack(module: Module, shape: Shape, block: Sequence[int] | None, asked_by: str) -> Tensor:
    """Reads the stack as one matrix, whose rows are those of each expert in turn."""
    codes = module.unused.pop(module.name)
    transposed = module.is_transposed(module.name, codes.shape, shape)
    experts, stored_rows, stored_columns = codes.shape
    outputs, inputs = (stored_columns, stored_rows) if transposed else (stored_rows, stored_columns)
    check_shape(module.origin, module.name, (experts, outputs, inputs), shape)

    block_rows, block_columns = block or (outputs, inputs)
    block_columns = min(block_columns, inputs)
    row_blocks = math.ceil(outputs / block_rows)
    column_blocks = math.ceil(inputs / block_columns)
    grids: list[Shape] = [(experts, column_blocks, row_blocks) if transposed else (experts, row_blocks, column_blocks)]
    halves = (experts, 2, column_blocks)
    may_have_halves = row_blocks == 1 and not transposed and module.name.endswith("gate_up_proj")
    if may_have_halves:
        grids.append(halves)
    if row_blocks == column_blocks == 1:
        grids.append((experts,))
    scales = module.take("scale_inv", [*FLOATS.values(), E8M0], grids, asked_by)
    if may_have_halves and scales.shape == halves:
        block_rows = outputs // 2
    elif len(scales.shape) == 1:
        scales = scales.reshape(experts, 1, 1)
    module.drop("activation_scale")

    def read(rows: Rows) -> QuantWeight:
        expert, row = np.divmod(rows, outputs)
        values = codes.map()[expert, :, row] if transposed else codes.map()[expert, row]
        scale = scales.map()[expert, :, row // block_rows] if transposed else scales.map()[expert, row // block_rows]
        module.refuse_nan(values, scale)
        return QuantWeight(values.view(np.uint8), 8, (Grouped(scale, block_columns),), table=minifloat_table(4, 3))

    kind = f"FP8 block {block_rows}x{block_columns}" if block else "FP8 per tensor"
    return Tensor(module.name, shape, kind, read, bits_per_weight([codes, scales], shape), activations="float8")
