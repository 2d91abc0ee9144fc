"""Settles which device a model runs on, and says what is missing for it."""

import os
from importlib.util import find_spec
from typing import TypeVar

from quantmesh_protos.errors import invalid
from quantmesh_protos.options import ModelOptions

Options = TypeVar("Options", bound=ModelOptions)

_DRIVER_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # NVIDIA's, AMD's, and WSL's
_INTERPRETED_GPUS = 2
_GET_TRITON = "install Triton with: pip install 'quantmesh[gpu]'"


def _interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def count_gpus() -> int:
    """A machine without a driver does not wait for torch to import."""
    if _interpreted():
        return _INTERPRETED_GPUS
    if not any(map(os.path.exists, _DRIVER_FILES)):
        return 0
    import torch

    return torch.cuda.device_count()


def settle(options: Options, gpus: int, taken: int = 0, may_grow: bool = False) -> tuple[Options, list[str]]:
    """The options with a definite device, and notices. A cluster that `may_grow` can still get the GPUs it lacks."""
    if options.engine == "vllm" and not find_spec("vllm"):
        raise invalid("engine", "vLLM is not installed; install it with: pip install 'quantmesh[vllm]'")
    device, notices = options.device, []
    if device == "auto" and options.kv_cache_dtype == "int8":
        device, notices = "cpu", ["The model runs on the CPU, since a GPU has no int8 KV cache"] if gpus else []
    elif device == "auto":
        wanted = options.tensor_parallel_size * getattr(options, "replicas", 1)
        device = "cuda" if gpus - taken >= wanted and not _interpreted() else "cpu"
        if device == "cuda" and not find_spec("triton"):
            device, notices = "cpu", [f"The model runs on the CPU; to use the GPU, {_GET_TRITON}"]
        elif device == "cpu" and gpus and not _interpreted():
            notices = [f"The model runs on the CPU: its {wanted} ranks need a GPU each, and {gpus - taken} are free"]
    elif device == "cuda":
        if not find_spec("triton"):
            raise invalid("device", f"cuda needs a GPU and Triton; {_GET_TRITON}")
        if not gpus and not may_grow:
            raise invalid(
                "device", "no GPU was found; install its driver and a CUDA or ROCm build of torch, or give --device cpu"
            )
        if gpus < options.tensor_parallel_size and not may_grow:
            raise invalid("tensor_parallel_size", f"each rank needs a GPU of its own, and there are {gpus}")
    if options.kv_cache_dtype == "int8" and (device == "cuda" or options.engine == "vllm"):
        raise invalid("kv_cache_dtype", "int8 needs the native engine on a CPU; leave it out, or give --device cpu")
    return options.model_copy(update={"device": device}), notices
