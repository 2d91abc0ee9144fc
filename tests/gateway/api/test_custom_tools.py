"""Tools whose input is text, through the official client. The grammar leaves the scripted model one thing to write."""

import json
import re

import openai
import pydantic
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from openai.types.chat import ChatCompletion
from openai.types.responses import Response, ResponseStreamEvent

from quantmesh_gateway.api.openai import custom_tools
from quantmesh_gateway.api.openai.custom_tools import InputReader
from tests.support import scripted

HELLO = [{"role": "user", "content": "Hello"}]
PATCH = '*** Begin Patch\n+print("K\u00f6ln\\n")\n*** End Patch'
LARK = r"""start: "*** Begin Patch" LF line "*** End Patch"
line: "+" /print\("K[\u00f6]ln/ "\\n\")" LF
%import common.LF"""
GRAMMARS = [({"syntax": "lark", "definition": LARK}, PATCH), ({"syntax": "regex", "definition": r'a{3}"\n'}, 'aaa"\n')]


def responses_tool(grammar):
    return {"type": "custom", "name": "apply_patch", "description": "Edits.", "format": {"type": "grammar", **grammar}}


def chat_tool(grammar):
    custom = {"name": "apply_patch", "description": "Edits.", "format": {"type": "grammar", "grammar": grammar}}
    return {"type": "custom", "custom": custom}


@pytest.mark.parametrize(("grammar", "expected"), GRAMMARS)
def test_a_response_calls_a_custom_tool_in_its_grammar(gpt, grammar, expected):
    asked = {"model": "m", "input": HELLO, "tools": [responses_tool(grammar)], "max_output_tokens": 300}
    asked["tool_choice"] = {"type": "custom", "name": "apply_patch"}
    call = Response.model_validate(gpt.responses.create(**asked).to_dict()).output[-1]
    assert (call.type, call.name, call.input) == ("custom_tool_call", "apply_patch", expected)

    adapter = pydantic.TypeAdapter(ResponseStreamEvent)
    events = [adapter.validate_python(event.to_dict()) for event in gpt.responses.create(**asked, stream=True)]
    deltas = [event.delta for event in events if event.type == "response.custom_tool_call_input.delta"]
    *_, done, item_done, completed = events
    assert len(deltas) > 1
    assert "".join(deltas) == done.input == item_done.item.input == completed.response.output[-1].input == expected


@pytest.mark.parametrize(("grammar", "expected"), GRAMMARS)
def test_a_chat_calls_a_custom_tool_in_its_grammar(gpt, grammar, expected):
    asked = {"model": "m", "messages": HELLO, "tools": [chat_tool(grammar)], "max_tokens": 300}
    asked["tool_choice"] = {"type": "custom", "custom": {"name": "apply_patch"}}
    [choice] = ChatCompletion.model_validate(gpt.chat.completions.create(**asked).to_dict()).choices
    [call] = choice.message.tool_calls
    assert (call.custom.name, call.custom.input, choice.finish_reason) == ("apply_patch", expected, "tool_calls")
    chunks = gpt.chat.completions.create(**asked, stream=True)
    parts = [part for chunk in chunks for part in chunk.choices[0].delta.to_dict().get("tool_calls", ())]
    assert (parts[0]["type"], parts[0]["custom"]["name"]) == ("custom", "apply_patch")
    assert "".join(part["custom"]["input"] for part in parts) == expected


def test_the_model_is_shown_the_grammar_an_earlier_call_and_its_output(gpt):
    grammar = {"syntax": "regex", "definition": "[a-z]+[0-9]"}
    call = {"type": "custom", "id": "c", "custom": {"name": "apply_patch", "input": PATCH}}
    messages = [
        *HELLO,
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "Done"},
    ]
    root = str(gpt.base_url).removesuffix("/v1/")
    tokens = gpt.post(f"{root}/tokenize", body={"messages": messages, "tools": [chat_tool(grammar)]}, cast_to=object)
    prompt = gpt.post(f"{root}/detokenize", body={"tokens": tokens["tokens"]}, cast_to=object)["prompt"]
    assert grammar["definition"] in prompt
    assert json.dumps({"input": PATCH}, ensure_ascii=False) in prompt
    assert "<tool_response>\nDone\n" in prompt

    items = [
        {"type": "custom_tool_call", "call_id": "c", "name": "apply_patch", "input": PATCH},
        {"type": "custom_tool_call_output", "call_id": "c", "output": [{"type": "input_text", "text": "Done"}]},
    ]
    response = gpt.responses.create(model="m", input=[*HELLO, *items], tools=[responses_tool(grammar)])
    assert (response.usage.input_tokens, response.output_text) == (tokens["count"], "".join(scripted.ANSWER))


@pytest.mark.parametrize(
    "grammar",
    [
        {"syntax": "gbnf", "definition": "a"},
        {"syntax": "lark", "definition": "start: missing"},
        {"syntax": "regex", "definition": "("},
    ],
)
def test_a_grammar_that_cannot_be_enforced_is_refused(gpt, grammar):
    with pytest.raises(openai.BadRequestError, match="tools"):
        gpt.responses.create(model="m", input="Hello", tools=[responses_tool(grammar)])


def check_input_is_read_from_cut_arguments():
    @settings(max_examples=200, derandomize=True, deadline=None, phases=[Phase.generate])
    @given(
        text=st.text(st.sampled_from('a"\\/\n\x00u{}\u00e9\ud7ff\U0001f600')),
        is_ascii=st.booleans(),
        indent=st.sampled_from([None, 2]),
        step=st.integers(1, 9),
    )
    def check(text, is_ascii, indent, step):
        arguments = json.dumps({"input": text}, ensure_ascii=is_ascii, indent=indent)
        reader = InputReader()
        parts = [reader.read(arguments[start : start + step]) for start in range(0, len(arguments), step)]
        assert "".join(parts) == text

    check()


def test_an_input_is_read_from_arguments_however_they_are_cut():
    check_input_is_read_from_cut_arguments()


def test_cut_arguments_expose_a_reader_that_splits_surrogate_pairs(monkeypatch):
    any_escape = re.compile(r'(?:[^"\\]+|\\[^u]|\\u[0-9a-f]{4})*')
    monkeypatch.setattr(custom_tools, "_COMPLETE_CHARACTERS", any_escape)
    with pytest.raises(AssertionError):
        check_input_is_read_from_cut_arguments()


def test_half_of_a_surrogate_pair_holds_nothing_back():
    arguments = r'{"input": "\ud83dx\ud83d\n\ud83d\ud83d\ude00\ude00"}'
    assert "".join(map(InputReader().read, arguments)) == "\ufffdx\ufffd\n\ufffd\U0001f600\ufffd"
