"""GPTQ and AWQ. With K inputs, N outputs, G groups and b bits, in int32 words:

           GPTQ                        AWQ (GEMM)
qweight    [K b / 32, N], along K      [K, N / 8], in the order 0 2 4 6 1 3 5 7
qzeros     [G, N b / 32], along N      [G, N / 8], likewise
scales     [G, N]                      [G, N]
g_idx      [K], each input's group
"""

import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from quantmesh_kernels.weight import Array, Grouped, QuantWeight
from quantmesh_loader.checkpoint import Rows, StoredArray, Tensor, bits_per_weight, group_label
from quantmesh_loader.quant import config_keys
from quantmesh_loader.quant.recipe import DEFAULT, USER, Recipe, respell
from quantmesh_loader.readers.bit_fields import unpack_stream
from quantmesh_loader.readers.hf.files import FLOATS
from quantmesh_loader.readers.hf.modules import Module, Reader
from quantmesh_loader.settings import Settings
from quantmesh_loader.spec.tensor_spec import Shape

_GPTQ_DEFAULTS = {
    "num_bits": 4,
    "group_size": 128,
    "symmetric": True,
    "desc_act": False,
    "format": "gptq",
    "lm_head": False,
    "dynamic": {},
}
_AWQ_DEFAULTS = {"num_bits": 4, "group_size": 128, "zero_point": True, "version": "gemm", "dynamic": {}}
_RULE_KEYS = ("num_bits", "group_size", "symmetric", "desc_act")
_WORDS = (np.dtype(np.int32), np.dtype(np.uint32))
# This gives the nibble of a word in which each of its eight outputs lies.
_AWQ_NIBBLES = np.array([0, 4, 1, 5, 2, 6, 3, 7])


def open_gptq(files: Sequence[Settings], overrides: Mapping[str, Any]) -> tuple[Recipe, Reader]:
    recipe = _open_recipe("gptq", _GPTQ_DEFAULTS, files, overrides)
    layout = "marlin" if any(file.values.get("is_marlin_format") for file in files) else None
    _check_layout(recipe.settings, "format", ("gptq", "gptq_v2"), layout)
    return recipe, functools.partial(_read_module, recipe, _decode_gptq)


def open_awq(files: Sequence[Settings], overrides: Mapping[str, Any]) -> tuple[Recipe, Reader]:
    recipe = _open_recipe("awq", _AWQ_DEFAULTS, files, overrides)
    _check_layout(recipe.settings, "version", ("gemm",))
    for file in files:
        layout = "marlin" if file.values.get("is_marlin_format") else None
        _check_layout(file.over({"format": "gemm"}), "format", ("gemm",), layout)
        if str(file.values.get("backend")).replace("_", "-") == "llm-awq":
            _check_layout(file, "backend", ("gemm",))
    return recipe, functools.partial(_read_module, recipe, _decode_awq)


def _open_recipe(
    method: str, defaults: Mapping[str, Any], files: Sequence[Settings], overrides: Mapping[str, Any]
) -> Recipe:
    recipe = Recipe(method, defaults, files, overrides, config_keys.GPTQ_AND_AWQ)
    rules = recipe.settings.section("dynamic")
    for rule in rules.values:
        if not rule.startswith("-:"):
            recipe.check_keys(respell(rules.section(rule)), _RULE_KEYS, config_keys.DYNAMIC_RULE)
    return recipe


def _check_layout(settings: Settings, key: str, known: Sequence[str], layout: str | None = None) -> None:
    layout = layout or settings.get(key, str)
    if layout.lower() not in known:
        raise settings.error(
            f"the layout {layout!r:.60} is not supported; use a checkpoint in {' or '.join(known)}", key
        )


