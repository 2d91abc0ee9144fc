"""Says which expert each row of a grouped product comes from. No shape depends on that, so a CUDA graph can hold it."""

from dataclasses import dataclass, field

import torch
import triton
import triton.language as tl
from torch import Tensor

from quantmesh_kernels.gpu.device import Device

_ROWS_AT_ONCE = 1024


@dataclass(frozen=True)
class Grouping:
    chosen: Tensor  # The expert of each row of the result.
    experts: int  # In all of the layer's stacks.
    tokens: int
    repeat: int = 1  # Row r of the result reads row r // repeat of the input.
    first_expert: int = 0  # Of the stack at hand.
    _sorted: list[Tensor] = field(default_factory=list)  # Copies that `dataclasses.replace` makes share it.

    def sorted_rows(self, device: Device) -> tuple[Tensor, Tensor]:
        """Gives the rows in the order of their experts, and where in that order each of the stack's experts begins."""
        if not self._sorted:
            order = device.empty(len(self.chosen), dtype=torch.int32)
            bounds = device.empty(self.experts + 1, dtype=torch.int32)
            device.launch(_sort_rows, (len(bounds),), self.chosen, order, bounds, len(order), _ROWS_AT_ONCE)
            self._sorted.extend([order, bounds])
        order, bounds = self._sorted
        return order, bounds[self.first_expert :]


@triton.jit(do_not_specialize=["count"])
def _sort_rows(chosen: tl.tensor, order: tl.tensor, bounds: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Each program places one expert's rows. The last has none, and writes only where they all end."""
    expert = tl.program_id(0)
    earlier = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, count, BLOCK):
        rows = start + tl.arange(0, BLOCK)
        earlier += (tl.load(chosen + rows, rows < count, expert) < expert).to(tl.int32)
    place = tl.sum(earlier)
    tl.store(bounds + expert, place)
    for start in range(0, count, BLOCK):
        rows = start + tl.arange(0, BLOCK)
        is_routed = (tl.load(chosen + rows, rows < count, -1) == expert).to(tl.int32)
        tl.store(order + place + tl.cumsum(is_routed, 0) - 1, rows, is_routed > 0)
        place += tl.sum(is_routed)
