"""A step can keep the recurrent state after any token, and a sequence can go on from there."""

from dataclasses import replace

import numpy as np
import pytest

from quantmesh_kernels import cpu, reference
from quantmesh_kernels.batch import Segment, make_batch
from quantmesh_kernels.ops import Convolution, Recurrence, StateCache, StepConfig
from tests.support.compare import relative_error
from tests.support.gpu import on_gpu

HEADS = 2
SIZE = 8
WIDTH = HEADS * SIZE
CONFIG = StepConfig(max_tokens=16, pages=1, state_slots=6, threads=2)
RNG = np.random.default_rng(0)
INPUTS = RNG.standard_normal((7, WIDTH), np.float32) / 2
CONVOLUTION = Convolution(RNG.standard_normal((WIDTH, 4), np.float32))
RULE = Recurrence(np.float32([-0.1, -0.3]), np.float32([0, 0.5]), SIZE)


def describe(ops):
    x = ops.input("x", WIDTH)
    mixed = ops.causal_conv(x, CONVOLUTION, ops.state_cache(StateCache(0, "filter", 3, WIDTH)))
    times = ops.columns(x, range(HEADS))
    delta = ops.delta_rule(x, mixed, x, times, times, RULE, ops.state_cache(StateCache(0, "scan", WIDTH, SIZE)))
    skip = np.ones(HEADS, np.float32)
    mamba = ops.selective_scan(x, mixed, x, times, RULE, skip, ops.state_cache(StateCache(1, "scan", WIDTH, SIZE)))
    return {"y": ops.concat(delta, mamba)}


def run(step, rows, *segments):
    return step(make_batch([0] * len(rows), segments, []) | {"x": rows.ravel()})["y"]


@pytest.mark.parametrize("name", ["cpu", "reference", "gpu"])
def test_a_sequence_goes_on_from_each_checkpoint_as_if_it_had_stopped_there(name):
    backends = {"cpu": cpu.compile_step, "reference": reference.compile_step, "gpu": on_gpu("float32")}
    step = backends[name](describe, CONFIG)
    whole = run(step, INPUTS, Segment(0, 7, [], (-1, 0)))
    run(step, INPUTS[:2], Segment(0, 2, [], (-1, 0)))
    # Another sequence comes first in the batch, and the last guess is wrong.
    rows = np.concatenate([INPUTS[:1], INPUTS[2:5], -INPUTS[5:6]])
    run(step, rows, Segment(0, 1, [], (-1, 5)), Segment(2, 4, [], (0, 0), checkpoints=[3, 1, 2]))

    segments = [Segment(3, 1, [], (3, 3)), Segment(4, 1, [], (1, 1)), Segment(5, 2, [], (2, 2))]
    resumed = run(step, INPUTS[3:], *segments)
    if name == "cpu":
        assert np.array_equal(resumed, whole[3:])
    else:
        assert relative_error(resumed, whole[3:]) < 2e-6


@pytest.mark.parametrize(
    ("checkpoints", "message"),
    [
        ([6, -1], "out of range"),
        ([-2, -1], "out of range"),
        ([1, -1], "twice"),
        ([0, -1], "twice"),
        ([2], "each token"),
    ],
)
def test_bad_checkpoints_are_refused(checkpoints, message):
    step = cpu.compile_step(describe, replace(CONFIG, threads=1))
    batch = make_batch([0, 0], [Segment(3, 2, [], (0, 1))], []) | {"x": INPUTS[:2].ravel()}
    with pytest.raises(ValueError, match=message):
        step(batch | {"checkpoints": np.int32(checkpoints)})