def _read_module(
    recipe: Recipe, decode: Callable[[Recipe, Settings, Module, Shape], Tensor], module: Module, shape: Shape
) -> Tensor:
    base, excluded = _apply_dynamic_rules(recipe.settings, module.name)
    settings = recipe.for_layer([module.name], base)
    ignored = recipe.ignores([module.name])
    quantized = "qweight" in module
    is_head = module.name.startswith("lm_head")
    if is_head and recipe.is_overridden(settings, "lm_head") and settings.get("lm_head", bool) != quantized:
        raise module.contradiction(settings.cite("lm_head"), f"qweight is {'there' if quantized else 'not there'}")
    if not quantized:
        if settings is not base:
            raise module.contradiction(f"a rule in {USER}", "weight is dense")
        return module.dense("weight", shape)
    if ignored or excluded:
        raise module.contradiction(excluded or f"ignore in {USER}", "qweight is quantized")
    return decode(recipe, settings, module, shape)


def _apply_dynamic_rules(settings: Settings, name: str) -> tuple[Settings, str]:
    """Applies the first of GPTQModel's `dynamic` rules that matches a module.

    If that rule excludes the module from quantization, the second result describes it. Otherwise that is empty.
    """
    rules = settings.section("dynamic")
    for rule in rules.values:
        try:
            matches = re.match(re.sub(r"^[+-]:", "", rule), name)
        except re.error as error:
            raise rules.error(f"{rule!r} is not a regular expression: {error}") from None
        if matches and rule.startswith("-:"):
            return settings, f"the rule {rule!r} in {rules.origin}"
        if matches:
            overrides = respell(rules.section(rule))
            values = {key: value for key, value in overrides.values.items() if key in _RULE_KEYS}
            return Settings(overrides.origin, values).over(settings), ""
    return settings, ""


def _decode_gptq(recipe: Recipe, settings: Settings, module: Module, shape: Shape) -> Tensor:
    outputs, inputs = shape
    bits = settings.count("num_bits", least=2, most=8)
    group_size = settings.group_size(inputs)
    groups = math.ceil(inputs / group_size)
    packed = module.take("qweight", _WORDS, [(math.ceil(inputs * bits / 32), outputs)], settings.cite("num_bits"))
    scales = module.take("scales", FLOATS.values(), [(groups, outputs)], settings.cite("group_size"))
    zeros = module.take("qzeros", _WORDS, [(groups, math.ceil(outputs * bits / 32))], settings.cite("num_bits"))
    group_index = _take_group_index(module, inputs)
    act_order = settings.get("desc_act", bool)
    if group_index is None and act_order and groups > 1:
        raise module.contradiction(settings.cite("desc_act"), "g_idx is not there")
    # The first version of the format stores each zero point minus one.
    zero_offset = np.uint8(settings.get("format", str).lower() == "gptq")

    def sort_inputs_by_group() -> Array | None:
        if group_index is None or group_index.is_blank:
            # With headers alone the order is unknown, and any permutation gives the right layout and size.
            return np.arange(inputs, dtype=np.int32)[::-1] if act_order and groups > 1 else None
        order = module.order_by_group("g_idx", group_index.map(), group_size, settings.cite("group_size"))
        if order is not None and not act_order and recipe.is_overridden(settings, "desc_act"):
            raise module.contradiction(settings.cite("desc_act"), "g_idx is not in order")
        return order

    def read(rows: Rows) -> QuantWeight:
        codes = unpack_stream(packed.map()[:, rows].T, bits, inputs)
        permutation = sort_inputs_by_group()
        zero = (unpack_stream(zeros.map(), bits, outputs) + zero_offset) & np.uint8((1 << bits) - 1)
        if settings.get("symmetric", bool) and not zeros.is_blank:
            _check_symmetry(recipe, settings, module, zero, 1 << (bits - 1))
        is_constant = settings.get("symmetric", bool) if zeros.is_blank else zero.min() == zero.max()
        return QuantWeight(
            codes if permutation is None else codes.take(permutation, axis=1),
            bits,
            (Grouped(scales.map()[:, rows].T, group_size),),
            zero=int(zero[0, 0]) if is_constant else Grouped(zero[:, rows].T, group_size),
            permutation=permutation,
        )

    kind = f"GPTQ {bits}-bit {group_label(group_size, inputs)}{' act-order' if act_order else ''}"
    return _tensor(module, shape, kind, read, [packed, scales, zeros, *([group_index] if group_index else [])])


