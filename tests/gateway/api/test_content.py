"""Every dialect's parts become one typed content, which the chat template gets as the same text."""

import json

import pytest

from quantmesh import QuantmeshError
from quantmesh_gateway.api.anthropic.requests import MessagesRequest
from quantmesh_gateway.api.openai.requests import ChatRequest
from quantmesh_gateway.api.responses.requests import ResponsesRequest
from quantmesh_gateway.text.conversation import plain_messages

# For each dialect, this has the field for the messages and the type of a text part.
DIALECTS = {
    ChatRequest: ("messages", "text"),
    ResponsesRequest: ("input", "input_text"),
    MessagesRequest: ("messages", "text"),
}


def template_texts(dialect, messages, **fields):
    messages_field, _ = DIALECTS[dialect]
    body = json.dumps({messages_field: messages, "max_tokens": 1, **fields}).encode()
    [conversation] = dialect.read(body).generation_request().inputs
    return [message["content"] for message in plain_messages(conversation.messages)]


def text_parts(*texts, part_type="text"):
    return [{"type": part_type, "text": text} for text in texts]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_parts_are_joined_by_line_breaks(dialect):
    _, part_type = DIALECTS[dialect]
    content = text_parts("a", "", "<b>", part_type=part_type)
    assert template_texts(dialect, [{"role": "user", "content": content}]) == ["a\n\n<b>"]


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize(
    ("part", "message"), [({"type": "video"}, "type 'video' is not supported"), ({"type": "text"}, "has no text")]
)
def test_a_part_that_is_not_text_is_refused(dialect, part, message):
    with pytest.raises(QuantmeshError, match=message):
        template_texts(dialect, [{"role": "user", "content": [part]}])


@pytest.mark.parametrize("dialect", [ChatRequest, ResponsesRequest])
def test_a_part_outside_a_list_is_refused_with_the_way_out(dialect):
    with pytest.raises(QuantmeshError, match="give a string or a list of parts"):
        template_texts(dialect, [{"role": "user", "content": {"type": "text", "text": "a"}}])


def test_anthropics_system_prompt_and_failed_results_keep_their_forms():
    result = {"type": "tool_result", "tool_use_id": "a", "is_error": True, "content": text_parts("no", "file")}
    messages = [{"role": "user", "content": [result, result | {"content": []}]}]
    texts = template_texts(MessagesRequest, messages, system=text_parts("Be brief.", "Be kind."))
    assert texts == ["Be brief.\n\nBe kind.", "Error: no\nfile", "Error: "]
