"""The Triton back end: on a GPU if there is one, and otherwise in the interpreter."""

import os
import textwrap
from pathlib import Path

from quantmesh_kernels.gpu.device import open_device
from quantmesh_kernels.gpu.step import compile_step
from tests.support import quick_interpreter

SMALL = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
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
import os, signal
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

dot = InterpreterBuilder.create_dot

def faulty_dot(self, a, b, *rest):
    {fault}

InterpreterBuilder.create_dot = faulty_dot
"""
_FAKE_CARD = """
import torch, warnings

def is_available(warning={warning!r}):
    if warning:
        warnings.warn(warning)
    return not warning

torch.backends.cuda.is_built = lambda: True
torch.cuda.is_available = is_available
torch.cuda.device_count = lambda: 1
torch.cuda.set_device = torch.cuda.current_device = lambda *_: 0
torch.cuda.get_device_name = lambda _: {name!r}
torch.cuda.get_device_capability = lambda _: {capability!r}
"""


def _before_the_check(folder, program):
    """Gives variables under which the process that examines the GPUs, and no other, first runs a program."""
    guard = 'import sys\nif "quantmesh_infer.engine.backends.gpu_check" in sys.orig_argv:\n'
    folder.mkdir(exist_ok=True)
    (folder / "sitecustomize.py").write_text(guard + textwrap.indent(program, "    "))
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}


def quick_check(folder, program=""):
    """Gives variables under which the self-check has the quicker interpreter, and first runs a program."""
    speed_up = Path(quick_interpreter.__file__).read_text() + "\nspeed_up_interpreter()\n"
    return _before_the_check(folder, speed_up + program)


def stand_in_gpus(folder, fault=None):
    """Gives variables under which `--device auto` takes the interpreted GPUs, and `folder` remembers self-checks.

    With one of `FAULTS`, Triton's interpreter has that fault in the process that runs the self-check.
    """
    variables = {"TRITON_INTERPRET": "1", "QUANTMESH_TEST_AUTO_GPU": "1", "XDG_CACHE_HOME": str(folder / "cache")}
    program = _FAULTY_TRITON.format(fault=FAULTS[fault]) if fault else ""
    # Each fault gets another PYTHONPATH, so that no answer that was remembered for this boot stands in for the child.
    return variables | quick_check(folder / (fault or "sound"), program)


def fake_card(folder, name, capability, driver_warning=""):
    """Gives variables under which torch tells the check of this card. Nothing can run on it."""
    program = _FAKE_CARD.format(name=name, capability=capability, warning=driver_warning)
    return {"TRITON_INTERPRET": "0", **_before_the_check(folder, program)}
