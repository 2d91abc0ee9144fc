"""Finds out whether a device can be used at all: its plain product and attention are compared with the reference's.

Both run a prompt and then decode twice, so they also try CUDA graphs. `model_check.py` checks the fast kernels.
"""

import functools
from collections.abc import Iterator

import numpy as np
import torch

from quantmesh_kernels import reference
from quantmesh_kernels.batch import PageTable, Segment, make_batch
from quantmesh_kernels.gpu.device import Device
from quantmesh_kernels.gpu.step import compile_step
from quantmesh_kernels.ops import Attention, Description, KvCache, Linear, Norm, Ops, StepConfig, V
from quantmesh_kernels.packing import PackedWeight, pack
from quantmesh_kernels.weight import Grouped, QuantWeight

# Relative errors. Rounding gives a fifth of these or less, and a kernel that is wrong gives about 1.
BOUNDS = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}
_VOCABULARY = 8
_WIDTH = 1024
_HEAD_SIZE = 128
_PROMPT = [1, 5, 2, 7, 3, 0, 6, 4] * 2 + [2]  # The prompt ends on the second page.
_PAGES = [1, 0]
_TABLES = [PageTable(_PAGES)]
_BATCHES = {
    "a prompt": make_batch(_PROMPT, [Segment(0, len(_PROMPT), _TABLES)], range(len(_PROMPT))),
    "decoding": make_batch([3], [Segment(len(_PROMPT), 1, _TABLES)], [0]),
    "further decoding": make_batch(
        [6], [Segment(len(_PROMPT) + 1, 1, _TABLES)], [0]
    ),  # This batch replays the graph on new inputs.
}


def find_mismatch(device: Device) -> str:
    """Says which result is wrong, or gives "" if none is. Errors of the compiler and the driver are raised."""
    bound = BOUNDS[device.dtype]
    for name, error in relative_errors(device):
        if not error < bound:
            return f"{name} has a relative error of {error:.2g}, where {bound:g} is allowed"
    return ""


def relative_errors(device: Device) -> Iterator[tuple[str, float]]:
    """Runs each part of the check, and gives its name and its distance from the reference."""
    config = StepConfig(len(_PROMPT), len(_PAGES), str(device.dtype).removeprefix("torch."))
    descriptions: dict[str, Description] = {"a product": _product, "attention": _attention}
    for name, describe in descriptions.items():
        step = compile_step(describe, config, device.plain())
        exact = reference.compile_step(describe, config)
        for phase, batch in _BATCHES.items():
            expected = exact(batch)["result"]
            yield (
                f"{name} in {phase}",
                float(np.linalg.norm(step(batch)["result"] - expected) / np.linalg.norm(expected)),
            )


def _product(ops: Ops[V]) -> dict[str, V]:
    """A norm, and a product with a matrix in the layout of Q4_K."""
    norm = Norm(np.linspace(0.5, 1.5, _WIDTH, dtype=np.float32), None, 1e-5)
    x = ops.norm(ops.embed(_embedding(_WIDTH, 0)), norm)
    return {"result": ops.linear(x, [Linear(_k_quant())])[0]}


def _attention(ops: Ops[V]) -> dict[str, V]:
    """RoPE, then two query heads on one KV head: plain as in Llama, plus windowed and capped as in Gemma 2."""
    queries, keys, values = (ops.embed(_embedding(heads * _HEAD_SIZE, seed)) for seed, heads in enumerate((2, 1, 1)))
    table = ops.rope_table(np.logspace(0, -4, _HEAD_SIZE // 2, dtype=np.float32), 1.0)
    queries = ops.rope(queries, table, _HEAD_SIZE)
    keys = ops.rope(keys, table, _HEAD_SIZE)
    full = ops.kv_cache(KvCache(0, 1, _HEAD_SIZE))
    windowed = ops.kv_cache(KvCache(1, 1, _HEAD_SIZE, window=8))
    plain = ops.attention(queries, keys, values, full, Attention(_HEAD_SIZE**-0.5, cap=0.0))
    capped = ops.attention(queries, keys, values, windowed, Attention(_HEAD_SIZE**-0.5, cap=2.0))
    return {"result": ops.add(plain, capped)}


@functools.cache
def _embedding(width: int, seed: int) -> PackedWeight:
    return pack(QuantWeight(np.random.default_rng(seed).standard_normal((_VOCABULARY, width), np.float32)), "cuda")


@functools.cache
def _k_quant() -> PackedWeight:
    rng = np.random.default_rng(0)
    rows = 64

    def two_levels(unit: float) -> tuple[Grouped, Grouped]:
        fine = rng.integers(1, 64, (rows, _WIDTH // 32), np.uint8)
        coarse = rng.uniform(unit / 2, unit, (rows, _WIDTH // 256)).astype(np.float16)
        return Grouped(fine, 32), Grouped(coarse, 256)

    codes = rng.integers(0, 16, (rows, _WIDTH), np.uint8)
    return pack(QuantWeight(codes, 4, two_levels(1e-3), minimum=two_levels(8e-3)), "cuda")
