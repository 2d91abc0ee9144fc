"""`LLM`'s inputs, errors and ends of turn, on tiny models."""

import numpy as np
import pytest
import torch

from quantmesh import LLM, QuantmeshError, SamplingParams
from tests.support import converter, tiny
from tests.support.compare import EXACT
from tests.support.families import MODELS
from tests.support.gguf_export import export

GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def llm(llama):
    with LLM(llama, max_model_len=100) as loaded:
        yield loaded


def test_prompts_come_in_vllms_forms(llm):
    [text] = llm.generate("The keeper", GREEDY)
    ids = text.prompt_token_ids
    forms = [{"prompt": "The keeper"}, ids, np.array(ids), {"prompt_token_ids": ids}]
    results = [*llm.generate(forms, GREEDY), *(llm.generate(form, GREEDY)[0] for form in forms)]
    assert [result.outputs for result in results] == [text.outputs] * 8
    assert [result.prompt for result in results[:4]] == ["The keeper", None, None, None]
    assert llm.generate([]) == []


def test_each_conversation_can_have_its_own_parameters(llm):
    results = llm.chat([HELLO, HELLO], [SamplingParams(max_tokens=n, ignore_eos=True) for n in (5, 2)])
    outputs = [result.outputs[0] for result in results]
    assert [(len(output.token_ids), output.finish_reason) for output in outputs] == [(5, "length"), (2, "length")]
    assert results[0].prompt == "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda llm: llm.generate([[5], [5] * 100]), "100 tokens, and the model's maximum context length is 100"),
        (lambda llm: llm.generate([5, 323]), "token id 323 is out of range"),
        (lambda llm: llm.generate([2**70]), "out of range"),
        (lambda llm: llm.generate(""), "empty"),
        (lambda llm: llm.generate([1.5]), "whole numbers"),
        (lambda llm: llm.generate("\ud800"), "not valid Unicode"),
        (lambda llm: llm.generate("a", {"temperature": 0}), "give one SamplingParams"),
        (lambda llm: llm.chat("Hello"), "at least one message"),
        (lambda llm: llm.chat([{"content": "Hello"}]), "no role"),
        (lambda llm: llm.logits([-1]), "token id -1 is out of range"),
        (lambda llm: llm.logits([5] * 101), "1 to 100 tokens"),
        (lambda llm: SamplingParams(temperature=-1), "temperature: .* greater than or equal to 0, not -1"),
        (lambda llm: SamplingParams(top_p=float("nan")), "top_p"),
        (lambda llm: SamplingParams(stop=[""]), "stop"),
        (lambda llm: SamplingParams(max_token=1), "did you mean 'max_tokens'"),
        (lambda llm: LLM("absent.gguf"), "absent.gguf: no such file"),
        (lambda llm: LLM("absent.gguf", max_len=5), "did you mean 'max_model_len'"),
    ],
)
def test_bad_input_is_one_clear_error_and_the_model_goes_on(llm, call, message):
    with pytest.raises(QuantmeshError, match=message):
        call(llm)
    assert len(llm.generate("a", GREEDY)[0].outputs[0].token_ids) == 8


def test_a_closed_model_says_so(llama):
    with LLM(llama) as llm:
        assert llm.logits([1, 2, 3]).shape == (3, tiny.VOCABULARY)
    with pytest.raises(QuantmeshError, match="closed"):
        llm.logits([1])


@pytest.mark.parametrize("named_by", ["spelling", "eot_token_id", "generation_config", "text_config"])
def test_generation_stops_at_an_end_of_turn_that_is_not_eos(tmp_path, named_by):
    end = tiny.SPECIALS.index("<|im_end|>") if named_by == "spelling" else 200
    model = tiny.make(**MODELS["qwen3_vl"] | {"eos_token_id": [1, end]}) if named_by == "text_config" else tiny.make()
    prompt = torch.tensor([tiny.TOKENS[:10]])
    before = model.generate(prompt, max_new_tokens=4, do_sample=False, eos_token_id=None)[0, 10:].tolist()
    head = model.lm_head.weight.data
    # Swapping these rows makes the fourth token the end of the turn.
    head[[end, before[3]]] = head[[before[3], end]]
    path = tiny.save(tmp_path, model)
    if named_by == "generation_config":
        tiny.edit_json(path / "generation_config.json", eos_token_id=[1, end])
    elif named_by == "text_config":
        (path / "generation_config.json").unlink()
    else:
        path = export(path, tmp_path / "m.gguf", metadata={"tokenizer.ggml.eot_token_id": 200 if end == 200 else None})
    with LLM(path) as llm:
        stopped, ignored = llm.generate([tiny.TOKENS[:10]] * 2, [SamplingParams(temperature=0), GREEDY])
    assert (stopped.outputs[0].token_ids, stopped.outputs[0].finish_reason) == ([*before[:3], end], "stop")
    assert (len(ignored.outputs[0].token_ids), ignored.outputs[0].finish_reason) == (8, "length")


def test_an_unknown_splitting_is_reported_and_a_tokenizer_is_the_way_out(llama, llm, tmp_path):
    for pre, message in [(None, "pre is missing"), ("martian", "pre is 'martian'")]:
        file = export(llama, tmp_path / f"{pre}.gguf", metadata={"tokenizer.ggml.pre": pre})
        with pytest.raises(QuantmeshError, match=f"{message}.*--tokenizer"):
            LLM(file)
    with LLM(file, tokenizer=llama) as fixed:
        assert fixed.chat(HELLO, GREEDY)[0].prompt_token_ids == llm.chat(HELLO, GREEDY)[0].prompt_token_ids


def test_a_chat_template_can_be_given_as_a_file(llama, tmp_path):
    (tmp_path / "chat.jinja").write_text("Q: {{ messages[0].content }}")
    with LLM(llama, chat_template=tmp_path / "chat.jinja") as llm:
        assert llm.chat(HELLO)[0].prompt == "Q: Hello"


def test_tokens_that_the_checkpoint_suppresses_are_not_sampled(tmp_path):
    folder = tiny.save(tmp_path / "model", **MODELS["gemma4_12b"])
    likeliest = np.argsort(-tiny.logits(folder)[-1])[:3].tolist()
    tiny.edit_json(folder / "generation_config.json", suppress_tokens=likeliest[:2])
    for model in (folder, converter.convert(folder, tmp_path / "model.gguf")):
        with LLM(model, **EXACT) as llm:
            [result] = llm.generate([tiny.TOKENS], SamplingParams(temperature=0, max_tokens=1))
        assert result.outputs[0].token_ids == likeliest[2:]
