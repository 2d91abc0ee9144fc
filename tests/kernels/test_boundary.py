"""The native code refuses shapes and indexes that would take it out of bounds."""

import json
from dataclasses import replace

import numpy as np
import pytest

from quantmesh_kernels import cpu
from quantmesh_kernels.batch import PageTable, Segment, make_batch
from quantmesh_kernels.ops import (
    Attention,
    Convolution,
    KvCache,
    Linear,
    Mlp,
    Norm,
    Placement,
    Routing,
    StateCache,
    StepConfig,
)
from quantmesh_kernels.packing import pack
from tests.support.steps import attend, batch_of, compile_value
from tests.support.weights import random_weight

TABLE = pack(random_weight(4, (100, 64)))
SETTINGS = StepConfig(max_tokens=20, pages=2, threads=2)
GOOD = {"tokens": [1, 2], "segments": [(0, 2, [0])], "selected": [1]}
SQUARE = Linear(pack(random_weight(4, (64, 64))))
EXPERT = Mlp(SQUARE, None, "silu", SQUARE)


def self_attention(ops, window=0):
    x = ops.embed(TABLE)
    return ops.select(attend(ops, x, x, x, 2, 32, window=window))


def compile_cpu(describe, config=SETTINGS):
    return compile_value(cpu.compile_step, describe, config)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tokens": [1, 100]}, "token id"),
        ({"tokens": [-1, 2]}, "token id"),
        ({"tokens": [], "segments": [], "selected": []}, "none"),
        ({"tokens": [1] * 21, "segments": [(0, 21, [0, 1])]}, "too many tokens"),
        ({"selected": [2]}, "selected row"),
        ({"selected": [0, 0, 0]}, "selected row"),
        ({"segments": []}, "add up"),
        ({"segments": [(0, 3, [0])]}, "add up"),
        ({"segments": [(0, -1, [0]), (0, 3, [1])]}, "add up"),
        ({"segments": [(0, 2, [2])]}, "page is out of range"),
        ({"segments": [(0, 2, [-1])]}, "page is out of range"),
        ({"segments": [(40, 2, [0, 1, 0])]}, "page is out of range"),
        ({"segments": [(0, 1, [0]), (16, 1, [0, 1])]}, "listed twice"),
        ({"segments": [(15, 2, [0])]}, "too few pages"),
        ({"segments": [(-1, 2, [0])]}, "position"),
        ({"segments": [(2**31 - 1, 2, [0])]}, "position"),
    ],
)
def test_a_bad_batch_is_refused_and_the_program_goes_on(changes, message):
    step = compile_cpu(self_attention)
    before = step(batch_of(**GOOD))
    with pytest.raises(ValueError, match=message):
        step(batch_of(**GOOD | changes))
    np.testing.assert_array_equal(step(batch_of(**GOOD)), before)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"skipped_pages.0": [2]}, "begins after a position that a token sees"),
        ({"skipped_pages.0": [-1]}, "begins out of range"),
        ({"page_counts.0": [1, 1]}, "one page table"),
        ({"pages.0": [0]}, "too few pages"),
        ({"pages.0": None}, "no int32 array pages.0"),
    ],
)
def test_a_page_table_must_cover_the_window(changes, message):
    step = compile_cpu(lambda ops: self_attention(ops, window=8))
    good = make_batch([1], [Segment(33, 1, [PageTable([0, 1], skipped=1)])], [0])
    assert step(good).shape == (1, 64)
    with pytest.raises(ValueError, match=message):
        step({name: np.int32(values) for name, values in (good | changes).items() if values is not None})


def test_two_groups_may_not_write_one_page():
    def describe(ops):
        x = ops.embed(TABLE)
        for layer in range(2):
            x = ops.attention(x, x, x, ops.kv_cache(KvCache(layer, 2, 32)), Attention(1))
        return ops.select(x)

    step = compile_cpu(describe, replace(SETTINGS, placements={0: Placement(0, 0), 1: Placement(1, 0)}))
    assert step(make_batch([1], [Segment(0, 1, [PageTable([0]), PageTable([1])])], [0])).shape == (1, 64)
    with pytest.raises(ValueError, match="listed twice"):
        step(make_batch([1], [Segment(0, 1, [PageTable([0]), PageTable([0])])], [0]))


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
        (pack(random_weight(3, (100, 64), table=np.full(8, 0.5, np.float32))), "a table holds"),
        (with_arrays(codes=TABLE.arrays["codes"][1:]), "size does not fit"),
        (with_arrays(table=np.zeros(15, np.float32)), "entry for each code"),
        (with_arrays(permutation=np.full(64, 64, np.int32)), "permutation"),
        (pack(random_weight(4, (100, 96))), "does not fit its input"),
    ],
)
def test_a_matrix_that_lies_is_refused(weight, message):
    with pytest.raises(ValueError, match=message):
        compile_cpu(lambda ops: ops.linear(self_attention(ops), [Linear(weight)])[0])


