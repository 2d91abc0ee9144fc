"""Records a description as a native program, with each matrix's input in the form that its kernel reads."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantmesh_kernels import _native
from quantmesh_kernels.communicator import Communicator
from quantmesh_kernels.extended_ops import NgramHash
from quantmesh_kernels.ops import (
    Activation,
    Attention,
    Convolution,
    EntryCache,
    Floats,
    KvCache,
    Linear,
    Mlp,
    Norm,
    PagedCache,
    Placement,
    Recurrence,
    Routes,
    Routing,
    StateCache,
    StepConfig,
    UnsupportedOpError,
)
from quantmesh_kernels.packing import PackedWeight, stored_layout
from quantmesh_kernels.weight import Array


def _typed_bytes(array: Array) -> tuple[NDArray[np.uint8], _native.Type]:
    return array.reshape(-1).view(np.uint8), _native.Type[array.dtype.name]


def _listed(vector: Floats | None) -> list[float]:
    return [] if vector is None else list(vector.ravel().tolist())


def bind(weight: PackedWeight) -> _native.Matrix:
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


def _routing(routing: Routing, **more: Any) -> _native.Routing:
    fields = {**vars(routing), "bias": _listed(routing.bias), "scales": _listed(routing.scales)}
    return _native.Routing(**fields, **more)


class _InputForm(NamedTuple):
    # The columns are rotated in blocks of this size, unless it is zero.
    rotation: int = 0
    is_quantized: bool = False
    # A coarse input has one scale for each rotated block, and any other has one for every 32 values.
    is_coarse: bool = False


class Recorder:
    """`ExtendedOps` whose values are the ids of a native program's values."""

    def __init__(self, program: _native.Program, config: StepConfig) -> None:
        self._program = program
        self._config = config
        self._caches: dict[PagedCache, int] = {}
        self._inputs: dict[tuple[int, bytes | None, _InputForm], int] = {}

    def embed(self, table: PackedWeight, first: int = 0, vocabulary: int = 0) -> int:
        matrix = bind(table)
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
        return self._program.rope_table(_listed(frequencies), magnitude, 1)

    def rope(self, x: int, table: int, head_size: int) -> int:
        return self._program.rope(x, table, head_size)

    def kv_cache(self, cache: KvCache) -> int:
        if cache not in self._caches:
            shape = cache.heads, cache.head_size, cache.window
            self._caches[cache] = self._program.kv_cache(*shape, *self._config.place(cache))
        return self._caches[cache]

    def attention(self, queries: int, keys: int, values: int, cache: int, attention: Attention) -> int:
        return self._program.attention(queries, keys, values, cache, _scoring(attention), _native.AttentionExtras())

    def attend_selected(self, queries: int, cache: int, attention: Attention) -> int:
        return self._program.attend_selected(queries, cache, _scoring(attention))

    def state_cache(self, cache: StateCache) -> int:
        return self._program.state_cache(cache.rows, cache.columns)

    def causal_conv(self, x: int, convolution: Convolution, state: int) -> int:
        taps = _listed(convolution.taps.T)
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
        return Routes(*self._program.route(logits, _routing(routing)))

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

    def constant(self, like: int, values: Floats) -> int:
        return self._program.constant(like, _listed(values))

    def activate(self, x: int, activation: Activation) -> int:
        return self._program.activate(x, _native.Activation[activation])

    def dot_heads(self, a: int, b: int, head_size: int) -> int:
        return self._program.dot_heads(a, b, head_size)

    def weighted_sum(self, parts: int, weights: int, width: int, onto: int | None = None) -> int:
        return self._program.weighted_sum(parts, weights, width, onto)

    def softmax(self, x: int, size: int) -> int:
        return self._program.softmax(x, size)

    def sinkhorn(self, x: int, size: int, rounds: int, epsilon: float) -> int:
        return self._program.sinkhorn(x, size, rounds, epsilon)

    def clip_length(self, x: int, head_size: int, limit: float) -> int:
        return self._program.clip_length(x, head_size, limit)

    def scale_by_log_position(self, x: int, growth: float, start: int) -> int:
        return self._program.scale_by_log_position(x, growth, start)

    def group_rope_table(self, frequencies: Floats, magnitude: float, period: int) -> int:
        return self._program.rope_table(_listed(frequencies), magnitude, period)

    def rope_at_end(self, x: int, table: int, head_size: int, undoes: bool = False) -> int:
        return self._program.rope_at_end(x, table, head_size, undoes)

    def route_scores(self, scores: int, routing: Routing, by_token: Floats | None) -> Routes[int]:
        return Routes(*self._program.route(scores, _routing(routing, is_scored=True, by_token=_listed(by_token))))

    def pool_groups(self, values: int, gates: int, bias: Floats, state: int) -> int:
        return self._program.pool_groups(values, gates, _listed(bias), len(bias), state)

    def entry_cache(self, cache: EntryCache) -> int:
        if cache not in self._caches:
            # A layer may have several, so without placements its number does not tell their slabs apart.
            placement = self._config.place(cache) if self._config.placements else Placement(0, len(self._caches))
            self._caches[cache] = self._program.entry_cache(cache.period, cache.size, *placement)
        return self._caches[cache]

    def store_entries(self, x: int, cache: int) -> None:
        self._program.store_entries(x, cache)

    def choose_entries(self, queries: int, weights: int, cache: int, count: int) -> int:
        return self._program.choose_entries(queries, weights, cache, count)

    def attention_to_groups(
        self, queries: int, keys: int, values: int, cache: int, attention: Attention, chosen: int, period: int
    ) -> int:
        extras = _native.AttentionExtras(chosen=chosen, period=period)
        return self._program.attention(queries, keys, values, cache, _scoring(attention), extras)

    def attention_with_entries(
        self, queries: int, keys: int, cache: int, attention: Attention, entries: int, chosen: int | None
    ) -> int:
        extras = _native.AttentionExtras(entries=entries, chosen=chosen)
        return self._program.attention(queries, keys, keys, cache, _scoring(attention), extras)

    def attention_by_distance(
        self,
        queries: int,
        keys: int,
        values: int,
        cache: int,
        attention: Attention,
        features: int,
        table: Floats,
        sinks: int,
    ) -> int:
        extras = _native.AttentionExtras(features=features, distance_table=_listed(table[:, ::-1]), sinks=sinks)
        return self._program.attention(queries, keys, values, cache, _scoring(attention), extras)

    def embed_ngrams(self, parts: Sequence[tuple[int, PackedWeight]], hashing: NgramHash, state: int) -> int:
        if any("permutation" in table.arrays for _, table in parts):
            raise UnsupportedOpError("a table of n-grams needs groups of a multiple of 16 columns, in their order")
        native_hash = _native.NgramHash(hashing.multipliers, hashing.table_sizes, hashing.end_token)
        return self._program.embed_ngrams([(first, bind(table)) for first, table in parts], native_hash, state)

    def _staged(self, linear: Linear) -> tuple[_native.Matrix, list[float], list[int], bool]:
        matrix = bind(linear.weight)
        permutation = linear.weight.arrays.get("permutation")
        quantized = self._config.int8_activations and matrix.fits_int8
        return matrix, _listed(linear.bias), [] if permutation is None else permutation.tolist(), quantized

    def _operands(
        self, x: int, linears: Sequence[Linear]
    ) -> tuple[list[int], list[tuple[_native.Matrix, list[float], str]]]:
        inputs = []
        projections = []
        for linear in linears:
            matrix = bind(linear.weight)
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
