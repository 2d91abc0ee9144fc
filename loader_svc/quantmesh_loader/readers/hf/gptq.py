"""GPTQ and AWQ. With K inputs, N outputs, G groups and b bits, in int32 words:

           GPTQ                        AWQ (GEMM)
qweight    [K b / 32, N], along K      [K, N / 8], in the order 0 2 4 6 1 3 5 7
qzeros     [G, N b / 32], along N      [G, N / 8], likewise
scales     [G, N]                      [G, N]
g_idx      [K], each input's group
"""

import functools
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

_GPTQ = {
    "num_bits": 4,
    "group_size": 128,
    "symmetric": True,
    "desc_act": False,
    "format": "gptq",
    "lm_head": False,
    "dynamic": {},
}
_AWQ = {"num_bits": 4, "group_size": 128, "zero_point": True, "version": "gemm", "dynamic": {}}
_RULE_KEYS = ("num_bits", "group_size", "symmetric", "desc_act")
_WORDS = (np.dtype(np.int32), np.dtype(np.uint32))
_AWQ_NIBBLES = np.array([0, 4, 1, 5, 2, 6, 3, 7])  # where each of eight outputs lies in its word


def open_gptq(files: Sequence[Settings], overrides: Mapping[str, Any]) -> tuple[Recipe, Reader]:
    recipe = _open_recipe("gptq", _GPTQ, files, overrides)
    layout = "marlin" if any(file.values.get("is_marlin_format") for file in files) else None
    _check_layout(recipe.settings, "format", ("gptq", "gptq_v2"), layout)
    return recipe, functools.partial(_read, recipe, _gptq)


def open_awq(files: Sequence[Settings], overrides: Mapping[str, Any]) -> tuple[Recipe, Reader]:
    recipe = _open_recipe("awq", _AWQ, files, overrides)
    _check_layout(recipe.settings, "version", ("gemm",))
    for file in files:
        _check_layout(
            file.over({"format": "gemm"}),
            "format",
            ("gemm",),
            "marlin" if file.values.get("is_marlin_format") else None,
        )
        if str(file.values.get("backend")).replace("_", "-") == "llm-awq":
            _check_layout(file, "backend", ("gemm",))
    return recipe, functools.partial(_read, recipe, _awq)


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


def _read(
    recipe: Recipe, decode: Callable[[Recipe, Settings, Module, Shape], Tensor], module: Module, shape: Shape
) -> Tensor:
    base, excluded = _dynamic(recipe.settings, module.name)
    settings, ignored = recipe.for_layer([module.name], base), recipe.ignores([module.name])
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


def _dynamic(settings: Settings, name: str) -> tuple[Settings, str]:
    """The settings under the first of GPTQModel's rules that matches, and that rule if it excludes the module."""
    rules = settings.section("dynamic")
    for rule in rules.values:
        try:
            matches = re.match(re.sub(r"^[+-]:", "", rule), name)
        except re.error as error:
            raise rules.error(f"{rule!r} is not a regular expression: {error}") from None
        if matches and rule.startswith("-:"):
            return settings, f"the rule {rule!r} in {rules.origin}"
        if matches:
            own = respell(rules.section(rule))
            read = {key: value for key, value in own.values.items() if key in _RULE_KEYS}
            return Settings(own.origin, read).over(settings), ""
    return settings, ""


