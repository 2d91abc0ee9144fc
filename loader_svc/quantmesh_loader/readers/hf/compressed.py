"""Finds each module's scheme in a compressed-tensors config, with that library's classes and matching."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import pydantic
import torch
from compressed_tensors import CompressionFormat
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
from compressed_tensors.utils.match import is_match, match_targets

from quantmesh_kernels.weight import E4M3
from quantmesh_loader.checkpoint import Tensor
from quantmesh_loader.quant import config_keys
from quantmesh_loader.quant.recipe import USER, Recipe
from quantmesh_loader.readers.hf.compressed_weights import READABLE, read_weight
from quantmesh_loader.readers.hf.fp8_stacks import is_fp8_stack, read_stack
from quantmesh_loader.readers.hf.modules import Module, Reader
from quantmesh_loader.readers.hf.mxfp4 import read_blocks
from quantmesh_loader.settings import Settings
from quantmesh_loader.spec.tensor_spec import Shape

# If the user gives one of these options, it replaces the value in every group's `weights`.
_WEIGHT_KEYS = ("num_bits", "group_size", "symmetric")
_OPTIONS = dict.fromkeys(
    ("config_groups", "format", "kv_cache_scheme", "sparsity_config", "transform_config", "moe_sparsity_config")
)
_ACTIVATION_PARTS = [
    f"{side}_{part}" for side in ("input", "output") for part in ("scale", "zero_point", "global_scale")
]
_ONE_FP8_SCALE = QuantizationArgs.model_validate({"type": "float", "strategy": "tensor"})
# The library's matcher looks at a module's class, so these stand in for real modules.
_LINEAR = torch.nn.Linear(1, 1, device="meta")
_EMBEDDING = torch.nn.Embedding(1, 1, device="meta")


def open_compressed(files: Sequence[Settings], overrides: Mapping[str, Any]) -> tuple[Recipe, Reader]:
    options = _OPTIONS | dict.fromkeys(_WEIGHT_KEYS)
    recipe = Recipe("compressed-tensors", options, files, overrides, config_keys.COMPRESSED_TENSORS)
    _check_optional_sections(recipe)
    config = _parse_config(recipe)
    schemes = {target: scheme for scheme in config.config_groups.values() for target in scheme.targets}

    def read(module: Module, shape: Shape) -> Tensor:
        stand_in = _EMBEDDING if module.name.endswith(("embed_tokens", "wte")) else _LINEAR
        settings = recipe.for_layer([module.name])
        ignored = recipe.ignores([module.name])
        try:
            targeted = is_match(module.name, stand_in, schemes, config.ignore or ())
            scheme = schemes[match_targets(module.name, stand_in, schemes)[0]] if targeted else None
        except re.error as error:
            raise settings.error(f"{error.pattern!r} is not a regular expression: {error}", "config_groups") from None
        module.drop(*_ACTIVATION_PARTS)
        if "weight_scale" not in module and "weight_packed" not in module:
            if settings is not recipe.settings:
                raise module.contradiction(f"a rule in {USER}", "weight is dense")
            return module.dense("weight", shape)
        if ignored or scheme is None or scheme.weights is None:
            setting = f"ignore in {USER}" if ignored else f"leaving it out in {settings.origin_of('config_groups')}"
            raise module.contradiction(setting, "weight_scale shows that it is quantized")
        kind = config.format if recipe.is_overridden(settings, "format") else scheme.format or config.format
        if kind not in READABLE:
            raise settings.error(
                f"the format {kind!r:.60} is not supported; these are: {', '.join(READABLE)}", "format"
            )
        changes = {key: settings.values[key] for key in _WEIGHT_KEYS if key in settings}
        asked_by = ", ".join(map(settings.cite, changes)) or f"the scheme in {settings.origin_of('config_groups')}"
        tensor = read_weight(module, shape, _with_overrides(scheme.weights, changes, settings), asked_by)
        return replace(tensor, activations=_describe_activations(scheme.input_activations))

    return recipe, read


def open_fp8(files: Sequence[Settings], overrides: Mapping[str, Any]) -> tuple[Recipe, Reader]:
    """Opens an FP8 checkpoint.

    `quant_method: fp8` stores the same tensors as compressed-tensors does, under a shorter config.
    """
    recipe = Recipe("fp8", {"weight_block_size": None}, files, overrides, config_keys.FP8)
    block = recipe.settings.values["weight_block_size"]
    fields = {"type": "float", "strategy": "block" if block else "tensor", "block_structure": block}
    arguments = _validated(QuantizationArgs, fields, recipe.settings, "weight_block_size")

    def read(module: Module, shape: Shape) -> Tensor:
        if "blocks" in module:
            return read_blocks(module, shape)
        stored = module.peek("weight")
        ignored = recipe.ignores([module.name])
        is_stack = is_fp8_stack(module)
        if not is_stack and (stored is None or stored.dtype != E4M3):
            return module.dense("weight", shape)
        if ignored:
            raise module.contradiction(f"ignore in {USER}", "weight is quantized")
        asked_by = recipe.settings.cite("weight_block_size")
        if is_stack:
            return read_stack(module, shape, arguments.block_structure, asked_by)
        module.drop(*_ACTIVATION_PARTS, "activation_scale")
        if "weight_scale_inv" in module:
            # Despite its name, this scale multiplies the codes.
            module.unused[f"{module.name}.weight_scale"] = module.unused.pop(f"{module.name}.weight_scale_inv")
        # A table has one scale, even in a checkpoint whose projections have blocks.
        scale = module.peek("weight_scale")
        is_table = "embedding" in module.name and scale is not None and scale.shape in ((), (1,))
        tensor = read_weight(module, shape, _ONE_FP8_SCALE if is_table else arguments, asked_by)
        return replace(tensor, activations="float8")

    return recipe, read


def _check_optional_sections(recipe: Recipe) -> None:
    """Refuses the settings that are not supported. The library's parser drops most of these in silence."""
    settings = recipe.settings
    if settings.values["kv_cache_scheme"]:
        recipe.notices.append(
            "kv_cache_scheme is unused: the KV cache is kept in at least 16 bits, which is more exact"
        )
    if sparsity := settings.section("sparsity_config").values:
        if (kind := sparsity.get("format")) != CompressionFormat.dense.value:
            raise settings.error(f"sparsity_config: the format {kind!r:.60} is not supported", "sparsity_config")
        recipe.check_keys(settings.section("sparsity_config"), (), config_keys.SPARSITY)
        recipe.notices.append("sparsity_config is unused: the weights are stored with their zeros")
    if settings.values["moe_sparsity_config"]:
        raise settings.error("moe_sparsity_config is not supported", "moe_sparsity_config")
    if (transforms := settings.section("transform_config")).values:
        _check_transforms(recipe, transforms)