@pytest.mark.parametrize(
    ("describe", "message"),
    [
        (lambda ops, x: ops.linear(x, [Linear(TABLE, np.zeros(99, np.float32))]), "bias"),
        (lambda ops, x: ops.norm(x, Norm(np.ones(48, np.float32), None, 0)), "weight does not fit"),
        (lambda ops, x: ops.add(x, ops.select(x)), "different shapes"),
        (lambda ops, x: ops.add(x, 99), "no such value"),
        (lambda ops, x: ops.rope(x, ops.rope_table(np.ones(17, np.float32), 1), 32), "RoPE table"),
        (lambda ops, x: attend(ops, x, x, x, 1, 48), "fit the cache"),
        (lambda ops, x: ops.attention(x, x, x, 0, Attention(1)), "no such cache"),
        (lambda ops, x: [ops.kv_cache(KvCache(0, 1, size)) for size in (16, 32)], "different shapes"),
        (lambda ops, x: [ops.kv_cache(KvCache(0, 1, 16, window)) for window in range(2)], "share a slab"),
        (lambda ops, x: ops.gated_linear(x, Linear(TABLE), Linear(pack(random_weight(4, (9, 64)))), "silu"), "gate"),
        (lambda ops, x: ops.route(x, Routing(65, True)), "active experts"),
        (lambda ops, x: ops.moe(x, ops.route(ops.select(x), Routing(1, True)), [EXPERT]), "routes do not fit"),
        (
            lambda ops, x: ops.moe(x, ops.route(x, Routing(1, True)), [EXPERT, replace(EXPERT, second=SQUARE)]),
            "fit each other",
        ),
        (
            lambda ops, x: ops.moe(x, ops.route(x, Routing(1, True)), [replace(EXPERT, first=Linear(TABLE))]),
            "fit its input",
        ),
        (lambda ops, x: ops.route(x, Routing(1, True, sigmoid=True, groups=5)), "groups do not fit"),
        (lambda ops, x: ops.route(x, Routing(5, True, sigmoid=True, groups=32, active_groups=2)), "active experts"),
        (lambda ops, x: ops.route(x, Routing(1, True, scales=np.ones(63))), "scales do not fit"),
        (lambda ops, x: ops.route(x, Routing(1, True, sigmoid=True, bias=np.full(64, np.nan))), "not finite"),
        (lambda ops, x: ops.attention(x, x, x, ops.kv_cache(KvCache(0, 2, 32)), Attention(1, 0, np.ones(3))), "sinks"),
        (lambda ops, x: ops.attend_selected(x, ops.kv_cache(KvCache(0, 2, 32)), Attention(1)), "reads the selected"),
        (lambda ops, x: ops.linear_by_head(x, TABLE, 1), "whole panels"),
        (lambda ops, x: ops.concat(x, ops.select(x)), "different rows"),
        (lambda ops, x: ops.norm(x, Norm(np.ones(64, np.float32), None, 0, groups=3)), "groups do not fit"),
    ],
)
def test_operands_that_do_not_fit_are_refused(describe, message):
    with pytest.raises(ValueError, match=message):
        compile_cpu(lambda ops: describe(ops, ops.embed(TABLE)))


@pytest.mark.parametrize(
    ("sources", "slots", "message"),
    [
        ([-1, 1], [0, 3], "out of range"),
        ([-1, 3], [0, 1], "out of range"),
        ([-1, 1], [0, 0], "listed twice"),
        ([-1, 0], [0, 1], "listed twice"),
        ([-1, -1], [0, 1], "first segment"),
        ([-1], [0], "one state"),
    ],
)
def test_bad_state_slots_are_refused(sources, slots, message):
    def describe(ops):
        state = ops.state_cache(StateCache(0, "inputs", 1, 64))
        return ops.select(ops.causal_conv(ops.embed(TABLE), Convolution(np.ones((64, 2), np.float32)), state))

    step = compile_cpu(describe, replace(SETTINGS, state_slots=3))
    good = make_batch([1, 2], [Segment(0, 1, [], (-1, 0)), Segment(5, 1, [], (1, 2))], [0])
    assert step(good).shape == (1, 64)
    with pytest.raises(ValueError, match=message):
        step(good | {"state_sources": np.int32(sources), "state_slots": np.int32(slots)})
