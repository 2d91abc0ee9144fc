"""Runs the loader for a vLLM that someone else starts."""

import atexit
import os
from pathlib import Path
from typing import Any

from vllm.logger import init_logger
from vllm.platforms import current_platform

from quantmesh.vllm_plugin import NAME
from quantmesh_loader.job import LoadJob
from quantmesh_protos.entry import MANIFEST_FILE, Entry
from quantmesh_protos.errors import invalid
from quantmesh_protos.options import ModelOptions
from quantmesh_protos.validation import suggest

logger = init_logger(f"vllm.{NAME}")

# These are the keys that `model_loader_extra_config` may have.
_EXTRAS = ("quantization", "quant_kwargs", "store")
_DTYPES = {"half": "float16", "float": "float32"}


def point_at_store(arguments: Any) -> None:
    """Changes `EngineArgs` to name the model's entry, which is held until the process ends."""
    if (Path(arguments.model) / MANIFEST_FILE).exists():
        return
    extras = dict(arguments.model_loader_extra_config or {})
    for key in extras.keys() - _EXTRAS:
        raise invalid("model_loader_extra_config", f"{NAME} has no option {key!r}; {suggest(key, _EXTRAS)}")
    store = extras.pop("store", os.environ.get("QUANTMESH_STORE"))
    options = _model_options(arguments, extras)
    with LoadJob(options, store) as job:
        *_, last = job.events()
        entry = Entry(Path(last.loaded.path))
    atexit.register(entry.close)
    for notice in entry.manifest.notices:
        logger.info("%s", notice)
    arguments.model_loader_extra_config = {}
    if entry.manifest.passed_through:
        arguments.load_format = "auto"
        arguments.quantization = options.quantization
    else:
        arguments.served_model_name = arguments.served_model_name or arguments.model
        arguments.model = str(entry.path)
        arguments.tokenizer = str(entry.path)
        arguments.load_format = NAME
        arguments.quantization = None
        arguments.revision = None


def _model_options(arguments: Any, extras: dict[str, Any]) -> ModelOptions:
    """Translates vLLM's `EngineArgs` into the options of a load."""
    dtype = str(arguments.dtype).removeprefix("torch.")
    wants_our_kernels = arguments.quantization == NAME
    given: dict[str, Any] = {
        "quantization": None if wants_our_kernels else arguments.quantization,
        "dtype": _DTYPES.get(dtype, dtype),
    }
    return ModelOptions(
        **given | extras,
        model=arguments.model,
        revision=arguments.revision,
        tokenizer=None if arguments.tokenizer == arguments.model else arguments.tokenizer,
        tensor_parallel_size=arguments.tensor_parallel_size,
        trust_remote_code=arguments.trust_remote_code,
        device=current_platform.device_type,
        engine="vllm",
        engine_kwargs={"quantization": NAME} if wants_our_kernels else None,
    )
