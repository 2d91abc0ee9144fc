"""The `torch` back end, which is the reference that the other back ends are compared with.

It runs a model's description eagerly, in float32, on dequantized weights. Calibration builds on the same code.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional

from quantmesh_kernels.batch import Batch, rope_positions, token_checkpoints, token_positions, token_totals
from quantmesh_kernels.ops import (
    PAGE,
    SWIGLU_LIMIT,
    SWIGLU_SLOPE,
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
    Step,
    StepConfig,
)
from quantmesh_kernels.packing import PackedWeight, unpack

if TYPE_CHECKING:
    from quantmesh_kernels.communicator import Communicator


def compile_step(describe: Description, config: StepConfig) -> Step:
    ops = Eager(config)

    @torch.inference_mode()
    def step(batch: Batch) -> dict[str, Floats]:
        ops.batch = batch
        return {name: value.numpy() for name, value in describe(ops).items()}

    return step


def _soft_cap(x: Tensor, cap: float) -> Tensor:
    return cap * torch.tanh(x / cap) if cap else x


_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "sigmoid": torch.sigmoid,
    "relu_squared": lambda x: x.relu().square(),
}


def activate(x: Tensor, activation: Activation, factor: Tensor | None = None) -> Tensor:
    """Returns `activation(x)`, multiplied by `factor` if there is one."""
    if activation == "clamped_swiglu":
        x = x.clamp(max=SWIGLU_LIMIT)
        y = x * torch.sigmoid(SWIGLU_SLOPE * x)
        return y if factor is None else y * (factor.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT) + 1)
    y = _ACTIVATIONS[activation](x)
    return y if factor is None else y * factor


def gate(x: Tensor, gates: Tensor, activation: Activation) -> Tensor:
    return activate(gates[:, :, None], activation, x.unflatten(1, (gates.shape[1], -1))).flatten(1)


def attend(
    queries: Tensor, keys: Tensor, values: Tensor, attention: Attention, window: int, ahead: Tensor | int = 0
) -> Tensor:
    """Computes grouped-query attention for queries that are the last positions of their sequence.

    `queries` and the result are [..., query, KV head, query head of its group, head size]. `keys` and `values` are
    [..., position, KV head, head size]. A `window` of 0 means that a query sees all earlier positions. `ahead`
    is [query, 1], and counts the later positions that each sees.
    """
    query_count, kv_heads, group_size, _ = queries.shape[-4:]
    scores = torch.einsum("...qhgd,...khd->...hgqk", queries, keys)
    scores = _soft_cap(scores * attention.scale, attention.cap)

    positions = torch.arange(keys.shape[-3])
    distance = positions[-query_count:, None] - positions
    masked = distance >= (window or len(positions))
    if not attention.two_way:
        masked |= distance < -ahead
    scores = scores.masked_fill(masked, -torch.inf)

    # A sink is one more score in the softmax, and has no value. A score of minus infinity stands for no sink.
    sinks = torch.full((kv_heads, group_size), -torch.inf) if attention.sinks is None else torch.tensor(attention.sinks)
    sink_scores = sinks.view(kv_heads, group_size, 1, 1).expand(*scores.shape[:-1], 1)
    weights = torch.cat([scores, sink_scores], dim=-1).softmax(dim=-1)
    return torch.einsum("...hgqk,...khd->...qhgd", weights[..., :-1], values)


def keep_best_groups(scores: Tensor, routing: Routing) -> Tensor:
    """Sets the scores of the experts outside each token's best groups to minus infinity."""
    grouped = scores.unflatten(1, (routing.groups, -1))
    group_scores = grouped.topk(2).values.sum(2)
    best_groups = group_scores.topk(routing.active_groups).indices
    penalty = grouped.new_full(grouped.shape[:2], -torch.inf).scatter(1, best_groups, 0)
    return torch.flatten(grouped + penalty[:, :, None], 1)


