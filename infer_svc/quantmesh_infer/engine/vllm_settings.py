"""Starts vLLM's own engine, with a model's options put in its words."""

import dataclasses
import os
from typing import Any

from quantmesh_infer.model.decoder import rope_switches
from quantmesh_protos import limits
from quantmesh_protos.entry import Entry
from quantmesh_protos.errors import QuantmeshError, invalid
from quantmesh_protos.options import ModelOptions
from quantmesh_protos.validation import suggest

# Left alone, vLLM reports its use, and finds its address by a route to a public host. The user's variables win.
_DEFAULT_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_LOGGING_LEVEL": "WARNING",
    # This process has threads, so it must not fork.
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
}
# These options have the same name and meaning in vLLM.
_SAME_OPTIONS = {"dtype", "tensor_parallel_size", "trust_remote_code", "max_num_seqs", "kv_cache_memory_bytes"}
# vLLM needs these as well when it reads the checkpoint itself.
_CHECKPOINT_OPTIONS = {"model", "revision", "tokenizer", "quantization", "load_format"}
# To vLLM, this `max_model_len` means as much as fits.
_AS_LONG_AS_FITS = -1


def engine_arguments(entry: Entry, options: ModelOptions) -> dict[str, Any]:
    """Gives the keyword arguments of vLLM's `EngineArgs`."""
    arguments = options.model_dump(include=_SAME_OPTIONS) | {
        "max_model_len": _context_length(entry, options),
        "gpu_memory_utilization": options.gpu_memory_utilization,
        "distributed_executor_backend": "uni" if options.tensor_parallel_size == 1 else "mp",
        "structured_outputs_config": {"backend": "guidance"},
        # The gateway has already applied the model's own generation config.
        "generation_config": "vllm",
        "scheduling_policy": "priority",
        "max_logprobs": limits.LOGPROBS,
        "disable_log_stats": True,
    }
    if options.kv_cache_dtype != "auto":
        arguments["kv_cache_dtype"] = options.kv_cache_dtype
    if not options.enable_prefix_caching:
        arguments["enable_prefix_caching"] = False
    if entry.manifest.passed_through:
        arguments |= options.model_dump(include=_CHECKPOINT_OPTIONS)
        arguments["model"] = os.path.expanduser(options.model)
    else:
        arguments |= {"model": str(entry.path), "load_format": "quantmesh"}
    return arguments | (options.engine_kwargs or {})


def start_vllm(entry: Entry, options: ModelOptions) -> Any:
    """Gives vLLM's `LLMEngine`. Its scheduler runs in this process, so a killed worker leaves nothing behind."""
    # vLLM reads its variables when it is imported.
    for name, value in _DEFAULT_ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    if options.threads:
        os.environ["OMP_NUM_THREADS"] = str(options.threads)
    from vllm import EngineArgs, LLMEngine
    from vllm.config import StructuredOutputsConfig
    from vllm.platforms import current_platform

    if current_platform.device_type != options.device:
        found = f"runs on {current_platform.device_type}" if current_platform.device_type else "finds no GPU"
        raise invalid("engine", f"this build of vLLM {found}, and the device is {options.device}; try --engine native")
    arguments = engine_arguments(entry, options)
    known = {field.name for field in dataclasses.fields(EngineArgs)}
    for name in arguments:
        if name not in known:
            raise invalid("engine_kwargs", f"vLLM has no argument {name!r}; {suggest(name, known)}")
    try:
        arguments["structured_outputs_config"] = StructuredOutputsConfig(**arguments["structured_outputs_config"])
        return LLMEngine.from_engine_args(EngineArgs(**arguments))
    except Exception as error:
        # vLLM raises errors of many kinds, and another attempt would end the same way.
        raise QuantmeshError(f"vLLM cannot start {options.model}: {error!s:.1000}") from error


def _context_length(entry: Entry, options: ModelOptions) -> int:
    """Keeps the context within LongRoPE's short factors.

    If its context is long, vLLM takes the long factors for every sequence, which is wrong for short ones.
    """
    switches = rope_switches(entry.manifest.spec)
    if not switches:
        return options.max_model_len or _AS_LONG_AS_FITS
    if (options.max_model_len or 0) > switches[0]:
        reason = f"beyond {switches[0]}, vLLM gives short prompts LongRoPE's long factors"
        raise invalid("max_model_len", f"{reason}; lower it, or give --engine native")
    return options.max_model_len or switches[0]
