import shutil

import pytest

from quantmesh import LLM, QuantmeshError
from tests.support import tiny
from tests.support.compare import MATCH, relative_error
from tests.support.hub import mock_hub


@pytest.fixture
def downloads(llama, tmp_path, monkeypatch):
    repo = shutil.copytree(llama, tmp_path / "repo")
    (repo / "training_args.bin").write_bytes(b"unneeded")
    (repo / "onnx").mkdir()
    (repo / "onnx" / "model.safetensors").write_bytes(b"unneeded")
    with mock_hub({"owner/tiny": repo}) as (address, downloaded):
        monkeypatch.setenv("HF_ENDPOINT", address)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "home" / "hub"))
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        yield downloaded


def test_a_hub_model_is_downloaded_once_with_progress_and_then_works_offline(llama, downloads, capfd, monkeypatch):
    with LLM("owner/tiny") as llm:
        assert relative_error(llm.logits(tiny.TOKENS), tiny.logits(llama)) < MATCH
    shown = capfd.readouterr().err
    assert "Downloading: 5 of 5 MB" in shown
    assert "Converting: 5 of 5 MB" in shown
    assert sorted(downloads) == sorted(file.name for file in llama.iterdir())

    downloads.clear()
    LLM("owner/tiny").close()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    LLM("owner/tiny").close()
    assert (downloads, capfd.readouterr().err) == ([], "")


@pytest.mark.parametrize(
    ("model", "revision", "message"),
    [("owner/absent", None, "neither a local path nor a model on the Hub"), ("owner/tiny", "v9", "no revision 'v9'")],
)
def test_what_the_hub_lacks_is_named(downloads, model, revision, message):
    with pytest.raises(QuantmeshError, match=message):
        LLM(model, revision=revision)
