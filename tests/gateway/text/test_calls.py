"""Tool calls as each family writes them: the grammar takes them, and the parser reads them however they are cut."""

import json

import pytest

from quantmesh import QuantmeshError
from quantmesh_gateway.text.conversation import Conversation, plain_messages
from quantmesh_gateway.text.generation import GenerationRequest, plan
from tests.support import tiny
from tests.support.replies import USER, model_of, template, written

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": CITY}},
    {"type": "function", "function": {"name": "weather.now"}},
]
ARGUMENTS = '{"city": "K\u00f6ln }\\"{\\\\"}'
CALLS = [("weather", ARGUMENTS), ("weather.now", "{}")]
ONE, TWO = (f'{{"name": "{name}", "arguments": {arguments}}}' for name, arguments in CALLS)
HERMES = f"<tool_call>\n{ONE}\n</tool_call>\n<tool_call>\n{TWO}\n</tool_call>"
LLAMA = f"{ONE}; {TWO}".replace("arguments", "parameters")
REAL = {"[ARGS]": "unsloth-mistral-Devstral-Small-2507", "[CALL_ID]": "Mistral-Small-3.2-24B-Instruct-2506"}


def model_with(parser, markers_are_tokens=True):
    """Makes a model with a format of calls. Unless its template is a real one, that shows everything as JSON."""
    if parser in REAL:
        return model_of(template(REAL[parser]), None if markers_are_tokens else "")
    tags = "[TOOL_CALLS][ARGS][CALL_ID]<|python_tag|><tool_call></tool_call><think></think>"
    source = "{{ tools | tojson }}{{ messages | tojson }}" if parser else tiny.TEMPLATE
    return model_of(source, tags if markers_are_tokens else "", tool_call_parser=parser)


def reply(model, text, ending="stop", **options):
    """Gives the content, the calls and the finish reason, or None if the grammar would not let a model write that."""
    if output := written(model, text, ending, **{"tools": TOOLS} | options):
        return output.text, [tuple(call["function"].values()) for call in output.tool_calls], output.finish_reason
    return None


@pytest.mark.parametrize("tokens", [True, False])
@pytest.mark.parametrize(
    ("parser", "text"),
    [
        ("hermes", HERMES),
        ("hermes", HERMES.replace("\n", "")),
        ("", HERMES),
        ("llama3_json", LLAMA),
        ("llama3_json", f"<|python_tag|>{LLAMA}"),
        ("mistral", f'[TOOL_CALLS] [{ONE[:-1]}, "id": "abcDEF123"}}, {TWO}]'),
        ("[ARGS]", f"[TOOL_CALLS]weather[ARGS]{ARGUMENTS}[TOOL_CALLS]weather.now[ARGS]{{}}"),
        ("[CALL_ID]", "".join(f"[TOOL_CALLS]{name}[CALL_ID]abcDEF123[ARGS]{given}" for name, given in CALLS)),
    ],
)
def test_each_format_gives_its_calls(parser, text, tokens):
    model = model_with(parser, tokens)
    for choice in ("auto", "required"):
        assert reply(model, text, tool_choice=choice) == ("", CALLS, "tool_calls")
    if text != LLAMA:
        assert reply(model, f"Let me <see>.\n{text}") == ("Let me <see>.", CALLS, "tool_calls")
        assert reply(model, text.replace("weather.now", "unknown")) is None
    assert reply(model, text.replace("city", "town")) is None
    assert reply(model, text, parallel_tool_calls=False) is None
    assert reply(model, "No call <tool [TOOL \n") == ("No call <tool [TOOL \n", [], "stop")
    assert reply(model, "No call", tool_choice="required") is None


def test_json_that_is_no_call_stays_content():
    for text in ('{"name": "Bob", "parameters": {}}', '{"name": "weather"}', f"Like so: {LLAMA}"):
        assert reply(model_with("llama3_json"), text) == (text, [], "stop")


def test_tool_choice_can_bar_all_calls_or_all_but_one():
    model = model_with("hermes")
    named = {"type": "function", "function": {"name": "weather.now"}}
    assert reply(model, HERMES, tool_choice="none") == (HERMES, [], "stop")
    assert reply(model, f"<tool_call>{TWO}</tool_call>", tool_choice=named) == ("", CALLS[1:], "tool_calls")
    assert reply(model, f"<tool_call>{ONE}</tool_call>", tool_choice=named) is None


def test_calls_outlast_a_thought_and_a_stop_string_but_not_the_length_limit():
    model = model_with("hermes")
    assert reply(model, f"<think>Hm</think>\n{HERMES}") == ("", CALLS, "tool_calls")
    assert reply(model, f"a ci{HERMES}", sampling={"stop": "city"}) == ("a ci", CALLS, "tool_calls")
    assert reply(model, HERMES[:52], "length") == ("", [("weather", '{"city"')], "length")
    assert reply(model, HERMES[:18], "length") == (HERMES[:18], [], "length")


def test_with_a_response_format_a_reply_is_either_that_or_calls():
    model = model_with("hermes", False)
    sampling = {"structured_outputs": {"json": CITY}}
    assert reply(model, '{"city": "<tool_call>"}', sampling=sampling) == ('{"city": "<tool_call>"}', [], "stop")
    assert reply(model, HERMES, sampling=sampling) == ("", CALLS, "tool_calls")
    assert reply(model, "Hello", sampling=sampling) is None


