"""A back end that runs on the NEON kernels, in an Arm Python under QEMU. `make test-arm` builds what it needs.

A description is recorded here, and its calls are replayed there.
"""

import atexit
import functools
import pickle
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from quantmesh_kernels.ops import Routes

ROOT = Path(__file__).parents[2]


class Value(NamedTuple):
    """Stands for the result of a recorded call, or for one part of that result."""

    call: int
    part: int | None = None


class Recorder:
    def __init__(self):
        self.calls = []

    def __getattr__(self, op):
        def record(*arguments):
            self.calls.append((op, arguments))
            call = len(self.calls) - 1
            if op == "route":
                return Routes(Value(call, 0), Value(call, 1))
            return [Value(call, part) for part in range(len(arguments[1]))] if op == "linear" else Value(call)

        return record


@functools.cache
def emulator():
    command = ["qemu-aarch64", "-L", ROOT / ".cache/arm/root", ROOT / ".cache/arm/root/usr/bin/python3"]
    command += ["-c", "from tests.support import arm; arm.serve()"]
    variables = {"PYTHONPATH": f"{ROOT}:{ROOT}/kernels:{ROOT}/.cache/arm/wheels", "OPENBLAS_NUM_THREADS": "1"}
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=variables)
    atexit.register(process.communicate)
    return process


def ask(*message):
    pickle.dump(message, emulator().stdin)
    emulator().stdin.flush()
    return pickle.load(emulator().stdout)


def compile_step(describe, settings):
    recorder = Recorder()
    result = describe(recorder)
    step = ask(None, (recorder.calls, result, settings))
    return functools.partial(ask, step)


def replay(calls, result, ops):
    made = []

    def resolve(argument):
        if isinstance(argument, Routes):
            return Routes(*map(resolve, argument))
        if not isinstance(argument, Value):
            return argument
        outputs = made[argument.call]
        return outputs if argument.part is None else outputs[argument.part]

    for op, arguments in calls:
        made.append(getattr(ops, op)(*map(resolve, arguments)))
    return {name: resolve(value) for name, value in result.items()}


def serve():
    """Runs under QEMU. A message without a step number compiles a step, and one with a number runs that step."""
    from tests.support import extension

    extension.substitute(ROOT / ".cache/arm/build")
    from quantmesh_kernels import cpu

    assert cpu.instruction_sets()[0] == "neon"
    steps = []
    while sys.stdin.buffer.peek(1):
        step, content = pickle.load(sys.stdin.buffer)
        if step is None:
            calls, result, settings = content
            steps.append(cpu.compile_step(functools.partial(replay, calls, result), settings))
            answer = len(steps) - 1
        else:
            answer = steps[step](content)
        pickle.dump(answer, sys.stdout.buffer)
        sys.stdout.buffer.flush()
