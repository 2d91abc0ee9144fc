"""Asks `gpu_check.py` about the GPUs in a child process, because a driver or a compiler can crash or hang.

A good answer is remembered until the machine restarts, since the child takes seconds to import torch.
"""

import json
import signal
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from quantmesh_infer.engine.backends import gpu_records
from quantmesh_protos.runtime.child_process import ChildDiedError, ChildProcess, Output

# The module is only named here, since importing it would import torch.
_CHECK_MODULE = "quantmesh_infer.engine.backends.gpu_check"
_COUNT_SECONDS = 120
CHECK_SECONDS = 300


@dataclass(frozen=True)
class Answer:
    gpus: int = 0
    # This is one sentence without a capital or a full stop, so that it fits into a message.
    problem: str = ""


def count() -> Answer:
    """Counts the GPUs that torch can use. Where there are none, a problem says what keeps it from any."""
    return _ask("the search for GPUs", [], [], _COUNT_SECONDS)


def check(indexes: Sequence[int], dtypes: Sequence[str]) -> Answer:
    """Opens each of these GPUs, and checks the kernels on it in each of these types."""
    return _ask("the GPU's self-check", indexes, dtypes, CHECK_SECONDS)


def _ask(job: str, indexes: Sequence[int], dtypes: Sequence[str], seconds: float) -> Answer:
    record = gpu_records.boot_record(list(indexes), list(dtypes))
    if remembered := gpu_records.read(record):
        return Answer(**remembered)
    answer = _ask_child(job, indexes, dtypes, seconds)
    if answer.gpus and not answer.problem:
        gpu_records.write(record, asdict(answer))
    return answer


def _ask_child(job: str, indexes: Sequence[int], dtypes: Sequence[str], seconds: float) -> Answer:
    """Runs the child. If that hangs or crashes, the answer's problem says so, and calls the child's work `job`."""
    question = {"indexes": list(indexes), "dtypes": list(dtypes)}
    with ChildProcess(_CHECK_MODULE, output=Output.CAPTURE) as child:
        child.send(json.dumps(question).encode())
        try:
            return Answer(**json.loads(child.receive(seconds)))
        except TimeoutError:
            return Answer(problem=f"{job} did not end within {seconds:g} seconds")
        except ChildDiedError as death:
            ending = signal.strsignal(-death.status) if death.status < 0 else f"exit status {death.status}"
            last_line = death.output.decode(errors="replace").strip().splitlines()[-1:]
            return Answer(problem=": ".join([f"{job} crashed ({ending})", *last_line]))
