"""A model's reasoning in chat completions, through the official client."""

import json

import pytest

from tests.support import scripted
from tests.support.weather import (
    ANSWER,
    ARGUMENTS,
    CHAT_TOOLS,
    HELLO,
    MODEL,
    MODEL_WITH_PARSER,
    THOUGHT,
    Sky,
    thought_cut_to,
)

pytestmark = pytest.mark.usefixtures("served_scripted", "served_with_parser")


def test_a_request_may_keep_the_thought_in_the_content(client):
    reply = client.chat.completions.create(model=MODEL, messages=HELLO, extra_body={"reasoning_format": "none"})
    message = reply.choices[0].message
    assert message.content == f"<think>{THOUGHT}</think>\n\n{ANSWER}"
    assert "reasoning_content" not in message.model_extra


@pytest.mark.parametrize(
    "fields",
    [{"model": MODEL}, {"model": MODEL_WITH_PARSER}, {"model": MODEL, "extra_body": {"reasoning_format": "deepseek"}}],
)
def test_chat_gives_the_thought_apart_whole_and_streamed(client, fields):
    reply = client.chat.completions.create(messages=HELLO, **fields)
    message = reply.choices[0].message
    assert (message.reasoning_content, message.reasoning, message.content) == (THOUGHT, THOUGHT, ANSWER)
    assert reply.usage.completion_tokens_details.reasoning_tokens == len(scripted.THOUGHT) + 2
    with client.chat.completions.stream(messages=HELLO, **fields) as stream:
        streamed = stream.get_final_completion().choices[0].message
    assert (streamed.reasoning_content, streamed.content) == (THOUGHT, ANSWER)


@pytest.mark.parametrize(
    ("fields", "thought", "content"),
    [
        ({"reasoning_effort": "none"}, None, ANSWER),
        ({"include_reasoning": False}, None, ANSWER),
        ({"thinking_token_budget": 0}, None, ANSWER),
        ({"thinking_token_budget": 2}, thought_cut_to(2), ANSWER),
        ({"thinking_budget_tokens": 2}, thought_cut_to(2), ANSWER),
        (
            {"thinking_token_budget": 2, "response_format": {"type": "json_object"}},
            thought_cut_to(2),
            '{"sunny": true}',
        ),
        # This limit leaves no room to close the thought.
        ({"thinking_token_budget": 2, "max_tokens": 4}, thought_cut_to(3), ""),
    ],
)
def test_a_request_may_shorten_the_thought_or_leave_it_out(client, fields, thought, content):
    reply = client.chat.completions.create(model=MODEL_WITH_PARSER, messages=HELLO, extra_body=fields)
    message = reply.choices[0].message
    assert (message.model_extra.get("reasoning_content"), message.content) == (thought, content)


def test_a_schema_binds_after_the_thought(client):
    message = client.chat.completions.parse(model=MODEL, messages=HELLO, response_format=Sky).choices[0].message
    assert (message.reasoning_content, message.parsed) == (THOUGHT, Sky(sunny=True))


def test_a_forced_call_comes_after_the_thought(client):
    reply = client.chat.completions.create(model=MODEL, messages=HELLO, tools=CHAT_TOOLS, tool_choice="required")
    [choice] = reply.choices
    assert (choice.message.reasoning_content, choice.finish_reason) == (THOUGHT, "tool_calls")
    assert json.loads(choice.message.tool_calls[0].function.arguments) == ARGUMENTS
