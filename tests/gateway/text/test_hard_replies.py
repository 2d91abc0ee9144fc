"""Replies that stray from what a template writes, or that hold their format's own markers."""

import json

import pytest

from quantmesh import QuantmeshError
from quantmesh_gateway.text.conversation import Conversation
from quantmesh_gateway.text.replies import cursor
from quantmesh_gateway.text.replies.writer import write_calls
from quantmesh_protos.v1.worker_pb2 import Output
from tests.support.replies import USER, model_named, model_of, start, template, written

QWEN3 = "Qwen-Qwen3-0.6B"
QWEN35 = "Qwen3.5-4B"
GEMMA4 = "google-gemma-4-31B-it"
GPT_OSS = "openai-gpt-oss-120b"
FUNCTIONARY = "meetkai-functionary-medium-v3.2"
LFM = "LFM2.5-8B-A1B"
PROPERTIES = {"text": {"type": "string"}, "path": {"type": "string"}}
THINKING = {"reasoning_effort": "high"}
NOTED = [{"text": "a"}]
VOCABULARIES = pytest.mark.parametrize("tokens", [True, False], ids=["tokens", "text"])


def tools(properties=PROPERTIES, required=("text",), **more):
    schema = {"type": "object", "properties": properties, "required": list(required)}
    return [{"type": "function", "function": {"name": "note", "parameters": schema, **more}}]


def parts(model, text, ending="stop", **options):
    """The thought, the content and each call's arguments. None if the grammar bars the text."""
    output = written(model, text, ending, **{"tools": tools()} | options)
    if output is None:
        return None
    assert (output.finish_reason == "tool_calls") == bool(output.tool_calls)
    calls = [json.loads(call["function"]["arguments"]) for call in output.tool_calls]
    return output.reasoning_content, output.text, calls


def call_text(model, **arguments):
    return write_calls(model.encoder.chat_template.traits.call_format, [{"name": "note", "arguments": arguments}])


def thought_tags(model):
    """What opens a thought, unless the prompt has done that, and what closes it."""
    shape = start(model, **THINKING).prompt.reply
    return "" if shape.start == "thought" else shape.reasoning_format.opening, shape.reasoning_format.closing


@pytest.mark.parametrize(
    "value",
    [
        "Give <parameter>depth</parameter> here.\n",
        "<parameters>\n<parameter>\ndepth\n</parameter>\n</parameters>",
        "<parameter=a>1</parameter>\n<parameter=path>2</parameter>\n</function>",
    ],
)
def test_a_value_of_qwen_3_5_may_hold_its_closing_tag(value):
    call = f"<tool_call>\n<function=note>\n<parameter=text>\n{value}\n</parameter>\n</function>\n</tool_call>"
    assert parts(model_named(QWEN35), f"</think>\n\n{call}") == (None, "", [{"text": value}])


@pytest.mark.parametrize(
    ("arguments", "schema", "expected"),
    [
        ("<parameter=text>\n</parameter>\n", {}, {"text": ""}),
        # The call's end came before a required parameter, and a parameter came after the last one.
        (
            "<parameter=path>\nb\n</parameter>\n</function>\n<parameter=text>\na\n</parameter>\n",
            {},
            {"path": "b", "text": "a"},
        ),
        ("<parameter=text>\na\n</parameter>\n<parameter=\n", {"properties": {"text": PROPERTIES["text"]}}, NOTED[0]),
        ("<parameter=path>\nb\n</parameter>\n", {}, None),
        ("<parameter=text>\na\n</parameter>\n<parameter=other>\nb\n</parameter>\n", {}, None),
    ],
)
def test_a_tag_that_the_schema_bars_is_overruled_and_does_not_enter_the_value(arguments, schema, expected):
    reply = f"</think><tool_call>\n<function=note>\n{arguments}</function>\n</tool_call>"
    assert parts(model_named(QWEN35), reply, tools=tools(**schema)) == (expected and (None, "", [expected]))


@pytest.mark.parametrize("thought", ["", "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"])
@pytest.mark.parametrize(
    "head",
    [
        "<|channel|>analysis to=functions.note",
        "<|channel|>analysis to=functions.note code",
        "<|channel|>analysis to=functions.note <|constrain|>json",
        " to=functions.note<|channel|>analysis json",
    ],
)
def test_gpt_oss_may_call_from_its_analysis_channel(thought, head):
    for choice in ("auto", "required"):
        found = parts(model_named(GPT_OSS), f'{thought}{head}<|message|>{{"text":"a"}}', tool_choice=choice)
        assert found == ("Hm" if thought else None, "", NOTED)


