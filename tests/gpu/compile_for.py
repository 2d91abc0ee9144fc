"""Compiles what a step launches for a GPU that is not here, and prints a line of JSON for each kernel.

    python -m tests.gpu.compile_for TARGET

The back end's own code makes each launch, so tiles, stages and alignments are those of a real run.
"""

import json
import sys
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from quantmesh_kernels.gpu.device import Device
from quantmesh_kernels.gpu.step import compile_step
from quantmesh_kernels.ops import Attention, Batch, Linear, Mlp, Norm, Segment, Settings
from quantmesh_kernels.packing import pack
from quantmesh_kernels.weight import BFLOAT16, E4M3, QuantWeight, minifloat_table
from tests.support.weights import random_level, random_weight

# The shared memory that a block may ask for is from NVIDIA's and AMD's tables.
TARGETS = {
    "sm_80": (GPUTarget("cuda", 80, 32), 163 << 10, "float16"),
    "sm_89": (GPUTarget("cuda", 89, 32), 99 << 10, "bfloat16"),
    "sm_90": (GPUTarget("cuda", 90, 32), 227 << 10, "bfloat16"),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 64 << 10, "bfloat16"),
}
WIDTH = 1024


def compile_only(target, found):
    """From now on, a launch compiles its kernel into `found`, and runs nothing."""
    driver = SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0
    )
    triton.runtime.driver.set_active(driver)
    launch = triton.JITFunction.run

    def run(self, *arguments, grid, warmup, **options):
        kernel = launch(self, *arguments, grid=grid, warmup=True, **options)
        found[kernel.hash] = kernel

    triton.JITFunction.run = run


def describe(ops, head_size):
    """Between them, these layouts take every branch of the kernels, and the most shared memory."""
    rng, shape = np.random.default_rng(0), (WIDTH, WIDTH)

    def level(size, dtype):
        return random_level(rng, shape, size, dtype)

    two = (level(32, np.uint8), level(256, np.float16))
    k_quant, table, minifloat, dense = (
        pack(weight, "cuda")
        for weight in (
            random_weight(5, shape, scale=two, minimum=two, zero=level(128, np.uint8)),
            random_weight(4, shape, scale=(level(16, E4M3),), zero=0, table=np.arange(16, dtype=np.float32)),
            random_weight(8, shape, zero=0, table=minifloat_table(4, 3)),
            QuantWeight(np.zeros(shape, BFLOAT16)),
        )
    )
    ones = np.ones(WIDTH, np.float32)
    x = ops.embed(table)
    x = ops.norm(ops.add(x, x), Norm(ones, ones, 1e-5, True))
    [keys] = ops.project(x, [Linear(dense)])
    queries = ops.rotate(x, ops.turns(ones[: head_size // 2], 1), head_size)
    x = ops.attend(queries, keys, keys, Attention(0, head_size, 1, 100, 50))
    x = ops.select(ops.mix(x, x, [Mlp(Linear(k_quant, ones), None, "silu", Linear(minifloat))], 1, True))
    return ops.scale(x, 1)


def main(name, dtype=None, head_size=256):
    target, shared_bytes, usual = TARGETS[name]
    found, dtype = {}, dtype or usual
    compile_only(target, found)
    device = Device(torch.device("cpu"), getattr(torch, dtype), 100, shared_bytes)
    step = compile_step(lambda ops: describe(ops, int(head_size)), Settings(256, 16, dtype), device)
    for count in (1, 256):
        step(Batch([0] * count, [Segment(0, count, range(16))], [0]))
    for kernel in found.values():
        code = kernel.asm["amdgcn" if target.backend == "hip" else "ptx"]
        facts = {"name": kernel.name, "shared": kernel.metadata.shared, "limit": shared_bytes}
        print(json.dumps(facts | {"bytes": len(kernel.kernel), "tensor_cores": "mma" in code or "mfma" in code}))


if __name__ == "__main__":
    main(*sys.argv[1:])
