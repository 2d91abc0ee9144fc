"""Reasoning and tools in every dialect, through the official clients. The model is `tests/support/scripted.py`."""

import asyncio
import json
import logging
import subprocess

import anthropic
import httpx
import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from quantmesh import LLM, AsyncClient, Client, QuantmeshError, SamplingParams
from tests.support import scripted
from tests.support.server import NO_CERTIFICATES, command, launch, wait_until

KEY = "secret"
BEARER = {"authorization": f"Bearer {KEY}"}
THOUGHT, ANSWER = "".join(scripted.THOUGHT), "".join(scripted.ANSWER)
HELLO, WEATHER, ENDLESS = ([{"role": "user", "content": text}] for text in ("Hello", "The weather?", "Go on"))
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "Tells the weather", "parameters": CITY}
CHAT_TOOLS = [{"type": "function", "function": FUNCTION}]
RESPONSES_TOOLS = [{"type": "function", **FUNCTION, "strict": False}]
MESSAGES_TOOLS = [{"name": "weather", "input_schema": CITY}]
ARGUMENTS = {"city": "K\u00f6ln"}
UNLIMITED = SamplingParams(max_tokens=None)


class Sky(pydantic.BaseModel):
    sunny: bool


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return scripted.save(tmp_path_factory.mktemp("scripted"))


@pytest.fixture(scope="module")
def server(folder):
    """`m` is a Llama with default options, and `split` is the same with --reasoning-parser."""
    with launch(folder, "--served-model-name", "m", "--api-key", KEY, "--threads", 1) as launched:
        launched.wait().admin("deploy", folder, "--served-model-name", "split", "--reasoning-parser", "qwen3")
        yield launched


