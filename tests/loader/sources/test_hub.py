import json
import shutil
import socket
import subprocess

import pytest

from quantmesh import LLM, QuantmeshError
from quantmesh_loader.sources import selection
from tests.support import tiny
from tests.support.compare import MATCH, relative_error
from tests.support.gguf_export import Type, export
from tests.support.hub import mock_hub
from tests.support.server import command


@pytest.fixture
def faults():
    return set()


@pytest.fixture
def downloads(llama, tmp_path, monkeypatch, faults):
    repo = shutil.copytree(llama, tmp_path / "repo")
    (repo / "training_args.bin").write_bytes(b"unneeded")
    (repo / "onnx").mkdir()
    (repo / "onnx" / "model.safetensors").write_bytes(b"unneeded")
    (files := tmp_path / "files" / "Q8_0").mkdir(parents=True)
    export(llama, files / "tiny-Q8_0.gguf", Type.Q8_0, split_max_tensors=12)
    for name in ("tiny.Q4_0", "tiny.Q4_0_4_8", "tiny-a.F16", "tiny-b.F16", "mmproj-Q4_0"):
        export(llama, files.parent / f"{name}.gguf", Type.Q4_0)
    with mock_hub({"owner/tiny": repo, "owner/files": files.parent}, faults) as (address, downloaded):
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


def test_a_mirror_that_is_behind_the_hub_gives_the_commit_that_it_has(downloads, faults):
    faults.add("mirror")
    LLM("owner/tiny").close()
    assert "model.safetensors" in downloads


def test_a_gated_model_says_how_to_get_in(downloads, faults):
    faults.add("gated")
    with pytest.raises(QuantmeshError, match="is gated; accept its terms"):
        LLM("owner/tiny")


def test_a_failed_download_says_why_and_can_be_run_again(downloads, faults, monkeypatch):
    faults.add("cut")
    with pytest.raises(QuantmeshError, match=r"could not be downloaded from the Hub: peer closed.*run it again"):
        LLM("owner/tiny")
    with monkeypatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        with pytest.raises(QuantmeshError, match=r"could not be downloaded.*offline"):
            LLM("owner/tiny")
    faults.clear()
    LLM("owner/tiny").close()


def test_a_hub_that_never_answers_gives_way_to_the_cache(downloads, monkeypatch):
    LLM("owner/tiny").close()
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", "1")
        LLM("owner/tiny").close()


@pytest.mark.parametrize(
    ("tag", "files"),
    [("q4_0", ["tiny.Q4_0.gguf"]), ("Q8_0", [f"Q8_0/tiny-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2)])],
)
def test_a_tag_downloads_only_its_own_files(downloads, monkeypatch, tag, files):
    LLM(f"owner/files:{tag}").close()
    assert sorted(downloads) == files
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    LLM(f"owner/files:{tag}").close()


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("owner/files", "ambiguous.*tiny-Q8_0, tiny-a.F16.gguf, tiny-b.F16.gguf, tiny.Q4_0.gguf, tiny.Q4_0_4_8.gguf$"),
        ("owner/files:F16", "ambiguous.*: tiny-a.F16.gguf, tiny-b.F16.gguf$"),
        ("owner/files:Q4", "matches no model file.*tiny.Q4_0.gguf"),
        ("owner/tiny:Q4_0", "has no .gguf file"),
    ],
)
def test_an_unclear_choice_lists_the_files_and_downloads_none(downloads, model, message):
    with pytest.raises(QuantmeshError, match=message):
        LLM(model)
    assert not downloads


@pytest.mark.parametrize(("model", "kind"), [("owner/tiny", "F32"), ("owner/files:Q8_0", "Q8_0")])
def test_inspect_downloads_no_weights(downloads, model, kind):
    found = json.loads(subprocess.check_output(command("inspect", model, "--json")))
    assert (found["groups"][0]["format"], found["parameters"]) == (kind, tiny.make().num_parameters())
    assert not [name for name in downloads if not name.endswith(".json")]


@pytest.mark.parametrize(
    ("files", "chosen"),
    [
        (["m-Q8_0.gguf", "m-q4_k_m.gguf", "mmproj-Q4_K_M.gguf"], "m-q4_k_m.gguf"),
        (["m-mxfp4.gguf", "mmproj-f16.gguf"], "m-mxfp4.gguf"),
        (["m-Q4_K_M.gguf", "m-latest.gguf"], "m-latest.gguf"),
    ],
)
def test_latest_is_the_usual_type_or_the_only_file(files, chosen):
    assert selection.choose("owner/repo:latest", files, "latest", "auto", None) == [chosen]
