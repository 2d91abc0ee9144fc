"""Anthropic's Messages API, through the official client and against its types."""

import anthropic
import pydantic
import pytest

from quantmesh.bench.event_stream import json_events
from tests.support import scripted
from tests.support.weather import (
    ANSWER,
    ARGUMENTS,
    CITY,
    HELLO,
    MESSAGES_TOOLS,
    MODEL,
    THOUGHT,
    WEATHER,
    Sky,
    thought_cut_to,
)

STREAM_EVENT = pydantic.TypeAdapter(anthropic.types.RawMessageStreamEvent)

CACHE_MARK = {"cache_control": {"type": "ephemeral"}}
SEARCH_TOOL = {"name": "search", "input_schema": {"$schema": "https://json-schema.org/draft/2020-12/schema", **CITY}}
# These are the fields that Claude Code sends with each request.
CLAUDE_CODE = {
    "model": MODEL,
    "system": [{"type": "text", "text": "Be brief.", **CACHE_MARK}],
    "tools": [SEARCH_TOOL, MESSAGES_TOOLS[0] | {"defer_loading": True}],
    "thinking": {"type": "adaptive", "display": "omitted"},
    "output_config": {"effort": "high"},
    "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
}
SHOWN_THOUGHT = {"type": "thinking", "thinking": THOUGHT, "signature": ""}


@pytest.fixture(scope="module")
def claude(mesh, served_scripted):
    with anthropic.Anthropic(base_url=mesh.url, api_key="unused", max_retries=0) as client:
        yield client


def without_ids(message):
    blocks = [block.model_dump(exclude={"id"}, exclude_none=True) for block in message.content]
    return blocks, message.stop_sequence


@pytest.mark.parametrize(
    ("fields", "kinds", "reason"),
    [
        ({}, ["thinking", "text"], "end_turn"),
        ({"thinking": {"type": "disabled"}}, ["text"], "end_turn"),
        ({"tools": MESSAGES_TOOLS, "tool_choice": {"type": "any"}}, ["thinking", "tool_use"], "tool_use"),
        ({"stop_sequences": ["sky", "in K"]}, ["thinking", "text"], "stop_sequence"),
        ({"max_tokens": 3}, ["thinking"], "max_tokens"),
    ],
)
def test_replies_have_the_official_types_and_stream_the_same(mesh, claude, fields, kinds, reason):
    request = {"model": MODEL, "messages": HELLO, "max_tokens": 100} | fields
    whole = anthropic.types.Message.model_validate(mesh.post("/v1/messages", json=request).json())
    assert ([block.type for block in whole.content], whole.stop_reason) == (kinds, reason)
    assert whole.stop_sequence == ("in K" if "stop_sequences" in fields else None)

    sent = list(json_events(mesh.post("/v1/messages", json=request | {"stream": True})))
    streamed = [STREAM_EVENT.validate_python(event) for event in sent]
    assert streamed[-1].type == "message_stop"
    with claude.messages.stream(**request) as stream:
        assert without_ids(stream.get_final_message()) == without_ids(whole)


