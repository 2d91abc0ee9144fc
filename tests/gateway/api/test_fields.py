"""Each request field of OpenAI, vLLM and llama-server is honoured, refused by name, or unable to change an answer."""

import json
import typing

import pytest
import typing_extensions
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params

from quantmesh import QuantmeshError
from quantmesh_gateway.api.openai.request_fields import INERT, REFUSED
from quantmesh_gateway.api.openai.requests import ChatRequest, CompletionRequest
from quantmesh_gateway.text.conversation import plain_messages, plain_tools, tool_use

USER = [{"role": "user", "content": "Hi"}]
SCHEMA = {"type": "integer"}
IGNORED = {name for names in INERT.values() for name in names}
# What `conversation.py` and the nested models read, by the path of the object.
READ = {
    "messages": "role content name refusal tool_calls tool_call_id function_call",
    "messages.content": "type text refusal image_url",
    "messages.content.image_url": "url detail",
    "messages.function_call": "name arguments",
    "messages.tool_calls": "id type function custom",
    "messages.tool_calls.custom": "name input",
    "messages.tool_calls.function": "name arguments",
    "tools": "type function custom",
    "tools.custom": "name description format",
    "tools.custom.format": "type grammar",
    "tools.custom.format.grammar": "syntax definition",
    "tools.function": "name description parameters strict",
    "tool_choice": "type function custom allowed_tools",
    "tool_choice.custom": "name",
    "tool_choice.function": "name",
    "tool_choice.allowed_tools": "mode tools",
    "response_format": "type json_schema",
    "response_format.json_schema": "schema",
    "stream_options": "include_usage",
}
REFUSED_INSIDE = {
    "messages.audio": {"messages": [{"role": "assistant", "audio": {"id": "a"}}]},
    **{
        f"messages.content.{kind}": {"messages": [{"role": "user", "content": [{"type": kind}]}]}
        for kind in ("video_url", "input_audio", "file")
    },
}


def parse(kind=ChatRequest, **fields):
    made = kind.read(json.dumps({"messages": USER, "prompt": "a"} | fields).encode()).generation_request()
    if kind is ChatRequest:
        [chat] = made.inputs
        plain_messages(chat.messages)
        tool_use(chat, plain_tools(chat.tools))
    return made


def unknown_fields(annotation, honoured, path=""):
    if not typing_extensions.is_typeddict(annotation):
        return [found for inner in typing.get_args(annotation) for found in unknown_fields(inner, honoured, path)]
    unknown = []
    for name, inner in typing_extensions.get_type_hints(annotation).items():
        whole = f"{path}.{name}".lstrip(".")
        if name in (READ.get(path, "").split() if path else honoured):
            unknown += unknown_fields(inner, honoured, whole)
        elif whole not in {*REFUSED, *REFUSED_INSIDE, *IGNORED}:
            unknown.append(whole)
    return unknown


@pytest.mark.parametrize(
    ("params", "body"), [(chat_create_params, ChatRequest), (completion_create_params, CompletionRequest)]
)
def test_every_field_of_the_official_client_has_a_class(params, body):
    honoured = set(body.model_fields)
    assert unknown_fields(params.CompletionCreateParamsStreaming, honoured) == []
    assert unknown_fields(params.CompletionCreateParamsStreaming, honoured - {"seed"}) == ["seed"]
    assert not IGNORED & REFUSED.keys()
    assert not body.model_fields.keys() & (IGNORED | REFUSED.keys())


@pytest.mark.parametrize("path", REFUSED_INSIDE)
def test_a_nested_field_is_refused_by_name(path):
    with pytest.raises(QuantmeshError, match=f"{path.rpartition('.')[2]}.* not supported"):
        parse(**REFUSED_INSIDE[path])


@pytest.mark.parametrize("kind", [ChatRequest, CompletionRequest])
@pytest.mark.parametrize(
    ("name", "value", "neutral"),
    [
        ("mirostat", 2, 0),
        ("typical_p", 0.9, 1.0),
        ("dry_multiplier", 0.8, 0.0),
        ("t_max_predict_ms", 100, -1),
        ("lora", [{"id": 0, "scale": 1}], []),
        ("verbosity", "low", "medium"),
    ],
)
def test_a_field_is_refused_unless_it_asks_for_nothing(kind, name, value, neutral):
    assert parse(kind, **{name: neutral}) == parse(kind, **{name: None}) == parse(kind, nobodys_field=1)
    with pytest.raises(QuantmeshError, match=f"{name}: it is not supported; ") as caught:
        parse(kind, **{name: value})
    assert caught.value.param == name


@pytest.mark.parametrize("kind", [ChatRequest, CompletionRequest])
@pytest.mark.parametrize(
    ("fields", "usual"),
    [
        ({"n_predict": 40}, {"max_tokens": 40}),
        ({"n_predict": 40, "max_tokens": 40}, {"max_tokens": 40}),
        ({"n_predict": -1, "max_tokens": 40}, {"max_tokens": 40}),
        ({"n_predict": -1}, {"max_tokens": None}),
        ({"n_predict": -1, "max_completion_tokens": 40}, {"max_tokens": 40}),
        ({"max_completion_tokens": 40}, {"max_tokens": 40}),
        ({"grammar": 'root ::= "a"'}, {"structured_outputs": {"grammar": 'root ::= "a"'}}),
        ({"grammar": "", "thinking_token_budget": -1}, {}),
        ({"reasoning_budget_tokens": 5}, {"thinking_token_budget": 5}),
        ({"n_cmpl": 2}, {"n": 2}),
        ({"repeat_penalty": 1.1, "repeat_last_n": -1}, {"repetition_penalty": 1.1}),
        ({"repeat_last_n": 64}, {}),
        ({"json_schema": SCHEMA}, {"structured_outputs": {"json": SCHEMA}}),
        ({"json_schema": SCHEMA, "response_format": {"type": "json_object"}}, {"structured_outputs": {"json": SCHEMA}}),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, {"structured_outputs": {"json": SCHEMA}}),
        ({"response_format": {"type": "json_schema", "schema": SCHEMA}}, {"structured_outputs": {"json": SCHEMA}}),
        ({"guided_json": SCHEMA}, {"structured_outputs": {"json": SCHEMA}}),
        ({"guided_regex": "a+"}, {"structured_outputs": {"regex": "a+"}}),
        ({"guided_choice": ["a"]}, {"structured_outputs": {"choice": ["a"]}}),
        ({"json_schema": {}}, {"response_format": {"type": "json_object"}}),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"name": "a"}}},
            {"response_format": {"type": "json_object"}},
        ),
    ],
)
def test_other_names_mean_the_same(kind, fields, usual):
    assert parse(kind, **fields).sampling == parse(kind, **usual).sampling


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"n_predict": 1, "max_tokens": 2}, "n_predict: it differs from max_tokens"),
        ({"guided_regex": "a", "json_schema": SCHEMA}, "guided_regex: it cannot be combined with json_schema"),
        ({"repeat_penalty": 1.1, "repeat_last_n": 64}, "repeat_last_n"),
        ({"response_format": {"type": "json_schema", "json_schema": SCHEMA}}, "json_schema.schema"),
        ({"tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto"}}}, "a list of tools"),
    ],
)
def test_a_request_that_could_mean_two_things_is_refused(fields, message):
    with pytest.raises(QuantmeshError, match=message):
        parse(**fields)
