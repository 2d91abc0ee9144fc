"""Packed matrices on the device, and their layout as a constant that the kernels are compiled for."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from quantmesh_kernels.gpu.device import Device
from quantmesh_kernels.gpu_tiles import TileFormat, tile_format
from quantmesh_kernels.ops import Linear
from quantmesh_kernels.packing import WHOLE_ARRAYS, PackedWeight, stored_layout
from quantmesh_kernels.panels import PANEL
from quantmesh_kernels.tensors import to_torch
from quantmesh_kernels.weight import Array

_TABLE_ENTRIES = 16  # The most that registers hold.


class Layout(NamedTuple):
    """What the kernels know of a matrix. A dense one has no bits."""

    columns: int
    bits: int
    zero: int
    tile: TileFormat
    fits_pairs: bool  # Whether its weights can be computed two at a time, in 16 bits.
    has_table: bool = False
    # A table that is a multiple of a small float type's values is decoded without looking anything up.
    exponent_bits: int = 0
    # Any other small table lies in registers, as 16-bit floats: four words of low bytes, and four of high bytes.
    table_words: tuple[int, ...] = ()
    table_factor: float = 1.0  # In both cases, the table's entries are this many times the decoded values.


@dataclass(frozen=True, eq=False)
class Stack:
    """Matrices of one layout, one below the other, which one launch can multiply by.

    In a *gated* stack, each part holds an MLP's gate and up matrices, eight rows of each in turn. Tensor cores give
    rows r and r + 8 to the same lane, so that lane can apply the activation.
    """

    layout: Layout
    weights: Tensor
    table: Tensor | None
    bias: Tensor | None
    permutation: Tensor | None
    parts: tuple[slice, ...]  # The results of each matrix, or of each gated pair. Each begins a panel.
    linears: tuple[Linear, ...]
    is_gated: bool = False

    @property
    def width(self) -> int:
        """The number of results, including the padding between the parts."""
        return int(self.parts[-1].stop)

    @property
    def stored_rows(self) -> int:
        return (self.width + -self.width % PANEL) * (2 if self.is_gated else 1)

    @functools.cached_property
    def kind(self) -> tuple[object, ...]:
        """Stacks of one kind launch the same compiled kernels."""
        return self.layout, self.weights.dtype, self.parts[0].stop, self.width, self.is_gated, self.bias is None


def upload(device: Device, linears: Sequence[Linear]) -> list[Stack]:
    """Uploads matrices. Neighbours share a stack where they can."""
    runs = itertools.groupby(linears, lambda linear: _stacking_key(linear.weight, device.dtype))
    return [_stack(device, list(run)) for _, run in runs]


def upload_gated(device: Device, gates: Sequence[Linear], ups: Sequence[Linear]) -> Stack | None:
    """Uploads the gate and up matrices of some MLPs as one gated stack. Gives None if their layouts differ."""
    if len({_stacking_key(linear.weight, device.dtype) for linear in (*gates, *ups)}) > 1:
        return None
    gate = _stack(device, gates)
    up = _stack(device, ups)
    if gate.layout.bits:
        weights = _pair_tiles(gate.weights, up.weights, gate.layout.tile)
    else:
        weights = _pair_rows(gate.weights, up.weights)
    bias = None
    if gate.bias is not None or up.bias is not None:
        bias = _pair_rows(device.upload(_bias(gates, gate.parts)), device.upload(_bias(ups, up.parts)))
    return replace(gate, weights=weights, bias=bias, linears=(*gates, *ups), is_gated=True)


def _stacking_key(weight: PackedWeight, dtype: torch.dtype) -> tuple[object, ...]:
    shared = [weight.arrays[name].tobytes() for name in WHOLE_ARRAYS if name in weight.arrays]
    return _layout(weight.layout, dtype), weight.arrays["codes"].dtype, *shared


@functools.lru_cache(256)
def _layout(text: str, dtype: torch.dtype) -> Layout:
    stored = stored_layout(text, "cuda")
    layout = Layout(stored["shape"][1], stored["bits"], stored["zero"], tile_format(stored), stored["bits"] > 0)
    if "table" not in stored:
        return layout
    table = stored["table"]
    if "exponent_bits" in table:
        return layout._replace(has_table=True, exponent_bits=table["exponent_bits"], table_factor=table["factor"])
    entries = np.array(table["entries"], np.float32)
    if len(entries) > _TABLE_ENTRIES or dtype.itemsize != 2:
        return layout._replace(has_table=True, fits_pairs=False)
    # With entries of at most 1, a scale is as large as the weights, and so within the range of float16.
    factor = 2.0 ** math.frexp(np.abs(entries).max())[1]
    floats = torch.from_numpy(np.pad(entries / factor, (0, _TABLE_ENTRIES - len(entries)))).to(dtype)
    words = floats.view(torch.uint8).view(-1, 2).T.contiguous().view(torch.int32)
    return layout._replace(has_table=True, table_words=tuple(words.flatten().tolist()), table_factor=factor)


def _stack(device: Device, linears: Sequence[Linear]) -> Stack:
    parts = []
    start = 0
    for linear in linears:
        rows = linear.weight.shape[0]
        parts.append(slice(start, start + rows))
        start += rows + -rows % PANEL

    first = linears[0].weight
    table, permutation = (first.arrays.get(name) for name in WHOLE_ARRAYS)
    has_bias = any(linear.bias is not None for linear in linears)
    return Stack(
        _layout(first.layout, device.dtype),
        _upload_joined(device, [linear.weight.arrays["codes"] for linear in linears]),
        None if table is None else device.upload(table),
        device.upload(_bias(linears, parts)) if has_bias else None,
        None if permutation is None else device.upload(permutation),
        tuple(parts),
        tuple(linears),
    )


def _upload_joined(device: Device, arrays: Sequence[Array]) -> Tensor:
    sources = [to_torch(array) for array in arrays]
    heights = [len(source) for source in sources]
    joined = device.empty(sum(heights), *sources[0].shape[1:], dtype=sources[0].dtype)
    for target, source in zip(joined.split(heights), sources, strict=True):
        target.copy_(source)
    return joined


def _bias(linears: Sequence[Linear], parts: Sequence[slice]) -> Array:
    bias = np.zeros(parts[-1].stop + -parts[-1].stop % PANEL, np.float32)
    for linear, part in zip(linears, parts, strict=True):
        if linear.bias is not None:
            bias[part] = linear.bias
    return bias


def _pair_rows(gate: Tensor, up: Tensor) -> Tensor:
    return torch.stack([gate.unflatten(0, (-1, 8)), up.unflatten(0, (-1, 8))], 1).flatten(0, 2)


def _pair_tiles(gate: Tensor, up: Tensor, form: TileFormat) -> Tensor:
    """Makes two tiles of each gate tile and up tile: one of their rows h = 0, and one of their rows h = 1."""
    row_tiles, column_tiles, words = gate.shape
    paired = gate.new_empty(row_tiles, 2, column_tiles, words)

    def pair_words(place: slice) -> None:
        for h_of_result, source in enumerate((gate, up)):
            halves = source[..., place].unflatten(2, (2, 2, -1))
            paired[..., place].unflatten(3, (2, 2, -1))[..., h_of_result, :] = halves.permute(0, 3, 1, 2, 4)

    def pair_bits(place: slice, mask: int, shift: int) -> None:
        """`mask` has the bits of h = 0. Those of h = 1 lie `shift` above them."""
        paired[:, 0, :, place] = gate[..., place] & mask | (up[..., place] & mask) << shift
        paired[:, 1, :, place] = gate[..., place] >> shift & mask | up[..., place] & ~mask

    starts = [field.start for field in form.fields] + [form.planes[0].start]
    for field, stop in zip(form.fields, starts[1:], strict=True):
        if field.width >= 4:
            pair_words(slice(field.start, stop))
        else:
            pair_bits(slice(field.start, stop), 0x0F0F0F0F if field.width == 2 else 0x33333333, 2 * field.width)
    pair_bits(slice(starts[-1], words), 0xFFFF, 16)
    return paired.flatten(0, 1)
