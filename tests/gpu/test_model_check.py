"""The check of a model's own kernels, with faults planted in the fast ones."""

import itertools

import numpy as np
import pytest
import triton

from quantmesh_infer.engine.backends.gpu import GpuBackend
from quantmesh_kernels import reference
from quantmesh_kernels.gpu import attention_kernels, model_check, product_kernels
from quantmesh_kernels.gpu.device import Device, open_device
from quantmesh_kernels.gpu.recorder import record
from quantmesh_kernels.gpu.step import GpuStep
from quantmesh_kernels.ops import Linear, StepConfig
from quantmesh_kernels.packing import pack
from quantmesh_kernels.weight import QuantWeight
from tests.support import loading, tiny
from tests.support.compare import MATCH, relative_error
from tests.support.gpu import TOLERANCE
from tests.support.steps import attend, batch_of
from tests.support.weights import random_weight

CONFIG = StepConfig(4, 1, "float16")
TABLE = pack(QuantWeight(np.random.default_rng(0).normal(size=(4, 32)).astype(np.float32)), "cuda")
MATRICES = [Linear(pack(random_weight(bits, (16, 32)), "cuda")) for bits in (4, 6)]


def describe(ops):
    x = ops.embed(TABLE)
    four, six = ops.linear(x, MATRICES)
    return {"result": ops.select(ops.concat(ops.add(four, six), attend(ops, x, x, x, 1, 32, 0.2)))}


def plant(monkeypatch, is_hit, damage, plain_too=False):
    """After each launch that `is_hit`, `damage` is done to its result."""
    launch = Device.launch

    def faulty_launch(device, kernel, grid, *arguments, **options):
        launch(device, kernel, grid, *arguments, **options)
        if (plain_too or not device.is_plain) and is_hit(kernel, arguments) and device.place.type != "meta":
            damage(arguments[6] if kernel is attention_kernels.paged_attention else arguments[5].out)

    monkeypatch.setattr(Device, "launch", faulty_launch)


def six_bits_at_two_tokens(kernel, arguments):
    return kernel is product_kernels.multiply_few and arguments[9].bits == 6 and arguments[4] == 2


def is_attention(kernel, _):
    return kernel is attention_kernels.paged_attention


def one_wrong_value(out):
    out[-1, 3] += out.abs().max()


def a_little_now_and_then(turns=itertools.count()):  # noqa: B008
    return lambda out: out.mul_(1.002 if next(turns) % 3 == 2 else 1)


def no_compilation(_):
    raise triton.OutOfResources(2, 1, "shared memory")


@pytest.mark.parametrize(
    ("is_hit", "damage", "expected"),
    [
        (lambda *_: False, None, []),
        (six_bits_at_two_tokens, one_wrong_value, ["the product of 6-bit weights with 32 columns has an error of"]),
        (six_bits_at_two_tokens, a_little_now_and_then(), ["the product of 6-bit weights with 32 columns gives diff"]),
        (is_attention, no_compilation, ["attention with heads of 32 cannot be compiled"]),
    ],
    ids=["no fault", "one wrong value", "a race", "a compiler's error"],
)
@pytest.mark.parametrize("is_brief", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_fast_kernel_that_fails_gives_way_to_the_plain_one(monkeypatch, is_hit, damage, expected, is_brief):
    if is_brief:
        monkeypatch.setattr(model_check, "_LENGTHS", (2,))
        monkeypatch.setattr(model_check, "_DEPTH_PAGES", 1)
    plant(monkeypatch, is_hit, damage)
    device = open_device("float16")
    program = record(describe, CONFIG, device, {})
    failures = list(model_check.find_failures(program, CONFIG, device).values())
    assert [failure[: len(start)] for failure, start in zip(failures, expected, strict=True)] == expected
    batch = batch_of([1, 3], [(0, 2, [0])], [0, 1])
    actual = GpuStep(program, CONFIG, device)(batch)["result"]
    assert relative_error(actual, reference.compile_step(describe, CONFIG)(batch)["result"]) < TOLERANCE["float16"]


def test_a_plain_kernel_that_is_wrong_for_the_models_format_stops_it(monkeypatch):
    plant(monkeypatch, lambda kernel, _: kernel is product_kernels.multiply_many, one_wrong_value, plain_too=True)
    device = open_device("float16")
    with pytest.raises(model_check.WrongResultError, match="4 bits"):
        model_check.find_failures(record(describe, CONFIG, device, {}), CONFIG, device)


def test_a_failure_gets_a_notice_and_is_remembered(small, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(GpuBackend, "checks_kernels", True)
    monkeypatch.setattr(model_check, "_LENGTHS", (1,))
    monkeypatch.setattr(model_check, "_DEPTH_PAGES", 1)
    plant(monkeypatch, is_attention, one_wrong_value)
    for _ in range(2):
        engine = loading.engine(small, device="cuda", kv_cache_memory_bytes=1 << 24)
        [notice] = engine.notices
        assert "attention with heads of 32 has an error" in notice
        assert relative_error(engine.logits([5, 6, 7]), tiny.logits(small, [5, 6, 7])) < MATCH
        monkeypatch.setattr(model_check, "find_failures", None)  # The second start must not check again.
