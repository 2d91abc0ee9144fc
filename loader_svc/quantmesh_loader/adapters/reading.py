"""Reads PEFT folders and GGUF adapters into one form, and refuses whatever is more than plain LoRA."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from quantmesh_kernels.ops import Floats
from quantmesh_loader.readers.gguf.tensors import list_tensors
from quantmesh_loader.readers.hf.files import list_arrays
from quantmesh_loader.readers.hf.model import TEXT_PREFIXES
from quantmesh_loader.readers.hf.modules import Module
from quantmesh_loader.readers.hf.tower import AUDIO, VISION
from quantmesh_loader.settings import Settings
from quantmesh_loader.sources.gguf_header import read_header
from quantmesh_loader.sources.source import ADAPTER_CONFIG, Source
from quantmesh_loader.spec.family import Family
from quantmesh_protos.errors import InvalidArgumentError

MAX_RANK = 4096
_MERGE_ADVICE = "merge the adapter into its model instead"
_APPLIED_KEYS = "peft_type r lora_alpha use_rslora rank_pattern alpha_pattern bias init_lora_weights".split()

# These keys steer training, describe the files, or only choose the modules, which the tensors show anyway.
_IGNORED_KEYS = """
    auto_mapping base_model_name_or_path revision task_type inference_mode peft_version lora_dropout fan_in_fan_out
    target_modules exclude_modules layers_to_transform layers_pattern megatron_core qalora_group_size eva_config
    runtime_config ensure_weight_tying merge_weights velora_config monteclora_config
    unsloth_training_method unsloth_load_in_4bit
""".split()
# PEFT reads each of these only if init_lora_weights names its method, and that key is checked.
_IGNORED_KEYS += "loftq_config corda_config astra_config lora_ga_config".split()
# Any other value of init_lora_weights also changes the base model's weights.
_SUPPORTED_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
# VeLoRA and MonteCLoRA save state that only training reads.
_TRAINING_STATE = re.compile(r"\.lora_(velora_embed|monteclora_sampler)\b")
_FEATURE_NAMES = {"use_dora": "DoRA", "alora_invocation_tokens": "activated LoRA", "modules_to_save": "whole modules"}
_TEXT_PREFIX = re.compile(f"^({'|'.join(map(re.escape, TEXT_PREFIXES))})")
_PEFT_PREFIX = "base_model.model."
_PEFT_TENSOR = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
_GGUF_TENSOR = re.compile(r"(.+)\.weight\.lora_([ab])")


@dataclass(frozen=True)
class LowRank:
    """The delta `up @ down` that is added to a matrix. `down` is LoRA's A, and `up` is its B times the scale."""

    down: Floats
    up: Floats


def read_adapter(source: Source, family: Family) -> dict[str, LowRank]:
    """Returns the deltas by module, under the names of the adapter's own format."""
    # An overflow is refused below.
    with np.errstate(all="ignore"):
        deltas = _read_gguf(source, family) if source.is_gguf else _read_peft(source)
    for module, delta in deltas.items():
        if not (np.isfinite(delta.down).all() and np.isfinite(delta.up).all()):
            raise InvalidArgumentError(f"{source.name}: {module:.200} has values that are not finite")
    if not deltas:
        raise InvalidArgumentError(f"{source.name} changes no matrix of a text model")
    return deltas


def changes_tower(source: Source) -> bool:
    """Tells whether an adapter has trained a vision tower. One that was trained on text alone has only zeros in B."""
    arrays = {} if source.is_gguf else list_arrays(source.weights)
    in_tower = (name for name in arrays if VISION.match(name.removeprefix(_PEFT_PREFIX)))
    return any(
        ".lora_A." not in name and not _TRAINING_STATE.search(name) and arrays[name].map().any() for name in in_tower
    )


