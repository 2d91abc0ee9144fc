"""`serve` on a folder of models."""

import hashlib
import json
import shutil
import time

import ollama
import pytest

from tests.support import tiny
from tests.support.gguf_export import export
from tests.support.server import launch, wait_until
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
        assert len(list(store.glob("*/manifest.pb"))) == 2
        assert server.health() == 200


def test_a_new_file_is_served_once_it_is_whole_and_a_deleted_one_goes(llama, tmp_path):
    folder = tmp_path / "models"
    shutil.copytree(llama, folder / "one")
    content = export(llama, tmp_path / "whole.gguf").read_bytes()
    half = len(content) // 2
    with launch(folder, "--threads", 1) as server, (folder / "sparse.gguf").open("wb") as sparse:
        server.wait()
        # One copy has stalled. The other has its whole size at once, with zeros where the rest will be.
        (folder / "cut.gguf").write_bytes(content[:half])
        sparse.write(content[:half])
        sparse.truncate(len(content))
        sparse.flush()
        wait_until(lambda: server.status()["failures"])
        time.sleep(3)
        assert server.listed().keys() == {"one"}

        (folder / "cut.gguf").write_bytes(content)
        sparse.write(content[half:])
        sparse.close()
        shutil.rmtree(folder / "one")
        wait_until(lambda: server.listed().keys() == {"cut", "sparse"})
        assert text(server.url, model="cut") == text(server.url, model="sparse")
        assert not server.status()["failures"]
        assert "forget" not in server.output


def add_to_ollama(root, name, **layers):
    """Lays a model out as `ollama pull` does. A layer is bytes, text or a mapping."""
    listed = []
    for kind, given in layers.items():
        content = (
            given if isinstance(given, bytes) else (given if isinstance(given, str) else json.dumps(given)).encode()
        )
        digest = hashlib.sha256(content).hexdigest()
        (root / "blobs").mkdir(exist_ok=True)
        if not (blob := root / "blobs" / f"sha256-{digest}").exists():
            blob.write_bytes(content)
        listed.append(
            {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}", "size": len(content)}
        )
    manifest = root / "manifests/registry.ollama.ai" / name
    manifest.parent.mkdir(parents=True, exist_ok=True)
    manifest.write_text(json.dumps({"schemaVersion": 2, "layers": listed}))


def test_the_models_of_an_ollama_folder_keep_their_names_and_parameters(llama, tmp_path):
    root = tmp_path / "models"
    root.mkdir()
    weights = export(llama, tmp_path / "a.gguf").read_bytes()
    no_template = export(llama, tmp_path / "b.gguf", metadata={"tokenizer.chat_template": None}).read_bytes()
    parameters = {"temperature": 1.5, "seed": 7, "num_predict": 12, "stop": ["<|im_end|>"], "num_ctx": 100}
    add_to_ollama(root, "library/plain/latest", model=weights, template="{{ .Prompt }}", license="MIT")
    add_to_ollama(root, "me/pirate/1b", model=weights, params=parameters, system="Arr.")
    reasons = {"go": "Jinja", "odd": "mirostat", "lora": "adapter", "cloud": "cloud", "junk": "not a GGUF"}
    add_to_ollama(root, "library/go/latest", model=no_template, template="{{ .Prompt }}")
    add_to_ollama(root, "library/odd/latest", model=weights, params={"mirostat": 2})
    add_to_ollama(root, "library/lora/latest", model=weights, adapter=b"a")
    add_to_ollama(root, "library/cloud/latest")
    add_to_ollama(root, "library/junk/latest", model=b"hello")
    files = {path: path.stat().st_mtime_ns for path in root.rglob("*")}

    with launch(root, "--threads", 1) as server:
        client = ollama.Client(server.wait().url, verify=False)
        assert [model.model for model in client.list().models] == ["plain:latest", "me/pirate:1b"]
        question = {"role": "user", "content": "Hello"}
        reply = client.chat("me/pirate:1b", [question])
        expected = client.chat("plain", [{"role": "system", "content": "Arr."}, question], options=parameters)
        assert (reply.message, reply.prompt_eval_count) == (expected.message, expected.prompt_eval_count)
        assert client.show("me/pirate:1b").modelinfo["llama.context_length"] == 100
        for name, reason in reasons.items():
            assert f"{name}:latest is left out" in server.output
            with pytest.raises(ollama.ResponseError, match=reason):
                client.chat(f"{name}:latest", [question])
        assert {path: path.stat().st_mtime_ns for path in root.rglob("*")} == files

        add_to_ollama(root, "library/pulled/latest", model=weights)
        wait_until(lambda: "pulled" in server.listed())
