import json
import shutil
import struct

import gguf
import numpy as np
import pytest
import torch

from quantmesh import QuantmeshError
from quantmesh_infer.model.shard import map_shard
from quantmesh_kernels.packing import unpack
from quantmesh_loader.readers.gguf import model as gguf_model
from quantmesh_loader.readers.gguf.blocks import READERS
from tests.support import llama_cpp, loading, tiny
from tests.support.cases import slow_except
from tests.support.compare import EXACT, MATCH, MATCH_INT8, relative_error
from tests.support.gguf_export import Type, export, read_tensors
from tests.support.weights import random_blocks

# test_gguf_types.py decodes every type by default, so only some of these run as whole models.
LLAMA_CPP_TYPES = (
    "F16 BF16 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K_M Q4_K_M Q5_K_M Q6_K IQ3_S IQ4_NL IQ4_XS TQ1_0 TQ2_0".split()
)
RANDOM_BLOCK_TYPES = [name for name in READERS if name.startswith(("IQ1", "IQ2", "IQ3_X", "MX", "NV"))]


@pytest.fixture(scope="module")
def file(llama, tmp_path_factory):
    return export(llama, tmp_path_factory.mktemp("gguf") / "model.gguf", Type.F32)


def test_eight_heads_on_two_kv_heads_match_transformers(llama, file):
    assert relative_error(loading.logits(file, **EXACT), tiny.logits(llama)) < MATCH


def test_the_logits_are_wrong_without_the_permutation_of_rope_pairs(llama, file, monkeypatch, tmp_path):
    monkeypatch.setattr(gguf_model, "separate_pairs", lambda *_: None)
    assert relative_error(loading.logits(shutil.copy(file, tmp_path), **EXACT), tiny.logits(llama)) > 0.3


def test_biases_are_permuted_with_their_rows(tmp_path):
    folder = tiny.save(tmp_path, attention_bias=True, mlp_bias=True)
    file = export(folder, tmp_path / "model.gguf", Type.F32)
    assert relative_error(loading.logits(file, **EXACT), tiny.logits(folder)) < MATCH


@pytest.mark.parametrize(
    "kind", slow_except(LLAMA_CPP_TYPES, "BF16", "Q4_1", "Q8_0", "Q2_K", "Q4_K_M", "IQ4_XS", "TQ1_0")
)
def test_files_from_llama_cpp_match_their_dequantized_weights(llama, file, tmp_path, kind):
    quantized = llama_cpp.quantize(file, tmp_path / "model.gguf", kind)
    expected = tiny.logits(llama_cpp.dequantized_model(llama, quantized))
    assert relative_error(loading.logits(quantized, **EXACT), expected) < MATCH
    assert relative_error(loading.logits(quantized), expected) < MATCH_INT8


@pytest.mark.parametrize("name", slow_except(RANDOM_BLOCK_TYPES, "IQ1_M", "IQ2_XS", "NVFP4"))
def test_the_types_that_need_calibration_match_in_every_matrix(llama, tmp_path, name):
    shapes = {key: values.shape for key, values in read_tensors(llama) if values.ndim == 2}
    rng = np.random.default_rng(0)
    size = gguf.GGML_QUANT_SIZES[Type[name]][0]
    pool = random_blocks(Type[name], 1024, size, top=0.15)  # Finding more blocks of a usual size is slow.
    blocks = {
        key: rng.choice(pool, rows * columns // size).reshape(rows, -1) for key, (rows, columns) in shapes.items()
    }
    file = export(llama, tmp_path / "model.gguf", Type[name], tensors=blocks)
    expected = tiny.logits(llama_cpp.dequantized_model(llama, file))
    assert relative_error(loading.logits(file, **EXACT), expected) < MATCH
    assert relative_error(loading.logits(file), expected) < MATCH_INT8


def test_an_nvfp4_weight_is_multiplied_by_its_scale_tensor(llama, tmp_path):
    blocks = random_blocks(Type.NVFP4, 256, 512)
    tensors = {"blk.0.ffn_down.weight": blocks, "blk.0.ffn_down.scale": np.float32([0.25])}
    file = export(llama, tmp_path / "m.gguf", lambda name: Type.NVFP4 if name in tensors else Type.F16, tensors=tensors)
    np.testing.assert_array_equal(
        loading.stored(file, "layers.0.down").dequantize(), gguf.dequantize(blocks, Type.NVFP4) / 4
    )


@pytest.fixture
def parts(llama, tmp_path):
    export(llama, tmp_path / "model.gguf", Type.F32, split_max_tensors=7)
    return [tmp_path / f"model-0000{number}-of-00003.gguf" for number in (1, 2, 3)]


def test_a_split_file_equals_the_whole_from_any_part_or_its_folder(file, parts):
    for model in (parts[0], parts[2], parts[0].parent):
        np.testing.assert_array_equal(loading.logits(model), loading.logits(file))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda part: part.unlink(), "part 2 of 3, model-00002-of-00003.gguf, is missing"),
        (lambda part: part.write_bytes(part.read_bytes()[:-999]), "00002-of-00003.gguf: the file is truncated"),
        (
            lambda part: part.write_text("version https://git-lfs.github.com/spec/v1"),
            "00002-of-00003.gguf is a Git LFS",
        ),
        (lambda part: shutil.copy(str(part).replace("00002", "00003"), part), "00002-of-00003.gguf: this is part 3"),
    ],
)
def test_a_bad_part_is_named_even_after_a_good_load(parts, damage, message):
    loading.entry(parts[0]).close()
    damage(parts[1])
    with pytest.raises(QuantmeshError, match=message):
        loading.entry(parts[0])


