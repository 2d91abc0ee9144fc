"""Any history that a client can send renders through the real templates, with each result beside its own call."""

import json
import random
import re

import pytest

from quantmesh import QuantmeshError
from quantmesh_gateway.api.anthropic.requests import CountRequest
from quantmesh_gateway.text.conversation import Conversation
from quantmesh_gateway.text.prompts import jinja
from tests.support.replies import model_of, real_model, template
from tests.support.templates import (
    ASK,
    GEMMA_4,
    GPT_OSS,
    MINISTRAL,
    QWEN,
    TOOLS,
    by_transformers,
    every_template,
    prompt,
    said,
)

# These have one of each way to treat a history. The slow tests take the others.
VARIED = {
    *(QWEN, GEMMA_4, MINISTRAL, "google-gemma-2-2b-it", "mistralai-Mistral-Nemo-Instruct-2407", GPT_OSS),
    *("meta-llama-Llama-3.1-8B-Instruct", "CohereForAI-c4ai-command-r7b-12-2024-tool_use", "Kimi-K3", "MiniMax-M2"),
}


def call(number, **fields):
    function = {"name": ("first", "second")[number % 2], "arguments": {"text": f"CALL{number}x"}}
    return {"id": f"id{number:07}", "type": "function", "function": function} | fields


def calls(*made):
    return {"role": "assistant", "content": "", "tool_calls": list(made)}


def result(number, **fields):
    return {"role": "tool", "tool_call_id": f"id{number:07}", "content": f"RESULT{number}x"} | fields


BOTH = calls(call(0), call(1))
IN_ORDER = [ASK, BOTH, result(0), result(1)]


@pytest.mark.parametrize("name", [QWEN, GEMMA_4, MINISTRAL])
def test_results_in_another_order_render_as_transformers_renders_them_in_order(name):
    assert prompt(name, [ASK, BOTH, result(1), result(0)]) == by_transformers(name, IN_ORDER)


@pytest.mark.parametrize(
    "messages",
    [
        [ASK, BOTH, result(1, tool_call_id=None, name="second"), result(0, tool_call_id=None, name="first")],
        [ASK, BOTH, result(1), result(0, tool_call_id=None)],
        [ASK, calls(call(0, id=None), call(1, id=None)), result(0), result(1)],
        [ASK, calls(call(0, id="a"), call(1, id="a")), result(0, tool_call_id="a"), result(1, tool_call_id="a")],
    ],
    ids=["by name", "by what is left", "by position", "one id twice"],
)
def test_results_find_their_calls_without_distinct_ids(messages):
    assert prompt(QWEN, messages) == by_transformers(QWEN, IN_ORDER)


def test_anthropics_results_are_matched_too():
    uses = [
        {"type": "tool_use", "id": made["id"], "name": made["function"]["name"], "input": made["function"]["arguments"]}
        for made in BOTH["tool_calls"]
    ]
    answers = [{"type": "tool_result", "tool_use_id": f"id{n:07}", "content": f"RESULT{n}x"} for n in (1, 0)]
    request = CountRequest(model="m", messages=[ASK, said("assistant", uses), said("user", answers)])
    assert prompt(QWEN, request.conversation().messages) == by_transformers(QWEN, IN_ORDER)


def test_a_history_needs_no_message_of_the_user():
    history = [said("system", "RULE"), BOTH, result(0), result(1)]
    assert prompt(QWEN, history) == by_transformers(QWEN, [history[0], said("user", ""), *history[1:]])


def test_two_messages_of_the_user_are_joined_only_where_they_must_be():
    twice = [ASK, said("user", "MORE")]
    assert prompt(MINISTRAL, twice) == by_transformers(MINISTRAL, [said("user", "ASK\n\nMORE")])
    assert prompt(QWEN, twice) == by_transformers(QWEN, twice)


def test_a_role_that_the_template_would_leave_out_is_refused():
    with pytest.raises(QuantmeshError, match=r"messages\[1\].role: .* has no role 'human'"):
        prompt("Qwen-Qwen3-0.6B", [ASK, said("human", "MORE")])
    assert "MORE" in prompt("meta-llama-Llama-3.1-8B-Instruct", [ASK, said("ipython", "MORE")])


@pytest.mark.parametrize("key", ["images", "prefix", "partial"])
def test_a_key_of_another_server_is_refused(key):
    with pytest.raises(QuantmeshError, match=rf"messages\[0\].{key}: it is not supported"):
        prompt(QWEN, [ASK | {key: ["a"]}])


