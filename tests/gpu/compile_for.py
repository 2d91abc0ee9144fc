"""Runs the engine on GPUs that are not here: each launch is compiled, and none is executed.

    python -m tests.gpu.compile_for JOB

JOB is JSON, with the arguments of `main`. It prints a line of JSON for each distinct kernel.

Triton's own JIT specializes each launch, so the types, constants and alignments are those of a real run. The tensors
are on torch's `meta` device. So a step also fails here if it hands a kernel a tensor from main memory, or if it reads
a value back midway, which no CUDA graph could hold.
"""

import collections
import contextlib
import json
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
import triton
from PIL import Image as pillow
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget

from quantmesh_gateway.text.images.tiling import cut
from quantmesh_infer.engine.backends import gpu
from quantmesh_infer.engine.images.batches import with_images
from quantmesh_infer.engine.images.encoder import ImageEncoder
from quantmesh_infer.engine.model_runner import ModelRunner
from quantmesh_infer.engine.prompt_images import PromptImages
from quantmesh_infer.engine.ranks import rendezvous
from quantmesh_infer.engine.ranks.group import RankGroup
from quantmesh_infer.engine.request import Chunk
from quantmesh_kernels.batch import PageTable, Segment, make_batch
from quantmesh_kernels.draws import Draw
from quantmesh_kernels.gpu import device, model_check, self_check
from quantmesh_protos import image_files
from quantmesh_protos.entry import Entry
from quantmesh_protos.options import ModelOptions
from quantmesh_protos.v1.vision_pb2 import Image
from tests.gpu import sass


class Card(NamedTuple):
    target: GPUTarget
    processors: int
    shared_bytes: int  # The most that one thread block may ask for.


# An A100, an RTX 3090, an RTX 4090, an H100, a B200, an RTX 5090 and an MI300X.
CARDS = {
    "sm_80": Card(GPUTarget("cuda", 80, 32), 108, 163 << 10),
    "sm_86": Card(GPUTarget("cuda", 86, 32), 82, 99 << 10),
    "sm_89": Card(GPUTarget("cuda", 89, 32), 128, 99 << 10),
    "sm_90": Card(GPUTarget("cuda", 90, 32), 132, 227 << 10),
    "sm_100": Card(GPUTarget("cuda", 100, 32), 148, 227 << 10),
    "sm_120": Card(GPUTarget("cuda", 120, 32), 170, 99 << 10),
    "gfx942": Card(GPUTarget("hip", "gfx942", 64), 304, 64 << 10),
}
MEMORY = 80 << 30


@contextlib.contextmanager
def absent_gpu(name, is_plain):
    """Stands in for the driver and for NCCL. Gives a list, which gathers a kernel for each launch."""
    card = CARDS[name]
    launches = []
    lock = threading.Lock()

    def compile_only(function, grid, *arguments, **options):
        assert all(leaf.is_meta for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)), function
        assert max(grid[1:], default=1) < 1 << 16, (function, grid)
        with lock:
            launches.append(function.warmup(*arguments, grid=grid, **options))

    def open_device(dtype):
        absent = replace(device.describe_device(torch.device("meta"), dtype, *card), run_kernel=compile_only)
        return absent.plain() if is_plain else absent

    # Triton keeps its kernels by device, so each card has an index of its own.
    driver = SimpleNamespace(
        get_current_target=lambda: card.target,
        get_current_device=lambda: list(CARDS).index(name),
        get_current_stream=lambda _: 0,
    )
    triton.runtime.driver.set_active(driver)
    backend = {"checks_kernels": False, "_measure_memory": lambda _: (MEMORY, MEMORY)}
    with (
        mock.patch.object(device, "open_device", open_device),
        mock.patch.object(torch.cuda, "set_device"),
        mock.patch.object(rendezvous, "join_devices"),
        mock.patch.multiple(gpu.GpuBackend, **backend),
    ):
        yield launches


def run_step(runner, count, adapter):
    """Runs one sequence's tokens, and samples from the last."""
    tables = [PageTable([0] * count)] * len(runner.windows)
    segment = Segment(0, count, tables, (-1, 0) if runner.state_slots else None, adapter)
    spec = runner.shard.manifest.spec
    inputs = {"places": np.zeros(count * spec.hidden_size, np.float32)} if spec.HasField("encoder") else {}
    runner.launch(make_batch([0] * count, [segment], [count - 1]) | inputs)
    if not spec.HasField("pooling"):
        runner.collect(lambda: [Draw(factor=1.0)])


