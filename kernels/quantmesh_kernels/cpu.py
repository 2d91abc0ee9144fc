"""The `cpu` back end: records a description once, then runs each step in one native call, without the GIL."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantmesh_kernels import _native, adapters
from quantmesh_kernels.batch import Batch, Segment, make_batch
from quantmesh_kernels.communicator import Communicator
from quantmesh_kernels.ops import (
    Activation,
    Attention,
    Convolution,
    Description,
    Floats,
    KvCache,
    Linear,
    Mlp,
    Norm,
    Ops,
    Recurrence,
    Routes,
    Routing,
    StateCache,
    StepConfig,
)
from quantmesh_kernels.packing import PackedWeight, stored_layout
from quantmesh_kernels.weight import Array

Pool = _native.Pool


def instruction_sets() -> list[str]:
    """Lists the instruction sets that this processor can run, fastest first."""
    return _native.instruction_sets()


def has_fast_int16() -> bool:
    """Whether this processor attends faster over an int16 KV cache than over floats."""
    return instruction_sets()[0] not in ("neon", "portable")


def likeliest_tokens(logits: Floats, count: int, sharpness: float) -> dict[int, float]:
    """Gives the likeliest tokens in order, with their softmax of `sharpness` times the logits among themselves.

    It is empty if the largest logit is not finite.
    """
    return _native.likeliest_tokens(logits, count, sharpness)


def takes_int8(weight: PackedWeight) -> bool:
    """Whether the integer kernels can run it."""
    return _bind(weight).fits_int8


class NativeStep:
    """A `Step` that a native program runs."""

    def __init__(self, program: _native.Program) -> None:
        self._program = program
        self._shapes = program.output_shapes()
        self.op_count = program.op_count()
        self.pages = program.pages
        self.state_slots = program.state_slots

    def __call__(self, batch: Batch) -> dict[str, Floats]:
        outputs = {
            name: np.empty((len(batch[rows]), width), np.float32) for name, (rows, width) in self._shapes.items()
        }
        self._program.run(batch, outputs)
        return outputs

    def add_adapter(self, number: int, arrays: Mapping[str, Floats]) -> None:
        """Lets batches name an adapter by that number. `adapters.py` describes its arrays."""
        self._program.add_adapter(number, adapters.by_matrix(arrays))

    def remove_adapter(self, number: int) -> None:
        self._program.remove_adapter(number)

    def trim_cache(self, first_page: int, first_slot: int) -> None:
        """Gives the memory of the caches back to the system, from that page and that state slot on."""
        self._program.trim_cache(first_page, first_slot)


class NativeCacheMemory:
    """A `CacheMemory` over the pages, or the state slots, of steps that share their numbers."""

    batch_items = 1

    def __init__(self, parts: Sequence[_native.CacheMemory]) -> None:
        self._parts = []
        self.item_bytes = 0
        for part in parts:
            self._parts.append((part, slice(self.item_bytes, self.item_bytes + part.item_bytes)))
            self.item_bytes += part.item_bytes

    def read(self, index: int, item: NDArray[np.uint8]) -> None:
        for part, columns in self._parts:
            part.read(index, item[columns])

    def write(self, indexes: Sequence[int], items: NDArray[np.uint8]) -> None:
        for index, item in zip(indexes, items, strict=True):
            for part, columns in self._parts:
                part.write(index, item[columns])


def compile_step(
    describe: Description,
    config: StepConfig,
    instruction_set: str | None = None,
    pool: Pool | None = None,
    caches_of: NativeStep | None = None,
) -> NativeStep:
    """Records a description. A `pool` takes the place of `config.threads`, and its owner can resize it.

    With `caches_of`, it shares the KV caches of that step, which has the same config.
    """
    program = _native.Program(
        instruction_set or instruction_sets()[0],
        pool or Pool(config.threads),
        config.max_tokens,
        config.pages,
        config.state_slots,
        _native.Type[config.kv_dtype],
    )
    if caches_of:
        program.share_caches(caches_of._program)
    program.finish(describe(_Recorder(program, config)))
    return NativeStep(program)


class Products:
    """Single products on one pool of threads, for a model that something else runs."""

    # Tokens are multiplied this many at a time, since every product keeps buffers of its own.
    _TOKENS = 64

    def __init__(self, threads: int) -> None:
        self._pool = Pool(threads)

    def compile(self, weight: PackedWeight) -> Callable[[Floats], Floats]:
        rows, columns = weight.shape

        def describe(ops: Ops[int]) -> dict[str, int]:
            return {"y": ops.linear(ops.select(ops.input("x", columns)), [Linear(weight)])[0]}

        step = compile_step(describe, StepConfig(self._TOKENS, pages=1), pool=self._pool)

        def multiply(x: Floats) -> Floats:
            result = np.empty((len(x), rows), np.float32)
            for start in range(0, len(x), self._TOKENS):
                inputs = x[start : start + self._TOKENS]
                batch = make_batch([0] * len(inputs), [Segment(0, len(inputs), [])], range(len(inputs)))
                result[start : start + len(inputs)] = step(batch | {"x": inputs.reshape(-1)})["y"]
            return result

        return multiply


def _typed_bytes(array: Array) -> tuple[NDArray[np.uint8], _native.Type]:
    return array.reshape(-1).view(np.uint8), _native.Type[array.dtype.name]


def _listed(vector: Floats | None) -> list[float]:
    return [] if vector is None else list(vector.tolist())


def _bind(weight: PackedWeight) -> _native.Matrix:
    layout = stored_layout(weight.layout, "cpu")
    arrays = weight.arrays
    levels = {name: (_typed_bytes(arrays[name]), size, offset) for name, (size, offset) in layout["groups"].items()}
    codes = _typed_bytes(arrays["codes"])
    table = _listed(arrays.get("table"))
    rows, columns = layout["shape"]
    return _native.Matrix(
        rows, columns, layout["bits"], codes, levels, layout["zero"], table, layout.get("rotation", 0)
    )


def _scoring(attention: Attention) -> _native.Scoring:
    reach = attention.two_way, attention.sees_spans
    return _native.Scoring(attention.scale, attention.cap, _listed(attention.sinks), *reach)


class _InputForm(NamedTuple):
    # The columns are rotated in blocks of this size, unless it is zero.
    rotation: int = 0
    is_quantized: bool = False
    # A coarse input has one scale for each rotated block, and any other has one for every 32 values.
    is_coarse: bool = False


class _Recorder:
    """`Ops` whose values are the ids of a native program's values."""

    def __init__(self, program: _native.Program, config: StepConfig) -> None:
        self._program = program
        self._config = config
        self._caches: dict[KvCache, int] = {}
        self._inputs: dict[tuple[int, bytes | None, _InputForm], int] = {}

    def embed(self, table: PackedWeight, first: int = 0, vocabulary: int = 0) -> int:
        matrix = _bind(table)
        rows = self._program.embed(matrix, first, vocabulary or table.shape[0])
        if matrix.rotation:
            return self._program.rotate(rows, matrix.rotation)
        permutation = table.arrays.get("permutation")
        if permutation is None:
            return rows
        return self._program.permute(rows, np.argsort(permutation)[-table.shape[1] :].tolist())

    def input(self, name: str, width: int) -> int:
        return self._program.input(name, width)

    def overlay(self, x: int, name: str, adds: bool = False) -> int:
        return self._program.overlay(x, name, adds)

    def select(self, x: int) -> int:
        return self._program.select(x)

    def columns(self, x: int, indexes: Sequence[int]) -> int:
        return self._program.permute(x, list(indexes))

    def concat(self, a: int, b: int) -> int:
        return self._program.concat(a, b)

    def linear_by_head(self, x: int, weight: PackedWeight, heads: int) -> int:
        return self._program.linear_by_head(x, self._staged(Linear(weight)), heads)

    def linear(self, x: int, linears: Sequence[Linear]) -> list[int]:
        return self._program.linear(x, *self._operands(x, linears))

    def gated_linear(self, x: int, first: Linear, second: Linear | None, activation: Activation) -> int:
        operands = self._operands(x, [first, second] if second else [first])
        return self._program.gated_linear(x, *operands, _native.Activation[activation])

    def norm(self, x: int, norm: Norm) -> int:
        return self._program.norm(x, _listed(norm.weight), _listed(norm.bias), norm.epsilon, norm.centre, norm.groups)

    def add(self, a: int, b: int) -> int:
        return self._program.add(a, b)

    def scale(self, x: int, factor: float, cap: float = 0.0) -> int:
        return self._program.scale(x, factor, cap)

    def clamp(self, x: int, least: float, most: float) -> int:
        return self._program.clamp(x, least, most)

    def scale_by_position(self, x: int, growth: float, period: int) -> int:
        return self._program.scale_by_position(x, growth, period)

    def choose_by_length(self, short: int, long: int, limit: int) -> int:
        return self._program.choose_by_length(short, long, limit)

    def rope_table(self, frequencies: Floats, magnitude: float) -> int:
        return self._program.rope_table(_listed(frequencies), magnitude)

    def rope(self, x: int, table: int, head_size: int) -> int:
        return self._program.rope(x, table, head_size)

    def kv_cache(self, cache: KvCache) -> int:
        if cache not in self._caches:
            shape = cache.heads, cache.head_size, cache.window
            self._caches[cache] = self._program.kv_cache(*shape, *self._config.place(cache))
        return self._caches[cache]

    def attention(self, queries: int, keys: int, values: int, cache: int, attention: Attention) -> int:
        return self._program.attention(queries, keys, values, cache, _scoring(attention))

    def attend_selected(self, queries: int, cache: int, attention: Attention) -> int:
        return self._program.attend_selected(queries, cache, _scoring(attention))

    def state_cache(self, cache: StateCache) -> int:
        return self._program.state_cache(cache.rows, cache.columns)

    def causal_conv(self, x: int, convolution: Convolution, state: int) -> int:
        taps = _listed(convolution.taps.T.ravel())
        bias = _listed(convolution.bias)
        return self._program.causal_conv(x, taps, bias, _native.Activation[convolution.activation], state)

    def delta_rule(
        self, queries: int, keys: int, values: int, alpha: int, beta: int, rule: Recurrence, state: int
    ) -> int:
        constants = _listed(rule.decay), _listed(rule.time_bias), _listed(None), rule.key_size
        return self._program.scan([queries, keys, values, alpha, beta], *constants, state)

    def selective_scan(
        self, queries: int, keys: int, values: int, times: int, rule: Recurrence, skip: Floats, state: int
    ) -> int:
        constants = _listed(rule.decay), _listed(rule.time_bias), _listed(skip), rule.key_size
        return self._program.scan([queries, keys, values, times], *constants, state)

    def gate(self, x: int, gates: int, activation: Activation) -> int:
        return self._program.gate(x, gates, _native.Activation[activation])

    def route(self, logits: int, routing: Routing) -> Routes[int]:
        fields = {**vars(routing), "bias": _listed(routing.bias), "scales": _listed(routing.scales)}
        return Routes(*self._program.route(logits, _native.Routing(**fields)))

    def moe(self, x: int, routes: Routes[int], experts: Sequence[Mlp]) -> int:
        if len({expert.activation for expert in experts}) != 1:
            raise ValueError("the experts have different activations, or there are none")
        parts = [
            [self._staged(linear) for linear in (expert.first, expert.second, expert.down) if linear]
            for expert in experts
        ]
        return self._program.moe(x, *routes, parts, _native.Activation[experts[0].activation])

    def all_reduce(self, x: int, comm: Communicator) -> int:
        return self._program.all_reduce(x, comm.native)

    def all_gather(self, x: int, widths: Sequence[int], comm: Communicator) -> int:
        return self._program.all_gather(x, widths, comm.native)

    def _staged(self, linear: Linear) -> tuple[_native.Matrix, list[float], list[int], bool]:
        matrix = _bind(linear.weight)
        permutation = linear.weight.arrays.get("permutation")
        quantized = self._config.int8_activations and matrix.fits_int8
        return matrix, _listed(linear.bias), [] if permutation is None else permutation.tolist(), quantized

    def _operands(
        self, x: int, linears: Sequence[Linear]
    ) -> tuple[list[int], list[tuple[_native.Matrix, list[float], str]]]:
        inputs = []
        projections = []
        for linear in linears:
            matrix = _bind(linear.weight)
            quantized = self._config.int8_activations and matrix.fits_int8
            form = _InputForm(matrix.rotation, quantized, quantized and matrix.is_coarse)
            inputs.append(self._input(x, linear.weight.arrays.get("permutation"), form))
            projections.append((matrix, _listed(linear.bias), linear.name))
        return inputs, projections

    def _input(self, x: int, permutation: Array | None, form: _InputForm) -> int:
        """`x` in the form that a matrix reads. Matrices that agree on the form share one copy."""
        key = (x, None if permutation is None else permutation.tobytes(), form)
        if key not in self._inputs:
            if form.is_quantized:
                floats = self._input(x, permutation, _InputForm())
                self._inputs[key] = self._program.quantize(floats, form.rotation, form.is_coarse)
            elif form.rotation:
                self._inputs[key] = self._program.rotate(self._input(x, permutation, _InputForm()), form.rotation)
            else:
                self._inputs[key] = x if permutation is None else self._program.permute(x, permutation.tolist())
        return self._inputs[key]
