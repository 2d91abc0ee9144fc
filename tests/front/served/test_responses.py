"""OpenAI's Responses API, through the official client and against its types."""

import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from quantmesh.bench.event_stream import json_events
from tests.support.weather import ANSWER, ARGUMENTS, FUNCTION, HELLO, MODEL, RESPONSES_TOOLS, THOUGHT, Sky

pytestmark = pytest.mark.usefixtures("served_scripted")

STREAM_EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def post(mesh, **fields):
    return mesh.post("/v1/responses", json={"model": MODEL, **fields})


def without_ids(response):
    return [item.model_dump(exclude={"id", "call_id"}) for item in response.output], response.status


def text_of(item):
    return item.arguments if item.type == "function_call" else item.content[0].text


def test_a_tool_loop_hits_the_prefix_cache(client):
    request = {"model": MODEL, "tools": RESPONSES_TOOLS, "instructions": "Be brief."}
    first = client.responses.create(input=HELLO, tool_choice="required", **request)
    thought, call = first.output
    assert (thought.content[0].text, call.name, json.loads(call.arguments)) == (THOUGHT, "weather", ARGUMENTS)

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Sunny"}
    second = client.responses.create(input=[*HELLO, *first.output, result], tool_choice="auto", **request)
    assert (second.output_text, second.status) == (ANSWER, "completed")
    assert second.usage.input_tokens_details.cached_tokens > first.usage.input_tokens - 16

    # The same conversation as a chat has the same length, thought included.
    chat_call = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": call.arguments}}
    messages = [
        {"role": "system", "content": "Be brief."},
        *HELLO,
        {"role": "assistant", "reasoning_content": THOUGHT, "tool_calls": [chat_call]},
        {"role": "tool", "content": "Sunny"},
    ]
    tools = [{"type": "function", "function": FUNCTION | {"strict": False}}]
    chat = client.chat.completions.create(model=MODEL, messages=messages, tools=tools)
    assert chat.usage.prompt_tokens == second.usage.input_tokens


@pytest.mark.parametrize(
    ("fields", "status"),
    [
        ({}, "completed"),
        ({"tools": RESPONSES_TOOLS, "tool_choice": "required"}, "completed"),
        ({"max_output_tokens": 3}, "incomplete"),
    ],
)
def test_replies_have_the_official_types_and_stream_the_same(mesh, client, fields, status):
    whole = Response.model_validate(post(mesh, input="Hello", **fields).json())
    assert whole.status == status

    sent = list(json_events(post(mesh, input="Hello", stream=True, **fields)))
    streamed = [STREAM_EVENT.validate_python(event) for event in sent]
    assert [event.sequence_number for event in streamed] == list(range(len(streamed)))
    assert without_ids(streamed[-1].response) == without_ids(whole)

    with client.responses.stream(model=MODEL, input="Hello", **fields) as stream:
        deltas = "".join(event.delta for event in stream if event.type.endswith(".delta"))
    assert deltas == "".join(map(text_of, whole.output))


def test_structured_output_is_parsed(client):
    assert client.responses.parse(model=MODEL, input="Hello", text_format=Sky).output_parsed == Sky(sunny=True)


def test_no_effort_gives_no_reasoning_item(client):
    response = client.responses.create(model=MODEL, input="Hi", reasoning={"effort": "none"})
    assert [item.type for item in response.output] == ["message"]


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "item_reference"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input_file"),
        ({"truncation": "auto"}, "truncation"),
        ({"reasoning": {"mode": "pro"}}, "reasoning.mode"),
        ({"extra_body": {"n": 2}}, "n: "),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(client, fields, named):
    with pytest.raises(openai.BadRequestError, match=named):
        client.responses.create(**{"model": MODEL, "input": "Hi"} | fields)


def test_requests_in_the_shape_of_codexs_are_answered(mesh):
    def message(role, *texts):
        return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text} for text in texts]}

    namespace = {"type": "namespace", "name": "sky", "description": "Looks up.", "tools": RESPONSES_TOOLS}
    request = {
        "instructions": "Be brief.",
        "input": [
            message("developer", "Rules.", "Skills."),
            message("user", "<cwd>/a</cwd>"),
            message("user", "Hello"),
        ],
        "tools": [*RESPONSES_TOOLS, namespace],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "reasoning": {"summary": "auto"},
        "include": ["reasoning.encrypted_content"],
        "store": False,
        "stream": True,
        "prompt_cache_key": "a",
        "client_metadata": {"turn_id": "b"},
    }
    first = list(json_events(post(mesh, **request)))[-1]["response"]
    assert Response.model_validate(first).output_text == ANSWER

    request["input"] += [*first["output"], message("user", "Again")]
    usage = list(json_events(post(mesh, **request)))[-1]["response"]["usage"]
    assert usage["input_tokens_details"]["cached_tokens"] > first["usage"]["input_tokens"] - 16