@pytest.fixture(scope="module")
def gpt(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def claude(server):
    with anthropic.Anthropic(base_url=server.url, api_key=KEY, max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder, threads=1, max_model_len=4096) as loaded:
        yield loaded


def post(server, path, **body):
    return httpx.post(server.url + path, json={"model": "m"} | body, headers=BEARER, verify=NO_CERTIFICATES)


def events(response):
    return [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")]


def test_a_request_may_keep_the_thought_in_the_content(gpt):
    reply = gpt.chat.completions.create(model="m", messages=HELLO, extra_body={"reasoning_format": "none"})
    message = reply.choices[0].message
    assert message.content == f"<think>{THOUGHT}</think>\n\n{ANSWER}"
    assert "reasoning_content" not in message.model_extra


@pytest.mark.parametrize(
    "request_", [{"model": "m"}, {"model": "split"}, {"model": "m", "extra_body": {"reasoning_format": "deepseek"}}]
)
def test_chat_gives_the_thought_apart_whole_and_streamed(gpt, request_):
    reply = gpt.chat.completions.create(messages=HELLO, **request_)
    message = reply.choices[0].message
    assert (message.reasoning_content, message.reasoning, message.content) == (THOUGHT, THOUGHT, ANSWER)
    assert reply.usage.completion_tokens_details.reasoning_tokens == len(scripted.THOUGHT) + 2
    with gpt.chat.completions.stream(messages=HELLO, **request_) as stream:
        streamed = stream.get_final_completion().choices[0].message
    assert (streamed.reasoning_content, streamed.content) == (THOUGHT, ANSWER)


def test_effort_budget_and_leaving_the_thought_out(gpt):
    def ask(**fields):
        message = gpt.chat.completions.create(model="split", messages=HELLO, extra_body=fields).choices[0].message
        return message.model_extra.get("reasoning_content"), message.content

    assert (
        ask(reasoning_effort="none") == ask(include_reasoning=False) == ask(thinking_token_budget=0) == (None, ANSWER)
    )
    assert ask(thinking_token_budget=2) == ask(thinking_budget_tokens=2) == ("".join(scripted.THOUGHT[:2]), ANSWER)
    assert ask(thinking_token_budget=2, response_format={"type": "json_object"})[1] == '{"sunny": true}'
    assert ask(thinking_token_budget=2, max_tokens=4) == ("".join(scripted.THOUGHT[:3]), "")  # no room to close it


def test_a_schema_or_a_forced_call_binds_after_the_thought(gpt):
    parsed = gpt.chat.completions.parse(model="m", messages=HELLO, response_format=Sky).choices[0].message
    assert (parsed.reasoning_content, parsed.parsed) == (THOUGHT, Sky(sunny=True))
    forced = gpt.chat.completions.create(model="m", messages=HELLO, tools=CHAT_TOOLS, tool_choice="required").choices[0]
    assert (forced.message.reasoning_content, forced.finish_reason) == (THOUGHT, "tool_calls")
    assert json.loads(forced.message.tool_calls[0].function.arguments) == ARGUMENTS


@pytest.mark.parametrize(
    "grammar", ['root ::= ("yes" | "no") "!"+ [0-9]  # a comment', 'start: ("yes" | "no") /!+[0-9]/']
)
def test_a_grammar_in_gbnf_or_lark(gpt, grammar):
    text = (
        gpt.completions.create(model="m", prompt="a", max_tokens=200, seed=1, extra_body={"grammar": grammar})
        .choices[0]
        .text
    )
    assert text.rstrip("0123456789").rstrip("!") in ("yes", "no")
    assert text[-1].isdigit()
    with pytest.raises(openai.BadRequestError, match="grammar"):
        gpt.completions.create(model="m", prompt="a", extra_body={"grammar": grammar + "\n other ::= ("})


def test_responses_run_a_tool_loop_that_hits_the_prefix_cache(gpt):
    asked = {"model": "m", "tools": RESPONSES_TOOLS, "instructions": "Be brief.", "tool_choice": "required"}
    first = gpt.responses.create(input=HELLO, **asked)
    thought, call = first.output
    assert (thought.content[0].text, call.name, json.loads(call.arguments)) == (THOUGHT, "weather", ARGUMENTS)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Sunny"}
    second = gpt.responses.create(input=[*HELLO, *first.output, result], **asked | {"tool_choice": "auto"})
    assert (second.output_text, second.status) == (ANSWER, "completed")
    assert second.usage.input_tokens_details.cached_tokens > first.usage.input_tokens - 16
    # The same conversation as a chat has the same length, thought included.
    called = {"role": "assistant", "reasoning_content": THOUGHT}
    called["tool_calls"] = [
        {"id": "a", "type": "function", "function": {"name": "weather", "arguments": call.arguments}}
    ]
    chat = [{"role": "system", "content": "Be brief."}, *HELLO, called, {"role": "tool", "content": "Sunny"}]
    tools = [{"type": "function", "function": FUNCTION | {"strict": False}}]
    assert (
        gpt.chat.completions.create(model="m", messages=chat, tools=tools).usage.prompt_tokens
        == second.usage.input_tokens
    )


@pytest.mark.parametrize("more", [{}, {"tools": RESPONSES_TOOLS, "tool_choice": "required"}, {"max_output_tokens": 3}])
def test_responses_have_the_official_types_and_stream_the_same(server, gpt, more):
    def said(response):
        return [item.model_dump(exclude={"id", "call_id"}) for item in response.output], response.status

    whole = Response.model_validate(post(server, "/v1/responses", input="Hello", **more).json())
    sent = events(post(server, "/v1/responses", input="Hello", stream=True, **more))
    streamed = list(map(pydantic.TypeAdapter(ResponseStreamEvent).validate_python, sent))
    assert [each.sequence_number for each in streamed] == list(range(len(streamed)))
    assert said(streamed[-1].response) == said(whole)
    assert whole.status == ("incomplete" if "max_output_tokens" in more else "completed")
    with gpt.responses.stream(model="m", input="Hello", **more) as stream:
        deltas = "".join(each.delta for each in stream if each.type.endswith(".delta"))
    assert deltas == "".join(i.arguments if i.type == "function_call" else i.content[0].text for i in whole.output)


def test_responses_parse_structured_output(gpt):
    assert gpt.responses.parse(model="m", input="Hello", text_format=Sky).output_parsed == Sky(sunny=True)
    assert [i.type for i in gpt.responses.create(model="m", input="Hi", reasoning={"effort": "none"}).output] == [
        "message"
    ]


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "item_reference"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input_image"),
        ({"truncation": "auto"}, "truncation"),
        ({"reasoning": {"mode": "pro"}}, "reasoning.mode"),
        ({"extra_body": {"n": 2}}, "n: "),
    ],
)
def test_responses_refuse_by_name(gpt, fields, named):
    with pytest.raises(openai.BadRequestError, match=named):
        gpt.responses.create(**{"model": "m", "input": "Hi"} | fields)