def test_a_tool_loop_hits_the_prefix_cache_and_its_tokens_are_counted(claude):
    def system(turn):
        """Claude Code's first block differs in each turn, and must not reach the prompt."""
        return [
            {"type": "text", "text": f"x-anthropic-billing-header: cch={turn}"},
            # No other test has this text, so nothing of the first prompt is in the cache.
            {"type": "text", "text": "Keep it short."},
        ]

    request = {"model": MODEL, "tools": MESSAGES_TOOLS}
    first = claude.messages.create(messages=WEATHER, system=system(1), max_tokens=100, **request)
    [call] = first.content
    assert (call.name, call.input) == ("weather", ARGUMENTS)

    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "Sunny"}]}
    history = [*WEATHER, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    budget = {"type": "enabled", "budget_tokens": 2}
    second = claude.messages.create(messages=history, system=system(2), max_tokens=100, thinking=budget, **request)
    assert (second.content[0].thinking, second.content[1].text) == (thought_cut_to(2), ANSWER)
    assert second.usage.cache_read_input_tokens > first.usage.input_tokens - 32 > 100

    counted = claude.messages.count_tokens(messages=history, system=system(3), **request).input_tokens
    assert counted == second.usage.input_tokens + second.usage.cache_read_input_tokens


def system_message(*content, **fields):
    return {"role": "system", "content": list(content), **fields}


def tool_loop(thought, call, *result):
    content = [{"type": "tool_result", "tool_use_id": call.id, "content": list(result)}]
    return [*HELLO, {"role": "assistant", "content": [thought, call]}, {"role": "user", "content": content}]


@pytest.fixture
def count(claude):
    """Counts the prompt's tokens for a request in the shape of Claude Code's."""

    def count_tokens(messages, **changes):
        return claude.beta.messages.count_tokens(messages=messages, **CLAUDE_CODE | changes).input_tokens

    return count_tokens


@pytest.fixture(scope="module")
def thought_and_call(claude):
    history = [*HELLO, system_message({"type": "text", "text": "It is Monday.", **CACHE_MARK})]
    forced = {"tool_choice": {"type": "any"}, "tools": MESSAGES_TOOLS, "metadata": {"user_id": "a"}}
    with claude.beta.messages.stream(messages=history, max_tokens=32_000, **CLAUDE_CODE | forced) as stream:
        return stream.get_final_message().content


def test_an_omitted_thought_still_reaches_the_next_prompt(count, thought_and_call):
    omitted, call = thought_and_call
    assert omitted.thinking == ""
    with_thought = count(tool_loop(SHOWN_THOUGHT, call))
    assert count(tool_loop(omitted, call)) == with_thought
    assert count(tool_loop(SHOWN_THOUGHT | {"thinking": ""}, call)) < with_thought


def test_a_conversation_adds_and_removes_tools(count, thought_and_call):
    both_tools = [SEARCH_TOOL, *MESSAGES_TOOLS]
    with_one = count(HELLO, tools=[SEARCH_TOOL])
    with_both = count(HELLO, tools=both_tools)
    assert count(HELLO) == with_one < with_both

    by_name = {"type": "tool_reference", "name": "weather"}
    by_definition = {"type": "tool_definition", "definition": MESSAGES_TOOLS[0]}
    removed = [*HELLO, system_message({"type": "tool_removal", "tool": by_name})]
    added = [*HELLO, system_message({"type": "tool_addition", "tool": by_name})]
    defined = [*HELLO, system_message({"type": "tool_addition", "tool": by_definition})]
    assert count(removed, tools=both_tools) == with_one
    assert count(added) == with_both
    assert count(defined, tools=[SEARCH_TOOL]) == with_both

    _, call = thought_and_call
    found_by_search = tool_loop(SHOWN_THOUGHT, call, {"type": "tool_reference", "tool_name": "weather"})
    assert count(found_by_search) > count(tool_loop(SHOWN_THOUGHT, call), tools=both_tools)


def test_a_system_message_may_last_only_until_the_next_user_message(count):
    temporary = system_message({"type": "text", "text": "Hurry."}, clear_at="next_user_message")
    assert count([temporary, *HELLO]) == count(HELLO) < count([*HELLO, temporary])


def test_a_prefilled_reply_is_continued(claude):
    prefilled = [*HELLO, {"role": "assistant", "content": scripted.ANSWER[0]}]
    [block] = claude.messages.create(model=MODEL, messages=prefilled, max_tokens=100).content
    assert block.text == "".join(scripted.ANSWER[1:])


def test_structured_output_is_parsed(claude):
    reply = claude.messages.parse(model=MODEL, messages=HELLO, max_tokens=100, output_format=Sky)
    assert reply.parsed_output == Sky(sunny=True)


def test_the_models_are_listed(mesh, claude):
    listed = [model.id for model in claude.models.list()]
    assert MODEL in listed
    assert listed == mesh.model_names()


@pytest.mark.parametrize(
    ("fields", "kind", "named"),
    [
        ({"model": "claude"}, "not_found_error", "claude"),
        ({"messages": []}, "invalid_request_error", "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "invalid_request_error", "image"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "invalid_request_error", "web_search"),
        ({"extra_body": {"thread": {"type": "create"}}}, "invalid_request_error", "thread"),
        ({"extra_body": {"mcp_servers": [{}]}}, "invalid_request_error", "mcp_servers"),
    ],
)
def test_a_refusal_has_anthropics_form(claude, fields, kind, named):
    with pytest.raises(anthropic.APIStatusError) as caught:
        claude.messages.create(**{"model": MODEL, "messages": HELLO, "max_tokens": 9} | fields)
    error = anthropic.types.ErrorResponse.model_validate(caught.value.body).error
    assert error.type == kind
    assert named in error.message
    assert caught.value.request_id
