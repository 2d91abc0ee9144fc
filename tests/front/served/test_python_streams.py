"""Streams, reasoning and tool calls in `LLM`, `Client` and `AsyncClient`."""

import asyncio
import json
import logging

import pytest

from quantmesh import LLM, AsyncClient, Client, QuantmeshError, SamplingParams
from tests.support import command_line
from tests.support.server import wait_until
from tests.support.weather import (
    ANSWER,
    ARGUMENTS,
    CHAT_TOOLS,
    ENDLESS,
    HELLO,
    MODEL,
    MODEL_WITH_PARSER,
    THOUGHT,
    WEATHER,
    thought_cut_to,
)

UNLIMITED = SamplingParams(max_tokens=None)


@pytest.fixture(scope="module")
def llm(scripted_model):
    with LLM(scripted_model, threads=1, max_model_len=4096) as loaded:
        yield loaded


def joined(stream):
    """Gives the whole thought and the whole text of a stream."""
    deltas = list(stream)
    return "".join(delta.reasoning_content or "" for delta in deltas), "".join(delta.text for delta in deltas)


def assert_streams_and_passes_thoughts_back(api, **options):
    assert joined(api.chat_stream(HELLO, UNLIMITED, **options)) == (THOUGHT, ANSWER)
    assert joined(api.chat_stream(HELLO, UNLIMITED, reasoning_effort="none", **options)) == ("", ANSWER)
    assert joined(api.generate_stream("\n\n", UNLIMITED, **options)) == ("", ANSWER)

    deltas = api.chat_stream(WEATHER, UNLIMITED, tools=CHAT_TOOLS, **options)
    arguments = "".join(call["function"]["arguments"] for delta in deltas for call in delta.tool_calls)
    assert json.loads(arguments) == ARGUMENTS

    call = {"id": "a", "function": {"name": "weather", "arguments": ARGUMENTS}}
    history = [
        *HELLO,
        {"role": "assistant", "reasoning": "Hm", "tool_calls": [call]},
        {"role": "tool", "content": "Sun"},
    ]
    [result] = api.chat(history, SamplingParams(max_tokens=None, thinking_token_budget=1), **options)
    assert "<think>\nHm\n</think>" in result.prompt
    assert (result.outputs[0].reasoning_content, result.outputs[0].text) == (thought_cut_to(1), ANSWER)


def test_llm_streams_and_passes_thoughts_back(llm):
    assert_streams_and_passes_thoughts_back(llm)


def test_the_client_streams_and_passes_thoughts_back(mesh, served_with_parser):
    with Client(mesh.grpc_address) as client:
        assert_streams_and_passes_thoughts_back(client, model=MODEL_WITH_PARSER)


def running(mesh):
    return mesh.metrics(MODEL)["num_requests_running"]


def test_the_async_client_answers_a_batch_and_raises_quantmesh_errors(mesh, served_scripted):
    async def ask():
        async with AsyncClient(mesh.grpc_address) as client:
            results = await client.chat([HELLO, HELLO], UNLIMITED, model=MODEL)
            assert [result.outputs[0].text for result in results] == [ANSWER, ANSWER]
            with pytest.raises(QuantmeshError, match="does not exist"):
                await client.generate("a", model="absent")

    asyncio.run(ask())


def test_leaving_an_async_stream_aborts_its_request(mesh, served_scripted):
    async def leave():
        async with AsyncClient(mesh.grpc_address) as client:
            async for _ in client.chat_stream(ENDLESS, UNLIMITED, model=MODEL):
                assert running(mesh) == 1
                break
            await asyncio.to_thread(wait_until, lambda: not running(mesh), 5)

    asyncio.run(leave())


def test_leaving_a_stream_aborts_its_request(mesh, served_scripted):
    with Client(mesh.grpc_address) as client:
        for _ in client.chat_stream(ENDLESS, UNLIMITED, model=MODEL):
            assert running(mesh) == 1
            break
        wait_until(lambda: not running(mesh), 5)


def test_an_open_stream_of_an_llm_holds_nothing_up(llm):
    engine = llm._driver._engine
    stream = llm.chat_stream(HELLO, UNLIMITED)
    endless = llm.chat_stream(ENDLESS, UNLIMITED)
    opening = [next(stream), next(stream)]
    assert next(endless).text == " again"

    assert llm.chat(HELLO, UNLIMITED)[0].outputs[0].text == ANSWER
    assert len(llm.logits([5, 6])) == 2
    assert joined([*opening, *stream]) == (THOUGHT, ANSWER)
    assert (next(endless).text, engine.busy) == (" again", True)
    del endless
    assert not engine.busy


def test_inspect_names_the_formats_of_calls_and_reasoning(scripted_model):
    chat = json.loads(command_line.output("inspect", scripted_model, "--json"))["chat"]
    assert (chat["tool_call_format"], chat["reasoning_format"]) == ("hermes", "think")


def test_a_template_with_an_unknown_format_of_calls_refuses_tools(scripted_model, caplog):
    with (
        LLM(scripted_model, threads=1, max_model_len=512, chat_template="{{ tools }}{{ messages }}") as llm,
        caplog.at_level(logging.WARNING),
        pytest.raises(QuantmeshError, match=r"tools.*--tool-call-parser"),
    ):
        llm.chat(HELLO, tools=CHAT_TOOLS)
    assert "Requests with tools will be refused" in caplog.text


def test_an_unknown_parser_is_refused_with_the_known_ones(scripted_model):
    with pytest.raises(QuantmeshError, match=r"tool_call_parser.*hermes"):
        LLM(scripted_model, tool_call_parser="hermez")
