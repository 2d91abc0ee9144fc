"""Folders of models as llama-server, LM Studio and `hf download` lay them out, with the files that lie beside them."""

import json
import shutil
from pathlib import Path

import gguf
import httpx
import numpy as np
import pytest

from quantmesh import QuantmeshError
from quantmesh.mesh.model_folder import models_in
from quantmesh_loader.sources import selection
from quantmesh_loader.sources.model_root import check_within
from quantmesh_protos.options import DeployOptions, ModelOptions
from tests.support import loading, tiny
from tests.support.compare import EXACT, MATCH, relative_error
from tests.support.gguf_export import Type, export
from tests.support.server import launch
from tests.support.traffic import text

APPLE_DOUBLE = b"\x00\x05\x16\x07\x00\x02\x00\x00Mac OS X        "


@pytest.fixture(scope="module")
def model_file(llama, tmp_path_factory):
    return export(llama, tmp_path_factory.mktemp("gguf") / "model.gguf", Type.F32)


def place(folder, name, source):
    """Makes a file or a folder from bytes, or from one that exists."""
    (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
    if isinstance(source, bytes):
        path.write_bytes(source)
    elif source.is_dir():
        shutil.copytree(source, path)
    else:
        path.symlink_to(source)
    return path


def write_gguf(path, architecture, kind="model", tensors=("blk.0.attn_q.weight",)):
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_type(kind)
    writer.add_token_list(["a", "b"])
    for name in tensors:
        writer.add_tensor(name, np.zeros((2, 2), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def add_companions(folder):
    """Only the header gives some of these away, and only the name others, as when a download is incomplete."""
    write_gguf(folder / "vision-f16.gguf", "clip", "mmproj")
    write_gguf(folder / "calibration.gguf", "", "imatrix")
    write_gguf(folder / "sql-f16.gguf", "llama", "adapter")
    write_gguf(folder / "gemma-4-Q8_0-MTP.gguf", "gemma4-assistant")
    write_gguf(folder / "speculator.gguf", "eagle3")
    write_gguf(folder / "head.gguf", "qwen35", tensors=["token_embd.weight", "blk.64.nextn.eh_proj.weight"])
    write_gguf(folder / "ggml-vocab.gguf", "llama", tensors=[])
    for name in ("mmproj-F16", "m.mmproj-Q8_0", "mtp-m-Q8_0", "dflash-m", "eagle3-m", "imatrix_unsloth", "m.imatrix"):
        place(folder, f"{name}.gguf", b"")
    place(folder, "._model.gguf", APPLE_DOUBLE)


def served(folder, **options):
    found = models_in(DeployOptions(model=folder, **options))
    return {model.name: Path(model.model).relative_to(folder).as_posix() for model in found}


def test_one_subfolder_with_a_gguf_file_is_served(model_file, tmp_path):
    place(tmp_path, "tiny/tiny-F32.gguf", model_file)
    assert served(tmp_path) == {"tiny": "tiny/tiny-F32.gguf"}
    assert served(tmp_path, served_model_name="chat") == {"chat": "tiny/tiny-F32.gguf"}


def test_the_layout_of_llama_server(llama, model_file, tmp_path):
    place(tmp_path, "loose-Q4_K_M-imatrix.gguf", model_file)
    place(tmp_path, "vision/vision-MTP-Q8_0.gguf", model_file)
    (tmp_path / "split").mkdir()
    export(llama, tmp_path / "split" / "big.gguf", split_max_tensors=12)
    (tmp_path / "only-companions").mkdir()
    for name in (".", "vision", "split", "only-companions"):
        add_companions(tmp_path / name)
    place(tmp_path, "__MACOSX/vision/._vision.gguf", APPLE_DOUBLE)
    place(tmp_path, ".Trash/old.gguf", model_file)
    assert served(tmp_path) == {
        "loose-Q4_K_M-imatrix": "loose-Q4_K_M-imatrix.gguf",
        "split": "split/big-00001-of-00002.gguf",
        "vision": "vision/vision-MTP-Q8_0.gguf",
    }


def test_the_layout_of_lm_studio(llama, model_file, tmp_path):
    config = (llama / "config.json").read_bytes()
    add_companions(place(tmp_path, "a/one-GGUF/one-Q8_0.gguf", model_file).parent)
    place(tmp_path, "a/two-GGUF/two-Q4_0.gguf", model_file)
    place(tmp_path, "a/two-GGUF/two-Q8_0.gguf", model_file)
    place(tmp_path, "a/two-GGUF/config.json", config)
    place(tmp_path, "b/big-GGUF/Q4_K_M/big-Q4_K_M.gguf", model_file)
    place(tmp_path, "b/big-GGUF/config.json", config)
    place(tmp_path, "b/checkpoint", llama)
    place(tmp_path, "b/checkpoint/checkpoint-500", llama)
    place(tmp_path, "b/incomplete/config.json", config)
    place(tmp_path, "b/settings/config.json", json.dumps({"theme": "dark"}).encode())
    tiny.edit_json(place(tmp_path, "b/head", llama) / "config.json", architectures=["LlamaForCausalLMEagle3"])
    place(place(tmp_path, "b/adapter", llama), "adapter_config.json", b"{}")
    assert served(tmp_path) == {
        "a/one-GGUF": "a/one-GGUF/one-Q8_0.gguf",
        "a/two-GGUF/two-Q4_0": "a/two-GGUF/two-Q4_0.gguf",
        "a/two-GGUF/two-Q8_0": "a/two-GGUF/two-Q8_0.gguf",
        "b/big-GGUF/Q4_K_M": "b/big-GGUF/Q4_K_M/big-Q4_K_M.gguf",
        "b/checkpoint": "b/checkpoint",
        "b/incomplete": "b/incomplete",
    }


def test_a_model_beside_its_companions_is_the_folders_only_model(llama, model_file, tmp_path):
    place(tmp_path, "model.gguf", model_file)
    add_companions(tmp_path)
    assert not served(tmp_path)
    assert relative_error(loading.logits(tmp_path, **EXACT), tiny.logits(llama)) < MATCH


@pytest.mark.parametrize(
    ("name", "kind"),
    [("vision-f16", "multimodal projector"), ("head", "prediction head"), ("calibration", "importance matrix")],
)
def test_a_companion_that_is_given_as_the_model_is_named_for_what_it_is(tmp_path, name, kind):
    add_companions(tmp_path)
    with pytest.raises(QuantmeshError, match=f"this file is an? {kind}"):
        loading.entry(tmp_path / f"{name}.gguf")


def test_a_checkpoint_that_was_copied_from_macos_loads(llama, tmp_path):
    folder = place(tmp_path, "model", llama)
    (folder / "model.safetensors").rename(folder / "weights.safetensors")
    for file in list(folder.iterdir()):
        place(folder, f"._{file.name}", APPLE_DOUBLE)
    assert relative_error(loading.logits(folder, **EXACT), tiny.logits(llama)) < MATCH


@pytest.mark.parametrize("tag", [None, "Q8_0", "latest"])
def test_no_companion_on_the_hub_is_taken_for_the_model(tag):
    others = ["mtp-m-Q8_0.gguf", "MTP/m-Q8_0.gguf", "m-DFlash-Q8_0.gguf", "mmproj-Q8_0.gguf", "._m-Q8_0.gguf"]
    others += ["imatrix_unsloth.gguf", "m-imatrix.gguf"]
    assert selection.choose("owner/repo", [*others, "m-Q8_0.gguf"], tag, "auto", None) == ["m-Q8_0.gguf"]
    with pytest.raises(QuantmeshError, match=r"no model among .*mtp-m-Q8_0.gguf is a prediction head"):
        selection.choose("owner/repo", others, tag, "auto", None)


@pytest.mark.parametrize("is_gguf", [False, True])
def test_a_load_takes_the_only_model_below_a_folder_and_lists_several(llama, model_file, tmp_path, is_gguf):
    name = "a/one/one.gguf" if is_gguf else "a/one"
    place(tmp_path, name, model_file if is_gguf else llama)
    assert relative_error(loading.logits(tmp_path, **EXACT), tiny.logits(llama)) < MATCH
    place(tmp_path, "two/two.gguf", model_file)
    with pytest.raises(QuantmeshError, match=f"is a folder of models; name one of them: {name}, two/two.gguf"):
        loading.entry(tmp_path)


def test_a_checkpoint_that_lacks_its_weights_is_not_replaced_by_one_inside_it(llama, tmp_path):
    place(tmp_path, "config.json", llama / "config.json")
    place(tmp_path, "checkpoint-500", llama)
    assert not served(tmp_path)
    with pytest.raises(QuantmeshError, match=r"has no \.safetensors or \.bin file"):
        loading.entry(tmp_path)


def test_the_model_below_a_folder_must_lie_in_the_model_root(model_file, tmp_path):
    link = place(tmp_path, "one/one.gguf", model_file)
    with pytest.raises(QuantmeshError, match="leads outside this mesh's --model-root"):
        check_within(ModelOptions(model=tmp_path), str(tmp_path))
    link.unlink()
    shutil.copy(model_file, link)
    check_within(ModelOptions(model=tmp_path), str(tmp_path))
    (tmp_path / "two").symlink_to(model_file.parent)
    with pytest.raises(QuantmeshError, match="/two leads outside"):
        check_within(ModelOptions(model=tmp_path), str(tmp_path))


@pytest.mark.slow
def test_a_server_answers_under_the_names_of_lm_studios_folder(model_file, tmp_path):
    add_companions(place(tmp_path, "a/one-GGUF/one.gguf", model_file).parent)
    place(tmp_path, "a/two-GGUF/two.gguf", model_file)
    with launch(tmp_path) as server:
        names = [model["id"] for model in httpx.get(f"{server.wait().url}/v1/models").json()["data"]]
        assert names == ["a/one-GGUF", "a/two-GGUF"]
        first, second = (text(server.url, model=name) for name in names)
    assert first == second != ""