def run_image(runner):
    """Encodes a blank image, and runs a step on its tokens."""
    spec = runner.shard.manifest.spec
    tiles = cut(spec.vision.tiling, (200, 200), 0).in_order[:1]
    count = tiles[0].rows * tiles[0].columns
    file = image_files.to_png(pillow.new("RGB", (200, 200)))
    images = PromptImages([Image(file=file, tiles=tiles, positions=range(count))])
    features = {tile: ImageEncoder(runner).features(images, tile, b"") for tile in images.tiles}
    chunk = Chunk(SimpleNamespace(images=images, features=features), 0, count, [])
    tables = [PageTable([0] * count)] * len(runner.windows)
    segment = Segment(0, count, tables, (-1, 0) if runner.state_slots else None)
    runner.launch(with_images(make_batch([0] * count, [segment], [count - 1]), [chunk], spec))
    runner.collect(lambda: [Draw(factor=1.0)])


def run_model(path, options, steps, adapter):
    """Starts every rank, and runs a step of each of these lengths."""
    held = contextlib.ExitStack()
    address = rendezvous.open_rendezvous(None, held)
    ranks = options.tensor_parallel_size

    def run_rank(rank):
        with Entry(Path(path)) as entry:
            comm = rendezvous.join(address, rank, entry.manifest.spec, options) if ranks > 1 else None
            try:
                runner = ModelRunner(entry, options, RankGroup(comm))
                if adapter:
                    runner.set_adapters({1: [adapter]})
                for count in steps:
                    if rank == 0:
                        run_step(runner, count, int(bool(adapter)))
                    else:
                        runner.follow_once()
                if entry.manifest.spec.HasField("vision"):
                    run_image(runner)
            except BaseException:
                if comm:
                    comm.abort()
                raise

    with ThreadPoolExecutor(ranks) as threads:
        runs = [threads.submit(run_rank, rank) for rank in range(ranks)]
    held.close()
    if errors := [run.exception() for run in runs if run.exception()]:
        raise ExceptionGroup("a rank failed", errors)


def compile_ahead(path, options):
    """Gives the kernels that a start compiles while it converts the model."""
    kernels = []
    compile_kernels = model_check.compile_kernels
    with (
        Entry(Path(path)) as entry,
        mock.patch.object(model_check, "compile_kernels", lambda *given: kernels.extend(compile_kernels(*given))),
    ):
        gpu.compile_ahead(entry.manifest, options, 0)
    return kernels


def describe(name, kernel):
    is_amd = CARDS[name].target.backend == "hip"
    code = kernel.asm["amdgcn" if is_amd else "ptx"]
    constants = kernel.src.constants.items()
    facts = {
        "target": name,
        "name": kernel.name,
        "constants": {kernel.src.fn.arg_names[path[0]]: str(value) for path, value in constants if len(path) == 1},
        "types": kernel.src.signature,
        "bytes": len(kernel.kernel),
        "shared": kernel.metadata.shared,
        "limit": CARDS[name].shared_bytes,
        "tensor_cores": any(opcode in code for opcode in ("mma.sync", "wgmma", "tcgen05.mma", "v_mfma")),
    }
    if name == "sm_90" or (not is_amd and kernel.name in ("multiply_few", "multiply_many")):
        instructions, registers, spilled = sass.disassemble(kernel.kernel)
        loop = next(iter(sass.product_loops(instructions)), [])
        facts |= {"registers": registers, "spilled": spilled, "hazards": sass.count_hazards(instructions)}
        facts |= {
            "loop": len(loop),
            "wide_loads": sum(bool(re.match(r"LDG.*\.128", instruction.opcode)) for instruction in loop),
        }
    return facts


def main(targets, models=(), ahead=False, plain=False, self_check_dtype=None):
    """A model is a store entry, options, steps and any adapter's entry. With `ahead`, it is first compiled ahead."""
    # vLLM sets such a hook, and then constants must fit JSON.
    triton.knobs.runtime.jit_post_compile_hook = lambda **_: None
    for name in targets:
        early = []
        with absent_gpu(name, plain) as launches:
            for model in models:
                options = ModelOptions(**model["options"])
                early += compile_ahead(model["entry"], options) if ahead else []
                run_model(model["entry"], options, model["steps"], model.get("adapter"))
            if self_check_dtype:
                list(self_check.relative_errors(device.open_device(self_check_dtype)))
        counts = collections.Counter(kernel.hash for kernel in launches)
        early_hashes = {kernel.hash for kernel in early}
        for key, kernel in {kernel.hash: kernel for kernel in (*early, *launches)}.items():
            print(json.dumps(describe(name, kernel) | {"launches": counts[key], "ahead": key in early_hashes}))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