def test_gpt_oss_may_think_twice():
    thought = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"
    assert parts(model_named(GPT_OSS), f"{thought * 2}<|channel|>final<|message|>Yes") == ("HmHm", "Yes", [])


@VOCABULARIES
@pytest.mark.parametrize(
    "name", [GEMMA4, QWEN35, QWEN3, "GLM-4.7-Flash", "MiniMax-M2", "Kimi-K2-Thinking", "deepseek-ai-DeepSeek-V4", LFM]
)
def test_a_call_in_a_thought_that_is_never_closed_is_a_call(name, tokens):
    model = model_named(name, tokens)
    opening, _ = thought_tags(model)
    for choice in ("auto", "required"):
        reply = f"{opening}Hm\n{call_text(model, text='a')}"
        assert parts(model, reply, tool_choice=choice, **THINKING) == ("Hm", "", NOTED)
    assert parts(model, f"{opening}Hm\n{call_text(model, other='a')}", **THINKING) is None


@VOCABULARIES
@pytest.mark.parametrize("name", [QWEN3, "GLM-4.7-Flash", "MiniMax-M2", "ByteDance-Seed-OSS"])
def test_a_call_that_a_thought_goes_on_from_is_only_a_draft(name, tokens):
    model = model_named(name, tokens)
    opening, closing = thought_tags(model)
    draft = call_text(model, text="draft")
    call = call_text(model, text="a")
    thought = f"Is it {model.encoder.chat_template.traits.call_format.marker}? Or {draft}? No."
    assert parts(model, f"{opening}{thought}{closing}{call}", **THINKING) == (thought, "", NOTED)
    assert parts(model, f"{opening}Try {draft}{closing}Done", **THINKING) == (f"Try {draft}", "Done", [])
    assert parts(model, f"{opening}Try {call}\n{closing}\n", **THINKING) == ("Try", "", NOTED)
    assert parts(model, f"{opening}Try {draft.partition('ft')[0]}", "length", **THINKING)[1:] == ("", [])


@VOCABULARIES
@pytest.mark.parametrize("offered", [None, tools()], ids=["plain", "tools"])
@pytest.mark.parametrize(
    ("name", "empty"),
    [(GEMMA4, "<|channel>thought\n<channel|>"), (QWEN3, "<think>\n\n</think>\n\n"), ("MiniMax-M3", "</mm:think>")],
)
def test_an_empty_thought_is_no_content_even_with_thinking_off(name, empty, offered, tokens):
    off = {"chat_template_kwargs": {"enable_thinking": False}, "tools": offered}
    assert parts(model_named(name, tokens), f"{empty}Yes", **off) == (None, "Yes", [])


def test_gemma_4_may_think_in_the_middle_of_its_answer():
    reply = "Yes<|channel>thought\nHm<channel|>, it is.<|channel>thought\n<channel|><channel|>"
    assert parts(model_named(GEMMA4), reply, tools=None) == ("Hm", "Yes, it is.", [])


def test_functionary_names_the_recipient_of_its_text_and_of_its_calls():
    model = model_named(FUNCTIONARY)
    session = "Try:\n>>> note(1)\n>>>notes\n1"
    assert parts(model, 'note\n{"text": "a"}>>>note\n{"text": "a"}') == (None, "", NOTED * 2)
    assert parts(model, f'all\n{session}>>>note\n{{"text": "a"}}') == (None, session, NOTED)
    assert parts(model, 'unknown\n{"text": "a"}') is None
    assert model.encoder.prompt(Conversation(USER)).text.endswith(">>>all\n")
    with pytest.raises(QuantmeshError, match=r"tools.*call of all"):
        start(model, tools=[{"function": {"name": "all"}}])


def test_gigachat_calls_in_a_message_of_its_own():
    model = model_named("GigaChat3-10B-A1.8B")
    end = "<|message_sep|>\n\n"
    call = 'function call<|role_sep|>\n{"name": "note", "arguments": {"text": "a"}}'
    assert parts(model, f"Wait.{end}{call}{end}") == (None, "Wait.", NOTED)
    assert parts(model, f"Done.{end}") == (None, "Done.\n\n", [])


