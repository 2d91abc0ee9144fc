"""The Triton back end: on a GPU if there is one, and otherwise in the interpreter."""

from quantmesh_kernels.gpu.device import open_device
from quantmesh_kernels.gpu.step import compile_step

# Relative errors of one op. Each rounding to 16 bits adds about a third of the type's last place.
TOLERANCE = {"float32": 2e-6, "float16": 1e-3, "bfloat16": 8e-3}


def on_gpu(dtype, group=None):
    return lambda describe, settings: compile_step(describe, settings, open_device(dtype), group)
