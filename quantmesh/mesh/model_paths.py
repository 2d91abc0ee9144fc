"""Knows which of a model's options may name a local file."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from quantmesh_protos.options import DeployOptions

# Such a function returns the absolute path that an option's value names. A Hub id or a template comes back as is.
Locate = Callable[[str], str]


def in_working_folder(name: str) -> str:
    path = os.path.expanduser(name)
    return os.path.abspath(path) if os.path.exists(path) else name


def with_whole_paths(options: DeployOptions, locate: Locate = in_working_folder) -> DeployOptions:
    """Makes local paths absolute, since the loader has another working folder.

    The model keeps the name that it was typed with.
    """

    def located(values: Mapping[str, Any], *keys: str) -> dict[str, str]:
        return {key: locate(values[key]) for key in keys if isinstance(values.get(key), str)}

    changes: dict[str, Any] = located(dict(options), "model", "tokenizer", "chat_template", "mmproj")
    if options.speculative_config:
        changes["speculative_config"] = options.speculative_config | located(options.speculative_config, "model")
    if options.quant_kwargs and options.calibration != "self":
        changes["quant_kwargs"] = options.quant_kwargs | located(options.quant_kwargs, "calibration")
    if options.lora_modules:
        changes["lora_modules"] = options.lora_modules | located(options.lora_modules, *options.lora_modules)
    return options.model_copy(update=changes | {"served_model_name": options.served_model_name or options.model})