def random_history(draw):
    """Results come in any order and at any later time. Some never come, and some have lost their call."""
    messages = []
    waiting = []
    count = 0
    for _ in range(draw.randint(1, 9)):
        kind = draw.choice(["system", "developer", "user", "user", "assistant", "calls", "calls", "results", "orphan"])
        count += 1
        if kind == "calls":
            numbers = range(count, count := count + draw.randint(1, 3))
            text = draw.choice(["", "\n\n", f"SAID{count}x", f"SAID{count}x"])
            thought = draw.choice([None, f"THOUGHT{count}x"])
            messages.append(calls(*map(call, numbers)) | {"content": text, "reasoning_content": thought})
            waiting += numbers
        if kind in ("calls", "results"):
            draw.shuffle(waiting)
            messages += [result(waiting.pop()) for _ in range(len(waiting)) if draw.random() < 0.8]
        elif kind == "orphan":
            messages.append(result(count, content=f"TEXT{count}x"))
        else:
            messages.append(said(kind, f"TEXT{count}x" if draw.random() < 0.9 else ""))
    # Some templates take a last message of the assistant for the start of the reply.
    return [*messages, ASK] if not messages or messages[-1]["role"] == "assistant" else messages


def assert_paired(text, messages):
    """Reads the prompt as a model must: a run of results answers the calls before it, by position."""
    words = re.findall(r"(?:TEXT|CALL|RESULT)\d+x|\(no result\)", text)
    sent = re.findall(r"(?:TEXT|CALL|RESULT)\d+x", json.dumps(messages))
    assert sorted(word for word in words if word != "(no result)") == sorted(sent)
    rules = {message["content"] for message in messages if message["role"] in ("system", "developer")}
    words = [word for word in words if word not in rules]  # A template may move those.
    spoken = [word for word in sent if not word.startswith("RESULT") and word not in rules]
    assert [word for word in words if word in spoken] == spoken
    message_of = {
        made["function"]["arguments"]["text"]: index
        for index, message in enumerate(messages)
        for made in message.get("tool_calls", ())
    }
    open_calls = []
    answering = False
    for word in words:
        if word.startswith("CALL"):
            same_message = open_calls and message_of[open_calls[-1]] == message_of[word]
            open_calls = [*open_calls, word] if same_message and not answering else [word]
        elif word.startswith("TEXT"):
            open_calls = []
        else:
            assert open_calls, f"{word} follows no call"
            assert word in (open_calls.pop(0).replace("CALL", "RESULT"), "(no result)")
        answering = not word.startswith("CALL")


def without_text_beside_calls(messages):
    return [message | {"content": ""} if "tool_calls" in message else message for message in messages]


def assert_text_precedes_results(name, text, bare, messages):
    """`bare` is the prompt for the same history without the text beside its calls."""
    for index, message in enumerate(messages):
        if "tool_calls" not in message:
            continue
        words = [made["function"]["arguments"]["text"] for made in message["tool_calls"]]
        results = [
            text.index(word) for word in (argument.replace("CALL", "RESULT") for argument in words) if word in text
        ]
        earlier = re.findall(r"CALL\d+x", json.dumps(messages[:index]))
        # To gpt-oss such a text is a thought, and it forgets its thoughts once it has answered.
        answered = any(later["role"] == "assistant" and "tool_calls" not in later for later in messages[index:])
        spoken = message["content"].strip()
        thought = message.get("reasoning_content")
        expected = [spoken] if spoken and not (name == GPT_OSS and answered) else []
        for word in expected + ([thought] if thought and thought in bare else []):
            assert text.count(word) == 1
            assert all(text.index(argument) < text.index(word) for argument in earlier)
            assert all(text.index(word) < place for place in results)
    if messages[-1]["role"] == "tool":
        last = re.findall(r"(?:TEXT|RESULT)\d+x", bare)[-1]
        if not re.search(r"CALL\d+x", ending := bare.partition(last)[2]):
            assert text.partition(last)[2] == ending


@pytest.mark.parametrize("name", every_template(VARIED))
def test_any_history_renders_with_each_result_beside_its_call(name):
    for seed in range(60):
        draw = random.Random(f"{name} {seed}")
        messages = random_history(draw)
        print(seed, messages)
        has_tools = draw.random() < 0.8 or name.endswith("tool_use")  # A model has those only for chats with tools.
        tools = TOOLS if has_tools else None
        text = prompt(name, messages, tools)
        assert_paired(text, messages)
        assert_text_precedes_results(name, text, prompt(name, without_text_beside_calls(messages), tools), messages)


ANNOUNCED = [ASK, BOTH | {"content": "SAID0x"}, result(0), result(1)]
NEXT_ROUND = [calls(call(2)) | {"content": "SAID2x"}, result(2)]


@pytest.mark.parametrize("name", every_template(VARIED))
def test_the_next_turn_repeats_the_text_and_its_results(name):
    history, last, _ = prompt(name, ANNOUNCED).partition("RESULT1x")
    assert "SAID0x" in history
    assert prompt(name, ANNOUNCED + NEXT_ROUND).startswith(history + last)