class Eager:
    """Implements `Ops` on torch's tensors. Set `batch` before running a description."""

    batch: Batch

    def __init__(self, config: StepConfig) -> None:
        self._config = config
        self._matrices: dict[PackedWeight, Tensor] = {}
        self._states: dict[StateCache, Tensor] = {}  # [slot, rows, columns]
        self._slabs: dict[int, Tensor] = {}  # [slot, key or value, head, head_size]

    def embed(self, table: PackedWeight, first: int = 0, vocabulary: int = 0) -> Tensor:
        rows = torch.tensor(self.batch["tokens"]) - first
        # A token whose row is in another rank's shard gives zeros.
        local_rows = rows.clamp(0, table.shape[0] - 1)
        return self._matrix(table)[local_rows].masked_fill((rows != local_rows)[:, None], 0)

    def input(self, name: str, width: int) -> Tensor:
        return torch.tensor(self.batch[name]).reshape(-1, width)

    def overlay(self, x: Tensor, name: str, adds: bool = False) -> Tensor:
        if "image_rows" not in self.batch:
            return x
        rows = torch.tensor(self.batch["image_rows"])[:, None]
        if len(x) != len(rows):
            rows = self.select(rows)
        given = self.input(name, x.shape[1])[rows[:, 0]]
        return torch.where(rows >= 0, x + given if adds else given, x)

    def select(self, x: Tensor) -> Tensor:
        return x[self.batch["selected"].tolist()]

    def columns(self, x: Tensor, indexes: Sequence[int]) -> Tensor:
        return x[:, list(indexes)]

    def concat(self, a: Tensor, b: Tensor) -> Tensor:
        return torch.cat([a, b], dim=1)

    def linear_by_head(self, x: Tensor, weight: PackedWeight, heads: int) -> Tensor:
        matrices = self._matrix(weight).unflatten(0, (heads, -1))
        return torch.einsum("thi,hoi->tho", x.unflatten(1, (heads, -1)), matrices).flatten(1)

    def linear(self, x: Tensor, linears: Sequence[Linear]) -> list[Tensor]:
        return [self._linear(x, linear) for linear in linears]

    def gated_linear(self, x: Tensor, first: Linear, second: Linear | None, activation: Activation) -> Tensor:
        return activate(self._linear(x, first), activation, self._linear(x, second) if second else None)

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        groups = x.unflatten(1, (-1, norm.groups, len(norm.weight) // norm.groups))
        normalize = functional.layer_norm if norm.centre else functional.rms_norm
        y: Tensor = normalize(groups, [groups.shape[3]], eps=norm.epsilon).flatten(2) * torch.tensor(norm.weight)
        return (y if norm.bias is None else y + torch.tensor(norm.bias)).flatten(1)

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return a + b

    def scale(self, x: Tensor, factor: float, cap: float = 0.0) -> Tensor:
        return _soft_cap(x * factor, cap)

    def clamp(self, x: Tensor, least: float, most: float) -> Tensor:
        return x.clamp(least, most)

    def scale_by_position(self, x: Tensor, growth: float, period: int) -> Tensor:
        periods = torch.from_numpy(token_positions(self.batch) // period)
        return x * (1 + growth * periods.float().log1p())[:, None]

    def choose_by_length(self, short: Tensor, long: Tensor, limit: int) -> Tensor:
        return torch.where(torch.from_numpy(token_totals(self.batch))[:, None] > limit, long, short)

    def rope_table(self, frequencies: Floats, magnitude: float) -> Tensor:
        positions = torch.from_numpy(rope_positions(self.batch))
        angles = torch.outer(positions.float(), torch.tensor(frequencies))
        return torch.cat([angles.cos(), angles.sin()], dim=1) * magnitude

    def rope(self, x: Tensor, table: Tensor, head_size: int) -> Tensor:
        cos, sin = table[:, None].chunk(2, dim=2)
        pairs = cos.shape[2]
        a, b, rest = x.unflatten(1, (-1, head_size)).tensor_split([pairs, 2 * pairs], dim=2)
        return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=2).flatten(1)

    def kv_cache(self, cache: KvCache) -> KvCache:
        slab = self._config.place(cache).slab
        if slab not in self._slabs:
            # An int8 cache is simulated: it holds the rounded values as floats.
            # An int8 cache is rounded as it is stored. The rounding of an int16 one is left out, since it is so fine.
            is_integer = self._config.kv_dtype.startswith("int")
            dtype = torch.float32 if is_integer else getattr(torch, self._config.kv_dtype)
            self._slabs[slab] = torch.empty(self._config.pages * PAGE, 2, cache.heads, cache.head_size, dtype=dtype)
        return cache

    def attention(self, queries: Tensor, keys: Tensor, values: Tensor, cache: KvCache, attention: Attention) -> Tensor:
        new = torch.stack([keys, values], dim=1).unflatten(2, (cache.heads, cache.head_size))
        if self._config.kv_dtype == "int8":
            # Each head of each position has its own scale.
            largest = new.abs().amax(3, keepdim=True).clamp(1e-30)
            new = (new * (127 / largest)).round() * (largest / 127)
        slab = self._slabs[self._config.place(cache).slab]
        new_slots = [slots[-length:] for slots, length in zip(self._slots(cache), self.batch["lengths"], strict=True)]
        slab[torch.cat(new_slots)] = new.to(slab.dtype)
        return self._attend_to_cache(queries, cache, attention)

    def attend_selected(self, queries: Tensor, cache: KvCache, attention: Attention) -> Tensor:
        all_queries = torch.zeros(len(self.batch["tokens"]), queries.shape[1])
        all_queries[self.batch["selected"].tolist()] = queries
        return self.select(self._attend_to_cache(all_queries, cache, attention))

    def state_cache(self, cache: StateCache) -> Tensor:
        if cache not in self._states:
            self._states[cache] = torch.empty(self._config.state_slots, cache.rows, cache.columns)
        return self._states[cache]

    def causal_conv(self, x: Tensor, convolution: Convolution, state: Tensor) -> Tensor:
        taps = torch.tensor(convolution.taps)
        checkpoints = token_checkpoints(self.batch)
        results = []
        for rows, history in self._segment_states(state):
            inputs = torch.cat([history, x[rows]])
            results.append((inputs.unfold(0, taps.shape[1], 1) * taps).sum(2))
            for count, slot in enumerate(checkpoints[rows], start=1):
                if slot >= 0:
                    state[slot] = inputs[count : count + len(history)]
            history.copy_(inputs[-len(history) :])
        bias = 0 if convolution.bias is None else torch.tensor(convolution.bias)
        return activate(torch.cat(results) + bias, convolution.activation)

    def delta_rule(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        alpha: Tensor,
        beta: Tensor,
        rule: Recurrence,
        state: Tensor,
    ) -> Tensor:
        return self._scan(queries, keys, values, alpha, beta, rule, state)

    def selective_scan(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        times: Tensor,
        rule: Recurrence,
        skip: Floats,
        state: Tensor,
    ) -> Tensor:
        skipped = values * torch.tensor(skip).repeat_interleave(state.shape[2])
        return self._scan(queries, keys, values, times, None, rule, state) + skipped

    def gate(self, x: Tensor, gates: Tensor, activation: Activation) -> Tensor:
        return gate(x, gates, activation)

    def route(self, logits: Tensor, routing: Routing) -> Routes[Tensor]:
        scores = logits.sigmoid() if routing.sigmoid else logits.softmax(1)
        biased_scores = scores if routing.bias is None else scores + torch.tensor(routing.bias)
        if routing.groups > 1:
            biased_scores = keep_best_groups(biased_scores, routing)
        chosen = biased_scores.topk(routing.active).indices
        weights = scores.gather(1, chosen)
        if routing.renormalize:
            weights = weights / (weights.sum(1, True) + routing.epsilon)
        return Routes(chosen, weights if routing.scales is None else weights * torch.tensor(routing.scales)[chosen])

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

    def _slots(self, cache: KvCache) -> list[Tensor]:
        """Gives each segment's slots in the slab, from the start of its page table to its last token."""
        batch = self.batch
        group = self._config.place(cache).group
        page_tables = torch.tensor(batch[f"pages.{group}"]).split(batch[f"page_counts.{group}"].tolist())
        cached_lengths = batch["positions"] + batch["lengths"] - PAGE * batch[f"skipped_pages.{group}"]
        slots = []
        for pages, length in zip(page_tables, cached_lengths.tolist(), strict=True):
            offsets = torch.arange(length)
            slots.append(pages[offsets // PAGE] * PAGE + offsets % PAGE)
        return slots

    def _attend_to_cache(self, queries: Tensor, cache: KvCache, attention: Attention) -> Tensor:
        slab = self._slabs[self._config.place(cache).slab]
        lengths = self.batch["lengths"].tolist()
        by_segment = queries.unflatten(1, (cache.heads, -1, cache.head_size)).split(lengths)
        ahead = torch.zeros(len(queries), 1)
        if attention.sees_spans and "span_ends" in self.batch:
            ahead[:, 0] = torch.tensor(self.batch["span_ends"] - 1 - token_positions(self.batch)).clamp(min=0)
        results = []
        for slots, some_queries, some_ahead in zip(self._slots(cache), by_segment, ahead.split(lengths), strict=True):
            keys, values = slab[slots].float().unbind(1)
            results.append(attend(some_queries, keys, values, attention, cache.window, some_ahead).flatten(1))
        return torch.cat(results)

    def _scan(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        times: Tensor,
        beta: Tensor | None,
        rule: Recurrence,
        state: Tensor,
    ) -> Tensor:
        """Runs the gated delta rule token by token, or Mamba2's recurrence if there is no `beta`."""
        heads = len(rule.decay)

        def by_head(x: Tensor) -> Tensor:
            split: Tensor = x.unflatten(1, (-1, rule.key_size))
            return split.repeat_interleave(heads // split.shape[1], 1)

        queries = by_head(queries)
        keys = by_head(keys)
        values = values.unflatten(1, (heads, -1))
        time_steps = functional.softplus(times + torch.tensor(rule.time_bias))
        decays = torch.exp(torch.tensor(rule.decay) * time_steps)
        checkpoints = token_checkpoints(self.batch)
        results = torch.empty_like(values)
        for rows, flat_state in self._segment_states(state):
            memory = flat_state.view(heads, rule.key_size, -1)  # [head, key, value]
            for row in range(rows.start, rows.stop):
                memory *= decays[row, :, None, None]
                if beta is None:
                    update = time_steps[row, :, None] * values[row]
                else:
                    recalled = torch.einsum("hkv,hk->hv", memory, keys[row])
                    update = beta[row, :, None].sigmoid() * (values[row] - recalled)
                memory += keys[row, :, :, None] * update[:, None]
                results[row] = torch.einsum("hkv,hk->hv", memory, queries[row])
                if checkpoints[row] >= 0:
                    state[checkpoints[row]] = flat_state
        return results.flatten(1)

    def _segment_states(self, slots: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """Yields each segment's rows and its state slot, into which its initial state has been copied."""
        batch = self.batch
        row = 0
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
