"""When the store reuses, rebuilds and evicts an entry."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from quantmesh import QuantmeshError
from quantmesh_loader import pipeline
from quantmesh_loader.entries import shard
from quantmesh_loader.entries.store import Store
from quantmesh_protos.entry import MANIFEST_FILE, seal
from quantmesh_protos.options import ModelOptions
from quantmesh_protos.v1.model_pb2 import Manifest
from tests.support import loading, tiny
from tests.support.gguf_export import export


def load(model, store, **options):
    entry, reused = loading.ensure(model, store, **options)
    entry.close()
    return entry.path, reused


def limit_store(monkeypatch, store, size):
    usage = shutil.disk_usage(store)

    def limited(_):
        return usage._replace(free=size - sum(file.stat().st_size for file in store.glob("*/*")))

    monkeypatch.setattr(shutil, "disk_usage", limited)


def test_a_second_load_reuses_the_entry_unless_an_option_changes_the_weights(llama, tmp_path):
    path, reused = load(llama, tmp_path)
    assert not reused
    assert load(llama, tmp_path, threads=1, max_model_len=64, chat_template="{{ 1 }}") == (path, True)
    assert len({path, load(llama, tmp_path, quantization="int8")[0], load(llama, tmp_path, dtype="float16")[0]}) == 3


def test_a_file_replaced_in_place_gets_a_new_entry(llama, tmp_path):
    file = export(llama, tmp_path / "model.gguf")
    before, _ = load(file, tmp_path / "store")
    stat = file.stat()
    file.write_bytes(export(tiny.save(tmp_path / "other", seed=1), tmp_path / "other.gguf").read_bytes())
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert (file.stat().st_size, file.stat().st_ino) == (stat.st_size, stat.st_ino)
    assert load(file, tmp_path / "store")[0] != before


def other_version(path):
    manifest = Manifest.FromString((path / MANIFEST_FILE).read_bytes()[:-4])
    manifest.layout_version += 1
    (path / MANIFEST_FILE).write_bytes(seal(manifest))


@pytest.mark.parametrize(
    "damage",
    [
        other_version,
        lambda path: (path / MANIFEST_FILE).write_bytes(b"\xff\xff"),
        lambda path: (path / MANIFEST_FILE).unlink(),
        lambda path: os.truncate(path / "rank-0.bin", 100),
    ],
)
def test_an_entry_that_cannot_be_trusted_is_rebuilt(llama, tmp_path, damage):
    path, _ = load(llama, tmp_path)
    damage(path)
    assert load(llama, tmp_path) == (path, False)
    assert load(llama, tmp_path) == (path, True)


def test_loads_at_the_same_time_build_once(llama, tmp_path):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: load(llama, tmp_path)[1], range(4)))
    assert sorted(results) == [False, True, True, True]


def test_a_full_store_evicts_the_least_recently_used_entry_that_nobody_holds(llama, tmp_path, monkeypatch):
    store = tmp_path / "store"
    copies = [shutil.copytree(llama, tmp_path / str(index)) for index in range(4)]
    with loading.entry(copies[0], store) as held:
        recent, _ = load(copies[1], store)
        stale, _ = load(copies[2], store)
        os.utime(stale, (1, 1))
        os.utime(held.path, (0, 0))
        limit_store(monkeypatch, store, int(3.5 * held.manifest.shards[0].size))
        new, _ = load(copies[3], store)
    assert set(store.iterdir()) == {held.path, recent, new}


def test_a_store_that_is_too_small_says_so_and_keeps_what_it_has(llama, tmp_path, monkeypatch):
    small, _ = load(llama, tmp_path, quantization="int8")
    limit_store(monkeypatch, tmp_path, 3_000_000)
    with pytest.raises(QuantmeshError, match=r"needs 5,\d+,\d+ bytes, and [\d,]+ are free; .*--store"):
        load(llama, tmp_path)
    assert list(tmp_path.iterdir()) == [small]


def test_two_fine_tunes_of_one_shape_do_not_share_an_entry(llama, tmp_path):
    assert load(llama, tmp_path / "store")[0] != load(tiny.save(tmp_path / "other", seed=1), tmp_path / "store")[0]


def test_a_size_limit_evicts_and_only_the_owner_can_read(llama, tmp_path):
    store = Store(str(tmp_path / "store"), max_bytes=6_000_000)
    for options in ({}, {"dtype": "float16"}):
        with pipeline.ensure_entry(ModelOptions(model=llama, **options), store, lambda *_: None)[0] as entry:
            assert list(store.path.iterdir()) == [entry.path]
    assert {path.stat().st_mode & 0o77 for path in (store.path, *store.path.rglob("*"))} == {0}


def test_a_file_that_changes_while_it_is_read_is_not_published(llama, tmp_path, monkeypatch):
    file = export(llama, tmp_path / "model.gguf")
    write = shard.write_shard
    monkeypatch.setattr(shard, "write_shard", lambda *args: (write(*args), os.utime(file, (0, 0))))
    with pytest.raises(QuantmeshError, match="changed while"):
        load(file, tmp_path / "store")
    assert not list((tmp_path / "store").iterdir())


@pytest.mark.skipif(os.getuid() or not shutil.which("unshare"), reason="needs root, to mount a folder read-only")
def test_a_read_only_store_opens_what_it_has_and_is_named_when_it_must_change(llama, tmp_path):
    load(llama, tmp_path)
    script = f"""
from quantmesh import LLM, QuantmeshError
LLM({str(llama)!r}, store={str(tmp_path)!r}).close()
try:
    LLM({str(llama)!r}, store={str(tmp_path)!r}, dtype="float16")
except QuantmeshError as error:
    print(error)
"""
    shell = 'mount --bind -o ro "$0" "$0" && exec "$@"'
    said = subprocess.check_output(
        ["unshare", "-m", "sh", "-c", shell, tmp_path, sys.executable, "-c", script], text=True
    )
    assert said.startswith(f"the store {tmp_path} cannot be used: Read-only file system")


@pytest.mark.parametrize("name", ["file", "file/store"])
def test_a_store_that_is_no_folder_is_named(llama, tmp_path, name):
    (tmp_path / "file").touch()
    with pytest.raises(QuantmeshError, match=f"^the store {tmp_path / name} cannot be used: .*--store"):
        load(llama, tmp_path / name)


def test_finding_an_entry_and_running_it_imports_nothing_heavy(llama, tmp_path):
    load(llama, tmp_path)
    script = f"""
import sys
import quantmesh_infer.worker.actor, quantmesh_loader.child
from quantmesh_infer.engine.factory import open_engine
from quantmesh_loader.pipeline import ModelOptions, Store, ensure_entry
options = ModelOptions(model={str(llama)!r})
open_engine(ensure_entry(options, Store({str(tmp_path)!r}), print)[0], options).logits([1])
print(sorted({{"torch", "transformers", "gguf", "compressed_tensors", "ray"}} & sys.modules.keys()))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


def test_one_entry_is_built_while_another_is(llama, tmp_path):
    with Store(str(tmp_path)).building("a" * 32, lambda *_: None):
        loading.entry(llama, tmp_path).close()
        assert sorted(path.suffix for path in tmp_path.iterdir()) == ["", ".partial"]
    assert [path.suffix for path in tmp_path.iterdir()] == [""]
