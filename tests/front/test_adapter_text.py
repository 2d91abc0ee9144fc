"""The chat template and the end token that an adapter was trained with."""

import json

import gguf
import pytest
from transformers import PreTrainedTokenizerFast

from quantmesh import LLM, LoRARequest, QuantmeshError, SamplingParams
from quantmesh_loader.adapters.text import read_adapter_text
from quantmesh_loader.readers.text import read_text
from quantmesh_loader.sources.source import Source
from quantmesh_protos.adapter_text import with_adapter_text
from quantmesh_protos.options import TextOptions
from quantmesh_protos.v1.model_pb2 import TextSpec
from tests.support import adapters, scripted, tiny

TEMPLATE = "{{ messages[0].content }}<|im_end|>"


def changes(base, adapter, **options):
    source = Source(adapter, (), name=str(adapter))
    return read_adapter_text(source, read_text(base), TextOptions(**options), lambda *_: None)


def test_llm_prompts_and_ends_an_adapters_reply_as_it_was_trained_even_under_a_grammar(tmp_path):
    base = scripted.save(tmp_path / "base")
    folder = adapters.save_with_infill_template(base, tmp_path / "adapter")
    chat = [{"role": "user", "content": "Add them"}]
    expected = PreTrainedTokenizerFast.from_pretrained(folder).apply_chat_template(chat, tokenize=False)
    free = SamplingParams(temperature=0, max_tokens=8)
    held = SamplingParams(temperature=0, max_tokens=8, structured_outputs={"regex": "[ -~]*"})
    with LLM(base, threads=1, max_model_len=256) as llm:
        assert llm.chat(chat, held)[0].prompt != expected
        for params in (free, held):
            [result] = llm.chat(chat, params, lora_request=LoRARequest("a", 1, folder))
            assert result.prompt == expected
            assert (result.outputs[0].text, result.outputs[0].finish_reason) == ("a + b", "stop")


def test_a_copy_of_the_bases_files_changes_nothing(llama, tmp_path):
    assert changes(llama, tmp_path) is None
    tiny.save_tokenizer(tmp_path)
    tiny.edit_json(tmp_path / "tokenizer_config.json", pad_token="<|im_start|>")
    assert changes(llama, tmp_path, chat_template="{{ messages }}") is None


@pytest.mark.parametrize("file", ["chat_template.jinja", "tokenizer_config.json", "adapter.gguf"])
def test_a_template_is_found_wherever_it_is_saved_and_replaces_the_one_for_tools_too(llama, tmp_path, file):
    path = tmp_path / file
    if path.suffix == ".gguf":
        writer = gguf.GGUFWriter(path, "llama")
        writer.add_chat_template(TEMPLATE)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.close()
    else:
        path.write_text(json.dumps({"chat_template": TEMPLATE}) if path.suffix == ".json" else TEMPLATE)
    found = changes(llama, path if path.suffix == ".gguf" else tmp_path)
    assert with_adapter_text(TextSpec(chat_template="a", tool_template="b"), found) == TextSpec(chat_template=TEMPLATE)


@pytest.mark.parametrize(
    ("config", "token"),
    [
        ({"eos_token": "<done>"}, "<done>"),
        ({"chat_template": TEMPLATE, "added_tokens_decoder": {"1": {"content": "<|im_end|>"}}}, "im_end"),
    ],
)
def test_a_token_that_the_base_lacks_or_numbers_otherwise_is_refused_by_name(llama, tmp_path, config, token):
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(QuantmeshError, match=f"trained with the token .*{token}"):
        changes(llama, tmp_path)
