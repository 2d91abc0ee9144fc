"""The `cpu` back end: records a description once, then runs each step in one native call, without the GIL."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from quantmesh_kernels import _native
from quantmesh_kernels.communicator import Communicator
from quantmesh_kernels.ops import (
    PAGE,
    Activation,
    Attention,
    Batch,
    Description,
    Floats,
    Linear,
    Mlp,
    Norm,
    StepConfig,
)
from quantmesh_kernels.packing import PackedWeight, stored_layout
from quantmesh_kernels.weight import Array

Pool = _native.Pool


def instruction_sets() -> list[str]:
    """Those that this processor can run, fastest first."""
    return _native.instruction_sets()


def takes_int8(weight: PackedWeight) -> bool:
    """Whether the integer kernels can run it."""
    return _bind(weight).fits_int8


class NativeStep:
    """A `Step` that a native program runs."""

    def __init__(self, program: _native.Program) -> None:
        self._program, self._width = program, program.result_width()

    def __call__(self, batch: Batch) -> Floats:
        result = np.empty((len(batch.selected), self._width), np.float32)
        self._program.run(batch.tokens, batch.segments, batch.selected, result)
        return result

    def trim_cache(self, first_page: int) -> None:
        """Gives the memory of the KV cache back to the system, from that page on."""
        self._program.trim_cache(first_page)


def compile_step(
    describe: Description, settings: StepConfig, instruction_set: str | None = None, pool: Pool | None = None
) -> NativeStep:
    """A `pool` takes the place of `settings.threads`, and its owner can resize it."""
    program = _native.Program(
        instruction_set or instruction_sets()[0],
        pool or Pool(settings.threads),
        settings.max_tokens,
        settings.pages,
        _native.Type[settings.kv_dtype],
    )
    program.finish(describe(_Recorder(program, settings.int8_activations)))
    return NativeStep(program)


class Products:
    """Single products on one pool of threads, for a model that something else runs."""

    _TOKENS = 64  # at a time, since every product keeps buffers of its own

    def __init__(self, threads: int) -> None:
        self._pool = Pool(threads)

    def compile(self, weight: PackedWeight) -> Callable[[Floats], Floats]:
        (rows, columns), pages = weight.shape, range(self._TOKENS // PAGE)
        program = _native.Program(instruction_sets()[0], self._pool, self._TOKENS, len(pages), _native.Type.float32)
        program.finish(_Recorder(program, True).linear(program.select(program.input(columns)), [Linear(weight)])[0])

        def multiply(x: Floats) -> Floats:
            result = np.empty((len(x), rows), np.float32)
            for start in range(0, len(x), self._TOKENS):
                own, count = slice(start, start + self._TOKENS), min(self._TOKENS, len(x) - start)
                program.run([0] * count, [(0, count, pages)], range(count), result[own], x[own].reshape(-1))
            return result

        return multiply


def _typed_bytes(array: Array) -> tuple[NDArray[np.uint8], _native.Type]:
    return array.reshape(-1).view(np.uint8), _native.Type[array.dtype.name]


def _listed(vector: Floats | None) -> list[float]:
    return [] if vector is None else list(vector.tolist())


def _bind(weight: PackedWeight) -> _native.Matrix:
    layout, arrays = stored_layout(weight.layout, "cpu"), weight.arrays
    levels = {name: (_typed_bytes(arrays[name]), size, offset) for name, (size, offset) in layout["groups"].items()}
    codes, table = _typed_bytes(arrays["codes"]), _listed(arrays.get("table"))
    rows, columns = layout["shape"]
    return _native.Matrix(rows, columns, layout["bits"], codes, levels, layout["zero"], table)


class _Recorder:
    """`Ops` whose values are the ids of a native program's values."""

    def __init__(self, program: _native.Program, int8_activations: bool) -> None:
        self._program = program
        self._int8_activations = int8_activations
        self._inputs: dict[tuple[int, bytes | None, bool], int] = {}

    def embed(self, table: PackedWeight, first: int = 0, vocabulary: int = 0) -> int:
        rows = self._program.embed(_bind(table), first, vocabulary or table.shape[0])
        permutation = table.arrays.get("permutation")
        if permutation is None:
            return rows
        return self._program.permute(rows, np.argsort(permutation)[-table.shape[1] :].tolist())

    def select(self, x: int) -> int:
        return self._program.select(x)

    def linear(self, x: int, linears: Sequence[Linear]) -> list[int]:
        return self._program.linear(*self._operands(x, linears))

    def gated_linear(self, x: int, first: Linear, second: Linear | None, activation: Activation) -> int:
        operands = self._operands(x, [first, second] if second else [first])
        return self._program.gated_linear(*operands, _native.Activation[activation])

    def norm(self, x: int, norm: Norm) -> int:
        return self._program.norm(x, _listed(norm.weight), _listed(norm.bias), norm.epsilon, norm.centre)

    def add(self, a: int, b: int) -> int:
        return self._program.add(a, b)

    def scale(self, x: int, factor: float, cap: float = 0.0) -> int:
        return self._program.scale(x, factor, cap)

    def rope_table(self, frequencies: Floats, magnitude: float) -> int:
        return self._program.rope_table(_listed(frequencies), magnitude)

    def rope(self, x: int, table: int, head_size: int) -> int:
        return self._program.rope(x, table, head_size)

    def attention(self, queries: int, keys: int, values: int, attention: Attention) -> int:
        return self._program.attention(
            queries, keys, values, attention.head_size, attention.window, attention.scale, attention.cap
        )

    def moe(self, x: int, logits: int, experts: Sequence[Mlp], active: int, renormalize: bool) -> int:
        weights, total = self._program.route(logits, active, renormalize), self._program.zeros_like(x)
        for index, expert in enumerate(experts):
            self._program.scatter(expert(self, self._program.gather(x, weights, index)), total)
        return total

    def all_reduce(self, x: int, comm: Communicator) -> int:
        return self._program.all_reduce(x, comm.native)

    def all_gather(self, x: int, widths: Sequence[int], comm: Communicator) -> int:
        return self._program.all_gather(x, widths, comm.native)

    def _operands(
        self, x: int, linears: Sequence[Linear]
    ) -> tuple[list[int], list[tuple[_native.Matrix, list[float]]]]:
        inputs, projections = [], []
        for linear in linears:
            matrix = _bind(linear.weight)
            quantized = self._int8_activations and matrix.fits_int8
            inputs.append(self._input(x, linear.weight.arrays.get("permutation"), quantized))
            projections.append((matrix, _listed(linear.bias)))
        return inputs, projections

    def _input(self, x: int, permutation: Array | None, quantized: bool) -> int:
        """`x` in the form that a matrix reads. Matrices that agree on the form share one copy."""
        key = (x, None if permutation is None else permutation.tobytes(), quantized)
        if key not in self._inputs:
            if quantized:
                self._inputs[key] = self._program.quantize(self._input(x, permutation, False))
            else:
                self._inputs[key] = x if permutation is None else self._program.permute(x, permutation.tolist())
        return self._inputs[key]
