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
from quantmesh_protos.entry import has_head
from quantmesh_protos.options import ModelOptions, TextOptions
from quantmesh_protos.runtime.child_process import ParentConnection
from quantmesh_protos.v1.loader_pb2 import AdapterSource, Loaded, LoadedAdapter, LoadEvent, LoadRequest, Progress
from quantmesh_protos.v1.model_pb2 import Manifest

_REPORT_SECONDS = 0.1
_HEARTBEAT_SECONDS = 1
_CLEAN_UP_SECONDS = 2
_PR_SET_PDEATHSIG = 1


class _EventSender:
    def __init__(self, parent: ParentConnection) -> None:
        self._parent = parent
        self._last_report = 0.0

    def send(self, event: LoadEvent) -> None:
        self._parent.send(EVENT_TAG + event.SerializeToString())

    def announce(self, manifest: Manifest) -> None:
        self.send(LoadEvent(progress=Progress(planned=manifest)))

    def report(self, stage: str, done: int, total: int) -> None:
        """Sends progress, or a heartbeat if the stage is empty.

        What a stopped parent has no room for is dropped, since waiting for it would hold up the store's other loads.
        """
        elapsed = time.monotonic() - self._last_report
        if stage:
            is_due = done == total or elapsed > _REPORT_SECONDS
            progress = Progress(stage=stage, done_bytes=done, total_bytes=total)
        else:
            is_due = elapsed > _HEARTBEAT_SECONDS
            progress = None
        if is_due and self._parent.can_send():
            self._last_report = time.monotonic()
            self.send(LoadEvent(progress=progress))


def _cancel_and_exit() -> NoReturn:
    """Unwinds the main thread. A download's threads cannot be interrupted, so the process does not wait for long."""
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
    time.sleep(_CLEAN_UP_SECONDS)
    os._exit(0)


@contextlib.contextmanager
def _explain_os_errors(name: str) -> Iterator[None]:
    """Makes the system's errors readable. `name` stands in where such an error names no file."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise errors.QuantmeshError(f"{error.filename or name}: {error.strerror or error}") from None


def _for_each_adapter(request: LoadRequest, work: Callable[[AdapterSource], LoadedAdapter]) -> list[LoadedAdapter]:
    results = []
    for adapter in request.adapters:
        try:
            with _explain_os_errors(adapter.path):
                results.append(work(adapter))
        except errors.QuantmeshError as error:
            # The controller can make room in a full store, and then asks again.
            if not adapter.may_fail or isinstance(error, errors.StoreFullError):
                raise
            results.append(LoadedAdapter(problem=str(error).encode(errors="replace").decode()))
    return results


def _find_files(request: LoadRequest, options: ModelOptions, store: Store, report: Report) -> Loaded:
    """Answers the goals FIND and FIND_VERSIONS."""
    reads_weights = request.goal == LoadRequest.FIND_VERSIONS
    versions = {"model": file_versions.model_version(options, store, report, reads_weights, request.version)}
    versions |= file_versions.other_versions(options, store, report, reads_weights)
    adapters = _for_each_adapter(
        request, lambda adapter: file_versions.adapter_version(adapter.path, report, reads_weights)
    )
    return Loaded(file_versions=versions, adapters=adapters)


def _load(
    request: LoadRequest, options: ModelOptions, store: Store, events: _EventSender, held: contextlib.ExitStack
) -> Loaded:
    """Makes the entries of the model, its draft model and its adapters. They stay open until `held` closes."""
    if request.adapters:
        from quantmesh_loader.adapters.entry import check_target, ensure_adapter

        if not all(adapter.may_fail for adapter in request.adapters):
            # This should fail now, rather than after the conversion.
            check_target(options)

    compiles_kernels = options.device == "cuda" and options.engine == "native"
    announce = events.announce if compiles_kernels else None
    entry, loaded = pipeline.load(options, store, events.report, request.version, announce, request.part)
    held.enter_context(entry)
    # A prediction head or an assistant that the options name is in the model's own entry.
    if options.speculation.model and not has_head(entry.manifest.spec):
        from quantmesh_loader.draft import ensure_draft

        draft = held.enter_context(ensure_draft(options, entry.manifest.text, store, events.report))
        loaded.draft_path = str(draft.path)
    if not request.version:
        loaded.file_versions["model"] = file_versions.loaded_version(loaded)
        loaded.file_versions.update(file_versions.other_versions(options, store, events.report, reads_weights=True))

    def load_adapter(adapter: AdapterSource) -> LoadedAdapter:
        check_target(options)
        adapter_entry, reply = ensure_adapter(adapter, entry, store, events.report, options.only(TextOptions))
        held.enter_context(adapter_entry)
        return reply

    loaded.adapters.extend(_for_each_adapter(request, load_adapter))
    return loaded


def _answer_and_hold(request: LoadRequest, store_folder: str, max_bytes: int, events: _EventSender) -> None:
    options = ModelOptions(**json.loads(request.options))
    with _explain_os_errors(options.model), contextlib.ExitStack() as held:
        store = Store(store_folder, max_bytes, request.can_make_room)
        if request.goal == LoadRequest.LOAD:
            loaded = _load(request, options, store, events, held)
        else:
            loaded = _find_files(request, options, store, events.report)
        events.send(LoadEvent(loaded=loaded))
        threading.Event().wait()


def main() -> None:
    # Exiting by an exception unwinds the load, which removes a partial entry.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    # If this process is frozen when its parent dies, it wakes, finds the parent gone and lets go of the store's lock.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGCONT)
    parent = ParentConnection()
    request = LoadRequest.FromString(parent.receive())
    parent.on_hang_up(_cancel_and_exit)
    try:
        _answer_and_hold(request, sys.argv[1], int(sys.argv[2]), _EventSender(parent))
    except errors.QuantmeshError as error:
        parent.send(ERROR_TAG + json.dumps([error.grpc_code, str(error)]).encode())
    except (BrokenPipeError, SystemExit):
        os._exit(0)


if __name__ == "__main__":
    main()
