"""Settles which device a model runs on, and says what is missing for it."""

import functools
import os
from collections.abc import Sequence
from importlib.util import find_spec
from typing import TypeVar

from quantmesh_infer.engine import gpu_probe
from quantmesh_protos.errors import invalid
from quantmesh_protos.options import ModelOptions

Options = TypeVar("Options", bound=ModelOptions)

_DRIVER_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # NVIDIA's, AMD's, and WSL's
_GET_TRITON = "install Triton with: pip install triton"
_NO_SPECULATION = "a GPU's logits depend on the batch, so speculation there could change the text"
_OWN_GPUS = "QUANTMESH_OWN_GPUS"  # which of the visible GPUs are this worker's, by index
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


def show_gpus(own: Sequence[str], on_node: Sequence[str]) -> None:
    """Lets this worker see the GPUs of all its replica's workers on this node, and notes which are its own.

    Both are Ray's ids. Ray shows an actor only its own GPUs, and NCCL can then fail to map its neighbours' memory.
    CUDA reads the variables once, so nothing in this process may have used it yet.
    """
    if own:
        visible = list(dict.fromkeys(map(str, on_node)))
        os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["HIP_VISIBLE_DEVICES"] = ",".join(visible)
        os.environ[_OWN_GPUS] = ",".join(str(visible.index(str(gpu))) for gpu in own)


def _own_gpus() -> list[int]:
    return [int(index) for index in os.environ.get(_OWN_GPUS, "").split(",") if index]


def gpu_index(rank: int) -> int:
    """The index of a rank's GPU. Without Ray, the ranks take the visible GPUs in order."""
    own = _own_gpus()
    return own[0] if own else rank


def gpu_problem(options: ModelOptions) -> str:
    """Why the model cannot run on this process's GPUs, or "" if it can. It blocks while a child process tries them."""
    dtypes: list[str] = ["float16", "bfloat16"] if options.dtype == "auto" else [options.dtype]
    if options.engine == "vllm":
        dtypes = []  # it has kernels of its own, which also run on older cards
    return gpu_probe.check(_own_gpus() or range(options.tensor_parallel_size), dtypes).problem


def fall_back(options: Options, problem: str) -> tuple[Options, str]:
    """For `--device auto`, the options for the CPU and a notice. For `--device cuda`, it raises the problem."""
    if options.device == "cuda":
        raise invalid("device", f"{problem}; --device cpu runs without the GPU")
    return options.model_copy(update={"device": "cpu"}), f"The model runs on the CPU: {problem}"


def settle(options: Options, gpus: int, taken: int = 0, may_grow: bool = False) -> tuple[Options, list[str]]:
    """The options with a definite device, and notices. A cluster that `may_grow` can still get the GPUs it lacks."""
    if options.engine == "vllm" and not find_spec("vllm"):
        raise invalid("engine", "vLLM is not installed; in quantmesh's source folder, run: pip install '.[vllm]'")
    device, notices = options.device, []
    if device != "cpu" and not gpus and not (device == "cuda" and may_grow) and (problem := _find_gpus().problem):
        options, notice = fall_back(options, problem)
        device, notices = "cpu", [notice]
    elif device == "auto" and options.kv_cache_dtype == "int8":
        device, notices = "cpu", ["The model runs on the CPU, since a GPU has no int8 KV cache"] if gpus else []
    elif device == "auto" and options.speculation.is_demanded:
        device, notices = "cpu", [f"The model runs on the CPU, since {_NO_SPECULATION}"] if gpus else []
    elif device == "auto":
        wanted = options.tensor_parallel_size * getattr(options, "replicas", 1)
        device = "cuda" if gpus - taken >= wanted and _auto_takes_gpus() else "cpu"
        if device == "cuda" and not find_spec("triton"):
            device, notices = "cpu", [f"The model runs on the CPU; to use the GPU, {_GET_TRITON}"]
        elif device == "cpu" and gpus and _auto_takes_gpus():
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
    if options.speculation.is_demanded and device == "cuda":
        raise invalid("speculative_config", f"{_NO_SPECULATION}; leave it out, or give --device cpu")
    return options.model_copy(update={"device": device}), notices
