"""A damaged layout or batch is refused, or stays within its buffers. `make test-sanitizers` sees the difference."""

import contextlib
import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from quantmesh_kernels import cpu, cpu_recorder
from quantmesh_kernels.ops import Linear, StepConfig
from quantmesh_kernels.packing import pack
from tests.support.fuzz import damaged, examples
from tests.support.layouts import LAYOUTS
from tests.support.steps import attend, batch_of, compile_value
from tests.support.weights import random_weight

NUMBERS = st.integers(-2, 320) | st.sampled_from([16, 32, 256, 2**24, 2**24 + 1, 2**31 - 1, -(2**31), 2**40])
PACKED = {name: pack(weight) for name, weight in LAYOUTS.items()}
TABLE = pack(random_weight(4, (100, 64)))


@examples(500)
@given(data=st.data(), name=st.sampled_from(list(PACKED)), tokens=st.sampled_from([1, 2, 5]), int8=st.booleans())
def test_a_damaged_layout_is_refused_or_honoured(data, name, tokens, int8):
    layout = json.loads(PACKED[name].layout)
    keys = ["shape", "bits", "zero", "groups"]
    changed = damaged(data, {key: layout[key] for key in keys}, NUMBERS)
    groups = changed["groups"].values() if isinstance(changed["groups"], dict) else [None]
    if all(isinstance(pair, list) for pair in (changed["shape"], *groups)):
        weight = replace(PACKED[name], layout=json.dumps(layout | changed))
        with contextlib.suppress(ValueError, TypeError):
            settings = StepConfig(5, 1, int8_activations=int8)
            step = compile_value(
                cpu.compile_step, lambda ops: ops.select(ops.linear(ops.embed(weight), [Linear(weight)])[0]), settings
            )
            assert step(batch_of([0] * tokens, [(0, tokens, [0])], [0])).shape == (1, changed["shape"][0])


@examples(500)
@given(data=st.data(), kv_dtype=st.sampled_from(["float16", "int8"]))
def test_a_damaged_batch_is_refused_or_honoured(data, kv_dtype):
    def describe(ops):
        x = ops.embed(TABLE)
        return ops.select(attend(ops, x, x, x, 2, 32, window=9))

    step = compile_value(cpu.compile_step, describe, StepConfig(20, 3, kv_dtype, threads=2))
    good = {"tokens": [1, 2, 3], "selected": [2, 1], "positions": [0, 33], "lengths": [2, 1]}
    good |= {"pages.0": [0, 2, 1], "page_counts.0": [1, 2], "skipped_pages.0": [0, 1]}
    changed = damaged(data, good, NUMBERS)
    with contextlib.suppress(ValueError, TypeError, OverflowError, KeyError):
        batch = {name: np.array(values, np.int32) for name, values in changed.items()}
        assert step(batch).shape == (len(batch["selected"]), 64)


def test_the_layout_test_catches_a_kernel_that_ignores_the_rows(monkeypatch):
    stored_layout = cpu_recorder.stored_layout
    usual_rows = min(weight.shape[0] for weight in PACKED.values())

    def with_usual_rows(text, device):
        layout = stored_layout(text, device)
        return layout | {"shape": [usual_rows, *layout["shape"][1:]]}

    monkeypatch.setattr(cpu_recorder, "stored_layout", with_usual_rows)
    with pytest.raises(AssertionError):
        test_a_damaged_layout_is_refused_or_honoured()


def test_the_batch_test_catches_an_index_that_is_not_checked(monkeypatch):
    run = cpu.NativeStep.__call__

    def index_first(step, batch):
        batch["tokens"].take(batch["selected"])
        return run(step, batch)

    monkeypatch.setattr(cpu.NativeStep, "__call__", index_first)
    with pytest.raises(IndexError):
        test_a_damaged_batch_is_refused_or_honoured()
