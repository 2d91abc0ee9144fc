"""Quantizes weights on the way in, layer by layer as the recipe says, and gives dense ones the wanted dtype."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from quantmesh_kernels.weight import QuantWeight
from quantmesh_loader.checkpoint import Checkpoint, Tensor, group_label
from quantmesh_loader.quant import config_keys, rounding
from quantmesh_loader.quant.recipe import DEFAULT, Recipe
from quantmesh_loader.settings import Settings
from quantmesh_loader.spec.tensor_spec import Rounding
from quantmesh_protos.errors import InvalidArgumentError

_INTEGER_BITS = range(2, 9)
# Each load-time method's options with their defaults, and the widths of the floats that it rounds to.
METHODS: Mapping[str, tuple[dict[str, Any], Sequence[int]]] = {
    "int8": ({"num_bits": 8, "group_size": 32, "symmetric": True}, ()),
    "int4": ({"num_bits": 4, "group_size": 32, "symmetric": True}, ()),
    "rtn": ({"num_bits": 8, "group_size": 128, "symmetric": True}, ()),
    "fp8": ({"num_bits": 8, "group_size": -1}, (8,)),
    "deepspeedfp": ({"num_bits": 8, "group_size": 512}, (6, 8)),
}
_LEAST_HEAD_BITS = 6
_HEAD_GROUP = 32


def quantize(
    checkpoint: Checkpoint, method: str, files: Sequence[Settings], overrides: Mapping[str, Any]
) -> Checkpoint:
    defaults, float_bits = METHODS[method]
    recipe = Recipe(method, defaults | {"requantize": False}, files, overrides, config_keys.LOAD_TIME)
    tensors = dict(checkpoint.tensors)
    for spec in checkpoint.tensor_specs:
        if spec.rounding is Rounding.NEVER:
            continue
        tensor = tensors[spec.name]
        settings, ignored = recipe.for_layer(tensor.modules), recipe.ignores(tensor.modules)
        widths = float_bits
        if ignored or recipe.files_ignore(tensor.modules):
            continue
        if settings is recipe.settings:  # no rule names it
            if spec.rounding is Rounding.ONLY_BY_RULE:
                continue
            if spec.rounding is Rounding.FINER:
                bits = max(_LEAST_HEAD_BITS, _bits(method, settings, float_bits))
                settings, widths = Settings(DEFAULT, {"num_bits": bits, "group_size": _HEAD_GROUP}), ()
        if not tensor.sample().is_dense and not recipe.settings.get("requantize", bool):
            raise InvalidArgumentError(
                f"quantization: {tensor.name} is already {tensor.format}, and a second rounding loses accuracy; "
                "leave the option out, or set requantize=true in quant_kwargs"
            )
        tensors[spec.name] = _rounded(tensor, method, settings, widths)
    recipe.check_patterns(checkpoint.example_module)
    notices = (*checkpoint.notices, *recipe.notices)
    return replace(checkpoint, tensors=tensors, quantization=recipe.settings, notices=notices)


def cast(checkpoint: Checkpoint, dtype: str) -> Checkpoint:
    tensors = {
        name: _converted(tensor, dtype, lambda weight: QuantWeight(weight.dequantize().astype(dtype)))
        for name, tensor in checkpoint.tensors.items()
        if name in checkpoint.matrices and tensor.sample().is_dense
    }
    return replace(checkpoint, tensors={**checkpoint.tensors, **tensors}, dtype=dtype)


def _bits(method: str, settings: Settings, float_bits: Sequence[int]) -> int:
    bits, allowed = settings.values["num_bits"], float_bits or _INTEGER_BITS
    if type(bits) is not int or bits not in allowed:
        choices = ", ".join(map(str, allowed))
        raise settings.error(f"num_bits cannot be {bits!r:.60} for {method}; choose from {choices}", "num_bits")
    return bits


def _rounded(tensor: Tensor, method: str, settings: Settings, float_bits: Sequence[int]) -> Tensor:
    bits, group = _bits(method, settings, float_bits), settings.group_size(tensor.shape[1])
    symmetric = settings.get("symmetric", bool, True)
    per = group_label(group, tensor.shape[1])
    if float_bits:
        return _converted(tensor, f"FP{bits} {per}", lambda w: rounding.to_floats(w.dequantize(), bits, group))
    target = f"int{bits} {per}{'' if symmetric else ' asymmetric'}"
    return _converted(tensor, target, lambda w: rounding.to_integers(w.dequantize(), bits, group, symmetric))


def _converted(tensor: Tensor, target: str, change: Callable[[QuantWeight], QuantWeight]) -> Tensor:
    def checked(weight: QuantWeight) -> QuantWeight:
        try:
            with np.errstate(over="raise", invalid="raise"):
                return change(weight)
        except FloatingPointError:
            raise InvalidArgumentError(f"{tensor.name} has values that {target} cannot hold") from None

    return replace(tensor.map(checked), format=target, activations="")
