import json
import shutil

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer

from quantmesh import QuantmeshError, load_tokenizer
from tests.support import loading, tiny
from tests.support.compare import EXACT, MATCH, MATCH_INT8, relative_error
from tests.support.gguf_export import Type, export
from tests.support.loading import stored
from tests.support.tiny import edit_tensors


@pytest.fixture
def folder(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "model")


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"dtype": torch.bfloat16},
        {"dtype": torch.float16, "tie_word_embeddings": True},
        {"attention_bias": True, "mlp_bias": True},
        {"hidden_size": 72, "intermediate_size": 100, "num_attention_heads": 6, "head_dim": 20},
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0}},
    ],
    ids=str,
)
def test_llama_matches_transformers(tmp_path, config):
    folder = tiny.save(tmp_path, **config)
    assert relative_error(loading.logits(folder, **EXACT), tiny.logits(folder)) < MATCH


def test_sharded_files_load_and_a_missing_one_is_named(llama, tmp_path):
    tiny.make().save_pretrained(tmp_path, max_shard_size="1MB")
    tiny.save_tokenizer(tmp_path)
    assert relative_error(loading.logits(tmp_path, **EXACT), tiny.logits(llama)) < MATCH
    next(tmp_path.glob("model-00002-*")).unlink()
    with pytest.raises(QuantmeshError, match=r"model-00002-.* is missing"):
        loading.entry(tmp_path)


@pytest.mark.parametrize(
    ("saved", "option", "expected"),
    [(torch.bfloat16, "auto", "bfloat16"), (torch.float32, "auto", "float32"), (torch.float32, "float16", "float16")],
)
def test_dtype_sets_the_type_of_weights_and_cache(tmp_path, saved, option, expected):
    folder = tiny.save(tmp_path, dtype=saved)
    assert stored(folder, "head", dtype=option).codes.dtype.name == expected
    with loading.entry(folder, dtype=option) as entry:
        assert entry.manifest.dtype == expected


def test_a_value_that_the_dtype_cannot_hold_is_refused(folder):
    edit_tensors(folder, {"lm_head.weight": torch.full((tiny.VOCABULARY, 256), 1e6, dtype=torch.bfloat16)})
    with pytest.raises(QuantmeshError, match=r"lm_head\.weight has values that float16 cannot hold"):
        loading.entry(folder, dtype="float16")


def test_int8_in_groups_of_32_is_as_close_to_the_weights_as_q8_0(llama):
    original = load_file(llama / "model.safetensors")["lm_head.weight"].numpy()
    rounded = stored(llama, "head", quantization="int8", quant_kwargs="group_size=32")
    q8_0 = gguf.dequantize(gguf.quantize(original, Type.Q8_0), Type.Q8_0)
    assert rounded.bits == 8
    assert relative_error(rounded.dequantize(), original) <= 1.001 * relative_error(q8_0, original)
    logits = loading.logits(llama, quantization="int8", quant_kwargs="group_size=32")
    assert relative_error(logits, tiny.logits(llama)) < MATCH_INT8


def test_int8_takes_rows_of_any_length_and_rows_of_zeros(tmp_path):
    folder = tiny.save(tmp_path, hidden_size=72, intermediate_size=100, num_attention_heads=6)
    edit_tensors(folder, {"model.layers.0.mlp.down_proj.weight": torch.zeros(72, 100)})
    assert not np.any(stored(folder, "layers.0.down", quantization="int8").dequantize())
    assert relative_error(loading.logits(folder, quantization="int8"), tiny.logits(folder)) < MATCH_INT8


def test_a_quantized_file_is_not_quantized_again(llama, tmp_path):
    with pytest.raises(QuantmeshError, match="already Q4_0"):
        loading.entry(export(llama, tmp_path / "model.gguf", Type.Q4_0), quantization="int8")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / "config.json").unlink(), "has no config.json"),
        (lambda f: (f / "config.json").write_text("{"), "config.json is not valid JSON"),
        (lambda f: (f / "model.safetensors").unlink(), "has no .safetensors"),
        (lambda f: (f / "model.safetensors").write_bytes((f / "model.safetensors").read_bytes()[:-9]), "truncated"),
        (lambda f: (f / "tokenizer.json").unlink(), "tokenizer.json cannot be read.*--tokenizer"),
        (lambda f: tiny.edit_json(f / "config.json", model_type="mamba"), "'mamba' is not supported.*llama"),
        (lambda f: tiny.edit_json(f / "config.json", hidden_size="256"), "hidden_size should be a whole number"),
        (lambda f: tiny.edit_json(f / "config.json", hidden_act="relu"), "activation 'relu'"),
        (lambda f: tiny.edit_json(f / "config.json", rope_scaling={"type": "mrope"}), "scaling 'mrope'"),
        (lambda f: tiny.edit_json(f / "config.json", num_key_value_heads=3), "cannot share"),
        (lambda f: edit_tensors(f, {"lm_head.weight": None}), "lm_head.weight is missing"),
        (lambda f: edit_tensors(f, {"model.norm.bias": torch.ones(256)}), "uses the tensor model.norm.bias"),
    ],
)
def test_a_damaged_folder_says_what_is_wrong(folder, damage, message):
    damage(folder)
    with pytest.raises(QuantmeshError, match=message):
        loading.entry(folder)


class Payload:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return self.marker.touch, ()


@pytest.mark.parametrize("zipped", [True, False])
def test_a_bin_file_loads_with_its_tied_weights_once(tmp_path, zipped):
    model = tiny.make(tie_word_embeddings=True).bfloat16()
    expected = tiny.logits(tiny.save(tmp_path, model, torch.bfloat16))
    (tmp_path / "model.safetensors").unlink()
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    assert relative_error(loading.logits(tmp_path, **EXACT), expected) < MATCH
    with loading.entry(tmp_path, load_format="pt") as entry:
        assert entry.manifest.spec.tied_embedding
    with pytest.raises(QuantmeshError, match=r"has no \.safetensors file"):
        loading.entry(tmp_path, load_format="safetensors")


def test_a_bin_file_cannot_run_code(folder):
    (folder / "model.safetensors").unlink()
    torch.save({"weight": Payload(folder / "ran")}, folder / "pytorch_model.bin")
    with pytest.raises(QuantmeshError, match="could run code"):
        loading.entry(folder)
    assert not (folder / "ran").exists()


def test_a_tokenizer_in_the_older_files_is_read(folder):
    model = json.loads(tiny.tokenizer_json())["model"]
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.json").write_text(json.dumps(model["vocab"]))
    (folder / "merges.txt").write_text("#version: 0.2\n" + "".join(f"{a} {b}\n" for a, b in model["merges"]))
    tiny.edit_json(folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    assert (
        load_tokenizer(folder).encode(tiny.PROSE).ids
        == Tokenizer.from_str(tiny.tokenizer_json()).encode(tiny.PROSE).ids
    )


def test_half_of_a_character_in_a_config_is_refused(llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "model")
    (folder / "tokenizer_config.json").write_text('{"bos_token": "\\ud800"}')
    with pytest.raises(QuantmeshError, match=r"tokenizer_config\.json is not valid JSON.*surrogates"):
        loading.entry(folder)
