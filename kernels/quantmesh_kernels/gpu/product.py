"""Multiplies by a stack, with the kernel and the tiles that suit the number of tokens and the card."""

from typing import NamedTuple

import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from quantmesh_kernels.gpu.device import Device
from quantmesh_kernels.gpu.epilogue import Epilogue, EpilogueConstants
from quantmesh_kernels.gpu.expand import expand
from quantmesh_kernels.gpu.grouping import Grouping
from quantmesh_kernels.gpu.matrices import Stack
from quantmesh_kernels.gpu.product_kernels import finish_sums, multiply_few, multiply_many
from quantmesh_kernels.gpu_tiles import TILE_COLUMNS, TILE_ROWS
from quantmesh_kernels.ops import Activation
from quantmesh_kernels.panels import PANEL

FEW_TOKENS = 4
# Beyond this many tokens, it is faster to expand the weights and call cuBLAS. Dense ones need no expanding.
FUSED_TOKENS = 768
_FUSED_DENSE_TOKENS = 32
_MOST_EXPANDED_BYTES = 512 << 20  # A larger matrix, such as an output head, is never expanded.
FUSED_NORM_TOKENS = 2  # With more, reading the sums of squares costs as much as the norm's own launch.
_LEAST_SPLIT_COLUMNS = 512  # With fewer in one part of a split sum, its loads have no pipeline to fill.


class Tiling(NamedTuple):
    """The shape of a program of `multiply_many`."""

    tokens: int
    rows: int
    columns: int
    stages: int
    most_splits: int


class HalfNormed(NamedTuple):
    """An RMS norm's result, but for each token's factor, which the next product applies to its sums."""

    weighted: Tensor
    squares: Tensor  # [token, part]: together, each token's sum of squares.
    epsilon: float

    def complete(self) -> Tensor:
        return self.weighted * (self.squares.sum(1, True) / self.weighted.shape[1] + self.epsilon).rsqrt()


