"""Runs one load in a child process. `child.py` is the other end."""

import base64
import contextlib
import json
import subprocess
import sys
from collections.abc import Iterator
from typing import Self

from quantmesh_protos import errors
from quantmesh_protos.options import ModelOptions
from quantmesh_protos.v1.loader_pb2 import LoadEvent


class LoadJob:
    """Closing it cancels the load, or lets go of the loaded entry."""

    def __init__(self, options: ModelOptions, store: str | None, max_bytes: int | None = None) -> None:
        self._model = options.model
        # -P: files in the user's working folder must not shadow modules. In a session of its own, the child does not
        # get the terminal's Ctrl-C; it ends when its input does.
        command = [sys.executable, "-P", "-m", "quantmesh_loader.child", store or "", str(max_bytes or 0)]
        self._child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
        assert self._child.stdin
        assert self._child.stdout
        self._input, self._output = self._child.stdin, self._child.stdout
        self._input.write(options.model_dump_json().encode() + b"\n")
        self._input.flush()

    def events(self) -> Iterator[LoadEvent]:
        """Progress, then one `loaded`."""
        for line in self._output:
            if line.startswith(b"error "):
                _, code, message = line.split(b" ", 2)
                raise errors.from_code(int(code), json.loads(message))
            if not line.endswith(b"\n"):
                break
            event = LoadEvent.FromString(base64.b64decode(line))
            yield event
            if event.HasField("loaded"):
                return
        status = self._child.wait()
        cause = "was killed, perhaps for lack of memory" if status == -9 else f"ended with status {status}"
        raise errors.InternalError(f"the process that was loading {self._model} {cause}")

    def close(self) -> None:
        with contextlib.suppress(BrokenPipeError):
            self._input.close()
        self._child.wait()
        self._output.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
