"""The native code refuses shapes and indexes that would take it out of bounds."""

import json
from dataclasses import replace

import numpy as np
import pytest

from quantmesh_kernels import cpu
from quantmesh_kernels.ops import Attention, Batch, Linear, Norm, Segment, StepConfig
from quantmesh_kernels.packing import pack
from tests.support.weights import random_weight

TABLE = pack(random_weight(4, (100, 64)))
SETTINGS = StepConfig(max_tokens=20, pages=2, threads=2)
GOOD = Batch([1, 2], [Segment(0, 2, [0])], [1])


def attend(ops):
    x = ops.embed(TABLE)
    return ops.select(ops.attention(x, x, x, Attention(0, 32, 1)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tokens": [1, 100]}, "token id"),
        ({"tokens": [-1, 2]}, "token id"),
        ({"tokens": [], "segments": [], "selected": []}, "none"),
        ({"tokens": [1] * 21, "segments": [Segment(0, 21, [0, 1])]}, "too many tokens"),
        ({"selected": [2]}, "selected row"),
        ({"selected": [0, 0, 0]}, "selected row"),
        ({"segments": []}, "add up"),
        ({"segments": [Segment(0, 3, [0])]}, "add up"),
        ({"segments": [Segment(0, -1, [0]), Segment(0, 3, [1])]}, "add up"),
        ({"segments": [Segment(0, 2, [2])]}, "page is out of range"),
        ({"segments": [Segment(0, 2, [-1])]}, "page is out of range"),
        ({"segments": [Segment(40, 2, [0, 1, 0])]}, "page is out of range"),
        ({"segments": [Segment(0, 1, [0]), Segment(16, 1, [0, 1])]}, "listed twice"),
        ({"segments": [Segment(15, 2, [0])]}, "too few pages"),
        ({"segments": [Segment(-1, 2, [0])]}, "too few pages"),
        ({"segments": [Segment(2**31 - 1, 2, [0])]}, "too few pages"),
    ],
)
def test_a_bad_batch_is_refused_and_the_program_goes_on(changes, message):
    step = cpu.compile_step(attend, SETTINGS)
    before = step(GOOD)
    with pytest.raises(ValueError, match=message):
        step(replace(GOOD, **changes))
    np.testing.assert_array_equal(step(GOOD), before)


def with_layout(**changes):
    return replace(TABLE, layout=json.dumps(json.loads(TABLE.layout) | changes))


def with_arrays(**changes):
    return replace(TABLE, arrays=TABLE.arrays | changes)


@pytest.mark.parametrize(
    ("weight", "message"),
    [
        (with_layout(shape=[200, 64]), "size does not fit"),
        (with_layout(shape=[-1, 64]), "out of range"),
        (with_layout(bits=5), "size does not fit"),
        (with_layout(bits=9), "1 to 8 bits"),
        (with_layout(groups={}), "have scales"),
        (with_layout(groups={"scale0": [0, 0]}), "out of range"),
        (with_layout(groups={"scale0": [16, 0]}), "size does not fit"),
        (with_layout(groups={"scale0": [40, 0]}), "size does not fit"),
        (with_arrays(table=np.full(16, 0.5, np.float32)), "a table holds"),
        (with_arrays(codes=TABLE.arrays["codes"][1:]), "size does not fit"),
        (with_arrays(table=np.zeros(15, np.float32)), "entry for each code"),
        (with_arrays(permutation=np.full(64, 64, np.int32)), "permutation"),
        (pack(random_weight(4, (100, 96))), "does not fit its input"),
    ],
)
def test_a_matrix_that_lies_is_refused(weight, message):
    with pytest.raises(ValueError, match=message):
        cpu.compile_step(lambda ops: ops.linear(attend(ops), [Linear(weight)])[0], SETTINGS)


@pytest.mark.parametrize(
    ("describe", "message"),
    [
        (lambda ops, x: ops.linear(x, [Linear(TABLE, np.zeros(99, np.float32))]), "bias"),
        (lambda ops, x: ops.norm(x, Norm(np.ones(48, np.float32), None, 0)), "weight does not fit"),
        (lambda ops, x: ops.add(x, ops.select(x)), "different shapes"),
        (lambda ops, x: ops.add(x, 99), "no such value"),
        (lambda ops, x: ops.rope(x, ops.rope_table(np.ones(17, np.float32), 1), 32), "rotation"),
        (lambda ops, x: ops.attention(x, x, x, Attention(0, 48, 1)), "head size"),
        (lambda ops, x: ops.gated_linear(x, Linear(TABLE), Linear(pack(random_weight(4, (9, 64)))), "silu"), "gate"),
        (lambda ops, x: ops.moe(x, x, [], 65, True), "active experts"),
        (lambda ops, x: ops.moe(x, ops.select(x), [lambda ops, rows: rows], 1, True), "do not fit the expert"),
        (lambda ops, x: ops.moe(x, x, [lambda ops, rows: x], 1, True), "not gathered"),
        (lambda ops, x: x, "selected token"),
    ],
)
def test_operands_that_do_not_fit_are_refused(describe, message):
    with pytest.raises(ValueError, match=message):
        cpu.compile_step(lambda ops: describe(ops, ops.embed(TABLE)), SETTINGS)
