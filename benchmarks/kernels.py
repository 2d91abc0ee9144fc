"""The datasheet: each weight format's product at 1, 16 and 512 tokens, beside the machine's measured ceilings.

Each format is loaded from a real checkpoint. Its matrix is then copied until the copies are far larger than the cache.
"""

import ctypes
import functools
import math
import mmap
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gguf.constants import GGMLQuantizationType

from benchmarks import page
from benchmarks.serving import Plan
from quantmesh_infer.model.shard import map_shard
from quantmesh_kernels import cpu
from quantmesh_kernels.batch import Segment, make_batch
from quantmesh_kernels.ops import Linear, Ops, StepConfig
from quantmesh_kernels.packing import PackedWeight, pack
from quantmesh_kernels.weight import Array, QuantWeight
from quantmesh_loader import inspection, pipeline
from quantmesh_loader.entries.store import Store
from quantmesh_loader.readers.gguf.blocks import READERS
from quantmesh_protos.options import ModelOptions
from tests.support import compressed, gguf_export, gptq, tiny, weights

ROWS = 1024
COLUMNS = 2048
TOGETHER = 8
BYTES = 200e6

Job = tuple[Callable[[], object], int]  # A job is a function and the amount of work that it does.


def models(folder: Path) -> Iterator[tuple[str, ModelOptions]]:
    shape = {"hidden_size": COLUMNS, "intermediate_size": ROWS, "num_hidden_layers": 1, "head_dim": 16}
    dense = tiny.save(folder / "dense", dtype=torch.bfloat16, num_key_value_heads=8, **shape)
    for name in READERS:
        kind = GGMLQuantizationType[name]
        random_tensors = (
            {}
            if name in ("F32", "F16", "BF16")
            else {"blk.0.ffn_up.weight": np.tile(weights.random_blocks(kind, 64, COLUMNS), (ROWS // 64, 1))}
        )
        types = {"blk.0.ffn_up.weight": kind}
        file = gguf_export.export(
            dense,
            folder / f"{name}.gguf",
            lambda n, types=types: types.get(n, GGMLQuantizationType.F16),
            tensors=random_tensors,
        )
        yield "GGUF", ModelOptions(model=file)
    for bits, act_order in ((2, False), (3, False), (4, False), (4, True), (8, False)):
        gptq.write(dense, path := folder / f"gptq-{bits}-{act_order}", bits=bits, desc_act=act_order)
        yield "GPTQ", ModelOptions(model=str(path))
    gptq.write(dense, folder / "awq", "awq")
    yield "AWQ", ModelOptions(model=str(folder / "awq"))
    for preset in ("W4A16", "W8A8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4", "MXFP4"):
        compressed.write(dense, folder / preset, {preset: ["Linear"]})
        yield "compressed-tensors", ModelOptions(model=str(folder / preset))
    for method, overrides in (("int8", None), ("int4", None), ("fp8", None), ("deepspeedfp", {"num_bits": 6})):
        yield "at load", ModelOptions(model=str(dense), quantization=method, quant_kwargs=overrides)


def compile_copies(weight: PackedWeight, threads: int) -> list[Job]:
    """One for each batch size. Its work is in bytes for one token, and in products for more."""
    count = round(BYTES / weight.nbytes / TOGETHER) * TOGETHER
    copies = {name: huge((count, *array.shape), array) for name, array in weight.arrays.items()}
    linears = [
        Linear(replace(weight, arrays={name: stacked[i] for name, stacked in copies.items()})) for i in range(count)
    ]

    def job(tokens: int, used: int) -> Job:
        inputs = pack(QuantWeight(np.random.default_rng(0).normal(size=(1, COLUMNS)).astype(np.float32)))

        def describe(ops: Ops[Any]) -> Any:
            x = ops.embed(inputs)
            products = [ops.linear(x, linears[start : start + TOGETHER]) for start in range(0, used, TOGETHER)]
            return {"product": ops.select(products[-1][0])}

        step = cpu.compile_step(describe, StepConfig(tokens, 32, threads=threads))
        batch = make_batch([0] * tokens, [Segment(0, tokens, [])], [0])
        return functools.partial(step, batch), used * (weight.nbytes if tokens == 1 else tokens * ROWS * COLUMNS)

    return [job(1, count), job(16, min(count, 6 * TOGETHER)), job(512, TOGETHER)]


def huge(shape: tuple[int, ...], values: Array) -> Array:
    """In huge pages, as a worker maps its shard."""
    memory = mmap.mmap(-1, math.prod(shape) * values.itemsize, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    memory.madvise(mmap.MADV_HUGEPAGE)
    array = np.frombuffer(memory, values.dtype).reshape(shape)
    array[:] = values
    return array


def ceilings(folder: Path, pool: ThreadPoolExecutor, threads: int) -> list[Job]:
    source = Path(__file__).with_name("ceilings.cpp")
    # The ceiling is that of vector instructions, so AMX is left out.
    header = next(name for name in cpu.instruction_sets() if name != "amx").replace("-", "_")
    flags = f'-std=c++20 -O3 -march=native -shared -fPIC -w -DQM_ISA_HEADER="isa/{header}.h"'.split()
    subprocess.run(
        ["c++", *flags, "-I", source.parents[1] / "kernels/csrc", source, "-o", folder / "probe"], check=True
    )
    library = ctypes.CDLL(str(folder / "probe"))
    data = huge((threads, int(BYTES)), np.ones(1, np.uint8))

    def job(function: Any, size: int, repeats: int = 4) -> Job:
        def run(row: Array) -> None:
            # Several repeats make the time to wake the threads count for little.
            for _ in range(repeats):
                function(ctypes.c_void_p(row.ctypes.data), ctypes.c_size_t(size))

        return lambda: list(pool.map(run, data)), repeats * threads * size

    return [job(library.read_memory, int(BYTES)), job(library.multiply_bytes, 10**9)]


def rate(job: Job) -> float:
    start = time.perf_counter()
    job[0]()
    return job[1] / (time.perf_counter() - start) / 1e9


def datasheet(plan: Plan) -> str:
    """Each rate is divided by a ceiling that is measured next to it, since the machine's speed drifts."""
    rows = []
    limits = []
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(plan.threads) as pool:
        probes = ceilings(Path(folder), pool, plan.threads)
        for source, options in models(Path(folder)):
            [group] = [
                group for group in inspection.inspect(options, lambda *_: None)[0]["groups"] if group["role"] == "up"
            ]
            with pipeline.ensure_entry(options, Store(f"{folder}/store"), lambda *_: None)[0] as entry:
                jobs = compile_copies(map_shard(entry).matrices["layers.0.up"], plan.threads)
            rates = np.array([list(map(rate, (*probes, *jobs))) for _ in range(2 * plan.rounds)][1:])
            limits += list(rates[:, :2])
            shares = np.median(rates[:, 2:] / rates[:, [0, 1, 1]], axis=0)
            cells = [
                f"{measured:.0f} ({share:.0%})"
                for measured, share in zip(np.median(rates[:, 2:], axis=0), shares, strict=True)
            ]
            rows.append((source, group["format"], f"{group['file_bits']:.2f}", f"{group['memory_bits']:.2f}", *cells))
    low, middle, high = np.percentile(limits, [10, 50, 90], axis=0)
    header = ("Source", "Format", "Bits in the file", "In memory", "1 token, GB/s", "16, GMAC/s", "512, GMAC/s")
    read, multiply = (
        f"{middle[i]:.0f} {unit} ({low[i]:.0f} to {high[i]:.0f})" for i, unit in enumerate(("GB/s", "GMAC/s"))
    )
    return f"The ceilings are {read} from memory, and {multiply} in registers.\n\n{page.table(header, rows)}"
