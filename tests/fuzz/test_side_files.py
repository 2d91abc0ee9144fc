"""Adapters, importance matrices and chat templates are either used, or refused with a `QuantmeshError`.

After each property test comes one that plants a fault in the product, and shows that the property test catches it.
"""

import contextlib
import json
import shutil
import struct

import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

from quantmesh import QuantmeshError
from quantmesh_gateway.text.conversation import Conversation
from quantmesh_gateway.text.prompts import chat_template
from quantmesh_gateway.text.sandbox import RefusedError
from quantmesh_loader.adapters.entry import ensure_adapter
from quantmesh_loader.entries.store import Store
from quantmesh_loader.load_options import resolve
from quantmesh_loader.readers import importance_matrix, reading
from quantmesh_loader.readers.hf import modules
from quantmesh_loader.readers.importance_matrix import read_importance_matrix
from quantmesh_loader.sources import source
from quantmesh_protos.options import ModelOptions
from quantmesh_protos.v1.loader_pb2 import AdapterSource
from tests.support import adapters, gguf_export, loading, replies
from tests.support.fuzz import VALUES, assert_finds, damaged, examples

# NumPy reports an overflow with such a warning.
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

WORDS = st.sampled_from([0, 1, 2, 3, 255, 2**20, 2**31 - 1, 2**32 - 1, 0x7F7FFFFF, 0x7FC00000]).map(
    struct.Struct("<I").pack
)


def quiet(*_):
    pass


def patched(data, original, header):
    """Replaces a few bytes, mostly in the header, and sometimes cuts the file there."""
    at = data.draw(st.integers(0, header) | st.integers(0, len(original)))
    patch = data.draw(WORDS | st.binary(max_size=3))
    return original[:at] + patch + original[at + data.draw(st.sampled_from([len(patch)] * 4 + [0, 10**9])) :]


@pytest.fixture(scope="module")
def adapter(llama, tmp_path_factory):
    return adapters.save(llama, tmp_path_factory.mktemp("adapter"), target_modules=["q_proj", "down_proj"], r=2)


@pytest.fixture(scope="module")
def load_adapter(llama, tmp_path_factory):
    store = Store(str(tmp_path_factory.mktemp("store")))

    def load(path):
        with contextlib.suppress(QuantmeshError):
            ensure_adapter(AdapterSource(path=str(path)), base, store, quiet)[0].close()
            return bool(store.prune())
        return False

    with loading.entry(llama) as base:
        yield load


@pytest.fixture
def copy(adapter, load_adapter, tmp_path):
    folder = shutil.copytree(adapter, tmp_path / "copy")
    assert load_adapter(folder)
    return folder


@examples(150)
@given(data=st.data())
def test_an_adapters_config(adapter, copy, load_adapter, data):
    config = json.loads((adapter / "adapter_config.json").read_text())
    config = {key: value for key, value in config.items() if value} | {"use_rslora": False}
    config |= {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {data.draw(st.sampled_from(["q_proj", "(", "*"])): 3}}
    (copy / "adapter_config.json").write_text(json.dumps(damaged(data, config, VALUES)))
    load_adapter(copy)


def test_an_alpha_that_may_be_of_any_type_is_caught(adapter, copy, load_adapter, unchecked_numbers):
    assert_finds(
        (TypeError, OverflowError), test_an_adapters_config, adapter=adapter, copy=copy, load_adapter=load_adapter
    )


@examples(100)
@given(data=st.data())
def test_an_adapters_tensors(adapter, copy, load_adapter, data):
    tensors = load_file(adapter / "adapter_model.safetensors")
    original = tensors.pop(name := data.draw(st.sampled_from(sorted(tensors))))
    shape = data.draw(st.just(original.shape) | st.lists(st.sampled_from([0, 1, 2, *original.shape]), max_size=3))
    renamed = name.replace(
        *data.draw(st.sampled_from([("", ""), ("lora_A", "lora_B"), ("layers.", "layers.9"), (".", "")]))
    )
    kind, value = data.draw(
        st.sampled_from([("f4", 1), ("f4", 3e38), ("f8", 1e300), ("f2", np.nan), ("i4", 1), ("?", 1)])
    )
    save_file(tensors | {renamed: np.full(shape, value, kind)}, copy / "adapter_model.safetensors")
    load_adapter(copy)


def test_a_tensor_whose_type_goes_unchecked_is_caught(adapter, copy, load_adapter, monkeypatch):
    monkeypatch.setattr(modules, "_FORMATS", modules._FORMATS | {np.dtype(kind): "F32" for kind in ("i4", "?")})
    assert_finds(
        (TypeError, ValueError), test_an_adapters_tensors, adapter=adapter, copy=copy, load_adapter=load_adapter
    )


