"""A field of another server or another route is honoured or refused by name, in every dialect."""

import json

import openai
import pytest
from anthropic.types.beta import message_create_params
from openai.types.responses import response_create_params

from quantmesh import QuantmeshError
from quantmesh_gateway.api.anthropic.requests import MessagesRequest
from quantmesh_gateway.api.infill import InfillRequest
from quantmesh_gateway.api.openai.request_fields import INERT
from quantmesh_gateway.api.openai.requests import ChatRequest, CompletionRequest, TokenizeRequest
from quantmesh_gateway.api.responses.requests import ResponsesRequest
from tests.support import scripted

HELLO = [{"role": "user", "content": "Hello"}]
SCHEMA = {"type": "object", "properties": {"sunny": {"type": "boolean"}}, "required": ["sunny"]}
LEAST = {
    ChatRequest: {"messages": HELLO},
    CompletionRequest: {"prompt": "a"},
    ResponsesRequest: {"input": "a"},
    MessagesRequest: {"messages": HELLO, "max_tokens": 7},
    InfillRequest: {"input_prefix": "a", "input_suffix": "b"},
}
IGNORED = {name for names in INERT.values() for name in names}


def parse(kind, **fields):
    return kind.read(json.dumps(LEAST[kind] | fields).encode()).generation_request()


def test_ollamas_fields_change_the_answer(gpt):
    def ask(**fields):
        [choice] = gpt.chat.completions.create(model="m", messages=HELLO, extra_body=fields).choices
        return choice.message.model_extra.get("reasoning_content"), choice.message.content

    assert ask(format="json") == ask(format=SCHEMA) == ("".join(scripted.THOUGHT), '{"sunny": true}')
    assert ask(think=False) == (None, "".join(scripted.ANSWER))
    assert ask(think=False, options={"num_predict": 2}) == (None, "".join(scripted.ANSWER[:2]))
    with pytest.raises(openai.BadRequestError, match=r"options\.num_ctx"):
        ask(options={"num_ctx": 512})


@pytest.mark.parametrize("kind", LEAST)
@pytest.mark.parametrize(
    ("fields", "usual"),
    [
        ({"format": "json"}, {"response_format": {"type": "json_object"}}),
        ({"format": SCHEMA}, {"structured_outputs": {"json": SCHEMA}}),
        ({"format": "", "options": None, "keep_alive": "5m", "raw": False}, {}),
        ({"options": {"temperature": 0, "seed": 3, "stop": ["a"]}}, {"temperature": 0, "seed": 3, "stop": ["a"]}),
        ({"options": {"num_predict": 7, "repeat_penalty": 1.1}}, {"max_tokens": 7, "repetition_penalty": 1.1}),
        ({"options": {"num_thread": 4, "mirostat": 0, "mirostat_tau": 5}}, {}),
        ({"topP": 0.5, "top_p": 0.5, "client_metadata": {}}, {"top_p": 0.5}),
    ],
)
def test_a_foreign_field_means_the_same_in_every_dialect(kind, fields, usual):
    assert parse(kind, **fields).sampling == parse(kind, **usual).sampling


@pytest.mark.parametrize(
    ("fields", "usual"),
    [
        ({"think": False}, {"reasoning_effort": "none"}),
        ({"think": "high"}, {"reasoning_effort": "high"}),
        ({"think": True}, {"reasoning_effort": "medium"}),
        ({"think": True, "reasoning_effort": "low"}, {"reasoning_effort": "low"}),
        ({"enable_thinking": False}, {"reasoning_effort": "none"}),
        ({"thinking": {"type": "disabled"}}, {"reasoning_effort": "none"}),
        ({"thinking": {"type": "enabled", "budget_tokens": 9}}, {"think": True, "thinking_token_budget": 9}),
        ({"reasoning": {"effort": "low", "exclude": True}}, {"reasoning_effort": "low", "include_reasoning": False}),
        ({"reasoning": {"enabled": False}}, {"reasoning_effort": "none"}),
    ],
)
def test_a_chat_takes_other_servers_switches_for_thinking(fields, usual):
    assert parse(ChatRequest, **fields) == parse(ChatRequest, **usual) != parse(ChatRequest)
    tokenized = TokenizeRequest.read(json.dumps({"messages": HELLO} | fields).encode())
    assert [tokenized.input()] == parse(ChatRequest, **usual).inputs


@pytest.mark.parametrize("kind", LEAST)
@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"format": "yaml"}, "format"),
        ({"format": "json", "grammar": "start: /a/"}, "grammar"),
        ({"options": {"mirostat": 2}}, "options.mirostat"),
        ({"options": {"anything_else": 1}}, "options.anything_else"),
        ({"options": {"top_k": 2}, "top_k": 3}, "options.top_k"),
        ({"options": []}, "options"),
        ({"think": 1}, "think"),
        ({"images": ["AAAA"]}, "images"),
        ({"max_new_tokens": 5}, "max_new_tokens"),
        ({"extra_body": {"top_k": 1}}, "extra_body"),
        ({"topP": 0.5}, "topP"),
        ({"temprature": 0}, "temprature"),
        ({f"label_{at}": 1 for at in range(300)}, "body"),
    ],
)
def test_a_foreign_field_is_refused_by_name_in_every_dialect(kind, fields, named):
    with pytest.raises(QuantmeshError) as caught:
        parse(kind, **fields)
    assert caught.value.param == named


@pytest.mark.parametrize("kind", LEAST)
def test_a_route_refuses_what_only_another_route_honours(kind):
    # A route's own input leaves no doubt about what is asked, so another's is passed over.
    inputs = {"messages", "prompt", "input"}
    translated = {"reasoning", "thinking"} if kind is ChatRequest else set()
    elsewhere = {name for other in LEAST for name in other.model_fields} - {*kind.model_fields, *inputs, *translated}
    for name in elsewhere - IGNORED - {"parallel_tool_calls"}:
        with pytest.raises(QuantmeshError, match=f"{name}: it is not supported"):
            parse(kind, **{name: "something"})


@pytest.mark.parametrize(
    ("params", "kind"),
    [
        (response_create_params.ResponseCreateParamsStreaming, ResponsesRequest),
        (message_create_params.MessageCreateParamsStreaming, MessagesRequest),
    ],
)
def test_every_field_of_the_newer_dialects_has_a_class(params, kind):
    assert params.__annotations__.keys() - {*kind.model_fields, *kind.refused, *IGNORED} == set()
