"""Tokenizers that are built from a GGUF file alone."""

import io
import itertools
import json
from pathlib import Path

import gguf
import pytest
import sentencepiece
from transformers.utils.chat_template_utils import render_jinja_template

from quantmesh import load_tokenizer
from quantmesh_loader.readers.gguf.splittings import SPLITTINGS
from quantmesh_loader.readers.text import read_text
from tests.support import converter, llama_cpp, tiny
from tests.support.cases import slow_except
from tests.support.gguf_export import export

TEXTS = [tiny.PROSE, "", " ", "  two  spaces ", "Hello\n\tworld", "naïve 🙂 漢字", "12345 x=1", " leading"]


def write(path, tokens, scores, types, prefix=True, name="tiny", template="{{ 1 }}"):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_name(name)
    writer.add_chat_template(template)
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
    tokens = original.id_to_piece(list(range(600)))
    scores = original.get_score(list(range(600)))
    types = [2, 3, 3, 4] + [6 if original.is_byte(i) else 1 for i in range(4, 600)]
    file = write(tmp_path / "vocabulary.gguf", tokens, scores, types, prefix)
    tokenizer = load_tokenizer(file)
    reference = llama_cpp.vocabulary(file)
    for text in TEXTS:
        assert tokenizer.encode(text).ids == [1, *original.encode(text)]
        assert tokenizer.decode(tokenizer.encode(text).ids) == text
    marked = "<s>The tower<think>is</s> old"
    assert tokenizer.encode(marked, add_special_tokens=False).ids == reference.tokenize(marked.encode(), False, True)
    assert tokenizer.decode([3, 2]) == "<think>"


# Many names share their patterns. Each set of patterns runs by default under one name.
DISTINCT_SPLITTINGS = {splitting.patterns: name for name, splitting in reversed(SPLITTINGS.items())}.values()


@pytest.mark.parametrize("pre", slow_except(SPLITTINGS, *DISTINCT_SPLITTINGS))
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
    tokenizer = load_tokenizer(file)
    reference = llama_cpp.vocabulary(file)
    marked = "<|im_start|>so<think>HTTPServer isn't camelCase, WE'VE 1234567 a/b//\n\n  c"
    for text in [*TEXTS, marked, "e\u0301te\u0301 ひらがな 한글 Привет! $x^2|y+=1; 2024-01\r\n"]:
        assert tokenizer.encode(text, add_special_tokens=False).ids == reference.tokenize(text.encode(), False, True)
    assert tokenizer.encode("a").ids == reference.tokenize(b"a")
    assert tokenizer.decode(tokenizer.encode(marked).ids) == marked.removeprefix("<|im_start|>")


def chats(marks):
    """Conversations in the usual layouts, with each of `marks` before and after every kind of message."""
    layouts = ["{0}\n{1}{0}\n", "{0}user\n{1}{0}\n{0}assistant\n", "{0} {1} {0}", "{0}\n\n{1}{0}{0}\t \r\nb"]
    return [layout.format(mark, text) for mark in marks for layout in layouts for text in ["Hello", *TEXTS[1:]]]


def write_chat_vocabulary(path, marks, **options):
    """SentencePiece's bytes and a few pieces, then `marks`, which maps tokens to their types."""
    pieces = ["▁", *"Helo", "▁H", "ll", "▁He", "llo", "▁Hello"]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces, *marks]
    types = [2, 3, 4] + [6] * 256 + [1] * len(pieces) + list(marks.values())
    return write(path, tokens, [-float(i) for i in range(len(tokens))], types, **options)


@pytest.mark.parametrize("name", ["Phi3", "phi-3-mini-4k-instruct", "Llama"])
def test_phi3s_special_tokens_swallow_the_whitespace_after_them_as_in_llama_cpp(tmp_path, name):
    marks = {"<|endoftext|>": 3, "<|user|>": 3, "<|end|>": 3, "<|assistant|>": 4}
    file = write_chat_vocabulary(tmp_path / "vocabulary.gguf", marks, name=name)
    tokenizer = load_tokenizer(file)
    reference = llama_cpp.vocabulary(file)
    for text in chats([*marks, "<s>", "</s>", "<unk>"]):
        assert tokenizer.encode(text, add_special_tokens=False).ids == reference.tokenize(text.encode(), False, True)
    assert (len(tokenizer.encode("<|user|>\nHello<|end|>\n<|assistant|>\n").ids) == 1 + 4) == (name != "Llama")


def test_an_end_token_of_the_wrong_type_is_special_as_in_llama_cpp(tmp_path):
    marks = {"<end_of_turn>": 1, "<|im_end|>": 4}
    file = write_chat_vocabulary(tmp_path / "vocabulary.gguf", marks, template="{{ '<end_of_turn>' }}")
    tokenizer = load_tokenizer(file)
    reference = llama_cpp.vocabulary(file)
    for text in chats(marks):
        ids = reference.tokenize(text.encode(), False, True)
        assert tokenizer.encode(text, add_special_tokens=False).ids == ids
    assert tokenizer.decode([tokenizer.token_to_id(mark) for mark in marks]) == ""


@pytest.mark.timeout(120)  # A quadratic search for merges would take hours.
@pytest.mark.slow
def test_a_vocabulary_of_256000_pieces_converts(tmp_path):
    pieces = ("".join(letters) for length in range(1, 7) for letters in itertools.product("▁abcdefgh", repeat=length))
    tokens = ["<unk>", "<s>", "</s>", *itertools.islice(pieces, 255_997)]
    file = write(tmp_path / "vocabulary.gguf", tokens, [-float(i) for i in range(256_000)], [2, 3, 3] + [1] * 255_997)
    text = "a bad egg had a faded face"
    assert load_tokenizer(file).encode(text).ids == llama_cpp.vocabulary(file).tokenize(text.encode())


# llama.cpp's own vocabulary files that come with expected ids.
VOCABULARIES = (
    "bert-bge command-r deepseek-coder deepseek-llm falcon gemma-4 gpt-2 llama-bpe llama-spm mpt phi-3".split()
)
VOCABULARIES += ["qwen2", "qwen35", "refact", "starcoder"]


@pytest.mark.parametrize("name", slow_except(VOCABULARIES, "bert-bge", "gemma-4", "gpt-2", "llama-spm"))
def test_llama_cpps_own_vocabulary_tests(name):
    file = converter.SOURCE / f"models/ggml-vocab-{name}.gguf"
    tokenizer = load_tokenizer(file)
    separator = "\n__ggml_vocab_test__\n"
    texts = Path(f"{file}.inp").read_bytes().decode().removesuffix(separator).split(separator)
    for text, line in zip(texts, Path(f"{file}.out").read_text().splitlines(), strict=True):
        assert tokenizer.encode(text, add_special_tokens=False).ids == list(map(int, line.split())), text


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in VOCABULARIES if name != "bert-bge"])
def test_whole_chats_equal_llama_cpp_in_real_vocabularies(name):
    file = converter.SOURCE / f"models/ggml-vocab-{name}.gguf"
    messages = [{"role": role, "content": text} for text in TEXTS for role in ("user", "assistant")]
    spec = read_text(file)
    tokenizer = load_tokenizer(file)
    reference = llama_cpp.vocabulary(file)
    texts = chats([token.content for _, token in sorted(tokenizer.get_added_tokens_decoder().items())][:20])
    if spec.chat_template:
        texts += render_jinja_template([messages], chat_template=spec.chat_template, **spec.special_tokens)[0]
    for text in texts:
        assert tokenizer.encode(text).ids == reference.tokenize(text.encode(), True, True), text