@pytest.mark.parametrize(
    ("more", "kinds", "reason"),
    [
        ({}, ["thinking", "text"], "end_turn"),
        ({"thinking": {"type": "disabled"}}, ["text"], "end_turn"),
        ({"tools": MESSAGES_TOOLS, "tool_choice": {"type": "any"}}, ["thinking", "tool_use"], "tool_use"),
        ({"stop_sequences": ["sky", "in K"]}, ["thinking", "text"], "stop_sequence"),
        ({"max_tokens": 3}, ["thinking"], "max_tokens"),
    ],
)
def test_messages_have_the_official_types_and_stream_the_same(server, claude, more, kinds, reason):
    def said(message):
        return [block.model_dump(exclude={"id"}, exclude_none=True) for block in message.content], message.stop_sequence

    asked = {"model": "m", "messages": HELLO, "max_tokens": 100} | more
    whole = anthropic.types.Message.model_validate(post(server, "/v1/messages", **asked).json())
    assert ([block.type for block in whole.content], whole.stop_reason) == (kinds, reason)
    assert whole.stop_sequence == ("in K" if "stop_sequences" in more else None)
    for each in events(post(server, "/v1/messages", stream=True, **asked)):
        pydantic.TypeAdapter(anthropic.types.RawMessageStreamEvent).validate_python(each)
    with claude.messages.stream(**asked) as stream:
        assert said(stream.get_final_message()) == said(whole)


def test_messages_run_a_tool_loop_and_count_its_tokens(claude):
    def system(turn):
        return [
            {"type": "text", "text": f"x-anthropic-billing-header: cch={turn}"},
            {"type": "text", "text": "Be brief."},
        ]

    asked = {"model": "m", "tools": MESSAGES_TOOLS}
    first = claude.messages.create(messages=WEATHER, system=system(1), max_tokens=100, **asked)
    [call] = first.content
    assert (call.name, call.input) == ("weather", ARGUMENTS)
    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "Sunny"}]}
    history = [*WEATHER, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    budget = {"type": "enabled", "budget_tokens": 2}
    second = claude.messages.create(messages=history, system=system(2), max_tokens=100, thinking=budget, **asked)
    assert (second.content[0].thinking, second.content[1].text) == ("".join(scripted.THOUGHT[:2]), ANSWER)
    assert second.usage.cache_read_input_tokens > first.usage.input_tokens - 32 > 100
    counted = claude.messages.count_tokens(messages=history, system=system(3), **asked).input_tokens
    assert counted == second.usage.input_tokens + second.usage.cache_read_input_tokens


def test_the_shape_of_claude_codes_requests(claude):
    mark = {"cache_control": {"type": "ephemeral"}}
    search = {"name": "search", "input_schema": {"$schema": "https://json-schema.org/draft/2020-12/schema", **CITY}}
    asked = {
        "model": "m",
        "system": [{"type": "text", "text": "Be brief.", **mark}],
        "tools": [search, MESSAGES_TOOLS[0] | {"defer_loading": True}],
        "thinking": {"type": "adaptive", "display": "omitted"},
        "output_config": {"effort": "high"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    }

    def count(messages, **changes):
        return claude.beta.messages.count_tokens(messages=messages, **asked | changes).input_tokens

    def system(*content, **more):
        return {"role": "system", "content": list(content), **more}

    history = [*HELLO, system({"type": "text", "text": "It is Monday.", **mark})]
    forced = {"tool_choice": {"type": "any"}, "tools": MESSAGES_TOOLS, "metadata": {"user_id": "a"}}
    with claude.beta.messages.stream(messages=history, max_tokens=32_000, **asked | forced) as stream:
        thought, call = stream.get_final_message().content
    assert thought.thinking == ""

    def loop(block, *result):
        content = [{"type": "tool_result", "tool_use_id": call.id, "content": list(result)}]
        return [*HELLO, {"role": "assistant", "content": [block, call]}, {"role": "user", "content": content}]

    shown = {"type": "thinking", "thinking": THOUGHT, "signature": ""}
    assert count(loop(thought)) == count(loop(shown)) > count(loop(shown | {"thinking": ""}))

    both, one = {"tools": [search, *MESSAGES_TOOLS]}, {"tools": [search]}
    named = {"tool": {"type": "tool_reference", "name": "weather"}}
    defined = {"tool": {"type": "tool_definition", "definition": MESSAGES_TOOLS[0]}}
    assert count(HELLO) == count(HELLO, **one) == count([*HELLO, system({"type": "tool_removal", **named})], **both)
    assert count([*HELLO, system({"type": "tool_addition", **named})]) == count(HELLO, **both) > count(HELLO)
    assert count([*HELLO, system({"type": "tool_addition", **defined})], **one) == count(HELLO, **both)
    assert count(loop(shown, {"type": "tool_reference", "tool_name": "weather"})) > count(loop(shown), **both)
    passing = system({"type": "text", "text": "Hurry."}, clear_at="next_user_message")
    assert count([passing, *HELLO]) == count(HELLO) < count([*HELLO, passing])


def test_the_shape_of_codexs_requests(server):
    def message(role, *texts):
        return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text} for text in texts]}

    group = {"type": "namespace", "name": "sky", "description": "Looks up.", "tools": RESPONSES_TOOLS}
    asked = {
        "instructions": "Be brief.",
        "input": [
            message("developer", "Rules.", "Skills."),
            message("user", "<cwd>/a</cwd>"),
            message("user", "Hello"),
        ],
        "tools": [*RESPONSES_TOOLS, group],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "reasoning": {"summary": "auto"},
        "include": ["reasoning.encrypted_content"],
        "store": False,
        "stream": True,
        "prompt_cache_key": "a",
        "client_metadata": {"turn_id": "b"},
    }
    first = events(post(server, "/v1/responses", **asked))[-1]["response"]
    assert Response.model_validate(first).output_text == ANSWER
    asked["input"] += [*first["output"], message("user", "Again")]
    usage = events(post(server, "/v1/responses", **asked))[-1]["response"]["usage"]
    assert usage["input_tokens_details"]["cached_tokens"] > first["usage"]["input_tokens"] - 16


