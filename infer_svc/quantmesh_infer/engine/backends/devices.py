"""Settles which device a model runs on, and says what is missing for it."""

import contextlib
import functools
import os
from importlib.util import find_spec
from typing import TypeVar

from quantmesh_infer.engine.backends import gpu_probe, visible_gpus
from quantmesh_kernels.ops import UnsupportedOpError
from quantmesh_protos.errors import QuantmeshError, invalid
from quantmesh_protos.options import ModelOptions
from quantmesh_protos.v1.model_pb2 import Manifest

Options = TypeVar("Options", bound=ModelOptions)

_DRIVER_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # NVIDIA's, AMD's, and WSL's
_GET_TRITON = "install Triton with: pip install triton"
_INTERPRETED_GPUS = 2


def _interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def _auto_takes_gpus() -> bool:
    """Triton's interpreter is far slower than the CPU back end, so `auto` takes it only when a test asks for that."""
    return not _interpreted() or os.environ.get("QUANTMESH_TEST_AUTO_GPU") == "1"


@functools.cache
def _find_gpus() -> gpu_probe.Answer:
    """Counts this machine's GPUs. Without a driver it does not wait for torch to import."""
    return gpu_probe.count() if any(map(os.path.exists, _DRIVER_FILES)) else gpu_probe.Answer()


def count_gpus() -> int:
    """The GPUs that torch can reach on this machine."""
    return _INTERPRETED_GPUS if _interpreted() else _find_gpus().gpus


def gpu_problem(options: ModelOptions) -> str:
    """Says why the model cannot run on this process's GPUs, or gives "". If it can, this rank's card is open."""
    dtypes: list[str] = ["bfloat16" if options.dtype == "auto" else options.dtype]
    if options.engine == "vllm":
        dtypes = []  # it has kernels of its own, which also run on older cards
    problem = gpu_probe.check(visible_gpus.own_gpus() or range(options.tensor_parallel_size), dtypes).problem
    return problem or ("" if options.engine == "vllm" else open_card())


def open_card() -> str:
    """Opens this process's card for the native engine, and says what has kept it from that."""
    try:
        from quantmesh_infer.engine.backends import gpu

        gpu.warm_up()
    except RuntimeError as error:
        return f"the GPU cannot be opened: {str(error).splitlines()[0]}"
    return ""


def compile_ahead(manifest: Manifest, options: ModelOptions, rank: int) -> None:
    """Compiles a rank's kernels while its weights are converted. Whatever fails here fails again when it starts."""
    from quantmesh_infer.engine.backends import gpu

    with contextlib.suppress(QuantmeshError, UnsupportedOpError):
        gpu.compile_ahead(manifest, options, rank)


def fall_back(options: Options, problem: str) -> tuple[Options, str]:
    """For `--device auto`, the options for the CPU and a notice. For `--device cuda`, it raises the problem."""
    if options.device == "cuda":
        raise invalid("device", f"{problem}; --device cpu runs without the GPU")
    return options.model_copy(update={"device": "cpu"}), f"The model runs on the CPU: {problem}"


def settle(options: Options, gpus: int, may_grow: bool = False) -> tuple[Options, list[str]]:
    """The options with a definite device, and notices. A cluster that `may_grow` can still get the GPUs it lacks."""
    if options.engine == "vllm" and not find_spec("vllm"):
        raise invalid("engine", "vLLM is not installed; in quantmesh's source folder, run: pip install '.[vllm]'")
    device, notices = options.device, []
    if device != "cpu" and not gpus and not (device == "cuda" and may_grow) and (problem := _find_gpus().problem):
        options, notice = fall_back(options, problem)
        device, notices = "cpu", [notice]
    elif device == "auto" and options.kv_cache_dtype == "int8":
        device, notices = "cpu", ["The model runs on the CPU, since a GPU has no int8 KV cache"] if gpus else []
    elif device == "auto":
        wanted = options.tensor_parallel_size
        device = "cuda" if gpus >= wanted and _auto_takes_gpus() else "cpu"
        if device == "cuda" and not find_spec("triton"):
            device, notices = "cpu", [f"The model runs on the CPU; to use the GPU, {_GET_TRITON}"]
        elif device == "cpu" and gpus and _auto_takes_gpus():
            notices = [f"The model runs on the CPU: its {wanted} ranks need a GPU each, and there are {gpus}"]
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
