"""Records a description as a program, uploads its weights, and fuses the ops that one launch can do together."""

from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from quantmesh_kernels.gpu import heads, recurrent
from quantmesh_kernels.gpu.attention import WIDEST_HEAD, PagedCache, attend
from quantmesh_kernels.gpu.batches import Needs
from quantmesh_kernels.gpu.device import Device
from quantmesh_kernels.gpu.expand import embed
from quantmesh_kernels.gpu.experts import Experts, Router, multiply_by_head, split_by_head
from quantmesh_kernels.gpu.fusion import HeadSource, NormFusions, SumAndNorm, fuse_norms
from quantmesh_kernels.gpu.matrices import Stack, upload, upload_gated
from quantmesh_kernels.gpu.norm import normalize
from quantmesh_kernels.gpu.product import multiply, split_parts
from quantmesh_kernels.gpu.program import Context, Op, Program, Value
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
    Recurrence,
    Routes,
    Routing,
    StateCache,
    StepConfig,
    UnsupportedOpError,
)
from quantmesh_kernels.packing import PackedWeight
from quantmesh_kernels.reference import activate, gate

if TYPE_CHECKING:
    from quantmesh_kernels.communicator import Communicator

# The single matrices that are on the device. A tied output head, and a prediction head's program, use some again.
Uploaded = dict[PackedWeight, Stack]


def record(describe: Description, config: StepConfig, device: Device, uploaded: Uploaded) -> Program:
    recorder = _Recorder(device, config, uploaded)
    outputs = describe(recorder)
    return Program(fuse_norms(recorder.ops, recorder.fusions, set(outputs.values())), outputs, recorder.needs)


def _add(context: Context, a: Tensor, b: Tensor) -> Tensor:
    return a.float() + b