def _take_group_index(module: Module, inputs: int) -> StoredArray | None:
    stored = module.peek("g_idx")
    # Some writers store an empty array to say that there is no index.
    if stored is None or stored.shape == (0,):
        module.drop("g_idx")
        return None
    return module.take("g_idx", (np.dtype(np.int32), np.dtype(np.int64)), [(inputs,)], "the config")


def _check_symmetry(recipe: Recipe, settings: Settings, module: Module, zero: Array, middle: int) -> None:
    """Checks the zeros of a symmetric layer.

    The stored zeros are used as they are. But if all are off by one, they were written in the other version.
    """
    low = int(zero.min())
    high = int(zero.max())
    if low == high and abs(low - middle) == 1 and settings.origin_of("symmetric") != DEFAULT:
        raise module.contradiction(
            settings.cite("format"),
            f"qzeros would make every zero point {low}, where {middle} is symmetric; "
            f"set format={'gptq_v2' if low > middle else 'gptq'} in {USER}",
        )
    if (low, high) != (middle, middle) and recipe.is_overridden(settings, "symmetric"):
        raise module.contradiction(settings.cite("symmetric"), f"qzeros runs from {low} to {high}")


def _decode_awq(recipe: Recipe, settings: Settings, module: Module, shape: Shape) -> Tensor:
    outputs, inputs = shape
    group = settings.group_size(inputs)
    groups = math.ceil(inputs / group)
    by_bits = settings.cite("num_bits")
    if settings.count("num_bits") != 4:
        raise module.contradiction(by_bits, "qweight can only be read as AWQ with 4 bits")
    if not settings.get("zero_point", bool) and recipe.is_overridden(settings, "zero_point"):
        raise module.contradiction(settings.cite("zero_point"), "qzeros holds zero points")
    packed = module.take("qweight", _WORDS, [(inputs, math.ceil(outputs / 8))], "AWQ's GEMM layout")
    scales = module.take("scales", FLOATS.values(), [(groups, outputs)], settings.cite("group_size"))
    zeros = module.take("qzeros", _WORDS, [(groups, math.ceil(outputs / 8))], by_bits)

    def read(rows: Rows) -> QuantWeight:
        scale = Grouped(scales.map()[:, rows].T, group)
        zero = Grouped(_awq_fields(zeros, rows), group)
        return QuantWeight(_awq_fields(packed, rows), 4, (scale,), zero=zero)

    return _tensor(module, shape, f"AWQ 4-bit {group_label(group, inputs)}", read, [packed, scales, zeros])


def _awq_fields(array: StoredArray, outputs: Rows) -> Array:
    """Unpacks the 4-bit fields of some outputs, as a row for each. It reads only the words that hold them."""
    nibble = outputs // 8 * 8 + _AWQ_NIBBLES[outputs % 8]
    byte, is_high = np.divmod(nibble, 2)
    words, word_of_output = np.unique(byte // 4, return_inverse=True)
    by_byte = np.ascontiguousarray(np.ascontiguousarray(array.map()[:, words]).view(np.uint8).T)
    shifts = (4 * is_high).astype(np.uint8)[:, None]
    fields: Array = (by_byte[4 * word_of_output + byte % 4] >> shifts) & 15
    return fields


def _tensor(
    module: Module, shape: Shape, kind: str, read: Callable[[Rows], QuantWeight], arrays: Sequence[StoredArray]
) -> Tensor:
    return Tensor(f"{module.name}.qweight", shape, kind, read, bits_per_weight(arrays, shape))
