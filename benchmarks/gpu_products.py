"""Checks the Triton products on Llama 3 8B's shapes, and times them beside dense bfloat16 and torch's int4 kernel.

With TRITON_INTERPRET=1 it goes through the same steps on toy shapes. That tests the script, and its times mean nothing.
"""

import functools
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
import triton

from quantmesh_kernels.gpu.device import INTERPRETED, Device, open_device
from quantmesh_kernels.gpu.matrices import upload
from quantmesh_kernels.gpu.product import multiply
from quantmesh_kernels.ops import Linear
from quantmesh_kernels.packing import pack
from quantmesh_kernels.weight import BFLOAT16, Grouped, QuantWeight, minifloat_table

Call = Callable[[], object]

ROWS, COLUMNS = (64, 256) if INTERPRETED else (14336, 4096)
BATCHES = (2,) if INTERPRETED else (1, 16, 512)
ROUNDS = 1 if INTERPRETED else 21
BEYOND_CACHE = 1 if INTERPRETED else 300_000_000  # The bytes that each timed round reads.
ERROR_BOUND = 8e-3  # It is relative. A product rounds its weights to bfloat16.

rng = np.random.default_rng(0)


def random_weight(kind: str) -> QuantWeight:
    def level(size: int, mean: float, dtype: np.typing.DTypeLike) -> Grouped:
        return Grouped((rng.uniform(0.8, 1.2, (ROWS, COLUMNS // size)) * mean).astype(dtype), size)

    bits = {"Q6_K": 6, "Q8_0": 8, "FP8": 8}.get(kind, 4)
    codes = rng.integers(1, 1 << bits, (ROWS, COLUMNS), np.uint8)
    step = 3.5 / 2**bits * COLUMNS**-0.5
    if kind == "FP8":
        return QuantWeight(codes, 8, (level(COLUMNS, step, np.float32),), table=minifloat_table(4, 3))
    if kind in ("int4", "Q8_0"):
        scale = level(128, step, BFLOAT16) if kind == "int4" else level(32, step, np.float16)
        return QuantWeight(codes, bits, (scale,), 1 << bits - 1)
    if kind == "Q6_K":
        return QuantWeight(codes, 6, (level(16, 64, np.int8), level(256, step / 64, np.float16)), 32)
    scales = level(32, 40, np.uint8), level(256, step / 40, np.float16)
    minimums = level(32, 40, np.uint8), level(256, step / 5, np.float16)
    return QuantWeight(codes, 4, scales, minimum=minimums)


def _capture(calls: Sequence[Call]) -> Call:
    """A graph hides the cost of launching."""

    def run() -> None:
        for call in calls:
            call()

    if INTERPRETED:
        return run
    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        run()
    return graph.replay


def seconds_per_call(*rivals: Sequence[Call]) -> list[float]:
    """Gives each rival's median. They take turns, and the calls of each read separate copies of its weights."""
    repeated = [list(calls) * (1 if INTERPRETED else 8) for calls in rivals]
    replays = [_capture(calls) for calls in repeated]
    times: list[list[float]] = [[] for _ in rivals]
    for _ in range(ROUNDS):
        for replay, calls, samples in zip(replays, repeated, times, strict=True):
            start = time.perf_counter()
            replay()
            if not INTERPRETED:
                torch.cuda.synchronize()
            samples.append((time.perf_counter() - start) / len(calls))
    return list(map(statistics.median, times))


def _copies(size: int) -> range:
    return range(triton.cdiv(BEYOND_CACHE, size))


def time_products(device: Device, kind: str, bandwidth: float) -> None:
    weight = random_weight(kind)
    packed = pack(weight, "cuda")
    exact = device.upload(weight.dequantize())
    [stack] = upload(device, [Linear(packed)])
    stacks = [replace(stack, weights=stack.weights.clone()) for _ in _copies(packed.nbytes)]
    dense = [exact.bfloat16().T for _ in _copies(exact.nbytes // 2)]
    torch_int4 = []
    if kind == "int4" and not INTERPRETED:
        pairs = device.upload(weight.codes[:, ::2] << 4 | weight.codes[:, 1::2])
        scales = device.upload(weight.scale[0].values).T
        levels = torch.stack([scales, torch.zeros_like(scales)], 2).contiguous()
        torch_int4 = [(torch._convert_weight_to_int4pack(pairs, 8), 128, levels.clone()) for _ in stacks]
    for batch in BATCHES:
        x = torch.randn(batch, COLUMNS, device=device.place).bfloat16()
        expected = x.float() @ exact.T
        error = float((multiply(device, stack, x) - expected).norm() / expected.norm())
        if not error < ERROR_BOUND:
            sys.exit(f"{kind} at {batch} tokens: a relative error of {error:.2g}, where the bound is {ERROR_BOUND}")
        rivals: list[list[Call]] = [
            [functools.partial(multiply, device, stack, x, torch.bfloat16) for stack in stacks],
            [functools.partial(torch.matmul, x, matrix) for matrix in dense],
            [functools.partial(torch._weight_int4pack_mm, x, *operands) for operands in torch_int4],
        ]
        seconds, *others = seconds_per_call(*(calls for calls in rivals if calls))
        ratios = " | ".join([*(f"{other / seconds:.2f}" for other in others), ""][:2])
        share = packed.nbytes / seconds / bandwidth
        print(f"| {kind} | {batch} | {error:.1e} | {seconds * 1e6:.1f} | {share:.0%} | {ratios} |")


def main() -> None:
    if not (INTERPRETED or torch.cuda.is_available()):
        sys.exit("This needs a GPU, and a CUDA or ROCm build of torch")
    device = open_device("bfloat16")
    source, target = device.empty(2, BEYOND_CACHE)
    bandwidth = 2 * source.nbytes / seconds_per_call([functools.partial(target.copy_, source)])[0]
    name = "The interpreter" if INTERPRETED else torch.cuda.get_device_name()
    print(f"{name}, torch {torch.__version__}, Triton {triton.__version__}. A copy moves {bandwidth / 1e9:.0f} GB/s.\n")
    print(
        f"| {ROWS} x {COLUMNS} | Tokens | Error | Microseconds | Of a copy's rate | Times dense | Times torch's int4 |"
    )
    print("|---" * 7 + "|")
    for kind in ("Q4_K", "Q6_K", "Q8_0", "int4", "FP8"):
        time_products(device, kind, bandwidth)


if __name__ == "__main__":
    main()
