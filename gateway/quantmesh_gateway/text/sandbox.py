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
from collections.abc import Mapping, Sequence
from typing import Any

from quantmesh_protos import limits

_CHILDREN = 4
_SLOW_CHILDREN = 2  # Jobs with much more time have their own, so that they cannot hold up the others.


class RefusedError(Exception):
    pass


class TooComplexError(RefusedError):
    pass


class Sandbox:
    """Runs jobs in child processes. Children start when they are needed, and stay for the next job."""

    def __init__(self) -> None:
        self._idle: list[subprocess.Popen[bytes]] = []
        self._turns = threading.Semaphore(_CHILDREN)
        self._slow_turns = threading.Semaphore(_SLOW_CHILDREN)
        weakref.finalize(self, _end, self._idle)

    def warm_up(self) -> None:
        """Starts a child, for a job that is about to come."""
        self._idle.append(self._take())

    def run(self, job: str, *arguments: Any, seconds: int = limits.SANDBOX_SECONDS) -> Any:
        """Runs a job of `sandbox_child.py`, with so many seconds of processor time."""
        try:
            line = json.dumps([seconds, job, *arguments]).encode() + b"\n"
        except (TypeError, ValueError, RecursionError) as error:
            raise RefusedError(f"was given something that is not JSON: {error}") from None
        with self._slow_turns if seconds > 2 * limits.SANDBOX_SECONDS else self._turns:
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
            raise TooComplexError(f"is too complex: it may take {seconds} s and {limits.SANDBOX_BYTES >> 20} MiB")
        problem, result = json.loads(reply)
        if problem:
            raise RefusedError(problem)
        return result

    def _take(self) -> subprocess.Popen[bytes]:
        with contextlib.suppress(IndexError):
            while (child := self._idle.pop()).poll() is not None:
                _end([child])
            return child
        command = [sys.executable, "-P", "-m", "quantmesh_gateway.text.sandbox_child", str(limits.SANDBOX_BYTES)]
        pipe = subprocess.PIPE
        return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, start_new_session=True)


def seconds_to_render(messages: Sequence[Mapping[str, Any]]) -> int:
    """Gives a template's time for a history. Many look through all calls for each result, so it grows as a square."""
    parts = len(messages) + sum(len(message.get("tool_calls", ())) for message in messages)
    return min(limits.SANDBOX_SECONDS + parts**2 // limits.RENDERED_IN_A_SECOND**2, limits.RENDER_SECONDS)


def _end(children: list[subprocess.Popen[bytes]]) -> None:
    for child in children:
        with contextlib.suppress(BrokenPipeError), child:
            child.kill()
