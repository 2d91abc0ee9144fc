"""Records a description as a list of launches, and uploads its weights."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from quantmesh_kernels.gpu import attention as paged
from quantmesh_kernels.gpu import recurrent, rowwise
from quantmesh_kernels.gpu.batches import Inputs
from quantmesh_kernels.gpu.dequantize import embed
from quantmesh_kernels.gpu.device import Device
from quantmesh_kernels.gpu.experts import Experts, Router, multiply_by_head
from quantmesh_kernels.gpu.matrices import Stack, upload
from quantmesh_kernels.gpu.product import multiply, multiply_each
from quantmesh_kernels.ops import (
    PAGE,
    Activation,
    Attention,
    Convolution,
    Floats,
    KvCache,
    Linear,
    Mlp,
    Norm,
    Recurrence,
    Routes,
    Routing,
    StateCache,
    StepConfig,
    UnsupportedOpError,
)
from quantmesh_kernels.packing import PackedWeight
from quantmesh_kernels.reference import activate

if TYPE_CHECKING:
    from quantmesh_kernels.communicator import Communicator


@dataclass(eq=False)
class Value:
    """Float32, except that what only products read may have the device's type. Its rows may be strided."""

    width: int
    only_operand: bool = True  # whether products are all that read it


@dataclass(frozen=True)
class _Op:
    run: Callable[..., Any]  # from the tensors of `inputs`, that of the one output, or a sequence of several
    inputs: Sequence[Value]
    outputs: Sequence[Value]


def _add(a: Tensor, b: Tensor) -> Tensor:
    return a.float() + b


