"""Compiles a program's kernels ahead of time, and checks the fast ones against the plain ones.

A compiler's fault can show in one layout and tile shape alone, and only now and then. So the check runs the very
kernels that the model will launch, on its own weights, and each of them several times.
"""

import contextlib
import json
import os
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

from quantmesh_kernels.batch import Batch, PageTable, Segment, make_batch
from quantmesh_kernels.draws import Adjustments, Draw
from quantmesh_kernels.gpu.attention_kernels import paged_attention, store_keys
from quantmesh_kernels.gpu.device import Device
from quantmesh_kernels.gpu.matrices import Stack, upload
from quantmesh_kernels.gpu.norm import normalize
from quantmesh_kernels.gpu.product import HalfNormed, multiply
from quantmesh_kernels.gpu.product_kernels import multiply_few, multiply_many
from quantmesh_kernels.gpu.program import Caches, Context, Op, Program
from quantmesh_kernels.gpu.recorder import record
from quantmesh_kernels.gpu.self_check import BOUNDS
from quantmesh_kernels.gpu.step import GpuStep
from quantmesh_kernels.ops import PAGE, Description, Linear, Norm, StepConfig
from quantmesh_kernels.packing import PackedWeight, unpack
from quantmesh_kernels.panels import PANEL

_REPEATS = 4
# Between them, steps of these lengths launch every tile shape, for experts too.
_LENGTHS = (1, 2, 4, 16, 32, 64, 128, 256, 512, 1024, 2048)
_MOST_ROWS = 128  # Of logits. More launch no other kernel.
_DEPTH_PAGES = 256  # They come before each trial's tokens, so that attention splits its context.
_MOST_THREADS = 16


class WrongResultError(Exception):
    """Even a plain kernel is wrong, so the card cannot be used."""


def _trial_config(config: StepConfig) -> StepConfig:
    return replace(config, pages=1 + triton.cdiv(min(config.max_tokens, _LENGTHS[-1]), PAGE), state_slots=1)


