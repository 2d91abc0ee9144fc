"""Random weights, and ways to run one through the native kernels."""

import os

import gguf
import numpy as np

from quantmesh_kernels import cpu
from quantmesh_kernels.ops import Linear, StepConfig
from quantmesh_kernels.packing import pack
from quantmesh_kernels.weight import Grouped, QuantWeight
from tests.support import arm
from tests.support.steps import batch_of, compile_value

INSTRUCTION_SETS = cpu.instruction_sets() + ["neon-qemu"] * ("QUANTMESH_TEST_ARM" in os.environ)


def random_blocks(kind, rows, columns, seed=0, top=0.3):
    """Random bytes of a GGUF type, so that every bit of every field is used. Their values are of a usual size."""
    rng = np.random.default_rng(seed)
    size, length = gguf.GGML_QUANT_SIZES[kind]
    wanted = rows * columns // size
    kept = []
    while sum(map(len, kept)) < wanted:
        blocks = rng.integers(0, 256, (max(wanted, 4096), length), np.uint8)
        if kind.name == "NVFP4":  # Its four scales are rarely all small by chance.
            blocks[:, :4] &= 0x1F
        with np.errstate(all="ignore"):
            largest = np.abs(gguf.dequantize(blocks, kind)).max(axis=1)
        kept.append(blocks[(largest > 0.01) & (largest < top)])
    return np.concatenate(kept)[:wanted].reshape(rows, -1)


def random_newer_blocks(block_type, rows, columns, seed=0):
    """The same for Q1_0, Q2_0 and F8_E4M3, which the gguf package cannot dequantize."""
    rng = np.random.default_rng(seed)
    blocks = rng.integers(0, 256, (rows, columns // block_type.block_size, block_type.block_bytes), np.uint8)
    if block_type.name == "F8_E4M3":
        blocks &= 0xA7
    else:
        blocks[..., :2] = rng.normal(0, 0.05, (*blocks.shape[:2], 1)).astype(np.float16).view(np.uint8)
    return blocks.reshape(rows, -1)


def random_level(rng, shape, size, dtype, low=0.5, high=1.5):
    return Grouped(rng.uniform(low, high, (shape[0], -(-shape[1] // size))).astype(dtype), size)


def random_weight(bits, shape=(70, 304), group=32, scale_type=np.float16, seed=0, **fields):
    rng = np.random.default_rng(seed)
    fields = {"scale": (random_level(rng, shape, group, scale_type),), "zero": 1 << bits >> 1} | fields
    return QuantWeight(rng.integers(0, 1 << bits, shape, np.uint8), bits, **fields)


def run_rows(describe, inputs, backend=cpu.compile_step, device="cpu", **settings):
    """Runs describe(ops, *values) on float matrices, each with a row for each token."""
    tables = [pack(QuantWeight(np.asarray(x, np.float32)), device) for x in inputs]
    count = len(inputs[0])
    pages = -(-count // 16)
    step = compile_value(
        backend, lambda ops: ops.select(describe(ops, *map(ops.embed, tables))), StepConfig(count, pages, **settings)
    )
    return step(batch_of(range(count), [(0, count, range(pages))], range(count)))


def on(instruction_set):
    if instruction_set == "neon-qemu":
        return arm.compile_step
    return lambda describe, settings: cpu.compile_step(describe, settings, instruction_set)


def multiply(weight, x, instruction_set, bias=None, **settings):
    linear = Linear(pack(weight), bias)
    return run_rows(lambda ops, x: ops.linear(x, [linear])[0], [x], on(instruction_set), **settings)


def read_rows(weight, instruction_set):
    packed = pack(weight)
    rows = weight.shape[0]
    pages = -(-rows // 16)
    step = compile_value(on(instruction_set), lambda ops: ops.select(ops.embed(packed)), StepConfig(rows, pages))
    return step(batch_of(range(rows), [(0, rows, range(pages))], range(rows)))