class Recorder:
    """`Ops` on a GPU. `group` is the ranks' process group of `torch.distributed`, if there are several."""

    _inputs: Inputs

    def __init__(self, device: Device, config: StepConfig, group: Any) -> None:
        # What a batch must be encoded for.
        self.run_tokens = paged.RUN_QUERIES
        self.cache_groups: list[int] = []
        self.input_names: list[str] = []
        self._device, self._config, self._group = device, config, group
        self._ops: list[_Op] = []
        self._last_reads: dict[Value, int] = {}
        self._tables: dict[PackedWeight, Stack] = {}
        self._slabs: dict[int, Tensor] = {}

    def play(self, inputs: Inputs, outputs: Mapping[str, Value]) -> dict[str, Tensor]:
        self._inputs = inputs
        tensors: dict[Value, Tensor] = {}
        for index, op in enumerate(self._ops):
            made = op.run(*(tensors[value] for value in op.inputs))
            tensors |= zip(op.outputs, [made] if isinstance(made, Tensor) else made, strict=True)
            for value in op.inputs:
                if self._last_reads[value] == index and value not in outputs.values():
                    tensors.pop(value, None)
        return {name: tensors[value] for name, value in outputs.items()}

    def embed(self, table: PackedWeight, first: int = 0, vocabulary: int = 0) -> Value:
        [stack] = upload(self._device, [Linear(table)])
        self._tables[table] = stack
        width, order = table.shape[1], table.arrays.get("permutation")
        columns = slice(None) if order is None else self._device.upload(np.argsort(order)[-width:])
        return self._one(lambda: embed(self._device, stack, self._inputs.arrays["tokens"], first)[:, columns], width)

    def input(self, name: str, width: int) -> Value:
        self.input_names.append(name)
        return self._one(lambda: self._inputs.arrays[name].view(torch.float32).view(-1, width), width)

    def select(self, x: Value) -> Value:
        return self._one(lambda x: x.index_select(0, self._inputs.arrays["selected"]), x.width, x)

    def columns(self, x: Value, indexes: Sequence[int]) -> Value:
        held = self._device.upload(np.array(indexes, np.int32))
        return self._one(lambda x: x.index_select(1, held), len(indexes), x)

    def concat(self, a: Value, b: Value) -> Value:
        return self._one(lambda a, b: torch.cat([a.float(), b.float()], 1), a.width + b.width, a, b)

    def linear_by_head(self, x: Value, weight: PackedWeight, heads: int) -> Value:
        [stack] = upload(self._device, [Linear(weight)])
        return self._one(functools.partial(multiply_by_head, self._device, stack, heads), stack.rows, x, operand=x)

    def linear(self, x: Value, linears: Sequence[Linear]) -> list[Value]:
        tied = self._tables.get(linears[0].weight) if len(linears) == 1 and linears[0].bias is None else None
        run = functools.partial(multiply_each, self._device, [tied] if tied else upload(self._device, linears))
        return self._record(run, [x], [Value(linear.weight.shape[0]) for linear in linears], operand=x)

    def gated_linear(self, x: Value, first: Linear, second: Linear | None, activation: Activation) -> Value:
        [stack], device = upload(self._device, [first]), self._device

        def run(x: Tensor, factors: Tensor | None = None) -> Tensor:
            return multiply(device, stack, x, device.empty(len(x), stack.rows, dtype=device.dtype), activation, factors)

        return self._one(run, stack.rows, x, *(self.linear(x, [second]) if second else ()), operand=x)

    def norm(self, x: Value, norm: Norm) -> Value:
        device = self._device
        weight, bias = device.upload(norm.weight), self._upload_any(norm.bias)
        normed = Value(x.width)

        def run(x: Tensor, addend: Tensor | None = None) -> tuple[Tensor, Tensor]:
            # A product would round it anyway. What joins the residual can be far beyond the range of float16.
            dtype = device.dtype if normed.only_operand else torch.float32
            return rowwise.norm(device, x, addend, weight, bias, norm, dtype)

        if self._ops[-1].run is _add and self._ops[-1].outputs == [x]:  # one launch does both
            self._record(run, self._ops.pop().inputs, [x, normed])
        else:
            self._record(lambda x: run(x)[1], [x], [normed])
        return normed

    def add(self, a: Value, b: Value) -> Value:
        return self._one(_add, a.width, a, b)

    def scale(self, x: Value, factor: float, cap: float = 0.0) -> Value:
        return self._one(
            lambda x: (x.float() * (factor / cap)).tanh_() * cap if cap else x.float() * factor, x.width, x
        )

    def scale_by_position(self, x: Value, growth: float, period: int) -> Value:
        def run(x: Tensor) -> Tensor:
            periods = self._inputs.arrays["positions"] // period
            return x.float() * (1 + growth * periods.float().log1p())[:, None]

        return self._one(run, x.width, x)

    def rope_table(self, frequencies: Floats, magnitude: float) -> Value:
        held = self._device.upload(frequencies)

        def run() -> Tensor:
            angles = self._inputs.arrays["positions"][:, None] * held
            return torch.cat([angles.cos(), angles.sin()], 1) * magnitude

        return self._one(run, 2 * len(frequencies))

    def rope(self, x: Value, table: Value, head_size: int) -> Value:
        return self._one(lambda x, table: rowwise.rope(self._device, x, table, head_size), x.width, x, table)

    def kv_cache(self, cache: KvCache) -> paged.PagedCache:
        if self._config.kv_dtype == "int8":
            raise UnsupportedOpError("the GPU back end has no int8 KV cache")
        group, slab = self._config.place(cache)
        if group not in self.cache_groups:
            self.cache_groups.append(group)
        if slab not in self._slabs:  # its last page takes what the padding of a batch writes
            shape = (2, self._config.pages + 1, cache.heads, PAGE, cache.head_size)
            self._slabs[slab] = self._device.empty(*shape, dtype=getattr(torch, self._config.kv_dtype))
        return paged.PagedCache(self._slabs[slab], group, cache.window)

    def attention(
        self, queries: Value, keys: Value, values: Value, cache: paged.PagedCache, attention: Attention
    ) -> Value:
        attend = self._attender(queries, cache, attention)

        def run(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            paged.store_kv(self._inputs, cache, keys, values)
            return attend(queries)

        return self._one(run, queries.width, queries, keys, values)

    def attend_selected(self, queries: Value, cache: paged.PagedCache, attention: Attention) -> Value:
        attend = self._attender(queries, cache, attention)

        def run(queries: Tensor) -> Tensor:  # a batch's runs cover every token, so the others get zeros
            selected, tokens = self._inputs.arrays["selected"].long(), len(self._inputs.arrays["tokens"])
            return attend(queries.new_zeros(tokens, queries.shape[1]).index_copy_(0, selected, queries))[selected]

        return self._one(run, queries.width, queries)

    def state_cache(self, cache: StateCache) -> Tensor:
        return self._device.empty(self._config.state_slots + 1, cache.rows, cache.columns)  # the last is for padding

    def causal_conv(self, x: Value, convolution: Convolution, state: Tensor) -> Value:
        taps, bias = self._device.upload(convolution.taps), self._upload_any(convolution.bias)

        def run(x: Tensor) -> Tensor:
            sums = recurrent.causal_conv(self._inputs.arrays["states"], taps, bias, state, x)
            return activate(sums, convolution.activation)

        return self._one(run, x.width, x)

    def delta_rule(
        self, queries: Value, keys: Value, values: Value, alpha: Value, beta: Value, rule: Recurrence, state: Tensor
    ) -> Value:
        decay, time_bias = self._device.upload(rule.decay), self._device.upload(rule.time_bias)

        def run(alpha: Tensor, beta: Tensor, *inputs: Tensor) -> Tensor:
            kept = torch.exp(decay * torch.nn.functional.softplus(alpha + time_bias))
            return recurrent.scan(self._inputs.arrays["states"], state, inputs, kept, beta.sigmoid(), None)

        return self._one(run, values.width, alpha, beta, queries, keys, values)

    def selective_scan(
        self, queries: Value, keys: Value, values: Value, times: Value, rule: Recurrence, skip: Floats, state: Tensor
    ) -> Value:
        decay, time_bias, held_skip = map(self._device.upload, (rule.decay, rule.time_bias, skip))

        def run(times: Tensor, *inputs: Tensor) -> Tensor:
            steps = torch.nn.functional.softplus(times + time_bias)
            return recurrent.scan(self._inputs.arrays["states"], state, inputs, (decay * steps).exp(), steps, held_skip)

        return self._one(run, values.width, times, queries, keys, values)

    def gate(self, x: Value, gates: Value, activation: Activation) -> Value:
        return self._one(lambda x, gates: activate(gates.float(), activation, x.float()), x.width, x, gates)

    def route(self, logits: Value, routing: Routing) -> Routes[Value]:
        outputs = [Value(routing.active), Value(routing.active)]
        return Routes(*self._record(Router(self._device, routing), [logits], outputs))

    def moe(self, x: Value, routes: Routes[Value], experts: Sequence[Mlp]) -> Value:
        return self._one(Experts(self._device, experts), x.width, x, *routes, operand=x)

    def all_reduce(self, x: Value, comm: "Communicator") -> Value:
        def run(x: Tensor) -> Tensor:
            total = x.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
            if len(total):
                self._group.allreduce([total]).wait()
            return total

        return self._one(run, x.width, x)

    def all_gather(self, x: Value, widths: Sequence[int], comm: "Communicator") -> Value:
        def run(x: Tensor) -> Tensor:
            own = torch.nn.functional.pad(x, (0, max(widths) - x.shape[1])).contiguous()
            parts = [torch.empty_like(own) for _ in widths]
            if len(own):
                self._group.allgather([parts], [own]).wait()
            return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], 1)

        return self._one(run, sum(widths), x)

    def _upload_any(self, values: Floats | None) -> Tensor | None:
        return None if values is None else self._device.upload(values)

    def _attender(self, queries: Value, cache: paged.PagedCache, attention: Attention) -> Callable[[Tensor], Tensor]:
        if attention.two_way:
            raise UnsupportedOpError("the GPU back end has no two-way attention")
        sharers = queries.width // (cache.slab.shape[2] * cache.slab.shape[4])
        self.run_tokens = min(self.run_tokens, paged.RUN_QUERIES // paged.heads_at_once(sharers))
        sinks = self._upload_any(attention.sinks)
        return lambda queries: paged.paged_attention(self._device, self._inputs, cache, attention, sinks, queries)

    def _one(self, run: Callable[..., Tensor], width: int, *inputs: Value, operand: Value | None = None) -> Value:
        return self._record(run, inputs, [Value(width)], operand)[0]

    def _record(
        self, run: Callable[..., Any], inputs: Sequence[Value], outputs: list[Value], operand: Value | None = None
    ) -> list[Value]:
        """Appends an op. `operand` is the input, if any, that the op only multiplies by a matrix."""
        for value in inputs:
            self._last_reads[value] = len(self._ops)
            if value is not operand:
                value.only_operand = False
        self._ops.append(_Op(run, inputs, outputs))
        return outputs
