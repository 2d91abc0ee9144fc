"""A differentiable form of the reference back end, which records the input and output of every matrix product.

It runs whole sequences of one length, so it needs no KV cache and keeps no recurrent state.
"""

import json
from dataclasses import replace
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
from quantmesh_kernels.reference import Eager, activate, attend
from quantmesh_loader.checkpoint import Checkpoint
from quantmesh_protos.v1.model_pb2 import Manifest


class Product(NamedTuple):
    """One use of a matrix. For an embedding lookup, `x` holds the token ids."""

    matrix_name: str
    x: Tensor
    y: Tensor


class TracingOps(Eager):
    """Reads each matrix from the checkpoint when it is first used, and holds it until `release_weights`."""

    def __init__(self, checkpoint: Checkpoint, scratch: Scratch, dtype: torch.dtype) -> None:
        super().__init__(StepConfig(1, 1))
        self._tensors = checkpoint.tensors
        self._scratch = scratch
        self._dtype = dtype
        self.products: list[Product] = []

        # The decoder gets placeholders for the matrices, which have only a shape.
        placeholders = {
            name: PackedWeight(json.dumps({"shape": self._tensors[name].shape}), {}) for name in checkpoint.matrices
        }
        vectors = {name: tensor.read_floats() for name, tensor in self._tensors.items() if name not in placeholders}
        self.shard = Shard(placeholders, vectors, Manifest(spec=checkpoint.spec))
        self._names = {placeholder: name for name, placeholder in placeholders.items()}

        # Later layers read the keys and values of these layers.
        self._kv_source_layers = {
            layer.attention.cache_of for layer in checkpoint.spec.layers if layer.attention.HasField("cache_of")
        }

    def begin_batch(self, tokens: Tensor, first_sequence: int) -> None:
        """Starts on `tokens` [sequence, position], which are calibration's sequences from `first_sequence` on."""
        self._sequences, self._length = tokens.shape
        self._first_sequence = first_sequence
        self.products = []
        self.batch = make_batch(tokens.ravel().tolist(), [Segment(0, self._length, [])] * self._sequences, [])

    def release_weights(self) -> None:
        self._matrices.clear()

    def embed(self, table: PackedWeight, first: int = 0, vocabulary: int = 0) -> Tensor:
        name = self._names[table]
        tokens = self.batch["tokens"].astype(np.intp)
        rows = torch.from_numpy(self._tensors[name].read(tokens).dequantize()).requires_grad_()
        self.products.append(Product(name, torch.from_numpy(tokens), rows))
        return rows

    def linear_by_head(self, x: Tensor, weight: PackedWeight, heads: int) -> Tensor:
        by_head = x.unflatten(1, (heads, -1))
        y = torch.einsum("thi,hoi->tho", by_head.to(self._dtype), self._matrix(weight).unflatten(0, (heads, -1)))
        y = y.float().flatten(0, 1)
        self.products.append(Product(self._names[weight], by_head.flatten(0, 1), y))
        return y.reshape(len(x), -1)

    def kv_cache(self, cache: KvCache) -> KvCache:
        return cache

    def attention(self, queries: Tensor, keys: Tensor, values: Tensor, cache: KvCache, attention: Attention) -> Tensor:
        if cache.layer in self._kv_source_layers:
            self._scratch[self._kv_name(cache)] = torch.stack([keys, values]).detach()
        return self._attend_without_cache(queries, keys, values, cache, attention)

    def attend_selected(self, queries: Tensor, cache: KvCache, attention: Attention) -> Tensor:
        keys, values = self._scratch[self._kv_name(cache)]
        return self._attend_without_cache(queries, keys, values, cache, attention)

    def state_cache(self, cache: StateCache) -> Tensor:
        return torch.zeros(self._sequences, cache.rows, cache.columns)

    def causal_conv(self, x: Tensor, convolution: Convolution, state: Tensor) -> Tensor:
        inputs = torch.cat([state, x.unflatten(0, (self._sequences, -1))], 1)
        taps = torch.tensor(convolution.taps)
        y = sum(inputs[:, tap : tap + self._length] * taps[:, tap] for tap in range(taps.shape[1]))
        bias = torch.zeros(()) if convolution.bias is None else torch.tensor(convolution.bias)
        return activate((bias + y).flatten(0, 1), convolution.activation)

    def _kv_name(self, cache: KvCache) -> str:
        return f"kv-{cache.layer}-{self._first_sequence}"

    def _attend_without_cache(
        self, queries: Tensor, keys: Tensor, values: Tensor, cache: KvCache, attention: Attention
    ) -> Tensor:
        """Calls the reference attention on whole sequences.

        The queries are scaled first, and each query head gets a copy of its keys and values. That fixes the order in
        which floats are rounded and gradients are summed, on which the bytes of calibrated weights depend.
        """
        shape = (self._sequences, self._length, cache.heads, -1, cache.head_size)
        queries = queries.reshape(shape) * attention.scale
        keys = keys.reshape(shape).expand_as(queries).flatten(2, 3)
        values = values.reshape(shape).expand_as(queries).flatten(2, 3)
        queries = queries.flatten(2, 3).unsqueeze(3)
        result = attend(queries, keys, values, replace(attention, scale=1.0), cache.window)
        return result.reshape(self._sequences * self._length, -1)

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
            """Reshapes to [sequence, head, position, size], and repeats heads that are shared."""
            split = x.reshape(self._sequences, self._length, -1, size).transpose(1, 2)
            return split.repeat_interleave(heads // split.shape[1], 1)

        queries = by_head(queries, rule.key_size)
        keys = by_head(keys, rule.key_size)
        values = by_head(values, values.shape[1] // heads)
        time_steps = by_head(functional.softplus(times + torch.tensor(rule.time_bias)), 1)
        log_decays = (time_steps * torch.tensor(rule.decay)[:, None, None]).cumsum(2)
        is_future = torch.ones(self._length, self._length, dtype=torch.bool).triu(1)
        # Entry [i, j] is the fraction of position j's update that is left at position i.
        decays = (log_decays - log_decays.mT).masked_fill(is_future, -torch.inf).exp()
        if beta is None:
            updates = time_steps * values
        else:
            # Under the delta rule each update depends on the earlier ones, which makes a triangular system.
            rate = by_head(beta, 1).sigmoid()
            overlaps = (rate * decays * (keys @ keys.mT)).tril(-1)
            updates = torch.linalg.solve_triangular(overlaps, rate * values, upper=False, unitriangular=True)
        result = (decays * (queries @ keys.mT)) @ updates
        return result.transpose(1, 2).reshape(self._sequences * self._length, -1)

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