def _gptq(recipe: Recipe, settings: Settings, module: Module, shape: Shape) -> Tensor:
    (outputs, inputs), bits = shape, settings.count("num_bits", least=2, most=8)
    group = settings.group_size(inputs)
    groups, by_bits, by_group = -(-inputs // group), settings.cite("num_bits"), settings.cite("group_size")
    packed = module.take("qweight", _WORDS, [(-(-inputs * bits // 32), outputs)], by_bits)
    scales = module.take("scales", FLOATS.values(), [(groups, outputs)], by_group)
    zeros = module.take("qzeros", _WORDS, [(groups, -(-outputs * bits // 32))], by_bits)
    index = None
    if (found := module.peek("g_idx")) is not None and found.shape == (0,):  # some writers' way to say none
        module.drop("g_idx")
    elif found is not None:
        index = module.take("g_idx", (np.dtype(np.int32), np.dtype(np.int64)), [(inputs,)], "the config")
    act_order = settings.get("desc_act", bool)
    if index is None and act_order and groups > 1:
        raise module.contradiction(settings.cite("desc_act"), "g_idx is not there")
    less_one = settings.get("format", str).lower() == "gptq"

    def order() -> Array | None:
        """The inputs sorted by group."""
        if index is None or index.is_blank:
            return np.arange(inputs, dtype=np.int32)[::-1] if act_order and groups > 1 else None
        by_owner = module.order_by_group("g_idx", index.map(), group, by_group)
        if by_owner is not None and not act_order and recipe.is_overridden(settings, "desc_act"):
            raise module.contradiction(settings.cite("desc_act"), "g_idx is not in order")
        return by_owner

    def read(rows: Rows) -> QuantWeight:
        codes, permutation = unpack_stream(packed.map()[:, rows].T, bits, inputs), order()
        zero = (unpack_stream(zeros.map(), bits, outputs) + np.uint8(less_one)) & np.uint8((1 << bits) - 1)
        if settings.get("symmetric", bool) and not zeros.is_blank:
            _check_symmetry(recipe, settings, module, zero, 1 << (bits - 1))
        constant = settings.get("symmetric", bool) if zeros.is_blank else zero.min() == zero.max()
        return QuantWeight(
            codes if permutation is None else codes.take(permutation, axis=1),
            bits,
            (Grouped(scales.map()[:, rows].T, group),),
            zero=int(zero[0, 0]) if constant else Grouped(zero[:, rows].T, group),
            permutation=permutation,
        )

    kind = f"GPTQ {bits}-bit {group_label(group, inputs)}{' act-order' if act_order else ''}"
    return _tensor(module, shape, kind, read, [packed, scales, zeros, *([index] if index else [])])


def _check_symmetry(recipe: Recipe, settings: Settings, module: Module, zero: Array, middle: int) -> None:
    """Checks the zeros of a symmetric layer.

    The stored zeros are used as they are. But if all are off by one, they were written in the other version.
    """
    low, high = int(zero.min()), int(zero.max())
    if low == high and abs(low - middle) == 1 and settings.origin_of("symmetric") != DEFAULT:
        raise module.contradiction(
            settings.cite("format"),
            f"qzeros would make every zero point {low}, where {middle} is symmetric; "
            f"set format={'gptq_v2' if low > middle else 'gptq'} in {USER}",
        )
    if (low, high) != (middle, middle) and recipe.is_overridden(settings, "symmetric"):
        raise module.contradiction(settings.cite("symmetric"), f"qzeros runs from {low} to {high}")


def _awq(recipe: Recipe, settings: Settings, module: Module, shape: Shape) -> Tensor:
    outputs, inputs = shape
    group = settings.group_size(inputs)
    groups, by_bits = -(-inputs // group), settings.cite("num_bits")
    if settings.count("num_bits") != 4:
        raise module.contradiction(by_bits, "qweight can only be read as AWQ with 4 bits")
    if not settings.get("zero_point", bool) and recipe.is_overridden(settings, "zero_point"):
        raise module.contradiction(settings.cite("zero_point"), "qzeros holds zero points")
    packed = module.take("qweight", _WORDS, [(inputs, -(-outputs // 8))], "AWQ's GEMM layout")
    scales = module.take("scales", FLOATS.values(), [(groups, outputs)], settings.cite("group_size"))
    zeros = module.take("qzeros", _WORDS, [(groups, -(-outputs // 8))], by_bits)

    def nibbles(array: StoredArray, rows: Rows) -> Array:
        byte, high = np.divmod(rows // 8 * 8 + _AWQ_NIBBLES[rows % 8], 2)
        words, place = np.unique(byte // 4, return_inverse=True)
        by_byte = np.ascontiguousarray(np.ascontiguousarray(array.map()[:, words]).view(np.uint8).T)
        fields: Array = by_byte[4 * place + byte % 4] >> (4 * high).astype(np.uint8)[:, None] & 15
        return fields

    def read(rows: Rows) -> QuantWeight:
        scale, zero = Grouped(scales.map()[:, rows].T, group), Grouped(nibbles(zeros, rows), group)
        return QuantWeight(nibbles(packed, rows), 4, (scale,), zero=zero)

    return _tensor(module, shape, f"AWQ 4-bit {group_label(group, inputs)}", read, [packed, scales, zeros])


def _tensor(
    module: Module, shape: Shape, kind: str, read: Callable[[Rows], QuantWeight], arrays: Sequence[StoredArray]
) -> Tensor:
    return Tensor(f"{module.name}.qweight", shape, kind, read, bits_per_weight(arrays, shape))
