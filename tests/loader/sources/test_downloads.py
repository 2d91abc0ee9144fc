"""`list` and `rm`, on a cache that the Hub's own client has filled."""

import json

import huggingface_hub
import pytest

from tests.support import command_line
from tests.support.hub import mock_hub, use_hub

FILES = {
    "a/gguf": ["m-Q4_K_M.gguf", "m-Q8_0-00001-of-00002.gguf", "m-Q8_0-00002-of-00002.gguf", "mmproj-F16.gguf"],
    "a/plain": ["config.json", "model.safetensors"],
    "a/plain-2": ["config.json", "model.safetensors"],
    "a/tokenizer": ["tokenizer.json"],
}


@pytest.fixture
def cache(tmp_path, monkeypatch):
    for repo, names in FILES.items():
        (tmp_path / repo).mkdir(parents=True)
        for name in names:
            (tmp_path / repo / name).write_text(name * 10)
    with mock_hub({repo: tmp_path / repo for repo in FILES}) as (address, _):
        use_hub(monkeypatch, address, tmp_path / "home")
        assert "No model" in command_line.output("list")
        return {repo: huggingface_hub.snapshot_download(repo) for repo in FILES}


def listed():
    return {row["name"]: row["bytes"] for row in json.loads(command_line.output("list", "--json"))["models"]}


def test_rm_deletes_only_what_it_names(cache, tmp_path):
    before = listed()
    assert list(before) == ["a/gguf:m-Q4_K_M", "a/gguf:m-Q8_0", "a/gguf:mmproj-F16", "a/plain", "a/plain-2"]
    assert before["a/gguf:m-Q8_0"] == 10 * sum(map(len, FILES["a/gguf"][1:3]))
    assert "ambiguous" in command_line.error("rm", "a/gguf")
    for name in ("a/pla", "a", "a/gguf:Q4", "a/plain:Q8_0", "a/tokenizer", tmp_path / "a/plain", "*"):
        assert "not a downloaded model" in command_line.error("rm", name, cwd=tmp_path)
    assert listed() == before

    command_line.output("rm", "a/gguf:Q8_0", "a/plain", cwd=tmp_path)
    assert listed() == {name: size for name, size in before.items() if name not in ("a/gguf:m-Q8_0", "a/plain")}
    hub = tmp_path / "home/hub"
    assert not (hub / "models--a--plain").exists()
    assert len(list(hub.glob("models--a--gguf/blobs/*"))) == 2
    assert (tmp_path / "a/plain/model.safetensors").exists()
    for file in hub.glob("*/snapshots/*/*"):
        assert file.read_text() == file.name * 10
