"""Runs one load in a child process. `child.py` is the other end."""

import json
import signal
from collections.abc import Iterator, Sequence
from typing import Self

from quantmesh_loader.watchdog import Watchdog
from quantmesh_protos import errors
from quantmesh_protos.options import ModelOptions
from quantmesh_protos.runtime import memory
from quantmesh_protos.runtime.child_process import ChildDiedError, ChildProcess, Output
from quantmesh_protos.v1.loader_pb2 import AdapterSource, LoadEvent, LoadRequest

# The first byte of each message from the child. A `LoadEvent` follows, or an error's gRPC code and text as JSON.
EVENT_TAG = b"e"
ERROR_TAG = b"!"

_POLL_SECONDS = 1

# A cancelled load has this long to remove its partial entry.
_EXIT_SECONDS = 5

# An error quotes this much of the child's output. It must fit in gRPC's trailers.
_QUOTED_BYTES = 1500
_QUOTED_LINES = 8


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
        self._child = ChildProcess(
            "quantmesh_loader.child", store or "", str(max_bytes or 0), output=Output.CAPTURE_AND_ECHO
        )
        self._watchdog = Watchdog(self._child.pid)
        request = LoadRequest(options=options.model_dump_json(), version=version, adapters=adapters, goal=goal)
        self._child.send(request.SerializeToString())

    def events(self) -> Iterator[LoadEvent]:
        """Yields progress, then one `loaded`."""
        while not (event := self.poll()).HasField("loaded"):
            if event.HasField("progress"):
                yield event
        yield event

    def poll(self) -> LoadEvent:
        """The next event, or an empty one if a second passes without any. A child that hangs is killed."""
        try:
            message = self._child.receive(_POLL_SECONDS)
        except ChildDiedError as death:
            raise self._failure(self._cause_of(death)) from None
        except TimeoutError:
            if hang := self._watchdog.check():
                self._child.kill()
                raise self._failure(f"{hang}, and was killed") from None
            return LoadEvent()
        if message.startswith(ERROR_TAG):
            raise errors.from_code(*json.loads(message.removeprefix(ERROR_TAG)))
        self._watchdog.note_progress()
        return LoadEvent.FromString(message.removeprefix(EVENT_TAG))

    def close(self) -> None:
        self._child.close(grace_seconds=_EXIT_SECONDS)

    def _cause_of(self, death: ChildDiedError) -> str:
        if death.status != -signal.SIGKILL or memory.oom_kills() <= self._oom_kills:
            return str(death)
        if limit := memory.binding_limit():
            return f"was killed for lack of memory, under this cgroup's limit of {limit:,} bytes"
        return "was killed for lack of memory"

    def _failure(self, cause: str) -> errors.InternalError:
        message = f"the process that was loading {self._model} {cause}"
        output = self._child.output_tail[-_QUOTED_BYTES:].decode(errors="replace")
        if lines := output.strip().splitlines():
            message += ". Its last output:\n" + "\n".join(lines[-_QUOTED_LINES:])
        return errors.InternalError(message)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
