"""A stored entry is found without a child process, unless that could harm the caller."""

import fcntl
import os
import shutil
import threading

import psutil
import pytest

from quantmesh import LLM, QuantmeshError
from quantmesh_loader import job as job_module
from quantmesh_loader import lookup, watchdog
from quantmesh_loader.job import LoadJob
from quantmesh_protos.entry import MANIFEST_FILE
from quantmesh_protos.errors import InternalError
from quantmesh_protos.options import ModelOptions
from quantmesh_protos.v1.loader_pb2 import AdapterSource, LoadRequest
from tests.support import loading, tiny
from tests.support.compare import MATCH, relative_error
from tests.support.gguf_export import Type, export


@pytest.fixture(autouse=True)
def patient_lookup(monkeypatch):
    """On a busy machine, a lookup must not give way to a child merely for being slow."""
    monkeypatch.setattr(lookup, "_TIMEOUT_SECONDS", 60)


def run_job(options, store, **request_fields):
    """Returns the reply, and whether the job had a child."""
    children_before = set(psutil.Process().children())
    with LoadJob(options, str(store), request=LoadRequest(**request_fields)) as job:
        *_, last = job.events()
        assert loading.is_held(last.loaded.path)
        had_child = bool(set(psutil.Process().children()) - children_before)
    assert not loading.is_held(last.loaded.path)
    return last.loaded, had_child


def wait_for_abandoned_lookups():
    for thread in threading.enumerate():
        if thread.name == "store lookup":
            thread.join()


def test_a_lookup_gives_the_reply_that_the_child_gave(llama, tmp_path):
    (template := tmp_path / "template.jinja").write_text("{{ 1 }}")
    options = ModelOptions(model=llama, quantization="int8", chat_template=template)
    built, had_child = run_job(options, tmp_path / "store")
    assert (had_child, built.reused, set(built.file_versions)) == (True, False, {"model", "chat_template"})

    built.reused = True
    assert run_job(options, tmp_path / "store") == (built, False)

    built.ClearField("text")
    built.ClearField("file_versions")
    assert run_job(options, tmp_path / "store", version=built.version) == (built, False)
    with pytest.raises(QuantmeshError, match="has changed since it was deployed"):
        run_job(options, tmp_path / "store", version="another")
    assert not loading.is_held(built.path)


def test_llm_runs_a_stored_gguf_file_without_a_child(llama, tmp_path, monkeypatch):
    file = export(llama, tmp_path / "model.gguf", Type.F32)
    loading.entry(file).close()
    monkeypatch.delattr(job_module, "ChildProcess")
    with LLM(file) as llm:
        assert relative_error(llm.logits(tiny.TOKENS), tiny.logits(llama)) < MATCH


def test_what_needs_more_than_a_look_at_the_files_is_left_to_the_child(llama, tmp_path):
    def is_found(model=llama, options=None, **request_fields):
        request = LoadRequest(options=ModelOptions(model=model, **options or {}).model_dump_json(), **request_fields)
        if hit := lookup.find_stored(request, str(tmp_path / "store")):
            hit[0].close()
        return hit is not None

    (gguf_folder := tmp_path / "gguf").mkdir()
    export(llama, gguf_folder / "model.gguf")
    for model, options in ((llama, {}), (llama, {"engine": "vllm"}), (gguf_folder, {})):
        loading.entry(model, tmp_path / "store", **options).close()
    assert is_found()
    assert is_found(gguf_folder / "model.gguf")
    assert not is_found(gguf_folder)
    assert not is_found(options={"tokenizer": llama})
    assert not is_found(options={"engine": "vllm"})
    assert not is_found(options={"speculative_config": {"model": str(llama)}})
    assert not is_found(adapters=[AdapterSource(path="adapter")])
    assert not is_found(goal=LoadRequest.FIND)


def test_a_source_that_hangs_still_ends_in_the_watchdogs_error(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(lookup, "_TIMEOUT_SECONDS", 0.05)
    monkeypatch.setattr(job_module, "_POLL_SECONDS", 0.05)
    monkeypatch.setattr(watchdog, "_IDLE_SECONDS", 0.2)
    model = shutil.copytree(llama, tmp_path / "model")
    (model / "model.safetensors").rename(model / "part.safetensors")
    # Opening a pipe that has no writer hangs, as a file on a dead network mount does.
    os.mkfifo(index := model / "model.safetensors.index.json")
    with pytest.raises(InternalError, match="made no progress"):
        run_job(ModelOptions(model=model), tmp_path / "store")
    index.write_text("")
    wait_for_abandoned_lookups()


def test_a_lookup_that_ends_too_late_lets_go_of_the_entry(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(lookup, "_TIMEOUT_SECONDS", 0.05)
    entry = loading.entry(llama, tmp_path)
    entry.close()
    # Keeping the late entry alive shows that it is closed, and not merely collected.
    late_hits = []
    look_up = lookup._look_up
    monkeypatch.setattr(lookup, "_look_up", lambda *arguments: late_hits.append(look_up(*arguments)) or late_hits[0])
    with (entry.path / MANIFEST_FILE).open() as manifest:
        fcntl.flock(manifest, fcntl.LOCK_EX)
        request = LoadRequest(options=ModelOptions(model=llama).model_dump_json())
        assert lookup.find_stored(request, str(tmp_path)) is None
    wait_for_abandoned_lookups()
    assert late_hits[0][0].path == entry.path
    assert not loading.is_held(entry.path)
