"""Each native op against the torch back end, which test_decoder.py holds to transformers."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch

from quantmesh_kernels import reference
from quantmesh_kernels.ops import Linear, Mlp, Norm, Routing, StepConfig
from quantmesh_kernels.packing import pack
from quantmesh_kernels.weight import QuantWeight
from tests.support.compare import relative_error
from tests.support.steps import attend, batch_of
from tests.support.weights import INSTRUCTION_SETS, on, random_weight, run_rows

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


def test_scale_by_position(isa):
    check(isa, lambda ops, x: ops.scale_by_position(x, 0.3, 7), normal(40, 21))


@pytest.mark.parametrize(("head_size", "pairs"), [(64, 32), (80, 16), (10, 5)])
def test_rope(isa, head_size, pairs):
    frequencies = np.logspace(0, -4, pairs, dtype=np.float32)
    check(isa, lambda ops, x: ops.rope(x, ops.rope_table(frequencies, 1.2), head_size), normal(300, 3 * head_size))


@pytest.mark.parametrize("kv_dtype", ["float32", "float16", "bfloat16", "int8"])
@pytest.mark.parametrize(("heads", "kv_heads", "head_size"), [(2, 2, 64), (14, 2, 80), (3, 1, 10)])
@pytest.mark.parametrize(("window", "cap"), [(0, 0), (21, 0), (0, 3)])
def test_attention(isa, kv_dtype, heads, kv_heads, head_size, window, cap):
    shape = (kv_heads, head_size, 2 * head_size**-0.5, window, cap)
    inputs = [normal(101, n * head_size, seed=seed) for seed, n in enumerate([heads, kv_heads, kv_heads])]
    check(isa, lambda ops, q, k, v: attend(ops, q, k, v, *shape), *inputs, kv_dtype=kv_dtype)


@pytest.mark.parametrize("kv_dtype", ["float16", "bfloat16"])
def test_stored_values_round_as_in_torch(isa, kv_dtype):
    ties = [1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-8, 1 + 3 * 2**-8, 2**-25, 65519, 65520, np.inf, np.nan]
    values = np.concatenate([normal(503) * np.logspace(-9, 6, 503), ties]).astype(np.float32)[None]
    zeros = np.zeros_like(values)
    stored = run_rows(
        lambda ops, q, k, v: attend(ops, q, k, v, 8, 64),
        [zeros, zeros, values],
        on(isa),
        kv_dtype=kv_dtype,
    )
    np.testing.assert_array_equal(stored, torch.tensor(values).to(getattr(torch, kv_dtype)).float())


def test_spare_threads_share_out_the_heads_of_one_group(isa):
    inputs = [normal(5, n * 16, seed=seed) for seed, n in enumerate([7, 1, 1])]
    single, several = (
        run_rows(lambda ops, *x: attend(ops, *x, 1, 16), inputs, on(isa), threads=threads) for threads in (1, 3)
    )
    np.testing.assert_array_equal(single, several)


@pytest.mark.parametrize("window", [0, 600])
def test_a_long_context_gives_the_same_bits_in_any_chunks_and_split_among_threads(isa, window):
    count = 1100
    widths = {"q": 4 * 24, "k": 2 * 24, "v": 2 * 24}
    inputs = {name: normal(count, width, seed=ord(name)) for name, width in widths.items()}

    def describe(ops):
        values = (ops.input(name, width) for name, width in widths.items())
        return {"out": ops.select(attend(ops, *values, 2, 24, 0.4, window))}

    def run(backend, threads, cuts):
        step = backend(describe, StepConfig(count, 69, "float32", threads=threads))
        rows = []
        for start, stop in itertools.pairwise([0, *cuts, count]):
            batch = batch_of([0] * (stop - start), [(start, stop - start, range(69))], range(stop - start))
            rows.append(step({**batch, **{name: x[start:stop].ravel() for name, x in inputs.items()}})["out"])
        return np.concatenate(rows)

    whole = run(on(isa), 1, [])
    assert relative_error(whole, run(reference.compile_step, 1, [])) < 2e-6
    np.testing.assert_array_equal(run(on(isa), 3, [509, 514, 515, 1020, 1030, 1031, 1099]), whole)


def mixed_experts(gated):
    """They differ in width of codes, in kernel family, and in the order of their inputs."""

    def part(index, role, shape):
        weight = random_weight(4 + index % 3, shape, seed=[index, role])
        if index == 3 and role == 0:
            weight = QuantWeight(weight.dequantize())
        if index == 1:
            weight = replace(weight, permutation=np.random.default_rng(role).permutation(shape[1]).astype(np.int32))
        return Linear(pack(weight), normal(shape[0], seed=index) * 20 if index % 2 else None)

    return [
        Mlp(part(index, 0, (70, 150)), part(index, 1, (70, 150)) if gated else None, "silu", part(index, 2, (150, 70)))
        for index in range(6)
    ]


@pytest.mark.parametrize(("tokens", "gated", "renormalize"), [(1, True, True), (40, True, False), (40, False, True)])
def test_routed_experts_of_mixed_formats(isa, tokens, gated, renormalize):
    experts = mixed_experts(gated)
    logits = normal(tokens, 6) + np.float32([0, 3, -20, 1, 0, 0])

    def describe(ops, x, logits):
        return ops.moe(x, ops.route(logits, Routing(3, renormalize)), experts)

    check(isa, describe, normal(tokens, 150), logits, int8_activations=False)


def test_a_grouped_expert_gives_the_bits_of_the_same_mlp_alone(isa):
    experts = mixed_experts(gated=True)
    x = normal(9, 150)
    for index, expert in enumerate(experts):
        logits = np.tile(np.eye(6, dtype=np.float32)[index], (9, 1))

        def grouped(ops, x, logits):
            return ops.moe(x, ops.route(logits, Routing(1, True)), experts)

        def alone(ops, x, mlp=expert):
            return ops.linear(ops.gated_linear(x, mlp.first, mlp.second, "silu"), [mlp.down])[0]

        np.testing.assert_array_equal(run_rows(grouped, [x, logits], on(isa)), run_rows(alone, [x], on(isa)))


def test_among_equal_scores_the_first_experts_win(isa):
    logits = np.float32([[1, 5, 1, 1, 5], [0, 0, 0, 0, 0]])
    chosen = run_rows(lambda ops, logits: ops.route(logits, Routing(3, True)).experts, [logits], on(isa))
    assert chosen.tolist() == [[1, 4, 0], [0, 1, 2]]


def test_a_step_reads_named_inputs_and_gives_named_outputs(isa):
    def describe(ops):
        a = ops.input("a", 7)
        b = ops.input("b", 7)
        return {"sum": ops.select(ops.add(a, b)), "double": ops.select(ops.scale(a, 2))}

    a = normal(3, 7)
    b = normal(3, 7, seed=1)
    outputs = on(isa)(describe, StepConfig(3, 1))(
        batch_of([0] * 3, [(0, 3, [])], [2, 0]) | {"a": a.ravel(), "b": b.ravel()}
    )
    assert {name: rows.tolist() for name, rows in outputs.items()} == {
        "sum": (a + b)[[2, 0]].tolist(),
        "double": (2 * a)[[2, 0]].tolist(),
    }
