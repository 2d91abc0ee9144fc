"""The process that does one load, so that its memory, its imports and any crash stay out of the caller.

    python -m quantmesh_loader.child STORE MAX_BYTES

It reads `ModelOptions` as one line of JSON, and writes a line for each event: a `LoadEvent` in base64, or
"error CODE MESSAGE" with the message as JSON. It holds the entry until its input closes, which also cancels it.
"""

import base64
import json
import os
import signal
import sys
import threading
import time
from typing import NoReturn

from quantmesh_loader import pipeline, text
from quantmesh_loader.store import Store
from quantmesh_protos import errors
from quantmesh_protos.options import ModelOptions
from quantmesh_protos.v1.loader_pb2 import Loaded, LoadEvent, Progress

_REPORT_SECONDS = 0.1
_CLEAN_UP_SECONDS = 2


class _Events:
    def __init__(self) -> None:
        self._pipe = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)  # whatever a library prints must not pass for an event
        self._lock = threading.Lock()
        self._reported = 0.0

    def write(self, line: str) -> None:
        with self._lock:
            print(line, file=self._pipe, flush=True)

    def send(self, event: LoadEvent) -> None:
        self.write(base64.b64encode(event.SerializeToString()).decode())

    def report(self, stage: str, done: int, total: int) -> None:
        if done == total or time.monotonic() > self._reported + _REPORT_SECONDS:
            self._reported = time.monotonic()
            self.send(LoadEvent(progress=Progress(stage=stage, done_bytes=done, total_bytes=total)))


def _exit_with_parent() -> NoReturn:
    while os.read(0, 4096):
        pass
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
    time.sleep(_CLEAN_UP_SECONDS)  # a download's threads cannot be interrupted
    os._exit(0)


def _load(options: ModelOptions, store: str, max_bytes: int, events: _Events) -> None:
    try:
        entry, reused = pipeline.ensure_entry(options, Store(store, max_bytes), events.report)
        with entry:
            overridden = text.apply_overrides(entry.manifest.text, options, events.report)
            events.send(
                LoadEvent(
                    loaded=Loaded(path=str(entry.path), reused=reused, text=overridden, notices=entry.manifest.notices)
                )
            )
            threading.Event().wait()
    except BrokenPipeError:
        raise
    except OSError as error:
        raise errors.QuantmeshError(f"{error.filename or options.model}: {error.strerror or error}") from None


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # unwinds, which removes a partial entry
    events = _Events()
    options = ModelOptions(**json.loads(sys.stdin.readline() or sys.exit()))
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        _load(options, sys.argv[1], int(sys.argv[2]), events)
    except errors.QuantmeshError as error:
        events.write(f"error {error.grpc_code} {json.dumps(str(error))}")
    except (BrokenPipeError, SystemExit):
        os._exit(0)


if __name__ == "__main__":
    main()
