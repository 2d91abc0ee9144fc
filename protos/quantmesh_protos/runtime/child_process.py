"""Runs a Python module as a child process, and exchanges messages with it.

The parent holds a `ChildProcess`, and the child opens a `ParentConnection`. A message is plain bytes. Nothing is
unpickled, so a child that runs untrusted input cannot run code in its parent.

Messages travel both ways over a socket pair, which the child gets as its standard input. Whatever the child prints,
even while it imports, can therefore never pass for a message. Each message is framed like this:

    | length: 8 bytes, little-endian | that many bytes |

`multiprocessing.connection` frames messages too, but it blocks once a message has begun to arrive. A child that froze
in the middle of one would then hang its parent, whatever the timeout.
"""

import contextlib
import enum
import errno
import math
import os
import selectors
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Self

_LENGTH_BYTES = 8
_READ_BYTES = 1 << 16
_OUTPUT_TAIL_BYTES = 1 << 16

# A process that the child started may keep the socket open after the child has died, so a wait checks on it this often.
_EXIT_CHECK_SECONDS = 1

# A killed process is waited for only this long, since one that is stuck in a driver may never end.
_KILL_SECONDS = 5


class Output(enum.Enum):
    """What becomes of a child's standard output and standard error."""

    # The child writes to the parent's own.
    INHERIT = enum.auto()
    DISCARD = enum.auto()
    # The end is kept for `ChildDiedError`. It is read only during `receive`.
    CAPTURE = enum.auto()
    # As CAPTURE, and all of it is copied to the parent's standard error.
    CAPTURE_AND_ECHO = enum.auto()


class ChildDiedError(Exception):
    """The child has ended, and has no more messages. The text completes a sentence that begins "the process".

    `status` is its exit status, or minus the number of the signal that ended it. `output` is the end of what it
    printed, if that was captured.
    """

    def __init__(self, status: int, output: bytes) -> None:
        if status < 0:
            super().__init__(f"was ended by signal {-status} ({signal.strsignal(-status)})")
        else:
            super().__init__(f"ended with status {status}")
        self.status = status
        self.output = output