def test_a_tied_embedding_is_stored_once_and_stays_quantized(tmp_path):
    folder = tiny.save(tmp_path, tie_word_embeddings=True)
    file = export(folder, tmp_path / "model.gguf", Type.Q4_0)
    assert "output.weight" not in [tensor.name for tensor in gguf.GGUFReader(file).tensors]
    with loading.entry(file) as entry:
        matrices = map_shard(entry).matrices
    assert "head" not in matrices
    assert unpack(matrices["embedding"]).bits == 4
    assert relative_error(loading.logits(file, **EXACT), tiny.logits(llama_cpp.dequantized_model(folder, file))) < MATCH


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("blk.1.ffn_up.weight", None, "blk.1.ffn_up.weight is missing"),
        ("token_embd.weight", None, "token_embd.weight is missing"),
        ("blk.0.attn_q_norm.weight", np.ones(32, np.float32), "uses the tensor blk.0.attn_q_norm.weight"),
        ("blk.2.attn_norm.weight", np.ones(256, np.float32), "uses the tensor blk.2.attn_norm.weight"),
        ("blk.0.attn_v.bias", np.ones(64, np.float32), "blk.1.attn_v.bias is missing"),
        ("blk.0.attn_k.weight", np.ones((32, 256), np.float32), r"blk.0.attn_k.weight has shape \[32, 256\]"),
    ],
)
def test_a_missing_or_unused_tensor_is_named(llama, tmp_path, name, tensor, message):
    with pytest.raises(QuantmeshError, match=message):
        loading.entry(export(llama, tmp_path / "model.gguf", tensors={name: tensor}))


def test_query_key_and_value_keep_their_own_types(llama, tmp_path):
    kinds = {"blk.0.attn_q.weight": Type.Q4_K, "blk.0.attn_v.weight": Type.Q6_K}
    blocks = {name: random_blocks(kind, 256 if "_q" in name else 64, 256) for name, kind in kinds.items()}
    file = export(llama, tmp_path / "model.gguf", lambda name: kinds.get(name, Type.F16), tensors=blocks)
    reference = llama_cpp.dequantized_model(llama, file)
    with loading.entry(file) as entry:
        matrices = map_shard(entry).matrices
    for role, bits in [("query", 4), ("key", 0), ("value", 6)]:
        stored = unpack(matrices[f"layers.0.{role}"])
        assert stored.bits == bits
        original = getattr(reference.model.layers[0].self_attn, f"{role[0]}_proj").weight
        assert torch.equal(torch.tensor(stored.dequantize()), original)
    assert relative_error(loading.logits(file, **EXACT), tiny.logits(reference)) < MATCH
    assert relative_error(loading.logits(file), tiny.logits(reference)) < MATCH_INT8


def test_an_unknown_architecture_lists_the_known(llama, tmp_path):
    with pytest.raises(QuantmeshError, match=r"'mamba' is not supported; these are: .*llama"):
        loading.entry(export(llama, tmp_path / "model.gguf", metadata={"general.architecture": "mamba"}))


@pytest.mark.parametrize(("type_id", "named"), [(99, "id 99"), (Type.I32, "I32")])
def test_an_unknown_type_lists_the_known(file, tmp_path, type_id, named):
    data = bytearray(file.read_bytes())
    name = b"token_embd.weight"
    struct.pack_into("<I", data, data.index(name) + len(name) + 4 + 2 * 8, type_id)
    (tmp_path / "model.gguf").write_bytes(data)
    with pytest.raises(QuantmeshError, match=f"token_embd.weight has type {named}, .*Q4_K"):
        loading.entry(tmp_path / "model.gguf")


def test_files_beside_a_gguf_file_are_ignored(llama, file, tmp_path):
    beside = shutil.copy(file, tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2", "n_layer": 5}))
    (tmp_path / "tokenizer.json").write_text("{}")
    with loading.entry(beside) as entry:
        assert entry.manifest.text.chat_template == tiny.TEMPLATE
    assert relative_error(loading.logits(beside, **EXACT), tiny.logits(llama)) < MATCH


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "not a GGUF file"),
        (lambda data: b"PK\3\4" + data[4:], "not a GGUF file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda data: data[:1000], "truncated: it ends inside its header"),
        (lambda data: data[:-100], "truncated: .*weight ends at byte"),
        (lambda data: b"GGUF\1\0\0\0" + data[8:], "version 1"),
        (lambda data: b"GGUF\0\0\0\3" + data[8:], "big-endian"),
        (lambda data: b"GGUF" + struct.pack("<IQQ", 3, 2**60, 1), "corrupt"),
        (lambda data: b"GGUF" + struct.pack("<IQQQ1sIIQ", 3, 0, 1, 1, b"a", 9, 8, 2**50), "corrupt"),
        (lambda data: b"GGUF" + struct.pack("<IQQQ1sIIQ", 3, 0, 1, 1, b"a", 9, 0, 2**50), "corrupt"),
    ],
)
def test_a_damaged_file_says_what_is_wrong(file, tmp_path, damage, message):
    (tmp_path / "model.gguf").write_bytes(damage(file.read_bytes()))
    with pytest.raises(QuantmeshError, match=message):
        loading.entry(tmp_path / "model.gguf")