def test_firefunction_is_shown_its_tools():
    model = model_named("fireworks-ai-llama-3-firefunction-v2")
    listed = model.encoder.prompt(Conversation(USER, tools())).text.partition("JSON spec:")[2].partition("Today is")[0]
    assert json.loads(listed) == tools()
    assert parts(model, ' functools[{"name": "note", "arguments": {"text": "a"}}]') == (None, "", NOTED)


def test_a_python_string_streams_and_is_read_once(monkeypatch):
    model = model_named(LFM)
    value = 'It\'s "so"\\\n\u00e9\U0001f642' * 40
    generation = start(model, tools=tools())
    held = []
    compile_ = cursor._compile

    def watched(pattern):
        held.append(len(generation._parser._cursor.unread))
        return compile_(pattern)

    monkeypatch.setattr(cursor, "_compile", watched)
    tokens = model.encoder.encode(f"<|tool_call_start|>[note(text={json.dumps(value)[:-1]}")
    pieces = [generation.advance(Output(token_id=token)) for token in tokens]
    streamed = "".join(call.arguments for piece in pieces for call in piece.tool_calls)
    assert json.loads(streamed + '"}') == {"text": value}
    assert max(held) < 30


PATCH = """start: "*** Begin Patch" LF change+ "*** End Patch" LF?
change: ("+" | "-") /(.*)/ LF
%import common.LF"""
SUMS = 'start: NUMBER | "(" start "+" start ")"\n%import common.NUMBER'


@pytest.mark.parametrize(
    "name", [QWEN35, "GLM-4.7-Flash", "deepseek-ai-DeepSeek-V4", GEMMA4, LFM, "MiniMax-M3", "openbmb-MiniCPM5-1B"]
)
@pytest.mark.parametrize(
    ("syntax", "definition", "good", "bad"),
    [
        ("lark", PATCH, '*** Begin Patch\n+<p a="b">x</parameter> y\n*** End Patch\n', "*** Begin Patch\nx\n"),
        ("lark", SUMS, "(1+(2+3.5))", "(1+2"),
        ("regex", r"// [\s\S]*", "// any\ntext", "any"),
    ],
    ids=["patch", "recursive", "open-ended"],
)
def test_a_custom_tools_input_is_held_to_its_grammar(name, syntax, definition, good, bad):
    model = model_named(name)
    held = {"type": "string", "x-grammar": {"syntax": syntax, "definition": definition}}
    options = {"tools": tools({"input": held}, ["input"], strict=True), "reasoning_effort": "none"}
    assert parts(model, call_text(model, input=good), **options) == (None, "", [{"input": good}])
    assert parts(model, call_text(model, input=bad), **options) is None


@pytest.mark.parametrize("name", ["google-gemma-2-2b-it", QWEN35, LFM])
def test_a_string_may_hold_a_tag_that_is_one_token(name):
    """Gemma's vocabulary has a token for each of many HTML tags, and Qwen's has one for <tool_response>."""
    model = model_of(template(name), template(name) + "<tool_response>")
    value = "<tool_response><tool_response>a<tool_response>"
    assert len(model.encoder.encode(value)) == 4
    listed = {"text": PROPERTIES["text"], "more": {"type": "array", "items": PROPERTIES["text"]}}
    call = call_text(model, text=value, more=[value])
    assert parts(model, call, tools=tools(listed), reasoning_effort="none")[2] == [{"text": value, "more": [value]}]
    answer = json.dumps({"a": value})
    sampling = {"structured_outputs": {"json_object": True}}
    assert parts(model, answer, tools=None, sampling=sampling, reasoning_effort="none") == (None, answer, [])


def test_text_that_begins_like_a_marker_forces_no_call():
    found = parts(model_named("openbmb-MiniCPM5-1B"), "#include <functional>", reasoning_effort="none")
    assert found == (None, "#include <functional>", [])


def test_a_budget_does_not_close_a_thought_in_the_middle_of_a_tag():
    model = model_named("Kimi-K3")
    generation = start(model, tools=tools(), sampling={"thinking_token_budget": 2}, **THINKING)
    for token in model.encoder.encode("a<|close|>think<|sep|>"):
        generation.advance(Output(token_id=token))
        assert not generation.needs_resubmit
