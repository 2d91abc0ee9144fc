"""Each native op against the torch back end, which test_decoder.py holds to transformers."""

import numpy as np
import pytest
import torch

from quantmesh_kernels import reference
from quantmesh_kernels.ops import Attention, Linear, Norm
from quantmesh_kernels.packing import pack
from quantmesh_kernels.weight import QuantWeight
from tests.support.compare import relative_error
from tests.support.weights import INSTRUCTION_SETS, on, run_rows

pytestmark = pytest.mark.parametrize("isa", INSTRUCTION_SETS)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def check(isa, describe, *inputs, **settings):
    expected = run_rows(describe, inputs, reference.compile_step, **settings)
    assert relative_error(run_rows(describe, inputs, on(isa), threads=2, **settings), expected) < 2e-6


@pytest.mark.parametrize("centre", [False, True])
@pytest.mark.parametrize("width", [150, 50])
def test_norm(isa, centre, width):
    norm = Norm(normal(width), normal(width, seed=1) if centre else None, 0.1, centre)
    check(isa, lambda ops, x: ops.norm(x, norm), normal(5, 150) + 1)


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("size", [0.1, 100])
def test_activation(isa, activation, gated, size):
    first, second = (Linear(pack(QuantWeight(normal(75, 40, seed=seed))), normal(75, seed=seed)) for seed in (1, 2))
    check(isa, lambda ops, x: ops.gated_linear(x, first, second if gated else None, activation), normal(9, 40) * size)


@pytest.mark.parametrize("cap", [0, 30])
def test_sum_scale_and_cap(isa, cap):
    check(isa, lambda ops, a, b: ops.scale(ops.add(a, b), 25, cap), normal(4, 77), normal(4, 77, seed=1))


@pytest.mark.parametrize(("head_size", "pairs"), [(64, 32), (80, 16), (10, 5)])
def test_rope(isa, head_size, pairs):
    frequencies = np.logspace(0, -4, pairs, dtype=np.float32)
    check(isa, lambda ops, x: ops.rope(x, ops.rope_table(frequencies, 1.2), head_size), normal(300, 3 * head_size))


@pytest.mark.parametrize("kv_dtype", ["float32", "float16", "bfloat16", "int8"])
@pytest.mark.parametrize(("heads", "kv_heads", "head_size"), [(2, 2, 64), (14, 2, 80), (3, 1, 10)])
@pytest.mark.parametrize(("window", "cap"), [(0, 0), (21, 0), (0, 3)])
def test_attention(isa, kv_dtype, heads, kv_heads, head_size, window, cap):
    attention = Attention(0, head_size, 2 * head_size**-0.5, window, cap)
    inputs = [normal(101, n * head_size, seed=seed) for seed, n in enumerate([heads, kv_heads, kv_heads])]
    check(isa, lambda ops, q, k, v: ops.attention(q, k, v, attention), *inputs, kv_dtype=kv_dtype)


@pytest.mark.parametrize("kv_dtype", ["float16", "bfloat16"])
def test_stored_values_round_as_in_torch(isa, kv_dtype):
    ties = [1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-8, 1 + 3 * 2**-8, 2**-25, 65519, 65520, np.inf, np.nan]
    values = np.concatenate([normal(503) * np.logspace(-9, 6, 503), ties]).astype(np.float32)[None]
    zeros = np.zeros_like(values)
    stored = run_rows(
        lambda ops, q, k, v: ops.attention(q, k, v, Attention(0, 64, 1)),
        [zeros, zeros, values],
        on(isa),
        kv_dtype=kv_dtype,
    )
    np.testing.assert_array_equal(stored, torch.tensor(values).to(getattr(torch, kv_dtype)).float())


def test_spare_threads_share_out_the_heads_of_one_group(isa):
    inputs = [normal(5, n * 16, seed=seed) for seed, n in enumerate([7, 1, 1])]
    one, several = (
        run_rows(lambda ops, *x: ops.attention(*x, Attention(0, 16, 1)), inputs, on(isa), threads=threads)
        for threads in (1, 3)
    )
    np.testing.assert_array_equal(one, several)
