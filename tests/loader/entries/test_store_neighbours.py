"""The store in a folder that also holds a user's files."""

import shutil
import subprocess
import sys

import pytest

from quantmesh import QuantmeshError
from quantmesh_loader import pipeline
from quantmesh_loader.entries.store import Store
from quantmesh_protos.options import ModelOptions


def load(model, store, **options):
    with pipeline.ensure_entry(ModelOptions(model=model, **options), store, lambda *_: None)[0] as entry:
        return entry.path


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def shared(tmp_path):
    """A folder whose contents are named as entries are, as many tools name things by an MD5 or a UUID."""
    folder = tmp_path / "shared"
    for name in ("a" * 32, "b" * 32 + ".partial", "c" * 32 + ".evicted"):
        (folder / name).mkdir(parents=True)
        (folder / name / "thesis.txt").write_text("mine")
    (folder / ("d" * 32)).mkdir()
    (folder / ("e" * 32)).write_text("a file")
    (folder / ("0" * 32)).mkdir()
    (folder / ("0" * 32) / "manifest.pb").write_bytes(b"\x08\x01")
    (folder / ("1" * 32)).mkdir()
    (folder / ("1" * 32) / "manifest.pb").write_bytes(bytes(4))
    return folder


def test_pruning_and_eviction_remove_only_what_the_store_made(llama, shared, tmp_path):
    elsewhere = load(llama, Store(str(tmp_path / "other")))
    (shared / ("f" * 32)).symlink_to(elsewhere)
    before = snapshot(tmp_path)
    store = Store(str(shared), max_bytes=6_000_000)
    assert (store.describe(), store.used_bytes(), store.prune()) == ([], 0, [])

    first = load(llama, store)
    second = load(llama, store, dtype="float16")
    assert not first.exists()
    assert [entry["key"] for entry in store.describe()] == [second.name]
    assert len(store.prune()) == 1
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("suffix", ["", ".partial"])
def test_a_folder_that_has_the_name_of_a_new_entry_is_kept_and_named(llama, tmp_path, suffix):
    store = Store(str(tmp_path))
    entry = load(llama, store)
    shutil.rmtree(entry)
    (users_folder := entry.with_suffix(suffix)).mkdir()
    (users_folder / "thesis.txt").write_text("mine")
    before = snapshot(tmp_path)
    with pytest.raises(QuantmeshError, match=f"needs the name {users_folder}, and did not make what is there"):
        load(llama, store)
    assert snapshot(tmp_path) == before


def test_what_a_crashed_build_left_is_removed(shared):
    before = snapshot(shared)
    script = f"""
import os
from quantmesh_loader.entries.store import Store
with Store({str(shared)!r}).building("9" * 32, print):
    os._exit(0)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert snapshot(shared) != before
    Store(str(shared)).prune()
    assert snapshot(shared) == before


def test_an_entry_without_its_mark_is_known_by_its_manifest(llama, tmp_path):
    store = Store(str(tmp_path))
    [mark] = load(llama, store).glob(".*")
    mark.unlink()
    assert len(store.prune()) == 1
    assert not list(tmp_path.iterdir())
