"""The process that does one load, so that its memory, its imports and any crash stay out of the caller.

    python -m quantmesh_loader.child STORE MAX_BYTES

It receives one `LoadRequest`, and sends events or an error, as `job.py` describes. It holds the entry until its parent
hangs up, which also cancels it.
"""

import contextlib
import ctypes
import json
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import NoReturn

from quantmesh_loader import file_versions, pipeline
from quantmesh_loader.entries.store import Store
from quantmesh_loader.job import ERROR_TAG, EVENT_TAG
from quantmesh_loader.progress import Report
from quantmesh_protos import errors
from quantmesh_protos.options import ModelOptions, TextOptions
from quantmesh_protos.runtime.child_process import ParentConnection
from quantmesh_protos.v1.loader_pb2 import AdapterSource, Loaded, LoadedAdapter, LoadEvent, LoadRequest, Progress
from quantmesh_protos.v1.model_pb2 import Manifest

_REPORT_SECONDS = 0.1
_HEARTBEAT_SECONDS = 1
_CLEAN_UP_SECONDS = 2
_PR_SET_PDEATHSIG = 1


class _Events:
    def __init__(self, parent: ParentConnection) -> None:
        self._parent = parent
        self._reported = 0.0

    def send(self, event: LoadEvent) -> None:
        self._parent.send(EVENT_TAG + event.SerializeToString())

    def announce(self, manifest: Manifest) -> None:
        self.send(LoadEvent(progress=Progress(planned=manifest)))

    def report(self, stage: str, done: int, total: int) -> None:
        """Sends progress.

        Drops what a stopped parent has no room for, since waiting for it would hold up the store's other loads.
        """
        since = time.monotonic() - self._reported
        is_due = (done == total or since > _REPORT_SECONDS) if stage else since > _HEARTBEAT_SECONDS
        if is_due and self._parent.can_send():
            self._reported = time.monotonic()
            progress = Progress(stage=stage, done_bytes=done, total_bytes=total) if stage else None
            self.send(LoadEvent(progress=progress))


def _exit_with_parent() -> NoReturn:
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
    parent = ParentConnection()
    request = LoadRequest.FromString(parent.receive())
    parent.on_hang_up(_exit_with_parent)
    try:
        _answer(request, sys.argv[1], int(sys.argv[2]), _Events(parent))
    except errors.QuantmeshError as error:
        parent.send(ERROR_TAG + json.dumps([error.grpc_code, str(error)]).encode())
    except (BrokenPipeError, SystemExit):
        os._exit(0)


if __name__ == "__main__":
    main()