def _check_transforms(recipe: Recipe, transforms: Settings) -> None:
    groups = transforms.section("config_groups")
    schemes = [groups.section(name) for name in groups.values]
    steps = [
        Settings(scheme.origin, step if isinstance(step, dict) else {})
        for scheme in schemes
        for step in scheme.get("apply", list, [None])
    ]
    if not steps or any(step.values.get("location") not in ("weight_input", "weight_output") for step in steps):
        raise transforms.error("transforms of the activations are not supported, and the weights need them")
    recipe.check_keys(transforms, (), config_keys.TRANSFORMS)
    for scheme in schemes:
        recipe.check_keys(scheme, (), config_keys.TRANSFORM_SCHEME)
    for step in steps:
        recipe.check_keys(step, (), config_keys.TRANSFORM_STEP)
    recipe.notices.append("transform_config is unused: its transforms are already part of the weights")


def _parse_config(recipe: Recipe) -> QuantizationConfig:
    settings = recipe.settings
    groups = settings.section("config_groups")

    def known_fields(model: type[pydantic.BaseModel], given: Settings) -> dict[str, Any]:
        """Refuses the keys that the library's class lacks, or drops them if the user has waived them."""
        if unknown := [key for key in given.values if key not in model.model_fields]:
            if recipe.is_overridden(settings, "config_groups"):
                raise given.error(f"there is no option {unknown[0]!r}; choose from {', '.join(model.model_fields)}")
            recipe.check_keys(given, model.model_fields, config_keys.OtherKeys())
        return {key: value for key, value in given.values.items() if key not in unknown}

    cleaned = dict(groups.values)
    for name, fields in groups.values.items():
        # Any other value names one of the library's preset schemes.
        if not isinstance(fields, dict):
            continue
        group = groups.section(name)
        cleaned[name] = known_fields(QuantizationScheme, group)
        if "output_activations" in group:
            recipe.notices.append(f"{group.origin}: output_activations is unused: outputs are kept more precisely")
        for part in filter(group.__contains__, ("weights", "input_activations", "output_activations")):
            # The library refuses the older `actorder: group`. All that it changes is weight_g_idx, which is read.
            cleaned[name][part] = known_fields(QuantizationArgs, group.section(part)) | {"actorder": None}
    fields = {
        "config_groups": cleaned,
        "ignore": recipe.from_files.values.get("ignore"),
        "format": settings.get("format", str, CompressionFormat.mixed_precision.value),
    }
    return _validated(QuantizationConfig, fields, settings, "config_groups")


def _with_overrides(arguments: QuantizationArgs, changes: Mapping[str, Any], settings: Settings) -> QuantizationArgs:
    if not changes:
        return arguments
    fields = arguments.model_dump(exclude={"zp_dtype", "scale_dtype"}) | dict(changes)
    if "group_size" in changes and arguments.group_size != changes["group_size"]:
        fields |= {"strategy": None, "block_structure": None}
    return _validated(QuantizationArgs, fields, settings, next(iter(changes)))


def _validated(model: Any, fields: Mapping[str, Any], settings: Settings, key: str) -> Any:
    try:
        return model.model_validate(fields)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise settings.error(f"{'.'.join(map(str, first['loc'])) or key}: {first['msg']}", key) from None
    except (KeyError, NotImplementedError, TypeError) as error:
        raise settings.error(f"{key}: {error}", key) from None


def _describe_activations(arguments: QuantizationArgs | None) -> str:
    if arguments is None:
        return ""
    strategy = getattr(arguments.strategy, "value", arguments.strategy)
    number_type = getattr(arguments.type, "value", arguments.type)
    granularity = f"group of {arguments.group_size}" if arguments.group_size else strategy
    return f"{number_type}{arguments.num_bits} per {granularity}"
