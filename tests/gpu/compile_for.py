"""Runs the engine on GPUs that are not here: each launch is compiled, and none is executed.

    python -m tests.gpu.compile_for JOB

JOB is JSON, with the arguments of `main`. It prints a line of JSON for each distinct kernel.

Triton's own JIT specializes each launch, so the types, constants and alignments are those of a real run. The tensors
are on torch's `meta` device. So a step also fails here if it hands a kernel a tensor from main memory, or if it reads
a value back midway, which no CUDA graph could hold.
"""

import contextlib
import json
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
import triton
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget

from quantmesh_infer.engine import rendezvous
from quantmesh_infer.engine.gpu_backend import GpuBackend
from quantmesh_infer.engine.model_runner import ModelRunner
from quantmesh_infer.engine.native_engine import NativeEngine
from quantmesh_kernels.gpu import device, self_check, step
from quantmesh_protos.entry import Entry
from quantmesh_protos.options import ModelOptions


class Card(NamedTuple):
    target: GPUTarget
    processors: int
    shared_bytes: int  # that one thread block may ask for


# An A100, an RTX 4090, an H100 and an MI300X.
CARDS = {
    "sm_80": Card(GPUTarget("cuda", 80, 32), 108, 163 << 10),
    "sm_89": Card(GPUTarget("cuda", 89, 32), 128, 99 << 10),
    "sm_90": Card(GPUTarget("cuda", 90, 32), 132, 227 << 10),
    "gfx942": Card(GPUTarget("hip", "gfx942", 64), 304, 64 << 10),
}
MEMORY = 24 << 30


@contextlib.contextmanager
def absent_gpu(name):
    """Stands in for the driver and for NCCL. Gives a dict, which gathers the kernels that are launched."""
    card, kernels, lock = CARDS[name], {}, threading.Lock()
    launch, copy = triton.JITFunction.run, torch.Tensor.copy_

    def compile_only(function, *arguments, grid, warmup, **options):
        assert all(each.is_meta for each in tree_leaves(arguments) if isinstance(each, torch.Tensor)), function
        assert min(grid) > 0, (function, grid)
        with lock:
            kernel = launch(function, *arguments, grid=grid, warmup=True, **options)
        kernels[kernel.hash] = kernel

    def copy_or_clear(target, source):
        return target.zero_() if source.is_meta else copy(target, source)

    def open_device(dtype):
        amd = card.target.backend == "hip"
        return device.Device(torch.device("meta"), getattr(torch, dtype), card.processors, card.shared_bytes, amd)

    # Triton keeps its kernels by device, so each card has an index of its own.
    driver = SimpleNamespace(
        get_current_target=lambda: card.target,
        get_current_device=lambda: list(CARDS).index(name),
        get_current_stream=lambda _: 0,
    )
    triton.runtime.driver.set_active(driver)
    cuda = {"set_device": mock.Mock(), "get_device_name": lambda _: name, "mem_get_info": lambda _: (MEMORY, MEMORY)}
    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(torch.Tensor, "copy_", copy_or_clear),
        mock.patch.object(device, "open_device", open_device),
        mock.patch.multiple(torch.cuda, **cuda),
        mock.patch.object(rendezvous, "join_devices"),
        mock.patch.object(GpuBackend, "follow", lambda _, own, batch: own.launch(batch, [])),  # nothing to wait for
    ):
        yield kernels


def run_model(path, options, steps):
    """Starts every rank, and runs a step of each of these lengths."""
    descriptor, address = rendezvous.open_rendezvous(None)
    ranks = options.tensor_parallel_size

    def run_rank(rank):
        with Entry(Path(path)) as entry:
            comm = rendezvous.join(address, rank, entry.manifest.spec, options) if ranks > 1 else None
            try:
                runner = ModelRunner(entry, options, comm)
                for count in steps:
                    if rank == 0:
                        NativeEngine(runner, options).logits([0] * count)
                    else:
                        runner.follow_once()
            except BaseException:
                if comm:
                    comm.abort()
                raise

    with ThreadPoolExecutor(ranks) as threads:
        runs = [threads.submit(run_rank, rank) for rank in range(ranks)]
    os.close(descriptor)
    if errors := [run.exception() for run in runs if run.exception()]:
        raise ExceptionGroup("a rank failed", errors)


def describe(name, kernel):
    code = kernel.asm["amdgcn" if CARDS[name].target.backend == "hip" else "ptx"]
    return {
        "target": name,
        "name": kernel.name,
        "constants": {kernel.src.fn.arg_names[path[0]]: str(value) for path, value in kernel.src.constants.items()},
        "types": kernel.src.signature,
        "bytes": len(kernel.kernel),
        "shared": kernel.metadata.shared,
        "limit": CARDS[name].shared_bytes,
        "tensor_cores": "mma.sync" in code or "wgmma" in code or "v_mfma" in code,
    }


def main(targets, models=(), warm_up=False, self_check_dtype=None):
    """A model is a store entry, options and steps. The warm-up launches every tile shape, and is slow to compile."""
    triton.knobs.runtime.jit_post_compile_hook = lambda **_: None  # vLLM sets one, and then constants must fit JSON
    for name in targets:
        with absent_gpu(name) as kernels, contextlib.nullcontext() if warm_up else mock.patch.object(step, "warm_up"):
            for model in models:
                run_model(model["entry"], ModelOptions(**model["options"]), model["steps"])
            if self_check_dtype:
                list(self_check.relative_errors(device.open_device(self_check_dtype)))
        for kernel in kernels.values():
            print(json.dumps(describe(name, kernel)))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
