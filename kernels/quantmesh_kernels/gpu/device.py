"""The GPU that the kernels run on. With TRITON_INTERPRET=1 it is Triton's interpreter, on tensors in main memory."""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from quantmesh_kernels.tensors import to_torch
from quantmesh_kernels.weight import Array

INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))


class Device:
    """`dtype` is that of products' operands; sums are float32. `shared_bytes` is what one thread block may have."""

    def __init__(self, place: torch.device, dtype: torch.dtype, processors: int, shared_bytes: int, amd: bool) -> None:
        self.place, self.dtype, self.shared_bytes, self.amd = place, dtype, shared_bytes, amd
        # For each tile of a split launch, how many of its parts are done. Zeros between launches.
        self.arrivals = torch.zeros(4 * processors, dtype=torch.int32, device=place)

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.place)

    def upload(self, array: Array) -> Tensor:
        # Only some GPUs have 8-bit floats, so the kernels decode their bytes.
        return to_torch(array.view(np.uint8) if "float8" in array.dtype.name else array).to(self.place)

    def splits(self, tiles: int, most: int) -> int:
        """Into how many parts to cut each tile's sum, so that every processor has several programs to turn between."""
        return 1 << max(1, min(most, len(self.arrivals) // tiles)).bit_length() - 1

    def stages(self, stage_bytes: int) -> int:
        """The depth of a loop's pipeline. One stage's room is left for the compiler's own use."""
        return max(1, min(4, self.shared_bytes // stage_bytes - 1))


def open_device(dtype: str) -> Device:
    """This thread's current one."""
    if INTERPRETED:
        return Device(torch.device("cpu"), getattr(torch, dtype), 2, 1 << 16, amd=False)
    index = torch.cuda.current_device()
    facts = triton.runtime.driver.active.utils.get_device_properties(index)
    place, amd = torch.device("cuda", index), bool(torch.version.hip)
    return Device(place, getattr(torch, dtype), facts["multiprocessor_count"], facts["max_shared_mem"], amd)


@triton.jit
def operand(x: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """`x` as `TYPE`, ready for arithmetic. The interpreter's bfloat16 arithmetic is wrong, so there it is widened."""
    if INTERPRETED and tl.bfloat16 == TYPE:
        bits = x.to(tl.float32).to(tl.uint32, bitcast=True)
        return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16).to(tl.float32, bitcast=True)
    else:
        return x.to(TYPE)


@triton.jit
def store(pointers: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointers, operand(x, pointers.dtype.element_ty), mask)


@triton.jit
def arrives_last(counter: tl.tensor, PARTS: tl.constexpr) -> tl.tensor:
    """Whether all the other parts of a sum have stored their shares. Adding them up in order keeps it repeatable."""
    tl.debug_barrier()
    last = tl.atomic_add(counter, 1, sem="acq_rel") == PARTS - 1
    tl.store(counter, 0, last)
    return last


@triton.jit
def soft_cap(x: tl.tensor, cap: tl.tensor) -> tl.tensor:
    return cap * (2 * tl.sigmoid(x * (2 / cap)) - 1)