class _Recorder:
    """`Ops` on a GPU."""

    def __init__(self, device: Device, config: StepConfig, uploaded: Uploaded) -> None:
        self.ops: list[Op] = []
        self.needs = Needs()
        self.fusions = NormFusions()
        self._device = device
        self._config = config
        self._uploaded = uploaded
        self._sources: dict[Value, HeadSource] = {}  # Of the results of norms and RoPEs.

    def embed(self, table: PackedWeight, first: int = 0, vocabulary: int = 0) -> Value:
        [stack] = self._upload([Linear(table)])
        width = table.shape[1]
        order = table.arrays.get("permutation")
        columns = slice(None) if order is None else self._device.upload(np.argsort(order)[-width:])

        def run(context: Context) -> Tensor:
            return embed(context.device, stack, context.inputs.arrays["tokens"], context.sampled, first)[:, columns]

        return self._record(run, width)

    def input(self, name: str, width: int) -> Value:
        self.needs.inputs[name] = width
        return self._record(lambda context: context.inputs.arrays[name].view(torch.float32).view(-1, width), width)

    def overlay(self, x: Value, name: str, adds: bool = False) -> Value:
        def run(context: Context, values: Tensor) -> Tensor:
            arrays = context.inputs.arrays
            if "image_rows" not in arrays:
                return values
            rows = arrays["image_rows"].index_select(0, arrays["selected"]) if x.is_selected else arrays["image_rows"]
            given = arrays[name].view(torch.float32).view(-1, x.width).index_select(0, (rows - 1).clamp(min=0))
            return torch.where(rows[:, None] > 0, values + given if adds else given, values)

        self.needs.overlays.append(name)
        return self._record(run, x.width, x)

    def select(self, x: Value) -> Value:
        def run(context: Context, x: Tensor) -> Tensor:
            return x if context.inputs.selects_all else x.index_select(0, context.inputs.arrays["selected"])

        selected = self._record(run, x.width, x)
        selected.is_selected = True
        return selected

    def columns(self, x: Value, indexes: Sequence[int]) -> Value:
        held = self._device.upload(np.array(indexes, np.int32))
        return self._record(lambda _, x: x.index_select(1, held), len(indexes), x)

    def concat(self, a: Value, b: Value) -> Value:
        return self._record(lambda _, a, b: torch.cat([a.float(), b.float()], 1), a.width + b.width, a, b)

    def linear(self, x: Value, linears: Sequence[Linear]) -> list[Value]:
        results = []
        for stack in self._upload(linears):

            def run(context: Context, values: Tensor, stack: Stack = stack) -> list[Tensor]:
                addend = _adapter_term(context, stack, values, x.is_selected)
                return split_parts(stack, multiply(context.device, stack, values, addend=addend))

            outputs = [Value(part.stop - part.start, x.is_selected) for part in stack.parts]
            self._record_product(run, [x], outputs, [stack], "linear")
            self.fusions.dense_products.add(self.ops[-1])
            if len(outputs) == 1:
                self.fusions.projections[outputs[0]] = self.ops[-1]
            results += outputs
        return results

    def linear_by_head(self, x: Value, weight: PackedWeight, heads: int) -> Value:
        stack = split_by_head(upload(self._device, [Linear(weight)])[0], heads)
        result = Value(stack.width, x.is_selected)
        self._record_product(
            lambda context, x: multiply_by_head(context.device, stack, x), [x], [result], [stack], heads
        )
        return result

    def gated_linear(self, x: Value, first: Linear, second: Linear | None, activation: Activation) -> Value:
        gated = upload_gated(self._device, [first], [second]) if second else None
        stack = gated or upload(self._device, [first])[0]
        inputs = [x, *self.linear(x, [second])] if second and not gated else [x]

        def run(context: Context, values: Tensor, factors: Tensor | None = None) -> Tensor:
            addend = _adapter_term(context, stack, values, x.is_selected)
            return multiply(context.device, stack, values, context.device.dtype, activation, factors, addend)

        result = Value(stack.width, x.is_selected)
        self._record_product(run, inputs, [result], [stack], (activation, len(inputs)))
        self.fusions.dense_products.add(self.ops[-1])
        return result

    def norm(self, x: Value, norm: Norm) -> Value:
        weight = self._device.upload(norm.weight)
        bias = self._upload_any(norm.bias)
        normed = Value(x.width, x.is_selected)

        def run(context: Context, x: Tensor, addend: Tensor | None = None) -> tuple[Tensor, Tensor]:
            # A product would round it anyway. What joins the residual can be far beyond the range of float16.
            dtype = context.device.dtype if normed.is_only_operand else torch.float32
            return normalize(context.device, x, addend, weight, bias, norm, dtype)

        is_rms = not norm.centre and norm.bias is None and norm.groups == 1
        if self.ops[-1].run is _add and self.ops[-1].outputs == [x]:
            self.ops.append(Op(run, self.ops.pop().inputs, [x, normed]))
            if is_rms and len(weight) == x.width:
                self.fusions.sums_and_norms.append(SumAndNorm(self.ops[-1], weight, norm.epsilon))
        else:
            self.ops.append(Op(lambda context, x: run(context, x)[1], [x], [normed]))
        if is_rms:
            self._sources[normed] = HeadSource(x, weight, norm.epsilon, head_size=len(norm.weight))
        return normed

    def add(self, a: Value, b: Value) -> Value:
        return self._record(_add, a.width, a, b)

    def scale(self, x: Value, factor: float, cap: float = 0.0) -> Value:
        def run(_: Context, x: Tensor) -> Tensor:
            return (x.float() * (factor / cap)).tanh_() * cap if cap else x.float() * factor

        return self._record(run, x.width, x)

    def clamp(self, x: Value, least: float, most: float) -> Value:
        return self._record(lambda _, x: x.clamp(least, most), x.width, x)

    def scale_by_position(self, x: Value, growth: float, period: int) -> Value:
        def run(context: Context, x: Tensor) -> Tensor:
            periods = context.inputs.arrays["positions"] // period
            return x.float() * (1 + growth * periods.float().log1p())[:, None]

        return self._record(run, x.width, x)

    def choose_by_length(self, short: Value, long: Value, limit: int) -> Value:
        def run(context: Context, short: Tensor, long: Tensor) -> Tensor:
            return torch.where(context.inputs.arrays["totals"][:, None] > limit, long, short)

        self.needs.totals = True
        return self._record(run, short.width, short, long)

    def rope_table(self, frequencies: Floats, magnitude: float) -> Value:
        held = self._device.upload(frequencies)

        def run(context: Context) -> Tensor:
            arrays = context.inputs.arrays
            return heads.rope_table(context.device, arrays.get("rope_positions", arrays["positions"]), held, magnitude)

        return self._record(run, 2 * len(frequencies))

    def rope(self, x: Value, table: Value, head_size: int) -> Value:
        def run(context: Context, x: Tensor, table: Tensor) -> Tensor:
            return heads.rope(context.device, x, table, head_size)

        turned = self._record(run, x.width, x, table)
        source = self._source(x, head_size, takes_rope=False)
        self._sources[turned] = source._replace(rope_table=table, head_size=head_size)
        return turned

    def kv_cache(self, cache: KvCache) -> KvCache:
        if self._config.kv_dtype.startswith("int"):
            raise UnsupportedOpError(f"the GPU back end has no {self._config.kv_dtype} KV cache")
        group = self._config.place(cache).group
        if group not in self.needs.cache_groups:
            self.needs.cache_groups.append(group)
        self.needs.caches.append(cache)
        return cache

    def attention(self, queries: Value, keys: Value, values: Value, cache: KvCache, attention: Attention) -> Value:
        size = cache.head_size
        sources = [
            self._source(queries, size) if size <= WIDEST_HEAD else HeadSource(queries),
            self._source(keys, size),
            self._source(values, size, takes_rope=False),
        ]
        run_attention = self._attender(cache, attention)

        def run(context: Context, *tensors: Tensor) -> Tensor:
            bound = [source.bind(*tensors[2 * index : 2 * index + 2]) for index, source in enumerate(sources)]
            return run_attention(context, *bound)

        fused = tuple((source.norm_weight is None, source.rope_table and source.rope_table.width) for source in sources)
        inputs = [value for source in sources for value in source.inputs]
        return self._record_attention(run, inputs, queries, cache, attention, fused)

    def attend_selected(self, queries: Value, cache: KvCache, attention: Attention) -> Value:
        run_attention = self._attender(cache, attention)

        def run(context: Context, queries: Tensor) -> Tensor:
            if context.inputs.selects_all:
                return run_attention(context, heads.Heads(queries, queries.stride(0)))
            # A batch's runs cover every token, so the others get zeros.
            selected = context.inputs.arrays["selected"].long()
            every = queries.new_zeros(len(context.inputs.arrays["tokens"]), queries.shape[1])
            every.index_copy_(0, selected, queries)
            return run_attention(context, heads.Heads(every, every.stride(0)))[selected]

        return self._record_attention(run, [queries], queries, cache, attention, None)

    def state_cache(self, cache: StateCache) -> StateCache:
        self.needs.states.append(cache)
        return cache

    def causal_conv(self, x: Value, convolution: Convolution, state: StateCache) -> Value:
        taps = self._device.upload(convolution.taps)
        bias = self._upload_any(convolution.bias)

        def run(context: Context, x: Tensor) -> Tensor:
            return activate(recurrent.causal_conv(context, state, taps, bias, x), convolution.activation)

        return self._record(run, x.width, x)

    def delta_rule(
        self, queries: Value, keys: Value, values: Value, alpha: Value, beta: Value, rule: Recurrence, state: StateCache
    ) -> Value:
        decay, time_bias = map(self._device.upload, (rule.decay, rule.time_bias))

        def run(context: Context, alpha: Tensor, beta: Tensor, *inputs: Tensor) -> Tensor:
            kept = torch.exp(decay * torch.nn.functional.softplus(alpha + time_bias))
            return recurrent.scan(context, state, inputs, kept, beta.sigmoid(), None)

        return self._record(run, values.width, alpha, beta, queries, keys, values)

    def selective_scan(
        self,
        queries: Value,
        keys: Value,
        values: Value,
        times: Value,
        rule: Recurrence,
        skip: Floats,
        state: StateCache,
    ) -> Value:
        decay, time_bias, held_skip = map(self._device.upload, (rule.decay, rule.time_bias, skip))

        def run(context: Context, times: Tensor, *inputs: Tensor) -> Tensor:
            steps = torch.nn.functional.softplus(times + time_bias)
            return recurrent.scan(context, state, inputs, (decay * steps).exp(), steps, held_skip)

        return self._record(run, values.width, times, queries, keys, values)

    def gate(self, x: Value, gates: Value, activation: Activation) -> Value:
        return self._record(lambda _, x, gates: gate(x.float(), gates.float(), activation), x.width, x, gates)

    def route(self, logits: Value, routing: Routing) -> Routes[Value]:
        router = Router(self._device, routing)
        routes = Routes(Value(routing.active, logits.is_selected), Value(routing.active, logits.is_selected))
        self.ops.append(Op(lambda context, logits: router(context.device, logits), [logits], list(routes)))
        return routes

    def moe(self, x: Value, routes: Routes[Value], experts: Sequence[Mlp]) -> Value:
        held = Experts(self._device, experts)
        result = Value(x.width, x.is_selected)
        inputs = [x, *routes]
        self._record_product(lambda context, *rest: held(context.device, *rest), inputs, [result], held.stacks, "moe")
        return result

    def all_reduce(self, x: Value, comm: "Communicator") -> Value:
        def run(context: Context, x: Tensor) -> Tensor:
            total = x.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
            if len(total) and context.group:
                context.group.allreduce([total]).wait()
            return total

        return self._record(run, x.width, x)

    def all_gather(self, x: Value, widths: Sequence[int], comm: "Communicator") -> Value:
        def run(context: Context, x: Tensor) -> Tensor:
            padded = torch.nn.functional.pad(x, (0, max(widths) - x.shape[1])).contiguous()
            parts = [torch.empty_like(padded) if context.group else padded for _ in widths]
            if len(padded) and context.group:
                context.group.allgather([parts], [padded]).wait()
            return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], 1)

        return self._record(run, sum(widths), x)

    def _upload(self, linears: Sequence[Linear]) -> list[Stack]:
        """Uploads matrices, unless they are a single one that is there already."""
        first = linears[0]
        if len(linears) > 1 or first.bias is not None:
            return upload(self._device, linears)
        if first.weight not in self._uploaded:
            [self._uploaded[first.weight]] = upload(self._device, linears)
        return [self._uploaded[first.weight]]

    def _upload_any(self, values: Floats | None) -> Tensor | None:
        return None if values is None else self._device.upload(values)

    def _source(self, x: Value, head_size: int, takes_rope: bool = True) -> HeadSource:
        """Looks through a RoPE and a norm of heads of that size."""
        source = self._sources.get(x)
        if source and source.head_size == head_size and (takes_rope or not source.rope_table):
            return source
        return HeadSource(x)

    def _attender(self, cache: KvCache, attention: Attention) -> Callable[..., Tensor]:
        sinks = self._upload_any(attention.sinks)
        group = self._config.place(cache).group
        self.needs.spans |= attention.sees_spans

        def run(context: Context, *all_heads: heads.Heads) -> Tensor:
            paged = PagedCache(context.caches.slab(cache), group, cache.window)
            return attend(context.device, context.inputs, paged, attention, sinks, *all_heads)

        return run

    def _record(self, run: Callable[..., Tensor], width: int, *inputs: Value) -> Value:
        result = Value(width, any(value.is_selected for value in inputs))
        self.ops.append(Op(run, inputs, [result]))
        return result

    def _record_product(
        self, run: Callable[..., Any], inputs: list[Value], outputs: list[Value], stacks: list[Stack], variant: Hashable
    ) -> None:
        kind = (variant, *(stack.kind for stack in stacks))
        self.ops.append(Op(run, inputs, outputs, inputs[0], kind, _name_product(stacks[0]), stacks))

    def _record_attention(
        self,
        run: Callable[..., Tensor],
        inputs: list[Value],
        queries: Value,
        cache: KvCache,
        attention: Attention,
        variant: Hashable,
    ) -> Value:
        scoring = (attention.cap, attention.sinks is None, attention.two_way, attention.sees_spans)
        kind = (variant, queries.width, cache.heads, cache.head_size, cache.window, scoring)
        result = Value(queries.width, queries.is_selected)
        self.ops.append(Op(run, inputs, [result], kind=kind, name=f"attention with heads of {cache.head_size}"))
        return result


def _adapter_term(context: Context, stack: Stack, x: Tensor, is_selected: bool) -> Tensor | None:
    runs = context.inputs.arrays.get("selected_adapters" if is_selected else "adapters")
    return None if runs is None else context.adapters.term(context.device, stack, x, runs)


def _name_product(stack: Stack) -> str:
    weights = f"{stack.layout.bits}-bit" if stack.layout.bits else "dense"
    return f"the product of {weights} weights with {stack.layout.columns:,} columns"
