"""Every chat template in llama.cpp's collection: the calls that it writes pass our grammar, and parse back the same."""

import json

import pytest

from quantmesh_gateway.text.conversation import Conversation
from quantmesh_gateway.text.replies.parser import ReplyParser
from quantmesh_infer.engine.grammars import Grammars
from tests.support.replies import TEMPLATES, model_of, start, template, written

NAMES = sorted(path.stem for path in TEMPLATES.glob("*.jinja"))
PLACE = {"type": "object", "properties": {"x": {"type": "number"}}, "additionalProperties": False}
PROPERTIES = {
    "text": {"type": "string"},
    "digits": {"type": "string"},
    "count": {"type": "integer"},
    "exact": {"type": "boolean"},
    "names": {"type": "array", "items": {"type": "string"}},
    "place": PLACE,
}
SCHEMA = {
    "type": "object",
    "properties": {key: each | {"description": "Some"} for key, each in PROPERTIES.items()},
    "required": ["text"],
}
TOOLS = [
    {"type": "function", "function": {"name": n, "description": "Does", "parameters": SCHEMA}}
    for n in ("note", "note_2")
]
HARD = ' She said "it\'s" <b>1 < 2</b> & {so}\n\n\tK\u00f6ln \u6f22\U0001f642 '
CALLS = [
    ("note", {"text": HARD, "digits": "12", "count": -7, "exact": True, "names": ["a b", "c"], "place": {"x": 1.5}}),
    ("note_2", {"text": ""}),
]
QUESTION = [{"role": "user", "content": "QUESTION"}]
# These write calls in formats that have no row.
UNKNOWN = {"GigaChat3-10B-A1.8B", "MiniMax-M3", "meetkai-functionary-medium-v3.2"}
UNUSABLE = {"fireworks-ai-llama-3-firefunction-v2"}  # it needs variables of its own


def rendered_calls(model):
    """The template's own text for the calls, and where that differs from an answer. It knows nothing of formats."""
    calls = [
        {"id": f"abcdefgh{at}", "function": {"name": n, "arguments": given}} for at, (n, given) in enumerate(CALLS)
    ]
    count = 1 if model.encoder.chat_template.traits.past_calls.singly else 2

    def after_question(**message):
        chat = Conversation([*QUESTION, {"role": "assistant", **message}], TOOLS, add_generation_prompt=False)
        return model.encoder.prompt(chat).text.rpartition("QUESTION")[2]

    called, answered = after_question(tool_calls=calls[:count]), after_question(content="ANSWER")
    return called, next(at for at in range(len(called)) if called[: at + 1] != answered[: at + 1]), CALLS[:count]


def read(output):
    return [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in output.tool_calls]


def accepted_reply(model, called, differs_at):
    """A history has more around a reply than a model writes, such as an empty thought or the end of the turn."""
    fresh = Grammars(model.vocabulary()).start(
        start(model, QUESTION, tools=TOOLS, tool_choice="required").group.grammar
    )
    assert not fresh.get_error()
    shape = start(model, QUESTION, tools=TOOLS).prompt.reply
    closing = shape.thoughts.closing + shape.thoughts.joint if shape.start == "thought" else ""
    for begin in sorted(range(max(0, differs_at - 60), differs_at + 40), key=lambda at: abs(at - differs_at)):
        tokens = model.encoder.encode(closing + called[begin:])
        matcher = fresh.deep_copy()
        taken = matcher.try_consume_tokens(tokens)
        for end in range(taken, max(taken - 30, 60), -1):
            matcher = fresh.deep_copy()
            if matcher.consume_tokens(tokens[:end]) and matcher.is_accepting():
                return model.encoder.decode(tokens[:end]).removesuffix("</s>")
    raise AssertionError(f"the grammar does not take {called[differs_at:]!r}")


def test_the_collection_is_there_and_few_formats_are_unknown():
    with_calls = {name for name in NAMES if "tool_call" in template(name)}
    assert len(NAMES) > 80
    assert set(NAMES) >= UNKNOWN | UNUSABLE
    assert len(UNKNOWN | UNUSABLE) < 0.1 * len(with_calls)


@pytest.mark.parametrize("tokens", [True, False], ids=["tokens", "text"])
@pytest.mark.parametrize("name", NAMES)
def test_a_rendered_call_parses_back(name, tokens):
    model = model_of(template(name), None if tokens else "")
    chat_template = model.encoder.chat_template
    if "tool_call" not in template(name):
        pytest.skip("it writes no calls")
    if name in UNUSABLE:
        assert not chat_template.traits.calls
        return
    if name in UNKNOWN:
        assert "--tool-call-parser" in chat_template.notices()[0]
        return
    assert chat_template.traits.calls
    if not chat_template.traits.past_calls:
        pytest.skip("it writes no calls")
    called, differs_at, calls = rendered_calls(model)
    reply = accepted_reply(model, called, differs_at)
    for choice in ("auto", "required"):
        output = written(model, reply, messages=QUESTION, tools=TOOLS, tool_choice=choice)
        assert (read(output), output.text.strip(), output.finish_reason) == (calls, "", "tool_calls")
    assert (
        written(
            model,
            reply.replace("digits", "other").replace("-7", "x"),
            messages=QUESTION,
            tools=TOOLS,
            tool_choice="required",
        )
        is None
    )
    if not tokens:  # tokens cut a text only between some characters
        generation = start(model, QUESTION, tools=TOOLS)
        parser = ReplyParser(generation.prompt.reply, generation._shared.types)
        parts = [call for character in reply for call in parser.push(character).calls] + parser.push("", True).calls
        assert [json.loads("".join(p.arguments for p in parts if p.index == at)) for at in range(len(calls))] == [
            c[1] for c in calls
        ]
