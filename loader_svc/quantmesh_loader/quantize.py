"""Quantizes dense weights on the way in, and gives the rest the wanted dtype."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from quantmesh_kernels.weight import Grouped, QuantWeight
from quantmesh_loader.checkpoint import Checkpoint, Rows, Tensor
from quantmesh_protos.errors import InvalidArgumentError
from quantmesh_protos.options import ModelOptions

_GROUP = 32


def _int8(weight: QuantWeight) -> QuantWeight:
    """Symmetric, with a float16 scale for every 32 inputs."""
    rows, columns = weight.shape
    groups = np.pad(weight.codes.astype(np.float32), ((0, 0), (0, -columns % _GROUP))).reshape(rows, -1, _GROUP)
    scale = (np.abs(groups).max(axis=2) / 127).astype(np.float16)
    groups /= np.where(scale, scale, 1).astype(np.float32)[..., None]
    codes = (np.clip(np.rint(groups), -128, 127) + 128).astype(np.uint8)
    return QuantWeight(codes.reshape(rows, -1)[:, :columns], 8, (Grouped(scale, _GROUP),), zero=128)


_METHODS = {"int8": _int8}


def convert(checkpoint: Checkpoint, options: ModelOptions) -> Checkpoint:
    method = options.quantization
    if method is not None and method not in _METHODS:
        raise InvalidArgumentError(
            f"quantization: {method!r} is not a load-time method; these are: {', '.join(_METHODS)}"
        )
    tensors = dict(checkpoint.tensors)
    for name, tensor in tensors.items():
        if len(tensor.shape) == 1:
            continue
        if not tensor.read(np.arange(1)).is_dense:
            if method:
                raise InvalidArgumentError(
                    f"quantization: {tensor.name} is already {tensor.format}, and a second rounding would lose "
                    "accuracy; leave the option out"
                )
        elif method:
            tensors[name] = _converted(tensor, method, _METHODS[method])
        elif options.dtype != "auto":
            tensors[name] = _converted(tensor, options.dtype, lambda w: QuantWeight(w.codes.astype(options.dtype)))
    return replace(checkpoint, tensors=tensors, dtype=checkpoint.dtype if options.dtype == "auto" else options.dtype)


def _converted(tensor: Tensor, target: str, change: Callable[[QuantWeight], QuantWeight]) -> Tensor:
    def read(rows: Rows) -> QuantWeight:
        try:
            with np.errstate(over="raise", invalid="raise"):
                return change(tensor.read(rows))
        except FloatingPointError:
            raise InvalidArgumentError(f"{tensor.name} has values that {target} cannot hold") from None

    return replace(tensor, format=target, read=read)