def _trial_batches(program: Program, config: StepConfig) -> Iterator[Batch]:
    """The first batch fills page 0. The others have that page, over and over, as their context."""
    rng = np.random.default_rng(0)
    groups = 1 + max(program.needs.cache_groups, default=0)
    depth_pages = min(_DEPTH_PAGES, config.max_tokens // 2)

    def batch(earlier_pages: int, pages: range, length: int) -> Batch:
        table = PageTable([0] * earlier_pages + list(pages))
        segment = Segment(earlier_pages * PAGE, length, [table] * groups, (-1, 0) if program.needs.states else None)
        inputs = {name: np.zeros(length * width, np.float32) for name, width in program.needs.inputs.items()}
        return make_batch(rng.integers(2, size=length), [segment], range(min(length, _MOST_ROWS))) | inputs

    yield batch(0, range(1), PAGE)
    for length in _LENGTHS:
        if length <= config.max_tokens:
            yield batch(depth_pages, range(1, 1 + triton.cdiv(length, PAGE)), length)


class _Trial:
    """Runs the ops of trial batches. The first of each kind in a batch goes to `examine`."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self._seen: list[object] = []

    def run(self, step: GpuStep, config: StepConfig) -> None:
        for batch in _trial_batches(self.program, config):
            self._seen.clear()
            step.launch(batch, self._run_op)

    def _run_op(self, op: Op, context: Context, arguments: list[Any]) -> Any:
        variant = op.kind, [argument.squares.shape for argument in arguments if isinstance(argument, HalfNormed)]
        if op.kind is None or variant in self._seen:
            return self.run_other(op, context, arguments)
        self._seen.append(variant)
        return self.examine(op, context, arguments)

    def run_other(self, op: Op, context: Context, arguments: list[Any]) -> Any:
        raise NotImplementedError

    def examine(self, op: Op, context: Context, arguments: list[Any]) -> Any:
        raise NotImplementedError


def _run_plain(op: Op, context: Context, arguments: list[Any]) -> Any:
    return op.run(context._replace(device=context.device.plain()), *arguments)


class _DryRun(_Trial):
    def run_other(self, op: Op, context: Context, arguments: list[Any]) -> Any:
        if op.kind is not None:  # Its kernels have been asked for.
            context = context._replace(device=replace(context.device, run_kernel=lambda *_, **__: None))
        return op.run(context, *arguments)

    def examine(self, op: Op, context: Context, arguments: list[Any]) -> Any:
        _run_plain(op, context, arguments)
        return op.run(context, *arguments)


def compile_kernels(describe: Description, config: StepConfig, device: Device) -> list[Any]:
    """Compiles the kernels that a description launches, on several threads, and gives them.

    It reads no weight and takes no memory of the GPU. A kernel that does not compile is left for the check to find.
    """
    kernels: dict[int, Any] = {}

    def compile_only(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        pending = kernel.warmup(*arguments, grid=grid, **options)
        kernels[id(pending)] = pending

    def load(pending: Any) -> Any:
        with contextlib.suppress(Exception), device.current():
            compiled = pending.result() if hasattr(pending, "result") else pending
            if device.is_real:
                compiled[1, 1, 1]  # This builds its launcher and loads it, and launches nothing.
            return compiled

    meta = torch.device("meta")
    dry = replace(device, place=meta, arrivals=device.arrivals.to(meta), run_kernel=compile_only)
    config = _trial_config(config)
    with ThreadPoolExecutor(min(_MOST_THREADS, len(os.sched_getaffinity(0)))) as threads, device.current():
        with triton.AsyncCompileMode(threads, ignore_errors=True):
            program = record(describe, config, dry, {})
            step = GpuStep(program, config, dry)
            _DryRun(program).run(step, config)
            for stack in _distinct_stacks(program):
                _multiply_panel(dry, _first_panel(stack))
            if "logits" in program.outputs:
                _sample_in_every_way(step, program, config)
        return [compiled for compiled in threads.map(load, kernels.values()) if compiled]


def start_triton(device: Device) -> None:
    """Pays for what Triton and torch do once in a process, such as hashing the compiler and the kernels' source."""
    with device.current():
        x = device.empty(1, PANEL).zero_()
        normalize(device, x, None, x[0], None, Norm(np.ones(PANEL, np.float32), None, 1.0), device.dtype)
        for kernel in (multiply_few, multiply_many, paged_attention, store_keys):
            hash(kernel)


def _sample_in_every_way(step: GpuStep, program: Program, config: StepConfig) -> None:
    no_tokens = np.empty(0, np.intp)
    no_values = np.empty(0, np.float32)
    allowed = np.ones(triton.cdiv(program.outputs["logits"].width, 8), np.uint8)
    adjustments = Adjustments(no_tokens, no_values, no_tokens, 1.0, no_tokens, no_values, allowed)
    step.launch(next(_trial_batches(program, config)), _DryRun(program).run_other)
    step.sample([Draw(factor=1.0, adjustments=adjustments)] * PAGE)


class _Check(_Trial):
    def __init__(self, program: Program, device: Device) -> None:
        super().__init__(program)
        self.failures: dict[Hashable, str] = {}
        self._noise = torch.Generator(device.place).manual_seed(0)

    def run_other(self, op: Op, context: Context, arguments: list[Any]) -> Any:
        made = self.program.run_op(op, context, arguments)
        if op.inputs:
            return made
        # Without noise, all tokens would be alike, and a rank that lacks their embeddings would compute only zeros.
        return made + torch.randn(made.shape, generator=self._noise, dtype=made.dtype, device=made.device)

    def examine(self, op: Op, context: Context, arguments: list[Any]) -> Any:
        expected = _run_plain(op, context, arguments)
        if op.kind not in self.failures and (failure := _find_failure(op, context, arguments, _joined(expected))):
            self.failures[op.kind] = f"{op.name} {failure}"
            self.program.plain_kinds.add(op.kind)
        return self.program.run_op(op, context, arguments)


def find_failures(program: Program, config: StepConfig, device: Device) -> dict[Hashable, str]:
    """Says, for each kind of op whose fast kernels cannot be trusted, what they did. Those now run the plain ones."""
    with device.current():
        for stack in _distinct_stacks(program):
            panel = _first_panel(stack)
            x, actual = _multiply_panel(device, panel)
            expected = torch.from_numpy(x @ unpack(panel).dequantize().T)
            if not (error := _row_error(actual.cpu(), expected)) < BOUNDS[device.dtype]:
                raise WrongResultError(f"a product of {stack.layout.bits or 'dense'} bits has an error of {error:.2g}")
        config = _trial_config(config)
        check = _Check(program, device)
        caches = Caches(device, config)
        # A program may attend to caches that only another one writes.
        noise = torch.Generator(device.place).manual_seed(0)
        for cache in program.needs.caches:
            caches.slab(cache).normal_(generator=noise)
        check.run(GpuStep(program, config, device, caches=caches), config)
    return check.failures


def _find_failure(op: Op, context: Context, arguments: list[Any], expected: Tensor) -> str:
    tokens = len(context.inputs.arrays["tokens"])
    try:
        first = _joined(op.run(context, *arguments))
    except (triton.TritonError, RuntimeError) as error:  # The compiler's passes raise nothing narrower.
        if isinstance(error, torch.OutOfMemoryError):
            raise
        return f"cannot be compiled ({type(error).__name__})"
    if not (error_size := _row_error(first, expected)) < BOUNDS[context.device.dtype]:
        return f"has an error of {error_size:.2g} at {tokens} tokens"
    for _ in range(_REPEATS - 1):
        if not torch.equal(_joined(op.run(context, *arguments)).nan_to_num(), first.nan_to_num()):
            return f"gives different results from run to run at {tokens} tokens"
    return ""


def _joined(made: Tensor | Sequence[Tensor | HalfNormed]) -> Tensor:
    """Puts an op's results one below the other, padded to one width, so that each is judged by its own size."""
    tensors = [made] if isinstance(made, Tensor) else made
    results = [tensor.complete() if isinstance(tensor, HalfNormed) else tensor.float() for tensor in tensors]
    return torch.nn.utils.rnn.pad_sequence([tensor.T for tensor in results]).flatten(1).T


def _row_error(actual: Tensor, expected: Tensor) -> float:
    """Gives the largest error in any row, over that row's largest value. A row that the model overflows is left out."""
    largest = expected.abs().amax(1).float()
    errors = (actual - expected).abs().amax(1) / largest.clamp(min=1e-30)
    return float(torch.where(largest.isfinite(), errors, 0).max())


def _distinct_stacks(program: Program) -> list[Stack]:
    return list({(stack.layout, stack.weights.dtype): stack for op in program.ops for stack in op.stacks}.values())


def _first_panel(stack: Stack) -> PackedWeight:
    weight = stack.linears[0].weight
    rows, columns = weight.shape
    codes = weight.arrays["codes"]
    layout = json.dumps(json.loads(weight.layout) | {"shape": [min(rows, PANEL), columns]})
    return PackedWeight(layout, {**weight.arrays, "codes": codes[: len(codes) // triton.cdiv(rows, PANEL)]})


def _multiply_panel(device: Device, panel: PackedWeight) -> tuple[Any, Tensor]:
    """Gives some inputs, and the plain kernel's product with them. That kernel is the measure of the fast ones."""
    x = np.random.default_rng(0).standard_normal((PAGE, panel.shape[1]), np.float32)
    [stack] = upload(device, [Linear(panel)])
    return x, multiply(device.plain(), stack, device.upload(x))
