"""Chooses the device that a model runs on, and says what is missing for a GPU.

The device is chosen before the load, because the loader packs the weights for it, and the loader never changes it. Both
back ends run every family and every format, so the choice needs only the options: the number of ranks, and the type of
the KV cache.

The choice has two parts, since the controller counts a cluster's GPUs but only a worker can open one. `choose_device`
decides from the count, `gpu_problem` checks the card where the rank will run, and `fall_back_to_cpu` applies a failed
check. `choose_local_device` does all three for a model that runs in this process.
"""

import contextlib
import functools
import os
from importlib.util import find_spec
from typing import TypeVar

from quantmesh_infer.engine.backends import gpu_probe, visible_gpus
from quantmesh_kernels.ops import UnsupportedOpError
from quantmesh_protos.errors import QuantmeshError, invalid
from quantmesh_protos.options import ModelOptions
from quantmesh_protos.runtime import memory
from quantmesh_protos.v1.model_pb2 import Manifest

_INTEGER_CACHES = ("int16", "int8")

Options = TypeVar("Options", bound=ModelOptions)

# These belong to NVIDIA's driver, AMD's and WSL's.
_DRIVER_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")
_INSTALL_TRITON = "install Triton with: pip install triton"
# Triton's interpreter stands in for this many GPUs.
_INTERPRETED_GPUS = 2


def choose_device(options: Options, gpus: int, may_grow: bool = False) -> tuple[Options, list[str]]:
    """Gives the options with a definite device, and notices. A cluster that `may_grow` can still get more GPUs."""
    if options.engine == "vllm" and not find_spec("vllm"):
        raise invalid("engine", "vLLM is not installed; in quantmesh's source folder, run: pip install '.[vllm]'")
    waits_for_gpus = options.device == "cuda" and may_grow
    notice = ""
    if options.device == "cpu":
        device = "cpu"
    elif not gpus and not waits_for_gpus and (driver_problem := _find_gpus().problem):
        device = "cpu"
        _, notice = fall_back_to_cpu(options, driver_problem)
    elif options.device == "auto":
        device, notice = _automatic_device(options, gpus)
    else:
        device = "cuda"
        _require_gpus(options, gpus, may_grow)
    if options.kv_cache_dtype in _INTEGER_CACHES and (device == "cuda" or options.engine == "vllm"):
        problem = f"{options.kv_cache_dtype} needs the native engine on a CPU; leave it out, or give --device cpu"
        raise invalid("kv_cache_dtype", problem)
    return options.model_copy(update={"device": device}), [notice] if notice else []


def choose_local_device(options: Options) -> tuple[Options, list[str]]:
    """Chooses a device that has been found to work in this process. Gives the options with it, and notices."""
    gpus = 0 if options.device == "cpu" else count_gpus()
    chosen, notices = choose_device(options, gpus)
    if chosen.device == "cuda" and (problem := gpu_problem(chosen)):
        chosen, notice = fall_back_to_cpu(options, problem)
        notices.append(notice)
    return chosen, notices


def fall_back_to_cpu(options: Options, problem: str) -> tuple[Options, str]:
    """Under `--device auto`, gives the options for the CPU and a notice. Under `--device cuda`, raises the problem."""
    if options.device == "cuda":
        raise invalid("device", f"{problem}; --device cpu runs without the GPU")
    return options.model_copy(update={"device": "cpu"}), f"The model runs on the CPU: {problem}"


def count_gpus() -> int:
    """Counts the GPUs that torch can reach on this machine."""
    return _INTERPRETED_GPUS if _is_interpreted() else _find_gpus().gpus


def gpu_problem(options: ModelOptions) -> str:
    """Says why the model cannot run on this process's GPUs, or gives "". If it can, this rank's card is left open."""
    indexes = visible_gpus.assigned_gpus() or range(options.world_size)
    if options.engine == "vllm":
        # vLLM brings kernels of its own, which also run on older cards, so ours need no check.
        return gpu_probe.check(indexes, []).problem
    dtype = "bfloat16" if options.dtype == "auto" else options.dtype
    return gpu_probe.check(indexes, [dtype]).problem or open_card()


def open_card() -> str:
    """Opens this process's card for the native engine. Gives the reason if that fails, and otherwise ""."""
    try:
        from quantmesh_infer.engine.backends import gpu

        gpu.warm_up()
    except RuntimeError as error:
        return f"the GPU cannot be opened: {str(error).splitlines()[0]}"
    return ""


def memory_bytes(options: ModelOptions) -> int:
    """Gives the size of the memory that this process's rank keeps its weights in."""
    if options.device != "cuda" or _is_interpreted():
        return memory.measure().total
    import torch

    return int(torch.cuda.get_device_properties(visible_gpus.gpu_index(0)).total_memory)


def compile_ahead(manifest: Manifest, options: ModelOptions, rank: int) -> None:
    """Compiles a rank's kernels while its weights are converted. Whatever fails here fails again when it starts."""
    from quantmesh_infer.engine.backends import gpu

    with contextlib.suppress(QuantmeshError, UnsupportedOpError):
        gpu.compile_ahead(manifest, options, rank)


def _automatic_device(options: ModelOptions, gpus: int) -> tuple[str, str]:
    """Resolves `--device auto`. Gives the device, and a notice if there are GPUs that the model cannot use."""
    ranks = options.world_size
    if not gpus:
        return "cpu", ""
    if options.kv_cache_dtype in _INTEGER_CACHES:
        return "cpu", f"The model runs on the CPU, since a GPU has no {options.kv_cache_dtype} KV cache"
    if _is_interpreted() and os.environ.get("QUANTMESH_TEST_AUTO_GPU") != "1":
        # Triton's interpreter is far slower than the CPU back end, so it is taken only when a test asks for it.
        return "cpu", ""
    if gpus < ranks:
        return "cpu", f"The model runs on the CPU: its {ranks} ranks need a GPU each, and there are {gpus}"
    if not find_spec("triton"):
        return "cpu", f"The model runs on the CPU; to use the GPU, {_INSTALL_TRITON}"
    return "cuda", ""


def _require_gpus(options: ModelOptions, gpus: int, may_grow: bool) -> None:
    """Refuses `--device cuda` if Triton is missing, or if there are too few GPUs and no more can come."""
    if not find_spec("triton"):
        raise invalid("device", f"cuda needs a GPU and Triton; {_INSTALL_TRITON}")
    if may_grow:
        return
    if not gpus:
        raise invalid(
            "device", "no GPU was found; install its driver and a CUDA or ROCm build of torch, or give --device cpu"
        )
    if gpus < options.world_size:
        option = "pipeline_parallel_size" if gpus >= options.tensor_parallel_size else "tensor_parallel_size"
        raise invalid(option, f"each rank needs a GPU of its own, and there are {gpus}")


def _is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


@functools.cache
def _find_gpus() -> gpu_probe.Answer:
    """Counts this machine's GPUs. Without a driver it answers at once, and does not wait for torch to import."""
    has_driver = any(os.path.exists(path) for path in _DRIVER_FILES)
    return gpu_probe.count() if has_driver else gpu_probe.Answer()
