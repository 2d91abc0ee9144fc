"""A vLLM linear layer on quantmesh's kernels."""

import functools
import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from vllm.distributed import tensor_model_parallel_all_gather
from vllm.model_executor.layers.linear import LinearMethodBase

from quantmesh_kernels import cpu
from quantmesh_kernels.ops import Linear
from quantmesh_kernels.packing import PackedWeight, pack, unpack

# torch.compile can pass a string to an operator but not an object, so each layer's product is looked up by name.
_PRODUCTS: dict[str, Callable[[Tensor], list[Tensor]]] = {}


@torch.library.custom_op("quantmesh::linear", mutates_args=())
def _linear(x: Tensor, name: str, rows: int) -> Tensor:
    parts = _PRODUCTS[name](x.reshape(-1, x.shape[-1]))
    return (torch.cat(parts, 1) if len(parts) > 1 else parts[0]).to(x.dtype).view(*x.shape[:-1], rows)


@_linear.register_fake
def _(x: Tensor, name: str, rows: int) -> Tensor:
    return x.new_empty(*x.shape[:-1], rows)


class Method(LinearMethodBase):
    def create_weights(
        self, layer: Any, input_size_per_partition: int, output_partition_sizes: list[int], *_: Any, **__: Any
    ) -> None:
        """Notes the layer's shape. There is no parameter to fill: `bind` brings the weights."""
        self._columns = input_size_per_partition
        self._heights = output_partition_sizes
        # With act-order on several ranks, these are the columns of the gathered input that this rank reads.
        self._inputs: Tensor | None = None

    def bind(self, layer: Any, name: str, parts: Sequence[PackedWeight], dtype: torch.dtype) -> None:
        device = json.loads(parts[0].layout)["device"]
        shards = [self._shard(layer, part, rows, device) for part, rows in zip(parts, self._heights, strict=True)]
        self._name = name
        self._rows = sum(self._heights)
        _PRODUCTS[name] = _on_gpu(shards, dtype) if device == "cuda" else _on_cpu(shards)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if self._inputs is not None:
            x = tensor_model_parallel_all_gather(x)[..., self._inputs]
        y: Tensor = torch.ops.quantmesh.linear(x, self._name, self._rows)
        return y if bias is None else y + bias

    def _shard(self, layer: Any, whole: PackedWeight, rows: int, device: str) -> PackedWeight:
        """Cuts out this rank's part. Act-order columns are split as they are stored, and read any rank's inputs."""
        if whole.shape == (rows, self._columns):
            return whole
        weight = unpack(whole)
        if rows < whole.shape[0]:
            # There may be fewer shards than ranks, because ranks may share a KV head.
            shard_count = whole.shape[0] // rows
            start = layer.tp_rank * shard_count // layer.tp_size * rows
            return pack(weight.take_rows(slice(start, start + rows)), device)
        start = layer.tp_rank * self._columns
        stop = (layer.tp_rank + 1) * self._columns
        if weight.permutation is not None:
            self._inputs = torch.tensor(weight.permutation[start:stop], device=device)
        return pack(replace(weight, permutation=None).slice_columns(start, stop), device)


@functools.cache
def _cpu_products() -> cpu.Products:
    return cpu.Products(torch.get_num_threads())


def _on_cpu(parts: Sequence[PackedWeight]) -> Callable[[Tensor], list[Tensor]]:
    products = list(map(_cpu_products().compile, parts))

    def run(x: Tensor) -> list[Tensor]:
        floats = x.float().contiguous().numpy()
        return [torch.from_numpy(product(floats)) for product in products]

    return run


def _on_gpu(parts: Sequence[PackedWeight], dtype: torch.dtype) -> Callable[[Tensor], list[Tensor]]:
    from quantmesh_kernels.gpu.device import open_device
    from quantmesh_kernels.gpu.matrices import upload
    from quantmesh_kernels.gpu.product import multiply, split_parts

    device = open_device(str(dtype).removeprefix("torch."))
    stacks = upload(device, list(map(Linear, parts)))

    def run(x: Tensor) -> list[Tensor]:
        return [part for stack in stacks for part in split_parts(stack, multiply(device, stack, x, dtype))]

    return run