def _read_peft(source: Source) -> dict[str, LowRank]:
    config = Settings.from_json(source.path / ADAPTER_CONFIG)
    _check_config(config)
    arrays = list_arrays(source.weights)
    tensors = {}
    for name, array in list(arrays.items()):
        module = name.removeprefix(_PEFT_PREFIX)
        if VISION.match(module) or AUDIO.match(module) or _TRAINING_STATE.search(name):
            continue
        if len(array.shape) != 2 or 0 in array.shape:
            raise _unsupported_error(source, name)
        tensors[name] = Module(source.name, name, arrays).dense("", array.shape).read_floats()
    deltas = {}
    for module, (down, up) in _pair_up(source, tensors, _PEFT_TENSOR).items():
        rank = _for_module(config, "rank_pattern", "r", module).count("r", 8, most=MAX_RANK)
        if rank != len(down):
            raise config.error(f"it gives {module} the rank {rank}, and its tensors have {len(down)}")
        alpha = _for_module(config, "alpha_pattern", "lora_alpha", module).number("lora_alpha", 8)
        scale = alpha / (math.sqrt(rank) if config.get("use_rslora", bool, False) else rank)
        deltas[_TEXT_PREFIX.sub("model.", module)] = LowRank(down, up * np.float32(scale))
    return deltas


def _check_config(config: Settings) -> None:
    if (kind := config.get("peft_type", str)) != "LORA":
        raise config.error(f"peft_type {kind!r:.60} is not supported, only LORA is; {_MERGE_ADVICE}")
    for key, supported in (("bias", ("none",)), ("init_lora_weights", _SUPPORTED_INITIALIZATIONS)):
        value = config.values.get(key)
        if value is not None and (value.lower() if isinstance(value, str) else value) not in supported:
            raise config.error(f"{key}={value!r:.60} changes the base model, and is not supported; {_MERGE_ADVICE}")
    for key, value in config.values.items():
        if value and key not in (*_APPLIED_KEYS, *_IGNORED_KEYS):
            feature = f" ({_FEATURE_NAMES[key]})" if key in _FEATURE_NAMES else ""
            raise config.error(f"{key:.60}{feature} is not supported; {_MERGE_ADVICE}")


def _for_module(config: Settings, patterns: str, key: str, module: str) -> Settings:
    """Returns the settings that hold a module's value of a key. The first pattern to match its name's end counts."""
    for pattern, value in config.get(patterns, dict, {}).items():
        try:
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return Settings(f"{config.origin}: {patterns}", {key: value})
        except re.error as error:
            raise config.error(f"{patterns} has {pattern!r:.60}, which is no pattern: {error}") from None
    return config


def _read_gguf(source: Source, family: Family) -> dict[str, LowRank]:
    header = read_header(source.path)
    metadata = header.metadata
    if metadata.values.get("adapter.type") != "lora":
        raise metadata.error("this file is no LoRA adapter: its adapter.type is not lora")
    if "adapter.alora.invocation_tokens" in metadata:
        raise metadata.error("adapter.alora.invocation_tokens (activated LoRA) is not supported")
    architecture = metadata.get("general.architecture", str)
    if not family.gguf or architecture not in (family.gguf.architecture, *family.gguf.also_named):
        raise metadata.error(f"this adapter is for a {architecture!r:.60} model, and not for {family.model_type!r}")
    tensors = {name: tensor.read_floats() for name, tensor in list_tensors([header], False).items()}
    alpha = metadata.number("adapter.lora.alpha", 0)
    deltas = {}
    for module, (down, up) in _pair_up(source, tensors, _GGUF_TENSOR).items():
        # As in llama.cpp, an adapter without an alpha is not scaled.
        scale = alpha / len(down) or 1
        deltas[module] = LowRank(down, up * np.float32(scale))
    return deltas


def _pair_up(
    source: Source, tensors: Mapping[str, Floats], pattern: re.Pattern[str]
) -> dict[str, tuple[Floats, Floats]]:
    """Returns each module's A and B. The pattern's groups are the module and that letter."""
    halves: dict[str, dict[str, Floats]] = {}
    for name, values in tensors.items():
        match = pattern.fullmatch(name)
        if not match or values.ndim != 2:
            raise _unsupported_error(source, name)
        halves.setdefault(match[1], {})[match[2].lower()] = values
    for module, pair in halves.items():
        if len(pair) < 2 or not 1 <= len(pair["a"]) == pair["b"].shape[1] <= MAX_RANK:
            raise InvalidArgumentError(f"{source.name}: {module:.200} needs a lora_A and a lora_B of one rank")
    return {module: (pair["a"], pair["b"]) for module, pair in halves.items()}


def _unsupported_error(source: Source, tensor: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"{source.name}: the tensor {tensor:.200} is not supported; {_MERGE_ADVICE}")
