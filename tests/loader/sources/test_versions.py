"""A deployment's version follows the content of its files, and any other content is refused."""

import os
import shutil

import pytest

from quantmesh import QuantmeshError
from quantmesh_loader import pipeline
from quantmesh_loader.entries.store import Store
from quantmesh_loader.sources import version
from quantmesh_protos.options import ModelOptions
from tests.support import tiny
from tests.support.gguf_export import export
from tests.support.hub import mock_hub, set_offline, use_hub

CHANGED = "has changed since it was deployed.*deploy it again"


def load(model, store, version="", **options):
    entry, loaded = pipeline.load(ModelOptions(model=model, **options), Store(str(store)), lambda *_: None, version)
    entry.close()
    return loaded


@pytest.fixture
def folder(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "model")


def flip_last_bit(file):
    data = bytearray(file.read_bytes())
    data[-4] ^= 1
    file.write_bytes(data)


def test_copied_or_touched_files_have_the_same_version(llama, folder, tmp_path):
    first = load(llama, tmp_path / "one").version
    (folder / "README.md").write_text("Not a part of the model.")
    assert load(folder, tmp_path / "two", first).version == first
    os.utime(folder / "model.safetensors", (0, 0))
    assert load(folder, tmp_path / "two", first).version == first


def test_a_reused_entry_gives_its_version_without_reading_the_files(llama, tmp_path, monkeypatch):
    first = load(llama, tmp_path).version
    monkeypatch.delattr(pipeline, "digesting")
    assert load(llama, tmp_path, first).version == first != ""


@pytest.mark.parametrize(
    "change",
    [
        lambda folder: flip_last_bit(folder / "model.safetensors"),
        lambda folder: tiny.edit_json(folder / "config.json", rms_norm_eps=0.1),
        lambda folder: tiny.edit_json(folder / "tokenizer.json", normalizer={"type": "Lowercase"}),
        lambda folder: (folder / "chat_template.jinja").write_text("{{ 1 }}"),
        lambda folder: (folder / "model.safetensors").unlink(),
        lambda folder: (folder / "config.json").unlink(),
        shutil.rmtree,
    ],
)
def test_a_changed_checkpoint_is_refused_before_it_is_converted(folder, tmp_path, change, monkeypatch):
    monkeypatch.setattr(version, "_BLOCK_BYTES", 1 << 21)
    deployed = load(folder, tmp_path / "one").version
    change(folder)
    with pytest.raises(QuantmeshError, match=CHANGED):
        load(folder, tmp_path / "two", deployed)
    assert not list((tmp_path / "two").iterdir())


def test_a_changed_file_is_refused_though_the_store_has_its_entry(llama, tmp_path):
    file = export(llama, tmp_path / "model.gguf")
    deployed = load(file, tmp_path / "store").version
    flip_last_bit(file)
    assert load(file, tmp_path / "store").version != deployed
    with pytest.raises(QuantmeshError, match=CHANGED):
        load(file, tmp_path / "store", deployed)


def test_with_a_version_the_overriding_files_are_not_read_again(llama, folder, tmp_path):
    (folder / "own.jinja").write_text("{{ 1 }}")
    options = {"tokenizer": folder, "chat_template": folder / "own.jinja"}
    first = load(llama, tmp_path / "one", **options)
    assert first.text.chat_template == "{{ 1 }}"
    shutil.rmtree(folder)
    assert load(llama, tmp_path / "two", first.version, **options).version == first.version


def test_an_entry_for_vllm_holds_the_overriding_tokenizer_so_that_counts(llama, folder, tmp_path):
    deployed = load(llama, tmp_path / "store", engine="vllm", tokenizer=folder).version
    tiny.edit_json(folder / "tokenizer.json", normalizer={"type": "Lowercase"})
    with pytest.raises(QuantmeshError, match=CHANGED):
        load(llama, tmp_path / "store", deployed, engine="vllm", tokenizer=folder)


def test_a_hub_model_stays_at_its_commit_when_the_branch_moves(llama, tmp_path, monkeypatch):
    def load_on(node, version="", revision=None, offline=False):
        use_hub(monkeypatch, address, tmp_path / node)
        set_offline(monkeypatch, offline)
        return load("owner/tiny", tmp_path / node / "store", version, revision=revision)

    history = {"a" * 40: llama}
    with mock_hub({"owner/tiny": history}) as (address, _):
        first = load_on("one")
        assert first.revision == "a" * 40
        history["b" * 40] = tiny.save(tmp_path / "newer", seed=1)
        assert load_on("two", first.version, first.revision).version == first.version
        newer = load_on("one")
        assert (newer.revision, newer.version == first.version) == ("b" * 40, False)
        del history[first.revision]
        with pytest.raises(QuantmeshError, match=CHANGED):
            load_on("three", first.version, first.revision)
    assert load_on("one", offline=True).revision == newer.revision
    assert load_on("one", first.version, first.revision, offline=True).revision == first.revision
