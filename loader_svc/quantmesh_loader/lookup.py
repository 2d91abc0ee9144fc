"""Finds a model's entry in the store from the caller's own process, which saves starting a child.

A load runs in a child because it can crash, hang or fill memory. A lookup only lists and stats local files, and reads
an index of weights, a chat template and the entry's manifest. Whatever needs more is left to the child: the Hub, a GGUF
header, a tokenizer, calibration, a draft model, adapters and entries for vLLM.

Even a stat can hang, on a network file system. So the lookup runs on a thread that is abandoned after a short time. The
child then meets the same hang, and the watchdog ends it with the usual error.
"""

import json
import threading
from concurrent.futures import Future

from quantmesh_loader import file_versions, pipeline
from quantmesh_loader.entries.store import Store
from quantmesh_loader.progress import ignore_progress
from quantmesh_loader.sources import local_models
from quantmesh_loader.sources.source import local_path
from quantmesh_protos.entry import Entry
from quantmesh_protos.options import ModelOptions
from quantmesh_protos.v1.loader_pb2 import Loaded, LoadRequest

# With a job's first poll, this must stay under the 2 s in which the Loader service promises an event.
_TIMEOUT_SECONDS = 0.5

_Hit = tuple[Entry, Loaded]


def find_stored(request: LoadRequest, store_folder: str | None) -> _Hit | None:
    """Returns the open entry and the reply that a child would send, or None if the request needs a child."""
    if request.goal != LoadRequest.LOAD or request.adapters:
        return None
    result: Future[_Hit | None] = Future()

    def run() -> None:
        try:
            result.set_result(_look_up(request, store_folder))
        except Exception:
            # The child meets the same problem, and reports it in the one way that callers know.
            result.set_result(None)

    threading.Thread(target=run, name="store lookup", daemon=True).start()
    try:
        return result.result(_TIMEOUT_SECONDS)
    except TimeoutError:
        result.add_done_callback(_release_late_hit)
        return None


def _look_up(request: LoadRequest, store_folder: str | None) -> _Hit | None:
    options = ModelOptions(**json.loads(request.options))
    if _needs_child(options):
        return None
    store = Store(store_folder)
    if request.version:
        return pipeline.load_if_stored(options, store, request.version, request.part)
    versions = file_versions.other_versions(options, store, ignore_progress, reads_weights=True)
    if hit := pipeline.load_if_stored(options, store, "", request.part):
        _, loaded = hit
        loaded.file_versions.update({"model": file_versions.loaded_version(loaded), **versions})
    return hit


def _needs_child(options: ModelOptions) -> bool:
    if options.tokenizer is not None or options.calibration or options.speculation.model or options.engine != "native":
        return True
    path = local_path(options.model, options.revision)
    if path is None:
        return True
    # A header is read through a memory map, where a file that is cut short or hangs would take the whole process along.
    return path.is_dir() and not local_models.is_plain_checkpoint(path)


def _release_late_hit(result: Future[_Hit | None]) -> None:
    if hit := result.result():
        entry, _ = hit
        entry.close()
