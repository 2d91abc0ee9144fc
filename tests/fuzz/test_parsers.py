"""Whatever we parse ourselves is either read, or refused with a `QuantmeshError`.

After each property test comes one that plants a fault in the product, and shows that the property test catches it.
"""

import contextlib
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import yaml
from google.protobuf.message import DecodeError
from hypothesis import given
from hypothesis import strategies as st

from quantmesh import QuantmeshError
from quantmesh_loader.load_options import resolve
from quantmesh_loader.readers import reading, text
from quantmesh_loader.settings import Settings
from quantmesh_loader.sources import source
from quantmesh_protos import entry as entry_module
from quantmesh_protos import kwargs
from quantmesh_protos.entry import MANIFEST_FILE, Entry
from quantmesh_protos.options import ModelOptions
from quantmesh_protos.v1.model_pb2 import Manifest
from tests.support import compressed, gguf_export, gptq, loading, tiny
from tests.support.families import MODELS
from tests.support.fuzz import SCALARS, VALUES, assert_finds, damaged, examples

SMALL = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
KEYS = ["num_bits", "group_size", "symmetric", "ignore", "rules", "requantize", "desc_act", "format", "dynamic"]
KEYS += ["lm_head", "version", "zero_point", "config_groups", "kv_cache_scheme", "sparsity_config", "transform_config"]


def read(model, **options):
    with contextlib.suppress(QuantmeshError):
        checked = ModelOptions(model=model, **options)
        found = source.find_model(checked, lambda *_: None)
        for tensor in reading.read_model(found, resolve(checked), lambda *_: None).tensors.values():
            assert tensor.read(np.array([tensor.shape[0] - 1])).shape[0] == 1
        text.read_text(found.path)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("fuzz")
    for name in ("llama3", "yarn", "phi3_128k", "qwen3_moe", "gemma3"):
        tiny.save(root / name, **MODELS[name] | SMALL)
    gptq.write(root / "llama3", root / "gptq", desc_act=True, group_size=32, dynamic={"+:.*up_proj": {"bits": 4}})
    gptq.write(root / "llama3", root / "awq", "awq", group_size=32)
    compressed.write(root / "llama3", root / "compressed", compressed.linear(num_bits=4, group_size=32))
    return {path.name: path for path in sorted(root.iterdir()) if "reference" not in path.name}


@examples(300)
@given(data=st.data())
def test_a_folders_settings(folders, data):
    name = data.draw(st.sampled_from(["config.json"] * 4 + ["tokenizer_config.json", "generation_config.json"]))
    file = folders[data.draw(st.sampled_from(list(folders)))] / name
    original = file.read_text()
    try:
        file.write_text(json.dumps(damaged(data, json.loads(original))))
        read(file.parent)
    finally:
        file.write_text(original)


def test_a_number_that_a_folder_may_give_unchecked_is_caught(folders, unchecked_numbers):
    assert_finds((TypeError, OverflowError), test_a_folders_settings, folders=folders)


@examples(100)
@given(data=st.data())
def test_a_gguf_files_metadata(folders, data):
    folder = folders[data.draw(st.sampled_from(["llama3", "yarn", "phi3_128k", "qwen3_moe", "gemma3"]))]
    keys = list(gguf_export._model_metadata(folder) | gguf_export._tokenizer_metadata(folder))[1:]
    scalars = st.sampled_from([0, 1, 3, 2**24, 2**32 - 1, -1.0, 0.5, 1e30, float("nan"), True, "x", "yarn"])
    lists = scalars.filter(lambda value: value != 2**32 - 1).map(lambda value: [value] * 3)
    change = {data.draw(st.sampled_from(keys)): data.draw(st.none() | scalars | lists)}
    with tempfile.TemporaryDirectory() as scratch:
        read(gguf_export.export(folder, Path(scratch, "model.gguf"), metadata=change))


def test_a_number_that_a_gguf_file_may_give_unchecked_is_caught(folders, unchecked_numbers):
    assert_finds((TypeError, ValueError), test_a_gguf_files_metadata, folders=folders)


@examples(300)
@given(data=st.data())
def test_the_values_of_quant_kwargs(folders, data):
    name, method = data.draw(
        st.sampled_from([("llama3", "rtn"), ("qwen3_moe", "fp8"), *((n, None) for n in ("gptq", "awq", "compressed"))])
    )
    inner = st.dictionaries(st.sampled_from(KEYS), SCALARS, max_size=2)
    values = VALUES | st.dictionaries(
        st.sampled_from(["up_proj", "re:.*", "+:.*", "-:(", "group_0"]), inner | VALUES, max_size=2
    )
    read(
        folders[name],
        quantization=method,
        quant_kwargs=data.draw(st.dictionaries(st.sampled_from(KEYS), values, max_size=2)),
    )


def test_a_section_of_quant_kwargs_that_may_be_of_any_type_is_caught(folders, monkeypatch):
    monkeypatch.setattr(Settings, "section", lambda self, key: Settings(self.origin, self.values.get(key) or {}))
    assert_finds((TypeError, AttributeError), test_the_values_of_quant_kwargs, folders=folders)


@examples(500)
@given(data=st.data())
def test_the_text_of_quant_kwargs(data):
    words = st.sampled_from([*"=,[]{}():\"' \n\0~*&!", "ignore", "a", "1", "1e999", "2020-13-01", "? ", "\ud800"])
    parts = data.draw(st.lists(words | st.text(max_size=2)))
    with contextlib.suppress(QuantmeshError):
        options = ModelOptions(model="m", quant_kwargs="".join(parts))
        assert ModelOptions(**json.loads(options.model_dump_json())) == options


def test_a_yaml_error_that_escapes_from_quant_kwargs_is_caught(monkeypatch):
    monkeypatch.setattr(kwargs, "parse_yaml", lambda _, text: yaml.safe_load(text))
    assert_finds(yaml.YAMLError, test_the_text_of_quant_kwargs)


@pytest.fixture(scope="module")
def entry(folders, tmp_path_factory):
    with loading.entry(folders["llama3"]) as held:
        path = shutil.copytree(held.path, tmp_path_factory.mktemp("store") / "entry")
    return path, (path / MANIFEST_FILE).read_bytes()


@examples(200)
@given(data=st.data())
def test_a_damaged_manifest_is_never_read(entry, data):
    path, original = entry
    at = data.draw(st.integers(0, len(original)))
    patch = data.draw(st.binary(max_size=4))
    changed = original[:at] + patch + original[at + data.draw(st.sampled_from([0, len(patch), 10**9])) :]
    (path / MANIFEST_FILE).write_bytes(changed)
    with contextlib.nullcontext() if changed == original else pytest.raises(QuantmeshError):
        Entry(path).close()


def test_a_manifest_that_is_read_without_its_checksum_is_caught(entry, monkeypatch):
    def unseal_unchecked(sealed):
        try:
            return Manifest.FromString(sealed[:-4])
        except DecodeError as error:
            raise ValueError(error) from None

    monkeypatch.setattr(entry_module, "unseal", unseal_unchecked)
    assert_finds(pytest.fail.Exception, test_a_damaged_manifest_is_never_read, entry=entry)
