"""A reply ends at the model's own end tokens, and at no token that merely looks like one."""

import json

import pytest
from tokenizers import AddedToken, Tokenizer, models

from quantmesh_loader.readers.text import read_text
from tests.support import converter, llama_cpp
from tests.support.gguf_export import export
from tests.support.replies import template


def end_tokens(path):
    text = read_text(path)
    return set(map(Tokenizer.from_str(text.tokenizer_json).id_to_token, text.end_token_ids))


def save_tokenizer(folder, special, ordinary, **config):
    tokenizer = Tokenizer(models.BPE({"a": 0}, []))
    tokenizer.add_special_tokens(special)
    tokenizer.add_tokens([AddedToken(token) for token in ordinary])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(
    ("special", "ordinary", "config", "expected"),
    [
        (["<eos>", "<end_of_turn>"], ["<s>", "</s>"], {}, {"<eos>", "<end_of_turn>"}),  # Gemma 2 and 3
        (["<eos>", "</s>"], [], {}, {"<eos>"}),
        (["<|im_end|>"], ["</s>", "<eos>", "<EOT>"], {}, {"<|im_end|>"}),
        (["</s>"], ["<|im_end|>"], {"eos_token": "<|im_end|>"}, {"</s>", "<|im_end|>"}),  # Mistral's fine-tunes
        ([], ["</s>"], {"eos_token": "</s>"}, {"</s>"}),
        ([], ["</s>"], {"chat_template": "{{ messages[0].content }}</s>"}, {"</s>"}),
        (["<|end|>", "<|flush|>", "<|calls|>"], [], {}, {"<|flush|>", "<|calls|>"}),  # Solar Open
    ],
)
def test_a_folder_has_only_its_real_end_tokens(tmp_path, special, ordinary, config, expected):
    assert end_tokens(save_tokenizer(tmp_path, special, ordinary, **config)) == expected


def test_an_html_tag_in_a_gguf_file_is_text_and_ends_nothing(llama, tmp_path):
    tokens = ["<bos>", "<eos>", "<end_of_turn>", "</s>", "a"]
    metadata = {
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [3, 3, 4, 4, 1],
        "tokenizer.chat_template": template("google-gemma-2-2b-it"),
    }
    path = export(llama, tmp_path / "gemma.gguf", metadata=metadata)
    assert end_tokens(path) == {"<eos>", "<end_of_turn>"}
    assert Tokenizer.from_str(read_text(path).tokenizer_json).decode([4, 3, 2]) == "a</s>"


@pytest.mark.slow
def test_gemma_4_ends_where_llama_cpp_ends_it():
    path = converter.SOURCE / "models/ggml-vocab-gemma-4.gguf"
    reference = llama_cpp.vocabulary(path)
    is_end = llama_cpp.llama_cpp.llama_vocab_is_eog
    expected = [token for token in range(reference.n_vocab()) if is_end(reference._model.vocab, token)]
    assert list(read_text(path).end_token_ids) == expected