HISTORY = [
    *USER,
    {"role": "assistant", "tool_calls": [{"id": "call_1", "function": {"name": "weather", "arguments": ARGUMENTS}}]},
    {"role": "tool", "tool_call_id": "call_1", "content": [{"type": "text", "text": "Rain"}]},
]


@pytest.mark.parametrize(("parser", "id_length"), [("hermes", 6), ("mistral", 9)])
def test_replayed_arguments_reach_the_template_as_a_mapping(parser, id_length):
    _, asked, answered = json.loads(model_with(parser).encoder.prompt(Conversation(HISTORY)).text.removeprefix("null"))
    [call] = asked["tool_calls"]
    assert call["function"]["arguments"] == json.loads(ARGUMENTS)
    assert (call["id"], len(call["id"])) == (answered["tool_call_id"], id_length)


def replayed(arguments):
    call = {"id": "call_1", "function": {"name": "weather", "arguments": arguments}}
    text = model_with("hermes").encoder.prompt(Conversation([{"role": "assistant", "tool_calls": [call]}])).text
    return json.loads(text.removeprefix("null"))[0]["tool_calls"][0]["function"]["arguments"]


def test_a_call_that_was_cut_anywhere_is_taken_back():
    assert replayed('{"text": "The tides are') == {"text": "The tides are"}
    whole = r'{"a": 1, "b": [true, null, -1.5e+3, {"c": "\u00e9 \ud83d\ude00 \" é"}], "d": false}'
    for cut in range(len(whole)):
        call = {"function": {"name": "weather", "arguments": whole[:cut]}}
        [message] = plain_messages([{"role": "assistant", "tool_calls": [call]}])
        assert message["tool_calls"][0]["function"]["arguments"].get("a") == (1 if "1" in whole[:cut] else None)
    for depth in (100, 1000):
        assert replayed('{"a": ' + "[" * depth) == '{"a": ' + "[" * depth


@pytest.mark.parametrize("arguments", ['{"a": oops}', '{"a": 1} more', "[1]", '"text"', "city=Rome"])
def test_arguments_that_no_model_here_wrote_are_refused(arguments):
    with pytest.raises(QuantmeshError, match="arguments"):
        replayed(arguments)


def test_allowed_tools_narrow_the_calls_and_not_the_prompt():
    model = model_with("hermes")
    for mode, free in (("auto", ("Hello", [], "stop")), ("required", None)):
        choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": TOOLS[1:]}}
        assert reply(model, f"<tool_call>{TWO}</tool_call>", tool_choice=choice) == ("", CALLS[1:], "tool_calls")
        assert reply(model, f"<tool_call>{ONE}</tool_call>", tool_choice=choice) is None
        assert reply(model, "Hello", tool_choice=choice) == free
        assert model.encoder.prompt(Conversation(USER, TOOLS, choice)).text.startswith(json.dumps(TOOLS))


def test_an_end_token_among_the_stop_strings_does_not_cost_a_call():
    model = model_with("hermes")
    sampling = {"stop": ["</s>"]}
    assert reply(model, HERMES, sampling=sampling) == ("", CALLS, "tool_calls")
    assert reply(model, "Hi <tool ", sampling=sampling) == ("Hi <tool ", [], "stop")


def test_older_forms_of_history_reach_the_model():
    older = [
        *USER,
        {"role": "assistant", "function_call": HISTORY[1]["tool_calls"][0]["function"]},
        {"role": "function", "content": "Rain"},
        {"role": "assistant", "content": None, "refusal": "No"},
    ]
    encoder = model_with("").encoder
    usual = [*HISTORY, {"role": "assistant", "content": "No"}]
    assert encoder.prompt(Conversation(older, TOOLS)) == encoder.prompt(Conversation(usual, TOOLS))


def test_a_template_without_tools_still_shows_them_to_the_model():
    text = model_with("").encoder.prompt(Conversation(HISTORY, TOOLS)).text
    assert all(part in text for part in (json.dumps(TOOLS[0]["function"]), ONE, "<tool_response>\nRain"))


def chain(length):
    links = {str(at): {"$ref": f"#/$defs/{at + 1}"} for at in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {}}}


@pytest.mark.parametrize(
    ("structure", "message"),
    [
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"$ref": "#/absent"}}, "cannot be enforced"),
        ({"json": chain(20_000)}, "too complex"),  # It overflows llguidance's stack.
        ({"json": '{"items":' * 65 + "{}" + "}" * 65}, "64 levels"),
        ({"json": {"const": "a" * 2**20}}, "bytes at most"),
        ({"regex": "("}, "cannot be enforced"),
        ({"regex": "a", "choice": ["a"]}, "give one of"),
    ],
)
def test_a_constraint_that_cannot_be_kept_is_refused(structure, message):
    with pytest.raises(QuantmeshError, match=message):
        plan(model_with(""), GenerationRequest(["a"], {"structured_outputs": structure}))


def test_a_large_real_schema_is_taken():
    wide = {"type": "object", "properties": {f"p{n}": {"type": "string"} for n in range(500)}}
    assert reply(model_with(""), '{"p499": ""}', tools=None, sampling={"structured_outputs": {"json": wide}})


def test_only_a_strict_tool_is_refused_for_its_schema():
    function = {"name": "weather", "parameters": {"properties": {"city": {"$ref": "#/absent"}}}}
    assert reply(model_with(""), f"<tool_call>{ONE}</tool_call>", tools=[{"function": function}])[1] == CALLS[:1]
    with pytest.raises(QuantmeshError, match="weather's schema cannot be enforced"):
        reply(model_with(""), "", tools=[{"function": function | {"strict": True}}])
