"""Runs one load in a child process. `child.py` is the other end."""

import base64
import contextlib
import json
import os
import selectors
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Self

from quantmesh_loader.watchdog import Watchdog
from quantmesh_protos import errors
from quantmesh_protos.options import ModelOptions
from quantmesh_protos.runtime import memory
from quantmesh_protos.v1.loader_pb2 import AdapterSource, LoadEvent, LoadRequest

_POLL_SECONDS = 1
_EXIT_SECONDS = 5
_READ_BYTES = 1 << 16
_STDERR_BYTES = 1500  # that are kept for an error, which must fit in gRPC's trailers
_STDERR_LINES = 8


class LoadJob:
    """One load in a child process.

    Closing it cancels the load, or lets go of the loaded entry. `version`, `adapters` and `goal` are `LoadRequest`'s.
    """

    def __init__(
        self,
        options: ModelOptions,
        store: str | None,
        max_bytes: int | None = None,
        version: str = "",
        adapters: Sequence[AdapterSource] = (),
        goal: LoadRequest.Goal.ValueType = LoadRequest.LOAD,
    ) -> None:
        self._model = options.model
        self._oom_kills = memory.oom_kills()
        # -P: files in the user's working folder must not shadow modules. In a session of its own, the child does not
        # get the terminal's Ctrl-C; it ends when its input does.
        command = [sys.executable, "-P", "-m", "quantmesh_loader.child", store or "", str(max_bytes or 0)]
        pipe = subprocess.PIPE
        self._child = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True)
        assert self._child.stdin
        assert self._child.stdout
        assert self._child.stderr
        self._input, self._output, self._stderr = self._child.stdin, self._child.stdout, self._child.stderr
        self._watchdog = Watchdog(self._child.pid)
        self._open_pipes = selectors.PollSelector()
        self._open_pipes.register(self._output, selectors.EVENT_READ)
        self._open_pipes.register(self._stderr, selectors.EVENT_READ)
        self._unread = bytearray()
        self._stderr_tail = b""
        request = LoadRequest(options=options.model_dump_json(), version=version, adapters=adapters, goal=goal)
        with contextlib.suppress(BrokenPipeError):  # `poll` says why it died
            self._input.write(base64.b64encode(request.SerializeToString()) + b"\n")
            self._input.flush()

    def events(self) -> Iterator[LoadEvent]:
        """Yields progress, then one `loaded`."""
        while not (event := self.poll()).HasField("loaded"):
            if event.HasField("progress"):
                yield event
        yield event

    def poll(self) -> LoadEvent:
        """The next event, or an empty one if a second passes without any. A child that hangs is killed."""
        deadline = time.monotonic() + _POLL_SECONDS
        while (event := self._take_event()) is None:
            has_exited = self._child.poll() is not None
            if self._read(0 if has_exited else deadline - time.monotonic()):
                if has_exited or time.monotonic() < deadline:
                    continue
            elif has_exited:
                raise self._failure(self._cause_of_death())
            if hang := self._watchdog.check():
                self._signal(signal.SIGKILL)
                raise self._failure(f"{hang}, and was killed")
            return LoadEvent()
        self._watchdog.note_progress()
        return event

    def close(self) -> None:
        with contextlib.suppress(BrokenPipeError):
            self._input.close()
        # A frozen child is woken first, so that it can remove its partial entry.
        for number in (signal.SIGCONT, signal.SIGKILL):
            self._signal(number)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._child.wait(_EXIT_SECONDS)
        self._output.close()
        self._stderr.close()

    def _take_event(self) -> LoadEvent | None:
        if (end := self._unread.find(b"\n")) < 0:
            return None
        line = bytes(self._unread[:end])
        del self._unread[: end + 1]
        if line.startswith(b"error "):
            _, code, message = line.split(b" ", 2)
            raise errors.from_code(int(code), json.loads(message))
        return LoadEvent.FromString(base64.b64decode(line))

    def _read(self, seconds: float) -> bool:
        """Waits for output, and says whether a pipe had any or closed. The child's standard error goes on to ours."""
        ready = self._open_pipes.select(seconds)
        for pipe, _ in ready:
            data = os.read(pipe.fd, _READ_BYTES)
            if not data:
                self._open_pipes.unregister(pipe.fileobj)
            elif pipe.fileobj is self._output:
                self._unread += data
            else:
                self._stderr_tail = (self._stderr_tail + data)[-_STDERR_BYTES:]
                with contextlib.suppress(OSError):
                    os.write(2, data)
        return bool(ready)

    def _signal(self, number: int) -> None:
        if self._child.poll() is None:
            os.killpg(self._child.pid, number)

    def _cause_of_death(self) -> str:
        status = self._child.returncode
        if status == -signal.SIGKILL and memory.oom_kills() > self._oom_kills:
            limit = memory.binding_limit()
            return "was killed for lack of memory" + (
                f", under this cgroup's limit of {limit:,} bytes" if limit else ""
            )
        if status < 0:
            return f"was ended by signal {-status} ({signal.strsignal(-status)})"
        return f"ended with status {status}"

    def _failure(self, cause: str) -> errors.InternalError:
        message = f"the process that was loading {self._model} {cause}"
        if lines := self._stderr_tail.decode(errors="replace").strip().splitlines():
            message += ". Its last output:\n" + "\n".join(lines[-_STDERR_LINES:])
        return errors.InternalError(message)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
