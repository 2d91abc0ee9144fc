"""Asks `gpu_check.py` about the GPUs in a child process, because a driver or a compiler can crash or hang.

A good answer is remembered until the machine restarts, since the child takes seconds to import torch.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from quantmesh_infer.engine.backends import gpu_records

_COUNT_SECONDS = 120
CHECK_SECONDS = 300


@dataclass(frozen=True)
class Answer:
    gpus: int = 0
    problem: str = ""  # one sentence, without a capital or a full stop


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
    # Files, not pipes: a stuck compiler would hold a pipe open, and libraries print what they like.
    with tempfile.TemporaryDirectory(prefix="quantmesh-gpu-") as folder:
        answer, log = Path(folder, "answer"), Path(folder, "log")
        question = json.dumps({"indexes": list(indexes), "dtypes": list(dtypes)})
        command = [sys.executable, "-P", "-m", "quantmesh_infer.engine.backends.gpu_check", question, str(answer)]
        with log.open("wb") as output:
            child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, process_group=0)
        try:
            status = child.wait(seconds)
        except subprocess.TimeoutExpired:
            return Answer(problem=f"{job} did not end within {seconds:g} seconds")
        finally:
            if child.returncode is None:
                os.killpg(child.pid, signal.SIGKILL)  # with no wait, since a process stuck in a driver may never end
        if status == 0:
            return Answer(**json.loads(answer.read_text()))
        ending = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        last_words = log.read_text(errors="replace").strip().splitlines()[-1:]
        return Answer(problem=": ".join([f"{job} crashed ({ending})", *last_words]))
