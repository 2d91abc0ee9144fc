"""Runs what comes from strangers, chat templates and schemas, in child processes with limits on time and memory.

Jinja's own sandbox stops neither an endless loop nor a huge string, and a long chain of references in a schema
overflows llguidance's stack. Here, either ends only the child. `sandbox_child.py` is the other end.
"""

import contextlib
import json
import subprocess
import sys
import threading
import weakref
from typing import Any

from quantmesh_protos import limits

_CHILDREN = 4


class RefusedError(Exception):
    pass


class TooComplexError(RefusedError):
    pass


class Sandbox:
    """Runs jobs in child processes. Children start when they are needed, and stay for the next job."""

    def __init__(self) -> None:
        self._idle: list[subprocess.Popen[bytes]] = []
        self._turns = threading.Semaphore(_CHILDREN)
        weakref.finalize(self, _end, self._idle)

    def warm_up(self) -> None:
        """Starts a child, for a job that is about to come."""
        self._idle.append(self._take())

    def run(self, job: str, *arguments: Any) -> Any:
        try:
            line = json.dumps([job, *arguments]).encode() + b"\n"
        except (TypeError, ValueError, RecursionError) as error:
            raise RefusedError(f"was given something that is not JSON: {error}") from None
        with self._turns:
            child, reply = self._take(), b""
            assert child.stdin
            assert child.stdout
            try:
                with contextlib.suppress(BrokenPipeError):
                    child.stdin.write(line)
                    child.stdin.flush()
                    reply = child.stdout.readline()
            finally:
                if reply.endswith(b"\n"):
                    self._idle.append(child)
                else:
                    _end([child])
        if not reply.endswith(b"\n"):
            raise TooComplexError(
                f"is too complex: it may take {limits.SANDBOX_SECONDS} s and {limits.SANDBOX_BYTES >> 20} MiB"
            )
        problem, result = json.loads(reply)
        if problem:
            raise RefusedError(problem)
        return result

    def _take(self) -> subprocess.Popen[bytes]:
        with contextlib.suppress(IndexError):
            while (child := self._idle.pop()).poll() is not None:
                _end([child])
            return child
        bounds = map(str, (limits.SANDBOX_SECONDS, limits.SANDBOX_BYTES))
        command = [sys.executable, "-P", "-m", "quantmesh_gateway.text.sandbox_child", *bounds]
        pipe = subprocess.PIPE
        return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, start_new_session=True)


def _end(children: list[subprocess.Popen[bytes]]) -> None:
    for child in children:
        with contextlib.suppress(BrokenPipeError), child:
            child.kill()
