"""The `torch` back end: runs a description eagerly in float32, on dequantized weights. It is the reference."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Literal

import torch
from torch import Tensor
from torch.nn import functional

from quantmesh_kernels.batch import Batch, token_positions
from quantmesh_kernels.ops import (
    PAGE,
    Activation,
    Attention,
    DeltaRule,
    Description,
    Floats,
    KvCache,
    Linear,
    Mlp,
    Norm,
    Routes,
    StateCache,
    Step,
    StepConfig,
)
from quantmesh_kernels.packing import PackedWeight, unpack

if TYPE_CHECKING:
    from quantmesh_kernels.communicator import Communicator


def compile_step(describe: Description, config: StepConfig) -> Step:
    ops = _Eager(config)

    @torch.inference_mode()
    def step(batch: Batch) -> dict[str, Floats]:
        ops.batch = batch
        return {name: value.numpy() for name, value in describe(ops).items()}

    return step


def _soft_cap(x: Tensor, cap: float) -> Tensor:
    return cap * torch.tanh(x / cap) if cap else x


class _Eager:
    batch: Batch

    def __init__(self, config: StepConfig) -> None:
        self._config = config
        self._matrices: dict[PackedWeight, Tensor] = {}
        self._states: dict[StateCache, Tensor] = {}  # [slot, rows, columns]
        self._slabs: dict[int, Tensor] = {}  # [slot, key or value, head, head_size]

    def embed(self, table: PackedWeight, first: int = 0, vocabulary: int = 0) -> Tensor:
        rows = torch.tensor(self.batch["tokens"]) - first
        own = rows.clamp(0, table.shape[0] - 1)
        return self._matrix(table)[own].masked_fill((rows != own)[:, None], 0)

    def input(self, name: str, width: int) -> Tensor:
        return torch.tensor(self.batch[name]).reshape(-1, width)

    def select(self, x: Tensor) -> Tensor:
        return x[self.batch["selected"].tolist()]

    def linear(self, x: Tensor, linears: Sequence[Linear]) -> list[Tensor]:
        return [self._linear(x, linear) for linear in linears]

    def gated_linear(self, x: Tensor, first: Linear, second: Linear | None, activation: Activation) -> Tensor:
        y = self._linear(x, first)
        y = functional.silu(y) if activation == "silu" else functional.gelu(y, approximate="tanh")
        return y * self._linear(x, second) if second else y

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        heads = x.unflatten(1, (-1, len(norm.weight)))
        normalize = functional.layer_norm if norm.centre else functional.rms_norm
        y: Tensor = normalize(heads, list(norm.weight.shape), torch.tensor(norm.weight), eps=norm.epsilon)
        return (y if norm.bias is None else y + torch.tensor(norm.bias)).flatten(1)

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return a + b

    def scale(self, x: Tensor, factor: float, cap: float = 0.0) -> Tensor:
        return _soft_cap(x * factor, cap)

    def scale_by_position(self, x: Tensor, growth: float, period: int) -> Tensor:
        periods = torch.from_numpy(token_positions(self.batch) // period)
        return x * (1 + growth * periods.float().log1p())[:, None]

    def rope_table(self, frequencies: Floats, magnitude: float) -> Tensor:
        positions = torch.from_numpy(token_positions(self.batch))
        angles = torch.outer(positions.float(), torch.tensor(frequencies))
        return torch.cat([angles.cos(), angles.sin()], dim=1) * magnitude

    def rope(self, x: Tensor, table: Tensor, head_size: int) -> Tensor:
        cos, sin = table[:, None].chunk(2, dim=2)
        pairs = cos.shape[2]
        a, b, rest = x.unflatten(1, (-1, head_size)).tensor_split([pairs, 2 * pairs], dim=2)
        return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=2).flatten(1)

    def kv_cache(self, cache: KvCache) -> KvCache:
        if (slab := self._config.place(cache).slab) not in self._slabs:
            dtype = getattr(torch, self._config.kv_dtype.replace("int8", "float32"))
            self._slabs[slab] = torch.empty(self._config.pages * PAGE, 2, cache.heads, cache.head_size, dtype=dtype)
        return cache

    def attention(self, queries: Tensor, keys: Tensor, values: Tensor, cache: KvCache, attention: Attention) -> Tensor:
        new = torch.stack([keys, values], dim=1).unflatten(2, (cache.heads, cache.head_size))
        if self._config.kv_dtype == "int8":  # with a scale for each head of each position
            largest = new.abs().amax(3, keepdim=True).clamp(1e-30)
            new = (new * (127 / largest)).round() * (largest / 127)
        batch, place = self.batch, self._config.place(cache)
        slab, lengths = self._slabs[place.slab], batch["lengths"].tolist()
        tables = torch.tensor(batch[f"pages.{place.group}"]).split(batch[f"page_counts.{place.group}"].tolist())
        starts = (batch["positions"] - PAGE * batch[f"skipped_pages.{place.group}"]).tolist()  # within each table
        grouped = queries.unflatten(1, (cache.heads, -1, cache.head_size))
        results = []
        for start, pages, own, added in zip(starts, tables, grouped.split(lengths), new.split(lengths), strict=True):
            seen = torch.arange(start + len(own))
            slots = pages[seen // PAGE] * PAGE + seen % PAGE
            slab[slots[start:]] = added.to(slab.dtype)
            stored_keys, stored_values = slab[slots].float().unbind(1)
            scores = _soft_cap(torch.einsum("qhgd,khd->hgqk", own, stored_keys) * attention.scale, attention.cap)
            distance = seen[start:, None] - seen
            hidden = (distance < 0) | (distance >= (cache.window or len(seen)))
            weights = scores.masked_fill(hidden, -torch.inf).softmax(dim=3)
            results.append(torch.einsum("hgqk,khd->qhgd", weights, stored_values).flatten(1))
        return torch.cat(results)

    def state_cache(self, cache: StateCache) -> Tensor:
        if cache not in self._states:
            self._states[cache] = torch.empty(self._config.state_slots, cache.rows, cache.columns)
        return self._states[cache]

    def causal_conv(self, x: Tensor, taps: Floats, state: Tensor) -> Tensor:
        results = []
        for rows, own in self._each_state(state):
            inputs = torch.cat([own, x[rows]])
            results.append((inputs.unfold(0, taps.shape[1], 1) * torch.tensor(taps)).sum(2))
            own.copy_(inputs[-len(own) :])
        return functional.silu(torch.cat(results))

    def delta_rule(
        self, queries: Tensor, keys: Tensor, values: Tensor, alpha: Tensor, beta: Tensor, rule: DeltaRule, state: Tensor
    ) -> Tensor:
        heads = len(rule.decay)
        queries, keys = (
            each.unflatten(1, (-1, rule.key_size)).repeat_interleave(heads * rule.key_size // each.shape[1], 1)
            for each in (queries, keys)
        )
        values = values.unflatten(1, (heads, -1))
        kept = torch.exp(torch.tensor(rule.decay) * functional.softplus(alpha + torch.tensor(rule.time_bias)))
        results = torch.empty_like(values)
        for rows, flat in self._each_state(state):
            own = flat.view(heads, rule.key_size, -1)
            for row in range(rows.start, rows.stop):
                own *= kept[row, :, None, None]
                change = beta[row, :, None].sigmoid() * (values[row] - torch.einsum("hkv,hk->hv", own, keys[row]))
                own += keys[row, :, :, None] * change[:, None]
                results[row] = torch.einsum("hkv,hk->hv", own, queries[row])
        return results.flatten(1)

    def gate(self, x: Tensor, gates: Tensor, activation: Literal["silu", "sigmoid"]) -> Tensor:
        return x * (functional.silu(gates) if activation == "silu" else gates.sigmoid())

    def route(self, logits: Tensor, active: int, renormalize: bool) -> Routes[Tensor]:
        weights, chosen = logits.softmax(1).topk(active)
        return Routes(chosen, weights / weights.sum(1, True) if renormalize else weights)

    def moe(self, x: Tensor, routes: Routes[Tensor], experts: Sequence[Mlp]) -> Tensor:
        total = torch.zeros_like(x)
        for index, expert in enumerate(experts):
            rows, slots = torch.where(routes.experts == index)
            if len(rows):
                hidden = self.gated_linear(x[rows], expert.first, expert.second, expert.activation)
                total[rows] += self._linear(hidden, expert.down) * routes.weights[rows, slots, None]
        return total

    def all_reduce(self, x: Tensor, comm: "Communicator") -> Tensor:
        return torch.from_numpy(comm.all_gather(x.numpy())).sum(0)

    def all_gather(self, x: Tensor, widths: Sequence[int], comm: "Communicator") -> Tensor:
        parts = torch.from_numpy(comm.all_gather(functional.pad(x, (0, max(widths) - x.shape[1])).numpy()))
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], dim=1)

    def _each_state(self, slots: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """Yields each segment's rows, and its slot once that holds the state which it starts from."""
        row, batch = 0, self.batch
        for length, source, slot in zip(batch["lengths"], batch["state_sources"], batch["state_slots"], strict=True):
            slots[slot] = slots[source].clone() if source >= 0 else 0
            yield slice(row, row + length), slots[slot]
            row += length

    def _linear(self, x: Tensor, linear: Linear) -> Tensor:
        bias = None if linear.bias is None else torch.tensor(linear.bias)
        return functional.linear(x, self._matrix(linear.weight), bias)

    def _matrix(self, weight: PackedWeight) -> Tensor:
        if weight not in self._matrices:
            self._matrices[weight] = torch.from_numpy(unpack(weight).dequantize())
        return self._matrices[weight]