def test_messages_take_a_prefill_and_a_schema(claude):
    prefilled = [*HELLO, {"role": "assistant", "content": scripted.ANSWER[0]}]
    [block] = claude.messages.create(model="m", messages=prefilled, max_tokens=100).content
    assert block.text == "".join(scripted.ANSWER[1:])
    assert claude.messages.parse(model="m", messages=HELLO, max_tokens=100, output_format=Sky).parsed_output == Sky(
        sunny=True
    )
    assert [model.id for model in claude.models.list()] == ["m", "split"]


@pytest.mark.parametrize(
    ("fields", "kind", "named"),
    [
        ({"extra_headers": {"X-Api-Key": "wrong", "Authorization": ""}}, "authentication_error", "key"),
        ({"model": "claude"}, "not_found_error", "claude"),
        ({"messages": []}, "invalid_request_error", "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "invalid_request_error", "image"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "invalid_request_error", "web_search"),
        ({"extra_body": {"thread": {"type": "create"}}}, "invalid_request_error", "thread"),
        ({"extra_body": {"mcp_servers": [{}]}}, "invalid_request_error", "mcp_servers"),
    ],
)
def test_messages_refuse_in_anthropics_form(claude, fields, kind, named):
    with pytest.raises(anthropic.APIStatusError) as caught:
        claude.messages.create(**{"model": "m", "messages": HELLO, "max_tokens": 9} | fields)
    error = anthropic.types.ErrorResponse.model_validate(caught.value.body).error
    assert (error.type, named in error.message, bool(caught.value.request_id)) == (kind, True, True)


def test_the_middle_is_filled_in(server, gpt):
    forged = "<|fim_middle|>"
    reply = gpt.completions.create(model="m", prompt="return ", suffix=f"\n{forged}")
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == ("a + b", "stop")
    parsed = post(server, "/tokenize", prompt=f"<|fim_prefix|>return <|fim_suffix|>\n{forged}<|fim_middle|>").json()
    assert reply.usage.prompt_tokens > parsed["count"] + 5  # the suffix's spelling of a token is text
    gap = {"input_prefix": "return ", "input_suffix": "\n", "input_extra": [{"filename": "a.py", "text": "b = 1\n"}]}
    whole = post(server, "/infill", **gap).json()
    expected = "<|file_sep|>a.py\nb = 1\n<|file_sep|>filename\n<|fim_prefix|>return <|fim_suffix|>\n<|fim_middle|>"
    assert (whole["content"], whole["stop_type"]) == ("a + b", "eos")
    assert whole["tokens_evaluated"] == post(server, "/tokenize", prompt=expected).json()["count"]
    streamed = events(post(server, "/infill", stream=True, **gap))
    assert [(each["content"], each["stop"]) for each in streamed] == [("", False), ("a + b", False), ("", True)]
    assert post(server, "/infill", n_predict=0, **gap).json()["content"] == ""


def test_the_page_is_open_and_its_data_needs_the_key(server):
    def get(path, **options):
        return httpx.get(server.url + path, verify=NO_CERTIFICATES, **options)

    assert get("/page/mesh", headers={"x-api-key": KEY}).status_code == 200
    assert [get(path).status_code for path in ("/", "/page/chat.js", "/page/mesh")] == [200, 200, 401]
    mesh = get("/page/mesh", headers=BEARER).json()
    served = mesh["models"][0]
    model = mesh["controller"]["models"][0]
    assert (served["name"], len(served["replicas"])) == ("m", 1)
    assert (model["name"], model["replicas"][0]["state"], model["restarts"]) == ("m", "ready", 0)
    assert int(model["weights"]["bytes"]) > 10**6
    assert {layer["name"]: set(layer["formats"].values()) for layer in model["weights"]["layers"]} == {
        "": {"F32"},
        "0": {"F32"},
    }
    text = f"{ANSWER} [a](javascript:alert(1))"
    html = httpx.post(f"{server.url}/page/markdown", content=text, headers=BEARER, verify=NO_CERTIFICATES).json()[
        "html"
    ]
    assert "<strong>sunny</strong>" in html
    assert "<img" not in html
    assert 'href="javascript' not in html


def joined(deltas):
    return "".join(each.reasoning_content or "" for each in deltas), "".join(each.text for each in deltas)


def test_python_streams_and_passes_thoughts_back(server, llm):
    call = {"id": "a", "function": {"name": "weather", "arguments": ARGUMENTS}}
    history = [
        *HELLO,
        {"role": "assistant", "reasoning": "Hm", "tool_calls": [call]},
        {"role": "tool", "content": "Sun"},
    ]
    with Client(server.grpc_address, api_key=KEY) as client:
        for each, named in ((llm, {}), (client, {"model": "split"})):
            assert joined(list(each.chat_stream(HELLO, UNLIMITED, **named))) == (THOUGHT, ANSWER)
            assert joined(list(each.chat_stream(HELLO, UNLIMITED, reasoning_effort="none", **named))) == ("", ANSWER)
            assert joined(list(each.generate_stream("\n\n", UNLIMITED, **named))) == ("", ANSWER)
            parts = [c for d in each.chat_stream(WEATHER, UNLIMITED, tools=CHAT_TOOLS, **named) for c in d.tool_calls]
            assert json.loads("".join(part["function"]["arguments"] for part in parts)) == ARGUMENTS
            [result] = each.chat(history, SamplingParams(max_tokens=None, thinking_token_budget=1), **named)
            assert "<think>\nHm\n</think>" in result.prompt
            assert (result.outputs[0].reasoning_content, result.outputs[0].text) == (scripted.THOUGHT[0], ANSWER)


def test_leaving_a_stream_aborts_its_request(server):
    def running():
        return server.metrics(headers=BEARER)["num_requests_running"]

    async def leave():
        async with AsyncClient(server.grpc_address, api_key=KEY) as client:
            results = await client.chat([HELLO, HELLO], UNLIMITED, model="split")
            assert [result.outputs[0].text for result in results] == [ANSWER, ANSWER]
            with pytest.raises(QuantmeshError, match="does not exist"):
                await client.generate("a", model="absent")
            async for _ in client.chat_stream(ENDLESS, UNLIMITED, model="m"):
                assert running() == 1
                break
            await asyncio.to_thread(wait_until, lambda: not running(), 5)

    asyncio.run(leave())
    with Client(server.grpc_address, api_key=KEY) as client:
        for _ in client.chat_stream(ENDLESS, UNLIMITED, model="m"):
            assert running() == 1
            break
        wait_until(lambda: not running(), 5)


def test_an_open_stream_of_an_llm_holds_nothing_up(llm):
    engine, stream, endless = (
        llm._driver._engine,
        llm.chat_stream(HELLO, UNLIMITED),
        llm.chat_stream(ENDLESS, UNLIMITED),
    )
    first = [next(stream), next(stream)]
    assert next(endless).text == " again"
    assert llm.chat(HELLO, UNLIMITED)[0].outputs[0].text == ANSWER
    assert len(llm.logits([5, 6])) == 2
    assert joined([*first, *stream]) == (THOUGHT, ANSWER)
    assert (next(endless).text, engine.busy) == (" again", True)
    del endless
    assert not engine.busy


def test_inspect_and_llm_say_what_was_found(folder, caplog):
    found = json.loads(subprocess.check_output(command("inspect", folder, "--json")))
    assert (found["chat"]["tool_call_format"], found["chat"]["reasoning_format"]) == ("hermes", "think")
    unknown_calls = "{{ tools }}{{ messages }}"
    with (
        LLM(folder, threads=1, max_model_len=512, chat_template=unknown_calls) as other,
        caplog.at_level(logging.WARNING),
        pytest.raises(QuantmeshError, match=r"tools.*--tool-call-parser"),
    ):
        other.chat(HELLO, tools=CHAT_TOOLS)
    assert "Requests with tools will be refused" in caplog.text
    with pytest.raises(QuantmeshError, match=r"tool_call_parser.*hermes"):
        LLM(folder, tool_call_parser="hermez")