class ChildProcess:
    """A child that runs `python -P -m MODULE ARGUMENTS`. Closing it ends the child.

    With -P, files in the user's working folder cannot shadow modules. The child has a session of its own, so the
    terminal's Ctrl-C does not reach it, and `kill` also ends the processes that it started.
    """

    def __init__(self, module: str, *arguments: str, output: Output = Output.INHERIT) -> None:
        command = [sys.executable, "-P", "-m", module, *arguments]
        stdout = {Output.INHERIT: None, Output.DISCARD: subprocess.DEVNULL}.get(output, subprocess.PIPE)
        stderr = None if output is Output.INHERIT else subprocess.STDOUT
        parent_end, child_end = socket.socketpair()
        with child_end, contextlib.ExitStack() as on_failure:
            on_failure.enter_context(parent_end)
            self._process = subprocess.Popen(
                command, stdin=child_end.fileno(), stdout=stdout, stderr=stderr, start_new_session=True
            )
            on_failure.pop_all()
        self.pid = self._process.pid
        self.output_tail = b""
        self._echoes = output is Output.CAPTURE_AND_ECHO
        self._channel = _Channel(parent_end)
        self._open_streams = selectors.PollSelector()
        self._open_streams.register(parent_end, selectors.EVENT_READ, self._channel.read)
        if self._process.stdout:
            self._open_streams.register(self._process.stdout, selectors.EVENT_READ, self._read_output)

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def send(self, message: bytes) -> None:
        """Sends a message, and blocks if the socket is full. If the child has died, `receive` says how."""
        with contextlib.suppress(BrokenPipeError):
            self._channel.send(message)

    def receive(self, timeout: float = math.inf) -> bytes:
        """Returns the next message. Raises `TimeoutError` after `timeout` seconds, or `ChildDiedError`."""
        deadline = time.monotonic() + timeout
        is_late = False
        while (message := self._channel.take_message()) is None:
            if not self.is_alive():
                # What it wrote before it died may still be unread.
                if not self._read_streams(0):
                    raise ChildDiedError(self._process.returncode, self.output_tail)
            elif is_late:
                raise TimeoutError
            else:
                self._wait_for_activity(min(deadline - time.monotonic(), _EXIT_CHECK_SECONDS))
                is_late = time.monotonic() >= deadline
        return message

    def wait(self, timeout: float | None = None) -> int | None:
        """Returns the child's status once it ends, or None if the time runs out. Any thread may call it."""
        try:
            return self._process.wait(timeout)
        except subprocess.TimeoutExpired:
            return None

    def kill(self) -> None:
        """Kills the child and the processes that it started, without waiting."""
        self._signal(signal.SIGKILL)

    def close(self, grace_seconds: float = 0) -> None:
        """Hangs up, gives the child that long to end by itself, and then kills it."""
        self._channel.close()
        if grace_seconds:
            # A frozen child could not clean up.
            self._signal(signal.SIGCONT)
            self.wait(grace_seconds)
        self.kill()
        self.wait(_KILL_SECONDS)
        if self._process.stdout:
            self._process.stdout.close()

    def _wait_for_activity(self, seconds: float) -> None:
        if self._open_streams.get_map():
            self._read_streams(seconds)
        else:
            self.wait(seconds)

    def _read_streams(self, seconds: float) -> bool:
        """Waits for up to that long, reads what has come, and says whether any stream had data or ended."""
        ready = self._open_streams.select(seconds)
        for stream, _ in ready:
            read = stream.data
            if not read():
                self._open_streams.unregister(stream.fileobj)
        return bool(ready)

    def _read_output(self) -> bool:
        assert self._process.stdout
        data = os.read(self._process.stdout.fileno(), _READ_BYTES)
        self.output_tail = (self.output_tail + data)[-_OUTPUT_TAIL_BYTES:]
        if self._echoes:
            with contextlib.suppress(OSError):
                os.write(2, data)
        return bool(data)

    def _signal(self, number: int) -> None:
        if self.is_alive():
            # Another thread may be in `wait`, and collect the child at any moment.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, number)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class ParentConnection:
    """The child's end. Open it once: it takes over standard input, so that no further process inherits the socket."""

    def __init__(self) -> None:
        self._channel = _Channel(socket.socket(fileno=os.dup(0)))
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), 0)

    def __iter__(self) -> Iterator[bytes]:
        """Yields the parent's messages until it hangs up or dies."""
        while True:
            if (message := self._channel.take_message()) is not None:
                yield message
            elif not self._channel.read():
                return

    def receive(self) -> bytes:
        """Returns the next message. If the parent has gone instead, this process exits."""
        for message in self:
            return message
        sys.exit()

    def send(self, message: bytes) -> None:
        """Sends a message from any thread. Raises `BrokenPipeError` if the parent has gone."""
        self._channel.send(message)

    def can_send(self) -> bool:
        """Says whether a short message can be sent without waiting for the parent to read."""
        with selectors.PollSelector() as selector:
            selector.register(self._channel.socket, selectors.EVENT_WRITE)
            return bool(selector.select(0))

    def on_hang_up(self, callback: Callable[[], object]) -> None:
        """Calls `callback` on another thread when the parent hangs up or dies. Nothing can be received after this."""

        def watch() -> None:
            for _ in self:
                pass
            callback()

        threading.Thread(target=watch, daemon=True).start()


class _Channel:
    """One end of the socket pair. It frames outgoing messages, and collects incoming ones."""

    def __init__(self, end: socket.socket) -> None:
        # The program may have set a default timeout for sockets.
        end.setblocking(True)
        self.socket = end
        self._received = bytearray()
        self._sending = threading.Lock()

    def send(self, message: bytes) -> None:
        try:
            with self._sending:
                self.socket.sendall(len(message).to_bytes(_LENGTH_BYTES, "little") + message)
        except ConnectionResetError:
            raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE)) from None

    def read(self) -> bool:
        """Waits for more bytes. Returns False if the other end has closed."""
        try:
            data = self.socket.recv(_READ_BYTES)
        except ConnectionResetError:
            return False
        self._received += data
        return bool(data)

    def take_message(self) -> bytes | None:
        """Returns the next message, if all of it has been read."""
        end = _LENGTH_BYTES + int.from_bytes(self._received[:_LENGTH_BYTES], "little")
        if len(self._received) < end:
            return None
        message = bytes(self._received[_LENGTH_BYTES:end])
        del self._received[:end]
        return message

    def close(self) -> None:
        self.socket.close()