@pytest.fixture(scope="module")
def gguf_adapter(llama, adapter, load_adapter, tmp_path_factory):
    file = adapters.to_gguf(llama, adapter, tmp_path_factory.mktemp("gguf") / "adapter.gguf")
    assert load_adapter(file)
    return file.read_bytes(), gguf.GGUFReader(file).data_offset


@examples(150)
@given(data=st.data())
def test_a_gguf_adapters_bytes(gguf_adapter, load_adapter, tmp_path, data):
    (file := tmp_path / "adapter.gguf").write_bytes(patched(data, *gguf_adapter))
    load_adapter(file)


def test_a_gguf_tensor_that_may_end_beyond_its_file_is_caught(
    gguf_adapter, load_adapter, tmp_path, gguf_offsets_unchecked
):
    assert_finds(
        (ValueError, OverflowError),
        test_a_gguf_adapters_bytes,
        gguf_adapter=gguf_adapter,
        load_adapter=load_adapter,
        tmp_path=tmp_path,
    )


@pytest.fixture(scope="module")
def checkpoint(llama):
    options = ModelOptions(model=llama)
    return reading.read_model(source.find_model(options, quiet), resolve(options), quiet)


@pytest.fixture(scope="module")
def matrices(checkpoint, tmp_path_factory):
    """Gives the bytes of one importance matrix in both layouts, each with the length of its header."""
    folder = tmp_path_factory.mktemp("matrices")
    name = "blk.0.ffn_up.weight"
    means = np.ones(checkpoint.spec.hidden_size, np.float32)
    writer = gguf.GGUFWriter(folder / "new.gguf", "")
    writer.add_type("imatrix")
    writer.add_tensor(f"{name}.in_sum2", 64 * means[None])
    writer.add_tensor(f"{name}.counts", np.float32([[64]]))
    gguf_export.finish(writer)
    (folder / "old.dat").write_bytes(struct.pack("<ii19sii", 1, 19, name.encode(), 1, len(means)) + means.tobytes())
    assert all(read_importance_matrix(file, checkpoint) for file in folder.iterdir())
    return [((folder / "new.gguf").read_bytes(), 256), ((folder / "old.dat").read_bytes(), 35)]


@examples(400)
@given(data=st.data())
def test_an_importance_matrixs_bytes(checkpoint, matrices, tmp_path, data):
    (file := tmp_path / "matrix.dat").write_bytes(patched(data, *data.draw(st.sampled_from(matrices))))
    with contextlib.suppress(QuantmeshError):
        for statistics in read_importance_matrix(file, checkpoint).values():
            assert statistics.inputs.importance.shape == (checkpoint.spec.hidden_size,)
            assert np.isfinite(statistics.inputs.importance).all()


def test_an_importance_that_may_be_nan_is_caught(checkpoint, matrices, tmp_path, monkeypatch):
    monkeypatch.setattr(importance_matrix, "_check_entry", lambda *_: None)
    fixtures = {"checkpoint": checkpoint, "matrices": matrices, "tmp_path": tmp_path}
    assert_finds((AssertionError, RuntimeWarning, ValueError), test_an_importance_matrixs_bytes, **fixtures)


TEMPLATES = ["Qwen-Qwen3-0.6B", "Qwen3-Coder", "openai-gpt-oss-120b", "mistralai-Mistral-Nemo-Instruct-2407"]
INSERTS = [
    "",
    "{{ tools }}",
    "{{ raise_exception('no') }}",
    "{{ 1 / 0 }}",
    "{{ messages[5].content }}",
    "{{ '\\ud800' }}",
]
INSERTS += ["</think>", "<tool_call>", "probe_one", '"', "{", "}", "{% endif %}", "{{ messages | tojson }}"]
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
CHAT = [
    {"role": "system", "content": "Rule"},
    *replies.USER,
    {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "f", "arguments": "{}"}}]},
    {"role": "tool", "tool_call_id": "a", "content": "Result"},
]


@examples(60)
@given(data=st.data())
def test_the_probe_of_an_edited_template(data):
    """An edit takes the place of an expression, or follows a tag, so that most templates still compile."""
    text = replies.template(data.draw(st.sampled_from(TEMPLATES)))
    at = data.draw(st.sampled_from([at for at in range(len(text)) if text.startswith("{{", at)]))
    end = data.draw(st.sampled_from([at, text.index("}}", at) + 2]))
    encoder = replies.model_of(text[:at] + data.draw(st.sampled_from(INSERTS)) + text[end:]).encoder
    json.dumps([encoder.chat_template.describe(), encoder.chat_template.notices()])
    with contextlib.suppress(QuantmeshError):
        encoder.prompt(Conversation(CHAT, TOOLS))


def test_a_probe_that_lets_a_templates_error_escape_is_caught(monkeypatch):
    class NeverRaisedError(Exception):
        pass

    # The module's handlers then no longer match the error that the sandbox raises.
    monkeypatch.setattr(chat_template, "RefusedError", NeverRaisedError)
    assert_finds(RefusedError, test_the_probe_of_an_edited_template)
