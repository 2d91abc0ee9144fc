"""Runs one load for a caller: `LLM`, the Loader service or the vLLM plugin.

If `lookup.py` finds the entry in the store, that is all. Otherwise the load runs in a child process, under a watchdog.
"""

import json
import signal
from collections.abc import Iterator
from typing import Self

from quantmesh_loader import lookup
from quantmesh_loader.watchdog import Watchdog
from quantmesh_protos import errors
from quantmesh_protos.entry import Entry
from quantmesh_protos.options import ModelOptions
from quantmesh_protos.runtime import memory
from quantmesh_protos.runtime.child_process import ChildDiedError, ChildProcess, Output
from quantmesh_protos.v1.loader_pb2 import Loaded, LoadEvent, LoadRequest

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
    """One load. Closing it cancels the load, or lets go of the loaded entry.

    `request` has all fields of a `LoadRequest` but its options.
    """

    def __init__(
        self, options: ModelOptions, store: str | None, max_bytes: int | None = None, request: LoadRequest | None = None
    ) -> None:
        given = request or LoadRequest()
        request = LoadRequest()
        request.CopyFrom(given)
        request.options = options.model_dump_json()
        self._load: _StoredLoad | _ChildLoad
        if stored := lookup.find_stored(request, store):
            self._load = _StoredLoad(*stored)
        else:
            self._load = _ChildLoad(request, options.model, store, max_bytes)

    def events(self) -> Iterator[LoadEvent]:
        """Yields progress, then one `loaded`."""
        while not (event := self.poll()).HasField("loaded"):
            if event.HasField("progress"):
                yield event
        yield event

    def poll(self) -> LoadEvent:
        """Returns the next event, or an empty one if a second passes without any. A child that hangs is killed."""
        return self._load.poll()

    def close(self) -> None:
        self._load.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _StoredLoad:
    """A load whose entry was in the store. This process holds the entry against eviction."""

    def __init__(self, entry: Entry, loaded: Loaded) -> None:
        self._entry = entry
        self._loaded = loaded

    def poll(self) -> LoadEvent:
        return LoadEvent(loaded=self._loaded)

    def close(self) -> None:
        self._entry.close()


class _ChildLoad:
    """A load in a child process, which then holds the entry against eviction. `child.py` is the other end."""

    def __init__(self, request: LoadRequest, model: str, store: str | None, max_bytes: int | None) -> None:
        self._model = model
        self._oom_kills_at_start = memory.oom_kills()
        self._child = ChildProcess(
            "quantmesh_loader.child", store or "", str(max_bytes or 0), output=Output.CAPTURE_AND_ECHO
        )
        self._watchdog = Watchdog(self._child.pid)
        self._child.send(request.SerializeToString())

    def poll(self) -> LoadEvent:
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
        if death.status != -signal.SIGKILL or memory.oom_kills() <= self._oom_kills_at_start:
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
