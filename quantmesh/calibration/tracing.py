"""The reference back end, made differentiable and told to note every product. Its sequences all have one length."""

import json
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from quantmesh.calibration.scratch import Scratch
from quantmesh_infer.model.shard import Shard
from quantmesh_kernels.batch import Segment, make_batch
from quantmesh_kernels.ops import Attention, Convolution, KvCache, Linear, Recurrence, StateCache, StepConfig
from quantmesh_kernels.packing import PackedWeight
from quantmesh_kernels.reference import Eager, activate
from quantmesh_loader.checkpoint import Checkpoint
from quantmesh_protos.v1.model_pb2 import Manifest


class Product(NamedTuple):
    name: str  # of the matrix
    x: Tensor  # its inputs; for a look-up, the tokens
    y: Tensor


class TracingOps(Eager):
    """It reads each matrix from the checkpoint when that is first used, and holds it until `forget`."""

    def __init__(self, checkpoint: Checkpoint, scratch: Scratch, dtype: torch.dtype) -> None:
        super().__init__(StepConfig(1, 1))
        self._tensors, self._scratch, self._dtype = checkpoint.tensors, scratch, dtype
        self._names = {
            PackedWeight(json.dumps({"shape": self._tensors[name].shape}), {}): name for name in checkpoint.matrices
        }
        vectors = {name: each.read_floats() for name, each in self._tensors.items() if name not in checkpoint.matrices}
        self.shard = Shard(
            {name: weight for weight, name in self._names.items()}, vectors, Manifest(spec=checkpoint.spec)
        )
        self._shared = {
            each.attention.cache_of for each in checkpoint.spec.layers if each.attention.HasField("cache_of")
        }
        self.products: list[Product] = []

    def begin(self, tokens: Tensor, first: int) -> None:
        """Takes the next sequences, which are those from that index on."""
        self._count, self._length = tokens.shape
        self._first, self.products = first, []
        self.batch = make_batch(tokens.ravel().tolist(), [Segment(0, self._length, [])] * self._count, [])

    def forget(self) -> None:
        self._matrices.clear()

    def embed(self, table: PackedWeight, first: int = 0, vocabulary: int = 0) -> Tensor:
        name, tokens = self._names[table], self.batch["tokens"].astype(np.intp)
        rows = torch.from_numpy(self._tensors[name].read(tokens).dequantize()).requires_grad_()
        self.products.append(Product(name, torch.from_numpy(tokens), rows))
        return rows

    def linear_by_head(self, x: Tensor, weight: PackedWeight, heads: int) -> Tensor:
        by_head = x.unflatten(1, (heads, -1))
        y = torch.einsum("thi,hoi->tho", by_head.to(self._dtype), self._matrix(weight).unflatten(0, (heads, -1)))
        self.products.append(Product(self._names[weight], by_head.flatten(0, 1), y := y.float().flatten(0, 1)))
        return y.reshape(len(x), -1)

    def kv_cache(self, cache: KvCache) -> KvCache:
        return cache

    def attention(self, queries: Tensor, keys: Tensor, values: Tensor, cache: KvCache, attention: Attention) -> Tensor:
        if cache.layer in self._shared:
            self._scratch[f"kv-{cache.layer}-{self._first}"] = torch.stack([keys, values]).detach()
        return self._attend_whole(queries, keys, values, cache, attention)

    def attend_selected(self, queries: Tensor, cache: KvCache, attention: Attention) -> Tensor:
        keys, values = self._scratch[f"kv-{cache.layer}-{self._first}"]
        return self._attend_whole(queries, keys, values, cache, attention)

    def state_cache(self, cache: StateCache) -> Tensor:
        return torch.zeros(self._count, cache.rows, cache.columns)

    def causal_conv(self, x: Tensor, convolution: Convolution, state: Tensor) -> Tensor:
        inputs, taps = torch.cat([state, x.unflatten(0, (self._count, -1))], 1), torch.tensor(convolution.taps)
        y = sum(inputs[:, tap : tap + self._length] * taps[:, tap] for tap in range(taps.shape[1]))
        bias = torch.zeros(()) if convolution.bias is None else torch.tensor(convolution.bias)
        return activate((bias + y).flatten(0, 1), convolution.activation)

    def _attend_whole(
        self, queries: Tensor, keys: Tensor, values: Tensor, cache: KvCache, attention: Attention
    ) -> Tensor:
        shape = (self._count, self._length, cache.heads, -1, cache.head_size)
        queries, keys, values = (each.reshape(shape).permute(0, 2, 3, 1, 4) for each in (queries, keys, values))
        scores = (queries * attention.scale) @ keys.mT
        if attention.cap:
            scores = attention.cap * torch.tanh(scores / attention.cap)
        distance = torch.arange(self._length)[:, None] - torch.arange(self._length)
        scores = scores + torch.where((distance < 0) | (distance >= (cache.window or self._length)), -torch.inf, 0)
        if attention.sinks is not None:
            sinks = torch.tensor(attention.sinks).view(cache.heads, -1, 1, 1)
            scores = torch.cat([scores, sinks.expand(*scores.shape[:-1], 1)], -1)
        heads = scores.softmax(-1)[..., : self._length] @ values
        return heads.permute(0, 3, 1, 2, 4).reshape(self._count * self._length, -1)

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
        """Solves for all positions at once, which gives the scan's result without keeping each of its states."""
        heads = len(rule.decay)

        def by_head(x: Tensor, size: int) -> Tensor:
            own = x.reshape(self._count, self._length, -1, size).transpose(1, 2)
            return own.repeat_interleave(heads // own.shape[1], 1)

        queries, keys = by_head(queries, rule.key_size), by_head(keys, rule.key_size)
        values = by_head(values, values.shape[1] // heads)
        steps = by_head(functional.softplus(times + torch.tensor(rule.time_bias)), 1)
        logs = (steps * torch.tensor(rule.decay)[:, None, None]).cumsum(2)
        is_later = torch.ones(self._length, self._length, dtype=torch.bool).triu(1)
        kept = (logs - logs.mT).masked_fill(is_later, -torch.inf).exp()  # of one position's change, at a later one
        if beta is None:
            changes = steps * values
        else:
            rate = by_head(beta, 1).sigmoid()
            overlaps = (rate * kept * (keys @ keys.mT)).tril(-1)
            changes = torch.linalg.solve_triangular(overlaps, rate * values, upper=False, unitriangular=True)
        return ((kept * (queries @ keys.mT)) @ changes).transpose(1, 2).reshape(self._count * self._length, -1)

    def _linear(self, x: Tensor, linear: Linear) -> Tensor:
        y = functional.linear(x.to(self._dtype), self._matrix(linear.weight)).float()
        self.products.append(Product(self._names[linear.weight], x, y))
        return y if linear.bias is None else y + torch.tensor(linear.bias)

    def _matrix(self, weight: PackedWeight) -> Tensor:
        if weight not in self._matrices:
            tensor = self._tensors[self._names[weight]]
            matrix = torch.empty(tensor.shape, dtype=self._dtype)
            for rows in tensor.bands():
                matrix[rows[0] : rows[-1] + 1] = torch.from_numpy(tensor.read(rows).dequantize())
            self._matrices[weight] = matrix
        return self._matrices[weight]