def multiply(
    device: Device,
    stack: Stack,
    x: Tensor | HalfNormed,
    dtype: torch.dtype = torch.float32,
    activation: Activation | None = None,
    factors: Tensor | None = None,
    addend: Tensor | None = None,
    grouping: Grouping | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Gives `activation(stack(x) + addend) * factors`. A gated stack holds its own factors.

    With a `grouping`, each row of the result comes from one part of the stack. Rows of other stacks' experts are left
    as they are in `out`.
    """
    constants = EpilogueConstants(activation, stack.is_gated)
    squares = None
    if isinstance(x, HalfNormed) and device.is_plain:
        x = x.complete()
    elif isinstance(x, HalfNormed):
        x, squares, epsilon = x
        constants = constants._replace(square_count=squares.shape[1], norm_width=x.shape[1], epsilon=epsilon)
    experts = len(stack.parts) if grouping else 1
    width = stack.parts[0].stop if grouping else stack.width
    if out is None:
        out = device.empty(len(grouping.chosen) if grouping else len(x), width, dtype=dtype)
    epilogue = Epilogue(out, width, stack.stored_rows // experts, stack.bias, addend, factors, squares=squares)
    _launch(device, stack, x, epilogue, constants, grouping)
    return out


def can_fuse_norm(device: Device, tokens: int) -> bool:
    """What has not been normalized yet may be far beyond the range of float16."""
    return 0 < tokens <= FUSED_NORM_TOKENS and device.dtype != torch.float16 and not device.is_plain


def multiply_into_norm(
    device: Device, stack: Stack, x: Tensor, residual: Tensor, norm_weight: Tensor, epsilon: float
) -> tuple[Tensor, HalfNormed]:
    """Gives `residual + stack(x)`, and what the next products need of its RMS norm."""
    count = len(x)
    total = device.empty(count, stack.width)
    weighted = device.empty(count, stack.width, dtype=device.dtype)
    squares = device.empty(count, stack.stored_rows // (TILE_ROWS if _has_few_tokens(device, stack, count) else PANEL))
    norm_tensors = residual.contiguous(), norm_weight, weighted, squares
    epilogue = Epilogue(total, stack.width, stack.stored_rows, stack.bias, None, None, *norm_tensors)
    _launch(device, stack, x, epilogue, EpilogueConstants(None, False), None)
    return total, HalfNormed(weighted, squares, epsilon)


def split_parts(stack: Stack, results: Tensor) -> list[Tensor]:
    """Cuts a stack's results into those of each matrix."""
    return [results[:, part] for part in stack.parts]


def _launch(
    device: Device, stack: Stack, x: Tensor, epilogue: Epilogue, constants: EpilogueConstants, grouping: Grouping | None
) -> None:
    if not len(x):
        return
    x = x.to(device.dtype)
    if stack.permutation is not None:
        x = torch.nn.functional.pad(x, (0, 1))[:, stack.permutation]
    if x.stride(1) != 1:
        x = x.contiguous()
    if _has_few_tokens(device, stack, grouping.tokens if grouping else len(x)):
        _multiply_few(device, stack, x, epilogue, constants, grouping)
    elif not grouping and _suits_cublas(device, stack, len(x)):
        _multiply_expanded(device, stack, x, epilogue, constants)
    else:
        _multiply_many(device, stack, x, epilogue, constants, grouping)


def _has_few_tokens(device: Device, stack: Stack, tokens: int) -> bool:
    return tokens <= FEW_TOKENS and stack.layout.bits > 0 and device.features.assembly and device.dtype.itemsize == 2


def _suits_cublas(device: Device, stack: Stack, count: int) -> bool:
    if device.is_plain:
        return False
    if stack.weights.dtype == device.dtype:
        return count > _FUSED_DENSE_TOKENS
    expanded_bytes = stack.stored_rows * stack.layout.columns * device.dtype.itemsize
    return count > FUSED_TOKENS and expanded_bytes <= _MOST_EXPANDED_BYTES


def _multiply_few(
    device: Device,
    stack: Stack,
    x: Tensor,
    epilogue: Epilogue,
    constants: EpilogueConstants,
    grouping: Grouping | None,
) -> None:
    layout = stack.layout
    count = len(epilogue.out)
    tokens = 1 if grouping else triton.next_power_of_2(count)
    warps = min(8, triton.next_power_of_2(triton.cdiv(layout.columns, TILE_COLUMNS)))
    device.launch(
        multiply_few,
        (epilogue.height // TILE_ROWS, count if grouping else 1),
        stack.weights,
        stack.table,
        x,
        x.stride(0),
        count,
        epilogue,
        grouping.chosen if grouping else None,
        grouping.first_expert if grouping else 0,
        grouping.repeat if grouping else 1,
        layout,
        constants,
        len(stack.parts) if grouping else 1,
        tokens,
        warps,
        num_warps=warps,
        maxnreg=_register_limit(device, stack, tokens),
    )


def _register_limit(device: Device, stack: Stack, tokens: int) -> int:
    """With 80 registers, three programs share a processor. Given no limit, ptxas saves them by delaying the loads."""
    layout = stack.layout
    if layout.table_words:
        return 168
    is_light = layout.bits in (2, 4) and len(layout.tile.planes) <= 3 and device.dtype == torch.bfloat16
    if is_light and (tokens == 1 or (tokens == 2 and stack.stored_rows > 4096)):
        return 80
    return 128


def choose_tiling(device: Device, stack: Stack, tokens_per_expert: int) -> Tiling:
    if device.is_plain:  # Hopper has no wgmma for fewer than 64 rows.
        return Tiling(tokens=16, rows=32, columns=128, stages=1, most_splits=1)
    # With mma, warps that take different tokens each decode the same weights, so larger tiles gain nothing.
    if device.dtype.itemsize == 4:
        most_tokens = 16
    elif device.features.tensor_cores == "mma":
        most_tokens = 64
    else:
        most_tokens = 128
    tokens = max(16, min(most_tokens, triton.next_power_of_2(tokens_per_expert)))
    columns = 128
    layout = stack.layout
    row_bytes = layout.tile.words * 4 * columns // (TILE_ROWS * TILE_COLUMNS) or columns * stack.weights.itemsize
    if layout.has_table and not layout.exponent_bits and not device.features.assembly:
        row_bytes += 4 * columns  # Each stage then also holds the floats that were looked up.
    stages = device.stages(tokens * columns * device.dtype.itemsize + PANEL * row_bytes, 4 if tokens <= 64 else 3)
    return Tiling(tokens, PANEL, columns, stages, most_splits=8 if tokens <= 32 else 4)


def _multiply_many(
    device: Device,
    stack: Stack,
    x: Tensor,
    epilogue: Epilogue,
    constants: EpilogueConstants,
    grouping: Grouping | None,
) -> None:
    count = len(epilogue.out)
    experts = len(stack.parts) if grouping else 1
    tiling = choose_tiling(device, stack, triton.cdiv(count, grouping.experts) if grouping else count)
    token_tiles = min(count, triton.cdiv(count, tiling.tokens) + experts - 1)
    panels = epilogue.height // tiling.rows
    # Only half as many of the larger tiles fit on the card at once.
    room_taken = token_tiles * panels * (1 if tiling.tokens <= 32 else 2)
    splits = device.splits(room_taken, min(tiling.most_splits, stack.layout.columns // _LEAST_SPLIT_COLUMNS))

    is_aligned = x.data_ptr() % 16 == 0 and x.stride(0) * x.itemsize % 16 == 0
    is_described = device.features.bulk_copy and is_aligned and not grouping and x.itemsize == 2
    order, bounds = grouping.sorted_rows(device) if grouping else (None, None)
    device.launch(
        multiply_many,
        (token_tiles, panels, splits),
        stack.weights,
        stack.table,
        TensorDescriptor.from_tensor(x, [tiling.tokens, tiling.columns]) if is_described else x,
        None if is_described else x.stride(0),
        count,
        epilogue,
        order,
        bounds,
        grouping.repeat if grouping else 1,
        device.empty(splits * count * epilogue.height if splits > 1 else 4),
        device.arrivals,
        stack.layout,
        device.operand_type,
        constants,
        experts,
        tiling.tokens,
        tiling.rows,
        tiling.columns,
        tiling.most_splits,
        early=False,
        num_warps=tiling.rows // TILE_ROWS,
        num_stages=tiling.stages,
    )


def _multiply_expanded(
    device: Device, stack: Stack, x: Tensor, epilogue: Epilogue, constants: EpilogueConstants
) -> None:
    weights = expand(device, stack)
    out = epilogue.out
    if constants.activation is None and epilogue.bias is None and epilogue.addend is None:
        _matmul(x, weights[: stack.width], out)
        return
    sums = device.empty(len(x), len(weights), dtype=out.dtype)
    _matmul(x, weights, sums)
    tokens = 32
    rows = 2 * PANEL if stack.is_gated else PANEL
    grid = (len(weights) // rows, triton.cdiv(len(x), tokens))
    device.launch(finish_sums, grid, sums, len(x), epilogue, constants, tokens, rows)


def _matmul(x: Tensor, weights: Tensor, out: Tensor) -> None:
    if out.dtype == x.dtype:
        torch.mm(x, weights.T, out=out)
    elif x.is_cuda:
        torch.mm(x, weights.T, out_dtype=out.dtype, out=out)
    else:  # Only on a GPU can torch give a product's sums in another type than its operands'.
        torch.mm(x.float(), weights.T.float(), out=out)
