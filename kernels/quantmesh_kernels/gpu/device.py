"""The GPU that the kernels run on. With TRITON_INTERPRET=1 it is Triton's interpreter, on tensors in main memory."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.backends.compiler import GPUTarget

from quantmesh_kernels.tensors import to_torch
from quantmesh_kernels.weight import Array

INTERPRETED = bool(triton.knobs.runtime.interpret)
_PROGRAMS_PER_PROCESSOR = 4  # With this many, a processor always has one whose loads have arrived.


class Features(NamedTuple):
    """The instructions that a kernel may use. It is a constant of each kernel, and the plain kernels have none."""

    assembly: bool = False  # NVIDIA's arithmetic on two 16-bit floats at once, and its byte shuffle.
    early_launch: bool = False  # Programmatic dependent launch: a kernel starts before the one before it has ended.
    bulk_copy: bool = False  # The tensor memory accelerator (TMA).
    tensor_cores: str = ""  # NVIDIA's "mma", "wgmma" or "tcgen05", if a kernel may be shaped for one of them.


def _run_kernel(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    kernel[grid](*arguments, **options)


@dataclass(frozen=True)
class Device:
    place: torch.device
    dtype: torch.dtype  # The type of the products' operands. Sums are float32.
    processors: int
    shared_bytes: int  # The most that one thread block may have.
    features: Features
    arrivals: Tensor  # For each tile of a split launch, how many of its parts are done. Zeros between launches.
    is_plain: bool = False
    run_kernel: Callable[..., None] = _run_kernel

    def plain(self) -> Self:
        """Gives the same card with the plain kernels, which have small tiles, no pipeline and no special features."""
        return replace(self, features=Features(), is_plain=True)

    def current(self) -> contextlib.AbstractContextManager[object]:
        """Makes it this thread's current device for a while."""
        return torch.cuda.device(self.place) if self.is_real else contextlib.nullcontext()

    @property
    def is_real(self) -> bool:
        return self.place.type == "cuda"

    @property
    def operand_type(self) -> tl.dtype:
        return getattr(tl, str(self.dtype).removeprefix("torch."))

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, early: bool = True, **options: Any) -> None:
        """Launches a kernel, unless its grid is empty.

        A kernel with a parameter named FEATURES starts `early` where it can, and must then call `await_inputs`.
        """
        if "FEATURES" in kernel.arg_names:
            options["FEATURES"] = self.features
            if early and self.features.early_launch:
                options["launch_pdl"] = True
        if all(grid):
            self.run_kernel(kernel, grid, *arguments, enable_fp_fusion=True, **options)

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.place)

    def upload(self, array: Array) -> Tensor:
        """Copies a constant to the device. It waits for everything that has been launched."""
        return to_torch(array).to(self.place)

    def send(self, array: Array, target: Tensor | None = None) -> Tensor:
        """Queues a copy of a step's input, and does not wait."""
        source = torch.from_numpy(np.ascontiguousarray(array))
        if target is None:
            target = self.empty(*source.shape, dtype=source.dtype)
        target.copy_(source.pin_memory() if self.is_real else source, non_blocking=True)
        return target

    def receive(self, tensor: Tensor) -> Array:
        """Queues a copy to main memory. The array holds the values once a later `mark` has been waited for."""
        # The device is named because the program around `LLM` may have changed torch's default.
        target = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=self.is_real)
        if not tensor.is_meta:
            target.copy_(tensor, non_blocking=True)
        array: Array = target.numpy()
        return array

    def mark(self) -> Callable[[], None]:
        """Gives what waits for all that has been queued so far, and for nothing later."""
        if not self.is_real:
            return lambda: None
        event = torch.cuda.Event()
        event.record()
        return event.synchronize

    def splits(self, tiles: int, most: int) -> int:
        """Says into how many parts to cut each tile's sum, so that the programs fill the card."""
        room = min(most, len(self.arrivals) // tiles)
        return 1 << max(1, room).bit_length() - 1

    def stages(self, stage_bytes: int, most: int) -> int:
        """Gives the depth of a loop's pipeline. One stage's room is left for the compiler's own use."""
        if self.is_plain:
            return 1
        return max(1, min(most, self.shared_bytes // stage_bytes - 1))


def describe_device(place: torch.device, dtype: str, target: GPUTarget, processors: int, shared_bytes: int) -> Device:
    generation = target.arch // 10 if target.backend == "cuda" else 0
    features = Features(
        assembly=generation >= 8,
        early_launch=generation >= 9,
        bulk_copy=generation >= 9,
        tensor_cores={0: "", 9: "wgmma", 10: "tcgen05", 11: "tcgen05"}.get(generation, "mma"),
    )
    arrivals = torch.zeros(_PROGRAMS_PER_PROCESSOR * processors, dtype=torch.int32, device=place)
    return Device(place, getattr(torch, dtype), processors, shared_bytes, features, arrivals)


def open_device(dtype: str) -> Device:
    """Opens this thread's current GPU. The interpreter follows the paths of Hopper, and imitates its assembly."""
    if INTERPRETED:
        return describe_device(torch.device("cpu"), dtype, GPUTarget("cuda", 90, 32), 2, 1 << 16)
    index = torch.cuda.current_device()
    driver = triton.runtime.driver.active
    facts = driver.utils.get_device_properties(index)
    return describe_device(
        torch.device("cuda", index),
        dtype,
        driver.get_current_target(),
        facts["multiprocessor_count"],
        facts["max_shared_mem"],
    )
