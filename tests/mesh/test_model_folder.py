"""`serve` on a folder of models."""

import shutil

import pytest

from tests.support import tiny
from tests.support.gguf_export import export
from tests.support.server import launch
from tests.support.traffic import text

NAMES = ("one", "two", "three")


@pytest.mark.slow
def test_a_folder_of_models_takes_turns_in_a_store_that_holds_two(llama, tmp_path):
    folder = tmp_path / "models"
    shutil.copytree(llama, folder / "one")
    tiny.save(folder / "two", seed=2)
    export(tiny.save(tmp_path / "third", seed=3), folder / "three.gguf")
    (folder / "broken.gguf").write_text("hello")
    store = tmp_path / "store"
    room = int(2.7 * (llama / "model.safetensors").stat().st_size)
    with launch(folder, "--store", store, "--store-max-bytes", room, "--dtype", "float32") as server:
        assert server.wait().listed().keys() == set(NAMES)
        assert "broken is left out" in server.output
        assert [model["name"] for model in server.status()["models"] if model["asleep"]] == ["one"]
        texts = [text(server.url, model=name) for name in NAMES]
        assert len(set(texts)) == 3
        assert [text(server.url, model=name) for name in NAMES] == texts
        assert len(list(store.iterdir())) == 2
        assert server.health() == 200
