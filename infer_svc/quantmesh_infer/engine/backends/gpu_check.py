"""Finds out whether this machine's GPUs can run the Triton back end. `gpu_probe.py` runs it as a child process.

The parent sends the arguments of `examine` as JSON, and gets its `Answer` back.

A pass of the kernels' self-check is remembered as a file in the user's cache folder. A failure is not.
"""

import dataclasses
import json
import os
import shutil
import signal
import sysconfig
import warnings
from collections.abc import Sequence
from pathlib import Path

import torch

from quantmesh_infer.engine.backends import gpu_records
from quantmesh_infer.engine.backends.gpu_probe import CHECK_SECONDS, Answer
from quantmesh_protos.runtime.child_process import ParentConnection

# This is the compute capability of the oldest NVIDIA cards that the kernels run on.
_AMPERE = (8, 0)


def examine(indexes: Sequence[int], dtypes: Sequence[str]) -> Answer:
    """Counts the GPUs, and names the first problem with those of `indexes`. No `dtypes` means no kernels to check."""
    if os.environ.get("TRITON_INTERPRET") == "1" and indexes:
        return Answer(len(indexes), _check_kernels("Triton's interpreter", dtypes))
    found = _count()
    if found.problem:
        return found
    for index in indexes:
        if index >= found.gpus:
            return Answer(found.gpus, f"a rank needs GPU {index}, and torch finds {found.gpus} GPUs")
        if problem := _check_card(index, dtypes):
            return Answer(found.gpus, problem)
    return found


def _count() -> Answer:
    if not torch.backends.cuda.is_built():
        return Answer(problem=f"torch {torch.__version__} is built without CUDA or ROCm, so it cannot use a GPU")
    # torch only warns of a driver that is too old or broken, and `device_count` would still count its cards.
    with warnings.catch_warnings(record=True, action="always") as caught:
        if torch.cuda.is_available():
            return Answer(torch.cuda.device_count())
    if not caught:
        return Answer()
    warning = str(caught[0].message).removeprefix("CUDA initialization: ").split(". ")[0]
    built_for = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    return Answer(problem=f"the GPU's driver does not work with this torch, which needs {built_for}: {warning}")


def _check_card(index: int, dtypes: Sequence[str]) -> str:
    try:
        torch.cuda.set_device(index)
        name = torch.cuda.get_device_name(index)
        capability = torch.cuda.get_device_capability(index)
    except RuntimeError as error:
        return f"GPU {index} cannot be opened: {_summary(error)}"
    if dtypes and not torch.version.hip and capability < _AMPERE:
        return f"{name} is older than Ampere, the first generation that the kernels run on"
    return _check_kernels(name, dtypes)


def _check_kernels(card: str, dtypes: Sequence[str]) -> str:
    """Runs the self-check on the current device, in each type that has not passed on such a card before."""
    for dtype in dtypes:
        try:
            from quantmesh_kernels.gpu.device import open_device
            from quantmesh_kernels.gpu.self_check import find_mismatch

            # Triton builds its C module here, unless its cache has it.
            device = open_device(dtype)
        except Exception as error:
            return _missing_build_tool() or f"Triton cannot start on {card}: {_summary(error)}"
        record = gpu_records.card_record(card, dtype)
        if gpu_records.read(record):
            continue
        try:
            failure = find_mismatch(device)
        except Exception as error:
            failure = _summary(error)
        if failure:
            return f"the kernels failed their {dtype} self-check on {card}: {failure}"
        gpu_records.write(record, True)
    return ""


def _missing_build_tool() -> str:
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        return f"Triton needs a C compiler, and {compilers[0]} is not installed (Debian's packages: gcc, libc6-dev)"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Triton needs Python's headers, and Python.h is not installed (Debian's package: python3-dev)"
    return ""


def _summary(error: BaseException) -> str:
    """Describes the root cause in one line. Triton's errors begin with quoted source, and keep their message apart."""
    while error.__cause__:
        error = error.__cause__
    lines = str(getattr(error, "error_message", None) or error).strip().splitlines()
    return ": ".join([type(error).__name__, *lines[:1]])


def main() -> None:
    # The parent kills a check that hangs. This alarm ends one that has outlived its parent.
    signal.alarm(2 * CHECK_SECONDS)
    parent = ParentConnection()
    answer = examine(**json.loads(parent.receive()))
    parent.send(json.dumps(dataclasses.asdict(answer)).encode())


if __name__ == "__main__":
    main()
