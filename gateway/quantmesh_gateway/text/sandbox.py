"""Runs untrusted chat templates and schemas in child processes, with limits on time and memory.

Jinja's own sandbox stops neither an endless loop nor a huge string, and a long chain of references in a schema
overflows llguidance's stack. Here, either ends only the child. `sandbox_child.py` is the other end. Jobs and results
travel as JSON, so nothing that a child sends can run code in the gateway.
"""

import json
import threading
import weakref
from typing import Any

from quantmesh_protos import limits
from quantmesh_protos.runtime.child_process import ChildDiedError, ChildProcess, Output

_MAX_JOBS = 4
# Jobs with a much longer time limit are counted apart, so that they cannot hold up the others.
_MAX_SLOW_JOBS = 2


class RefusedError(Exception):
    """A job refused its input. The message completes a sentence such as "the schema ..."."""


class TooComplexError(RefusedError):
    """A job ended its child, by taking too much time, memory or stack."""


class Sandbox:
    """Runs jobs in child processes. Children start when they are needed, and stay for the next job."""

    def __init__(self) -> None:
        self._idle: list[ChildProcess] = []
        self._slots = threading.Semaphore(_MAX_JOBS)
        self._slow_slots = threading.Semaphore(_MAX_SLOW_JOBS)
        weakref.finalize(self, _close_all, self._idle)

    def warm_up(self) -> None:
        """Starts a child, for a job that is about to come."""
        self._idle.append(self._take_child())

    def run(self, job: str, *arguments: Any, seconds: int = limits.SANDBOX_SECONDS) -> Any:
        """Runs a job of `sandbox_child.py`, with so many seconds of processor time."""
        try:
            request = json.dumps([seconds, job, *arguments]).encode()
        except (TypeError, ValueError, RecursionError) as error:
            raise RefusedError(f"was given something that is not JSON: {error}") from None
        is_slow = seconds > 2 * limits.SANDBOX_SECONDS
        try:
            with self._slow_slots if is_slow else self._slots:
                reply = self._exchange(request)
        except ChildDiedError:
            raise TooComplexError(
                f"is too complex: it may take {seconds} s and {limits.SANDBOX_BYTES >> 20} MiB"
            ) from None
        problem, result = json.loads(reply)
        if problem:
            raise RefusedError(problem)
        return result

    def _exchange(self, request: bytes) -> bytes:
        child = self._take_child()
        try:
            child.send(request)
            reply = child.receive()
        except BaseException:
            # A child that is still working would give its reply to the next job.
            child.close()
            raise
        self._idle.append(child)
        return reply

    def _take_child(self) -> ChildProcess:
        while True:
            # Another thread may take the last one at any moment, so the list is not checked first.
            try:
                child = self._idle.pop()
            except IndexError:
                return ChildProcess(
                    "quantmesh_gateway.text.sandbox_child", str(limits.SANDBOX_BYTES), output=Output.DISCARD
                )
            if child.is_alive():
                return child
            child.close()


def _close_all(children: list[ChildProcess]) -> None:
    for child in children:
        child.close()