def test_the_next_turn_repeats_what_gemma_wrote():
    reply = 'SAID2x<|tool_call>call:first{text:<|"|>CALL2x<|"|>}<tool_call|>'
    assert prompt(GEMMA_4, ANNOUNCED + NEXT_ROUND).startswith(prompt(GEMMA_4, ANNOUNCED) + reply)


@pytest.mark.parametrize(
    ("name", "tag"), [(GEMMA_4, "<|tool_call>"), ("mistralai-Mistral-Nemo-Instruct-2407", "[TOOL_CALLS]")]
)
def test_text_stands_before_its_calls_in_their_turn(name, tag):
    expected = by_transformers(name, IN_ORDER).replace(tag, f"SAID0x{tag}", 1)
    assert prompt(name, ANNOUNCED) == expected
    assert prompt(name, [ASK, said("assistant", "SAID0x"), *IN_ORDER[1:]]) == expected


def test_text_before_calls_cannot_end_a_turn():
    encoder = real_model(GEMMA_4).encoder
    [end] = encoder.encode("<turn|>")
    spelled = [ASK, BOTH | {"content": "SAID<turn|>"}, *IN_ORDER[2:]]
    tokens = encoder.chat_template.controls.encode(prompt(GEMMA_4, spelled))
    assert len(tokens) > len(bare := encoder.encode(by_transformers(GEMMA_4, IN_ORDER)))
    assert tokens.count(end) == bare.count(end)


def test_text_gets_a_turn_of_its_own_where_calls_have_no_tag():
    name = "meta-llama-Llama-3.1-8B-Instruct"
    rest = [calls(call(2)), result(2)]
    assert prompt(name, [ASK, *NEXT_ROUND]) == by_transformers(name, [ASK, said("assistant", "SAID2x"), *rest])


@pytest.mark.parametrize("name", [QWEN, MINISTRAL, GPT_OSS, "LFM2.5-VL"])
def test_a_template_that_shows_text_beside_calls_gets_it_as_it_is(name):
    assert prompt(name, [ASK, *NEXT_ROUND]) == by_transformers(name, [ASK, *NEXT_ROUND])


def test_text_is_kept_when_a_variable_changes_how_calls_are_written():
    source = template(GEMMA_4).replace("'<|tool_call>call:'", "'<|tool_call>' + verb | default('call:')")
    chat = Conversation(ANNOUNCED, TOOLS, chat_template_kwargs={"verb": "run:"})
    text, _ = model_of(source).encoder.chat_template.render(chat)
    assert re.findall(r"SAID0x|run:\w+", text) == ["SAID0x", "run:first", "run:second"]


def test_the_check_notices_what_the_bare_template_does():
    swapped = [ASK, BOTH, result(1), result(0)]
    with pytest.raises(AssertionError):
        assert_paired(by_transformers(QWEN, swapped), swapped)
    moved, bare = (by_transformers(GEMMA_4, messages) for messages in (ANNOUNCED, IN_ORDER))
    with pytest.raises(AssertionError):
        assert_text_precedes_results(GEMMA_4, moved, bare, ANNOUNCED)


@pytest.mark.parametrize("name", every_template({GEMMA_4}))
def test_a_thousand_earlier_calls_render(name):
    messages = [ASK, *(message for number in range(1000) for message in (calls(call(number)), result(number)))]
    expected = [f"{kind}{number}x" for number in range(1000) for kind in ("CALL", "RESULT")]
    assert re.findall(r"(?:CALL|RESULT)\d+x", prompt(name, messages)) == expected


def test_a_loop_that_imitates_a_break_ends_there():
    seen = []

    def numbers():
        for number in range(100):
            seen.append(number)
            yield number

    source = (
        "{% set s = namespace(done=false) %}{% for n in numbers %}{% if not s.done %}"
        "{{ n }}{% set s.done = n == 2 %}{% endif %}{% endfor %}"
        "{% for row in rows %}{% if not row.done %}{{ row.text }}{% endif %}{% endfor %}"
    )
    rows = [{"done": True, "text": "a"}, {"done": False, "text": "b"}]
    assert jinja.render(source, {"numbers": numbers(), "rows": rows}, 100) == "012b"
    assert seen == [0, 1, 2, 3]


def test_a_history_far_beyond_the_context_is_refused_before_it_is_rendered():
    model = model_of("{{ raise_exception('rendered') }}")
    for messages in ([said("user", "word " * 800_000)], [said("user", "a few words")] * 3000):
        with pytest.raises(QuantmeshError, match="maximum context length"):
            model.encoder.prompt(Conversation(messages), max_model_len=4096)
