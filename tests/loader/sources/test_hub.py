"""Models from the Hub, through its real client and a stand-in server."""

import shutil
import socket
import time
from unittest import mock

import pytest
from huggingface_hub import constants, file_download

from quantmesh import LLM, QuantmeshError
from quantmesh_loader import inspection
from quantmesh_loader.progress import ignore_progress
from quantmesh_loader.sources import selection
from quantmesh_protos.options import ModelOptions
from tests.support import loading, tiny
from tests.support.compare import MATCH, relative_error
from tests.support.gguf_export import Type, export
from tests.support.hub import mock_hub, set_offline, use_hub


@pytest.fixture
def faults():
    return set()


@pytest.fixture(scope="module")
def repos(llama, tmp_path_factory):
    checkpoint = shutil.copytree(llama, tmp_path_factory.mktemp("hub") / "checkpoint")
    (checkpoint / "training_args.bin").write_bytes(b"unneeded")
    (checkpoint / "onnx").mkdir()
    (checkpoint / "onnx" / "model.safetensors").write_bytes(b"unneeded")
    gguf_files = tmp_path_factory.mktemp("gguf")
    (gguf_files / "Q8_0").mkdir()
    export(llama, gguf_files / "Q8_0" / "tiny-Q8_0.gguf", Type.Q8_0, split_max_tensors=12)
    q4_0 = export(llama, gguf_files / "tiny.Q4_0.gguf", Type.Q4_0)
    for name in ("tiny.Q4_0_4_8", "tiny-a.F16", "tiny-b.F16", "mmproj-Q4_0"):
        shutil.copy(q4_0, gguf_files / f"{name}.gguf")
    return {"owner/tiny": checkpoint, "owner/files": gguf_files}


@pytest.fixture
def downloads(repos, tmp_path, monkeypatch, faults):
    with mock_hub(repos, faults) as (address, downloaded):
        use_hub(monkeypatch, address, tmp_path / "home")
        yield downloaded


def load(model, **options):
    loading.entry(model, **options).close()


def test_a_hub_model_is_downloaded_once_with_progress_and_then_works_offline(llama, downloads, capfd, monkeypatch):
    with LLM("owner/tiny") as llm:
        assert relative_error(llm.logits(tiny.TOKENS), tiny.logits(llama)) < MATCH
    shown = capfd.readouterr().err
    assert "Downloading: 5 of 5 MB" in shown
    assert "Converting: 5 of 5 MB" in shown
    assert sorted(downloads) == sorted(file.name for file in llama.iterdir())

    downloads.clear()
    LLM("owner/tiny").close()
    set_offline(monkeypatch, True)
    LLM("owner/tiny").close()
    assert (downloads, capfd.readouterr().err) == ([], "")


@pytest.mark.parametrize(
    ("model", "revision", "message"),
    [("owner/absent", None, "neither a local path nor a model on the Hub"), ("owner/tiny", "v9", "no revision 'v9'")],
)
def test_what_the_hub_lacks_is_named(downloads, model, revision, message):
    with pytest.raises(QuantmeshError, match=message):
        load(model, revision=revision)


def test_a_mirror_that_is_behind_the_hub_gives_the_commit_that_it_has(downloads, faults):
    faults.add("mirror")
    load("owner/tiny")
    assert "model.safetensors" in downloads


def test_a_gated_model_says_how_to_get_in(downloads, faults):
    faults.add("gated")
    with pytest.raises(QuantmeshError, match="is gated; accept its terms"):
        load("owner/tiny")


def test_a_failed_download_says_why_and_can_be_run_again(downloads, faults, monkeypatch):
    # The client would sleep for a second before each of its five attempts to resume.
    monkeypatch.setattr(file_download, "time", mock.Mock(wraps=time, sleep=lambda _: None))
    faults.add("cut")
    with pytest.raises(QuantmeshError, match=r"could not be downloaded from the Hub: peer closed.*run it again"):
        load("owner/tiny")
    with monkeypatch.context() as patch:
        set_offline(patch, True)
        with pytest.raises(QuantmeshError, match=r"could not be downloaded.*offline"):
            load("owner/tiny")
    faults.clear()
    load("owner/tiny")


def test_a_hub_that_never_answers_gives_way_to_the_cache(downloads, monkeypatch, tmp_path):
    load("owner/tiny")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        use_hub(monkeypatch, f"http://127.0.0.1:{silent.getsockname()[1]}", tmp_path / "home")
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.1)
        entry, reused = loading.ensure("owner/tiny")
    entry.close()
    assert reused


@pytest.mark.parametrize(
    ("tag", "files"),
    [("q4_0", ["tiny.Q4_0.gguf"]), ("Q8_0", [f"Q8_0/tiny-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2)])],
)
def test_a_tag_downloads_only_its_own_files(downloads, monkeypatch, tag, files):
    load(f"owner/files:{tag}")
    assert sorted(downloads) == files
    set_offline(monkeypatch, True)
    load(f"owner/files:{tag}")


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
        load(model)
    assert not downloads


@pytest.mark.parametrize(("model", "kind"), [("owner/tiny", "F32"), ("owner/files:Q8_0", "Q8_0")])
def test_inspect_downloads_no_weights(downloads, model, kind):
    found = inspection.inspect(ModelOptions(model=model), ignore_progress)[0]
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
