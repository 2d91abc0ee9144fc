"""The process that does one load, so that its memory, its imports and any crash stay out of the caller.

    python -m quantmesh_loader.child STORE MAX_BYTES

It reads a `LoadRequest` as one line of base64, and writes a line for each event: a `LoadEvent` in base64, or
"error CODE MESSAGE" with the message as JSON. It holds the entry until its input closes, which also cancels it.
"""

import base64
import contextlib
import ctypes
import json
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import NoReturn

from quantmesh_loader import file_versions, pipeline
from quantmesh_loader.entries.store import Store
from quantmesh_loader.progress import Report
from quantmesh_protos import errors
from quantmesh_protos.options import ModelOptions, TextOptions
from quantmesh_protos.v1.loader_pb2 import AdapterSource, Loaded, LoadedAdapter, LoadEvent, LoadRequest, Progress
from quantmesh_protos.v1.model_pb2 import Manifest

_REPORT_SECONDS = 0.1
_HEARTBEAT_SECONDS = 1
_CLEAN_UP_SECONDS = 2
_PR_SET_PDEATHSIG = 1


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

    def announce(self, manifest: Manifest) -> None:
        self.send(LoadEvent(progress=Progress(planned=manifest)))

    def report(self, stage: str, done: int, total: int) -> None:
        """Sends progress.

        Drops what a stopped parent has no room for, since waiting for it would hold up the store's other loads.
        """
        since = time.monotonic() - self._reported
        is_due = (done == total or since > _REPORT_SECONDS) if stage else since > _HEARTBEAT_SECONDS
        if is_due and select.select([], [self._pipe], [], 0)[1]:
            self._reported = time.monotonic()
            progress = Progress(stage=stage, done_bytes=done, total_bytes=total) if stage else None
            self.send(LoadEvent(progress=progress))


def _exit_with_parent() -> NoReturn:
    while os.read(0, 4096):
        pass
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
    time.sleep(_CLEAN_UP_SECONDS)  # a download's threads cannot be interrupted
    os._exit(0)


@contextlib.contextmanager
def _naming_files(name: str) -> Iterator[None]:
    """Makes the system's errors readable. `name` stands in where such an error names no file."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise errors.QuantmeshError(f"{error.filename or name}: {error.strerror or error}") from None


def _for_each_adapter(request: LoadRequest, work: Callable[[AdapterSource], LoadedAdapter]) -> list[LoadedAdapter]:
    results = []
    for wanted in request.adapters:
        try:
            with _naming_files(wanted.path):
                results.append(work(wanted))
        except errors.QuantmeshError as error:
            # The controller can make room in a full store, and then asks again.
            if not wanted.may_fail or isinstance(error, errors.StoreFullError):
                raise
            results.append(LoadedAdapter(problem=str(error).encode(errors="replace").decode()))
    return results


def _find(request: LoadRequest, options: ModelOptions, store: Store, report: Report) -> Loaded:
    reads_weights = request.goal == LoadRequest.FIND_VERSIONS
    versions = {"model": file_versions.model_version(options, store, report, reads_weights)}
    versions |= file_versions.other_versions(options, store, report, reads_weights)
    adapters = _for_each_adapter(request, lambda each: file_versions.adapter_version(each.path, report, reads_weights))
    return Loaded(file_versions=versions, adapters=adapters)


def _load(
    request: LoadRequest, options: ModelOptions, store: Store, events: _Events, held: contextlib.ExitStack
) -> Loaded:
    """Makes the entries of the model, its draft model and its adapters. They stay open until `held` closes."""
    if request.adapters:
        from quantmesh_loader.adapters.entry import check_target, ensure_adapter

        if not all(wanted.may_fail for wanted in request.adapters):
            check_target(options)  # This fails now, rather than after the conversion.
    compiles = options.device == "cuda" and options.engine == "native"
    entry, loaded = pipeline.load(options, store, events.report, request.version, events.announce if compiles else None)
    held.enter_context(entry)
    if options.speculation.model:
        from quantmesh_loader.draft import ensure_draft

        draft = held.enter_context(ensure_draft(options, entry.manifest.text, store, events.report))
        loaded.draft_path = str(draft.path)
    if not request.version:
        loaded.file_versions["model"] = loaded.revision or loaded.version.partition("+")[0]
        loaded.file_versions.update(file_versions.other_versions(options, store, events.report, reads_weights=True))

    def load_adapter(wanted: AdapterSource) -> LoadedAdapter:
        check_target(options)
        adapter, described = ensure_adapter(wanted, entry, store, events.report, options.only(TextOptions))
        held.enter_context(adapter)
        return described

    loaded.adapters.extend(_for_each_adapter(request, load_adapter))
    return loaded


def _answer(request: LoadRequest, folder: str, max_bytes: int, events: _Events) -> None:
    options = ModelOptions(**json.loads(request.options))
    with _naming_files(options.model), contextlib.ExitStack() as held:
        store = Store(folder, max_bytes)
        if request.goal == LoadRequest.LOAD:
            loaded = _load(request, options, store, events, held)
        else:
            loaded = _find(request, options, store, events.report)
        events.send(LoadEvent(loaded=loaded))
        threading.Event().wait()


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # unwinds, which removes a partial entry
    # If this process is frozen when its parent dies, it wakes, finds its input closed and lets go of the store's lock.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGCONT)
    events = _Events()
    request = LoadRequest.FromString(base64.b64decode(sys.stdin.readline() or sys.exit()))
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        _answer(request, sys.argv[1], int(sys.argv[2]), events)
    except errors.QuantmeshError as error:
        events.write(f"error {error.grpc_code} {json.dumps(str(error))}")
    except (BrokenPipeError, SystemExit):
        os._exit(0)


if __name__ == "__main__":
    main()
