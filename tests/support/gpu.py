"""The Triton back end: on a GPU if there is one, and otherwise in the interpreter."""

import os

from quantmesh_kernels.gpu.device import open_device
from quantmesh_kernels.gpu.step import compile_step

# Relative errors of one op. Each rounding to 16 bits adds about a third of the type's last place.
TOLERANCE = {"float32": 2e-6, "float16": 1e-3, "bfloat16": 8e-3}


def on_gpu(dtype, group=None):
    return lambda describe, settings: compile_step(describe, settings, open_device(dtype), group)


# What a faulty card or compiler does in place of the interpreter's matrix product.
FAULTS = {
    "wrong": "return dot(self, a, TensorHandle(b.data[::-1], b.dtype), *rest)",
    "crash": "os.kill(os.getpid(), signal.SIGSEGV)",
    "hang": "signal.pause()",
    "error": "raise RuntimeError('PTX assembly aborted')",
}
_FAULTY_TRITON = """
import os, signal, sys

if "quantmesh_infer.gpu_check" in sys.orig_argv:
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    dot = InterpreterBuilder.create_dot

    def faulty_dot(self, a, b, *rest):
        {fault}

    InterpreterBuilder.create_dot = faulty_dot
"""


def stand_in_gpus(folder, fault=None):
    """Variables under which `--device auto` takes the interpreted GPUs, and no earlier self-check is remembered.

    With one of `FAULTS`, Triton's interpreter has that fault in the process that runs the self-check.
    """
    variables = {"TRITON_INTERPRET": "1", "QUANTMESH_TEST_AUTO_GPU": "1", "XDG_CACHE_HOME": str(folder / "cache")}
    if fault:
        (folder / "sitecustomize.py").write_text(_FAULTY_TRITON.format(fault=FAULTS[fault]))
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    return variables
