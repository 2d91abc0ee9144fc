"""For each weight format: its bits in the file and in memory, and how fast one token's product reads it.

Each format is loaded from a real checkpoint. Its matrix is then copied until the copies are far larger than the cache.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gguf.constants import GGMLQuantizationType

from quantmesh_infer.shard import map_shard
from quantmesh_kernels import cpu
from quantmesh_kernels.ops import Batch, Linear, Ops, Segment, Settings, Step
from quantmesh_kernels.packing import PackedWeight, pack
from quantmesh_kernels.weight import QuantWeight
from quantmesh_loader import inspection, pipeline
from quantmesh_loader.gguf_reader.blocks import READERS
from quantmesh_loader.store import Store
from quantmesh_protos.options import ModelOptions
from tests.support import compressed, gguf_export, gptq, tiny, weights

ROWS, COLUMNS, TOGETHER, BYTES = 1024, 2048, 8, 200e6
ONE_TOKEN = Batch([0], [Segment(0, 1, [0])], [0])


def models(folder: Path) -> Iterator[tuple[str, ModelOptions]]:
    shape = {"hidden_size": COLUMNS, "intermediate_size": ROWS, "num_hidden_layers": 1, "head_dim": 16}
    dense = tiny.save(folder / "dense", dtype=torch.bfloat16, num_key_value_heads=8, **shape)
    for name in READERS:
        kind = GGMLQuantizationType[name]
        own = (
            {}
            if name in ("F32", "F16", "BF16")
            else {"blk.0.ffn_up.weight": np.tile(weights.random_blocks(kind, 64, COLUMNS), (ROWS // 64, 1))}
        )
        types = {"blk.0.ffn_up.weight": kind}
        file = gguf_export.export(
            dense, folder / f"{name}.gguf", lambda n, types=types: types.get(n, GGMLQuantizationType.F16), tensors=own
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


def compile_copies(weight: PackedWeight, threads: int) -> tuple[Step, int]:
    """A step, and the bytes that it reads."""
    count = round(BYTES / weight.nbytes / TOGETHER) * TOGETHER
    copies = {name: np.stack([array] * count) for name, array in weight.arrays.items()}
    linears = [Linear(replace(weight, arrays={name: each[i] for name, each in copies.items()})) for i in range(count)]
    inputs = pack(QuantWeight(np.random.default_rng(0).normal(size=(1, COLUMNS)).astype(np.float32)))

    def describe(ops: Ops[Any]) -> Any:
        x = ops.select(ops.embed(inputs))
        return [ops.project(x, linears[start : start + TOGETHER]) for start in range(0, count, TOGETHER)][-1][0]

    return cpu.compile_step(describe, Settings(1, 1, threads=threads)), count * weight.nbytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=21)
    arguments = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for source, options in models(Path(folder)):
            [group] = [
                each for each in inspection.inspect(options, lambda *_: None)[0]["groups"] if each["role"] == "up"
            ]
            with pipeline.ensure_entry(options, Store(f"{folder}/store"), lambda *_: None)[0] as entry:
                rows.append(
                    (source, group, *compile_copies(map_shard(entry).matrices["layers.0.up"], arguments.threads))
                )

    rates: list[list[float]] = [[] for _ in rows]
    for _ in range(arguments.rounds):  # in turns, since the machine's speed drifts
        for own, (_source, _group, step, size) in zip(rates, rows, strict=True):
            start = time.perf_counter()
            step(ONE_TOKEN)
            own.append(size / (time.perf_counter() - start) / 1e9)
    print(f"{arguments.threads} threads, {cpu.instruction_sets()[0]}, {COLUMNS} columns\n")
    print("| Source | Format | Bits in the file | Bits in memory | Kernel | GB/s |\n|---|---|---|---|---|---|")
    for own, (source, group, *_) in zip(rates, rows, strict=True):
        bits = f"{group['file_bits']:.2f} | {group['memory_bits']:.2f}"
        print(f"| {source} | {group['format']} | {bits} | {group['kernel']} | {statistics.median(own):.0f} |")


if __name__ == "__main__":
    main()
