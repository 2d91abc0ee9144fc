"""Tokenizers that are built from a GGUF file alone."""

import io
import itertools
import json
import os
from pathlib import Path

import gguf
import pytest
import sentencepiece

from quantmesh import load_tokenizer
from tests.support import llama_cpp, tiny
from tests.support.gguf_export import export

TEXTS = [tiny.PROSE, "", " ", "  two  spaces ", "Hello\n\tworld", "naïve 🙂 漢字", "12345 x=1", " leading"]


def write(path, tokens, scores, types, prefix=True):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_scores(scores)
    writer.add_token_types(types)
    writer.add_add_space_prefix(prefix)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("prefix", [True, False])
def test_sentencepiece_equals_its_own_library_and_llama_cpp(tmp_path, prefix):
    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(tiny.PROSE.splitlines()),
        model_writer=trained,
        model_type="bpe",
        vocab_size=600,
        byte_fallback=True,
        add_dummy_prefix=prefix,
        remove_extra_whitespaces=False,
        normalization_rule_name="identity",
        user_defined_symbols=["<think>"],
        minloglevel=2,
    )
    original = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())
    tokens, scores = original.id_to_piece(list(range(600))), original.get_score(list(range(600)))
    types = [2, 3, 3, 4] + [6 if original.is_byte(i) else 1 for i in range(4, 600)]
    file = write(tmp_path / "vocabulary.gguf", tokens, scores, types, prefix)
    ours, theirs = load_tokenizer(file), llama_cpp.vocabulary(file)
    for text in TEXTS:
        assert ours.encode(text).ids == [1, *original.encode(text)]
        assert ours.decode(ours.encode(text).ids) == text
    marked = "<s>The tower<think>is</s> old"  # G7
    assert ours.encode(marked, add_special_tokens=False).ids == theirs.tokenize(marked.encode(), False, True)
    assert ours.decode([3, 2]) == "<think>"


@pytest.mark.parametrize("pre", ["gpt-2", "llama-bpe", "dbrx", "qwen2", "smollm", "tekken", "gpt-4o"])
def test_each_way_to_split_bpe_text_equals_llama_cpp(smol, llama, tmp_path, pre):
    original = json.loads((Path(smol) / "tokenizer.json").read_text())["model"]
    tokens = [*sorted(original["vocab"], key=original["vocab"].get), "<think>"]
    metadata = {
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.merges": original["merges"],
        "tokenizer.ggml.token_type": [3] * 17 + [1] * (len(tokens) - 18) + [4],
    }
    file = export(llama, tmp_path / "vocabulary.gguf", metadata=metadata)
    ours, theirs = load_tokenizer(file), llama_cpp.vocabulary(file)
    marked = "<|im_start|>so<think>HTTPServer isn't camelCase, WE'VE 1234567 a/b//\n\n  c"
    for text in [*TEXTS, marked]:
        assert ours.encode(text, add_special_tokens=False).ids == theirs.tokenize(text.encode(), False, True)
    assert ours.decode(ours.encode(marked).ids) == marked.removeprefix("<|im_start|>")  # G7


@pytest.mark.timeout(120)  # a quadratic search for merges would take hours
def test_g9_a_vocabulary_of_256000_pieces_converts(tmp_path):
    pieces = ("".join(each) for length in range(1, 7) for each in itertools.product("▁abcdefgh", repeat=length))
    tokens = ["<unk>", "<s>", "</s>", *itertools.islice(pieces, 255_997)]
    file = write(tmp_path / "vocabulary.gguf", tokens, [-float(i) for i in range(256_000)], [2, 3, 3] + [1] * 255_997)
    text = "a bad egg had a faded face"
    assert load_tokenizer(file).encode(text).ids == llama_cpp.vocabulary(file).tokenize(text.encode())


def test_llama_cpps_own_vocabulary_tests():
    if not (folder := os.environ.get("GGML_VOCAB_DIR")):
        pytest.skip("GGML_VOCAB_DIR does not name a folder with llama.cpp's ggml-vocab-*.gguf files")
    inputs = sorted(Path(folder).glob("*.gguf.inp"))
    assert inputs
    for file in inputs:
        tokenizer = load_tokenizer(file.with_suffix(""))
        texts = file.read_bytes().decode().split("\n__ggml_vocab_test__\n")
        for text, line in zip(texts, file.with_suffix(".out").read_text().splitlines(), strict=False):
            assert tokenizer.encode(text, add_special_tokens=False).ids == list(map(int, line.split())), file.name
