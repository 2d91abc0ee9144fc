"""A prompt has the tokens that its template and its tokenizer ask for, and a bad template harms nothing else."""

import json
import shutil

import pytest
import transformers
from tokenizers import Tokenizer, processors

from quantmesh import QuantmeshError
from quantmesh_gateway.text.conversation import Conversation
from quantmesh_gateway.text.prompts.encoder import PromptEncoder
from quantmesh_loader.readers.text import read_text
from quantmesh_protos import limits
from quantmesh_protos.v1.model_pb2 import TextSpec
from tests.support import tiny
from tests.support.gguf_export import export
from tests.support.replies import SANDBOX

MESSAGES = [{"role": "user", "content": "a <b> é"}]


@pytest.mark.parametrize("source", ["gguf", "tokenizer_config", "post_processor"])
@pytest.mark.parametrize("by_template", [False, True])
@pytest.mark.parametrize("by_tokenizer", [False, True])
def test_there_is_one_bos_where_either_asks(llama, tmp_path, source, by_template, by_tokenizer):
    path = shutil.copytree(llama, tmp_path / "model")
    tiny.edit_json(path / "tokenizer_config.json", chat_template="{{ bos_token }}" * by_template + tiny.TEMPLATE)
    if source == "gguf":
        path = export(path, tmp_path / "model.gguf", metadata={"tokenizer.ggml.add_bos_token": by_tokenizer})
    elif source == "tokenizer_config":
        tiny.edit_json(path / "tokenizer_config.json", add_bos_token=by_tokenizer)
    elif by_tokenizer:
        tokenizer = Tokenizer.from_str(tiny.tokenizer_json())
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
        tokenizer.save(str(path / "tokenizer.json"))
    encoder = PromptEncoder(read_text(path), SANDBOX)
    ids = encoder.prompt(Conversation(MESSAGES)).token_ids
    assert ids[: ids.index(2)] == [0] * (by_template or by_tokenizer)
    assert encoder.encode("hi").count(0) == by_tokenizer
    assert encoder.encode("<s>hi").count(0) == 1


def with_template(source):
    return PromptEncoder(
        TextSpec(tokenizer_json=tiny.tokenizer_json(), chat_template=source, special_tokens={"eos_token": "</s>"}),
        SANDBOX,
    )


def test_templates_render_as_in_transformers():
    source = (
        "{{ strftime_now('%Y') }}\n  {% for m in messages %}\n  {% generation %}{{ m | tojson }}{% endgeneration %}\n"
        "{{ m | tojson(indent=2) }}{% break %}{% endfor %}{{ eos_token }}{{ tools is none }}{{ add_generation_prompt }}"
    )
    reference = transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(tiny.tokenizer_json()), eos_token="</s>"
    )
    expected = reference.apply_chat_template(MESSAGES, chat_template=source, tokenize=False, add_generation_prompt=True)
    assert with_template(source).prompt(Conversation(MESSAGES)).text == expected


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("", "no chat template"),
        ("{% for %}", "template is broken"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.__class__.mro() }}", "unsafe"),
    ],
)
def test_a_template_that_fails_leaves_completions_working(source, message):
    encoder = with_template(source)
    with pytest.raises(QuantmeshError, match=message):
        encoder.prompt(Conversation(MESSAGES))
    assert encoder.prompt("hi").token_ids == Tokenizer.from_str(tiny.tokenizer_json()).encode("hi").ids


def test_a_tokenizer_that_was_saved_with_truncation_does_not_cut_prompts(tmp_path):
    settings = {"truncation": {"max_length": 4, "strategy": "LongestFirst", "stride": 0}}
    (tmp_path / "tokenizer.json").write_text(json.dumps(json.loads(tiny.tokenizer_json()) | settings))
    assert PromptEncoder(read_text(tmp_path)).encode(tiny.PROSE) == with_template("").encode(tiny.PROSE)


@pytest.mark.parametrize(
    ("source", "runs_out_of_time"),
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", True),
        ("{{ 9 ** (9 ** 9) }}", True),
        ("{{ 'a'.ljust(messages | length * 2000000000) | length }}", False),
        ("{% for a in range(99999) %}{{ 'a' * 9999 }}{% endfor %}", False),
    ],
    ids=["endless loop", "endless power", "too much memory", "too much text"],
)
def test_a_template_that_takes_too_much_is_stopped_and_the_next_request_works(source, runs_out_of_time, monkeypatch):
    if runs_out_of_time:
        # The limit counts processor time, so a busy machine does not reach it sooner.
        monkeypatch.setattr(limits, "SANDBOX_SECONDS", 0.25)
    encoder = with_template("{% if messages[0].role == 'user' %}" + source + "{% endif %}fine")
    with pytest.raises(QuantmeshError, match=r"too complex|longer than"):
        encoder.prompt(Conversation(MESSAGES))
    if "**" not in source:  # Jinja works that out when it compiles.
        assert encoder.prompt(Conversation([{"role": "system"}])).text == "fine"


@pytest.mark.parametrize(
    "options",
    [{"add_generation_prompt": False}, {"continue_final_message": True}, {"chat_template_kwargs": {"tone": "dry"}}],
)
def test_template_options_are_those_of_transformers(options):
    source = "{{ tone }}" + tiny.TEMPLATE
    messages = [*MESSAGES, {"role": "assistant", "content": "It is "}]
    reference = transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(tiny.tokenizer_json()))
    settings = options.get("chat_template_kwargs", options) | {
        "add_generation_prompt": "chat_template_kwargs" in options
    }
    expected = reference.apply_chat_template(messages, chat_template=source, tokenize=False, **settings)
    assert with_template(source).prompt(Conversation(messages, **options)).text == expected


@pytest.mark.parametrize(
    ("added", "ends"), [([], ["<|end|>"]), (["<|return|>", "<|call|>"], ["<|return|>", "<|call|>"])]
)
def test_the_end_of_a_channel_does_not_end_gpt_oss(tmp_path, added, ends):
    tokenizer = Tokenizer.from_str(tiny.tokenizer_json())
    tokenizer.add_special_tokens(["<|end|>", *added])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert list(map(tokenizer.id_to_token, read_text(tmp_path).end_token_ids)) == ["</s>", "<|im_end|>", *ends]


def test_sampling_defaults_come_from_a_gguf_file(llama, tmp_path):
    metadata = {"general.sampling.temp": 0.5, "general.sampling.top_k": 7, "general.sampling.top_p": 9.0}
    assert PromptEncoder(read_text(export(llama, tmp_path / "m.gguf", metadata=metadata))).defaults == {
        "temperature": 0.5,
        "top_k": 7,
    }
