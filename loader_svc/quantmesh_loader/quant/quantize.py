"""Quantizes weights on the way in, layer by layer as the recipe says, and gives dense ones the wanted dtype."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from quantmesh_kernels.rotation import rotate
from quantmesh_kernels.weight import QuantWeight
from quantmesh_loader.checkpoint import Checkpoint, Tensor, group_label
from quantmesh_loader.load_options import BUDGET_KEYS, Target
from quantmesh_loader.quant import auto, config_keys, rotation, rounding
from quantmesh_loader.quant.calibration import Calibrator, calibration_file
from quantmesh_loader.quant.feedback import round_matrix
from quantmesh_loader.quant.recipe import Recipe
from quantmesh_loader.quant.scheme import Scheme
from quantmesh_loader.quant.statistics import InputStatistics, MatrixStatistics
from quantmesh_loader.settings import Settings
from quantmesh_loader.spec.tensor_spec import Rounding, TensorSpec
from quantmesh_protos.errors import InvalidArgumentError

_INTEGER_BITS = range(2, 9)
_INTEGER_OPTIONS = {"symmetric": True, "nonuniform": None, "scale_bits": None, "calibration": None, "rotate": None}
# For each load-time method: its options with their defaults, and the widths of the floats that it can round to. A
# method without such widths rounds to integers.
METHODS: Mapping[str, tuple[dict[str, Any], Sequence[int]]] = {
    "int8": ({"num_bits": 8, "group_size": 32, **_INTEGER_OPTIONS}, ()),
    "int4": ({"num_bits": 4, "group_size": 32, **_INTEGER_OPTIONS}, ()),
    "rtn": ({"num_bits": 8, "group_size": 128, **_INTEGER_OPTIONS}, ()),
    "auto": ({"num_bits": 8, "group_size": 32, **_INTEGER_OPTIONS, **dict.fromkeys([*BUDGET_KEYS, "gguf_types"])}, ()),
    "fp8": ({"num_bits": 8, "group_size": -1}, (8,)),
    "deepspeedfp": ({"num_bits": 8, "group_size": 512}, (6, 8)),
}
# Unless a rule names it, the output head is rounded to integers of at least this width, in groups of this size.
_MIN_HEAD_BITS = 6
_HEAD_GROUP_SIZE = 32


def quantize(
    checkpoint: Checkpoint,
    method: str,
    files: Sequence[Settings],
    overrides: Mapping[str, Any],
    calibrator: Calibrator,
    target: Target,
) -> Checkpoint:
    """Gives a checkpoint whose matrices are rounded as they are read.

    `files` are the checkpoint's own quantization configs, and `overrides` are the user's `quant_kwargs`.
    """
    defaults, float_bits = METHODS[method]
    recipe = Recipe(method, defaults | {"requantize": False}, files, overrides, config_keys.LOAD_TIME)
    if "calibration" in recipe.from_files:
        raise recipe.from_files.error("calibration can be asked for only in quant_kwargs", "calibration")
    settings = recipe.settings
    # This refuses a calibration file that does not exist, before any work is done.
    calibration_file(calibration := settings.values.get("calibration"))
    notices = [*checkpoint.notices, *recipe.notices]

    tensors = dict(checkpoint.tensors)
    integer_schemes: dict[str, Scheme] = {}
    left_to_auto = []
    may_be_coarse = set()
    for spec, layer_settings in _tensors_to_round(checkpoint, recipe):
        has_rule = layer_settings is not recipe.settings
        if method == "auto" and not has_rule:
            left_to_auto.append(spec)
            continue
        bits = _read_bits(method, layer_settings, float_bits)
        columns = tensors[spec.name].shape[1]
        if spec.rounding is Rounding.FINER and not has_rule:
            integer_schemes[spec.name] = Scheme(max(_MIN_HEAD_BITS, bits), min(_HEAD_GROUP_SIZE, columns))
        elif float_bits:
            tensors[spec.name] = _as_floats(tensors[spec.name], bits, layer_settings.group_size(columns))
        else:
            integer_schemes[spec.name] = Scheme.read(layer_settings, bits, columns)
        if method == "int8" and rotation.may_be_coarse(layer_settings):
            may_be_coarse.add(spec.name)
    recipe.check_patterns(checkpoint.example_module)

    has_importance_matrix = bool(calibration and calibrator.is_importance_matrix(calibration))
    rotations = rotation.choose_blocks(checkpoint, method, settings, integer_schemes, target, has_importance_matrix)
    checkpoint = replace(checkpoint, rotations=rotations)
    if coarse := may_be_coarse & rotations.keys():
        integer_schemes |= {name: Scheme(8, rotations[name]) for name in coarse}
        # The default group size did not take effect, so it is not reported.
        settings = settings.updated({"group_size": None})

    if method == "auto":
        rounded_by_rules = {name: _as_integers(tensors[name], scheme) for name, scheme in integer_schemes.items()}
        plan = auto.make_plan(checkpoint, left_to_auto, rounded_by_rules, recipe, calibrator)
        integer_schemes.update(plan.schemes)
        settings = plan.settings
        if left_to_auto:
            notices.append(plan.notice)

    calibration = settings.values.get("calibration")
    statistics = calibrator.statistics(checkpoint, calibration) if calibration else {}
    for name, scheme in integer_schemes.items():
        tensors[name] = _as_integers(tensors[name], scheme, statistics.get(name), rotations.get(name, 0))
    return replace(
        checkpoint,
        tensors=tensors,
        quantization=settings,
        notices=tuple(notices),
        calibration=calibrator.digest,
        is_quantized_at_load=True,
    )


def _tensors_to_round(checkpoint: Checkpoint, recipe: Recipe) -> Iterator[tuple[TensorSpec, Settings]]:
    """Yields each tensor that is to be rounded, with its settings. Without a rule, those are `recipe.settings`."""
    for spec in checkpoint.tensor_specs:
        if spec.rounding is Rounding.NEVER:
            continue
        tensor = checkpoint.tensors[spec.name]
        # The rules are looked up even for an ignored layer, so that their patterns count as matched.
        settings = recipe.for_layer(tensor.modules)
        if recipe.ignores(tensor.modules) or recipe.files_ignore(tensor.modules):
            continue
        if settings is recipe.settings and spec.rounding is Rounding.ONLY_BY_RULE:
            continue
        if not tensor.sample().is_dense and not recipe.settings.get("requantize", bool):
            raise InvalidArgumentError(
                f"quantization: {tensor.name} is already {tensor.format}, and a second rounding loses accuracy; "
                "leave the option out, or set requantize=true in quant_kwargs"
            )
        yield spec, settings


def cast(checkpoint: Checkpoint, dtype: str) -> Checkpoint:
    """Gives a checkpoint whose dense matrices are converted to `dtype` as they are read."""
    tensors = {
        name: _converted(tensor, dtype, lambda weight: QuantWeight(weight.dequantize().astype(dtype)))
        for name, tensor in checkpoint.tensors.items()
        if name in checkpoint.matrices and tensor.sample().is_dense
    }
    return replace(checkpoint, tensors={**checkpoint.tensors, **tensors}, dtype=dtype)


def as_int8(tensor: Tensor) -> Tensor:
    """Rounds a matrix that no recipe covers to 8 bits, in small groups."""
    return _as_integers(tensor, Scheme(8, min(_HEAD_GROUP_SIZE, tensor.shape[1])))


def _read_bits(method: str, settings: Settings, float_bits: Sequence[int]) -> int:
    bits = settings.values["num_bits"]
    allowed = float_bits or _INTEGER_BITS
    if type(bits) is not int or bits not in allowed:
        choices = ", ".join(map(str, allowed))
        raise settings.error(f"num_bits cannot be {bits!r:.60} for {method}; choose from {choices}", "num_bits")
    return bits


def _as_floats(tensor: Tensor, bits: int, group: int) -> Tensor:
    target = f"FP{bits} {group_label(group, tensor.shape[1])}"
    return _converted(tensor, target, lambda weight: rounding.to_floats(weight.dequantize(), bits, group))


def _as_integers(
    tensor: Tensor, scheme: Scheme, statistics: MatrixStatistics | None = None, block_size: int = 0
) -> Tensor:
    """Rounds a matrix, after rotating it in blocks of that size. Any statistics are of inputs rotated alike."""
    columns = tensor.shape[1]
    inputs = statistics.inputs if statistics else InputStatistics.of_columns(np.ones(columns, np.float32), block_size)

    def change(weight: QuantWeight) -> QuantWeight:
        if statistics or not scheme.is_plain:
            return round_matrix(weight.dequantize(), scheme, inputs)[0]
        values = rotate(weight.dequantize(), block_size)
        rounded = rounding.to_integers(values, scheme.num_bits, scheme.group_size, scheme.symmetric)
        return replace(rounded, rotation=block_size)

    return _converted(tensor, scheme.label(columns) + (" rotated" if inputs.rotation else ""), change)


def _converted(tensor: Tensor, target: str, change: Callable[[QuantWeight], QuantWeight]) -> Tensor:
    """Applies `change` to all rows that are read, and reports an overflow as an error that names the tensor."""

    def checked(weight: QuantWeight) -> QuantWeight:
        try:
            with np.errstate(over="raise", invalid="raise"):
                return change(weight)
        except FloatingPointError:
            raise InvalidArgumentError(f"{tensor.name} has values that {target} cannot hold") from None

    return replace(tensor.map(checked), format=target, activations="")
