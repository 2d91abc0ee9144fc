"""Strings in Python's syntax, whose quotes the templates and their models do not escape."""

import json

import pytest

from quantmesh_gateway.text.replies.patterns import example
from tests.support.replies import model_named, written

LFM = "LFM2.5-8B-A1B"
MODELS = pytest.mark.parametrize(("name", "tokens"), [(LFM, True), (LFM, False), ("pythonic", True)])


def tool(name, required):
    properties = {"code": {"type": "string"}, "path": {"type": "string"}, "count": {"type": "integer"}}
    schema = {"type": "object", "properties": properties, "required": required}
    return {"type": "function", "function": {"name": name, "parameters": schema}}


TOOLS = [tool("run", ["code"]), tool("save", ["code", "path"])]


def calls_in(model, text, tools=TOOLS, **options):
    """END in the text is the list's closing. The result is None if the grammar bars the text."""
    form = model.encoder.chat_template.traits.call_format
    reply = form.marker + text.replace("END", example(form.closing))
    output = written(model, reply, tools=tools, reasoning_effort="none", **options)
    if output is None:
        return None
    return [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in output.tool_calls]


@MODELS
@pytest.mark.parametrize(
    "code",
    ["print('a')", "say 'hi', then go", "print('a', end='')", "f('a'), g('b')", "f('a', code='b')", "'", "', ", "'),"],
)
def test_a_quote_that_the_calls_cannot_follow_is_text(name, tokens, code):
    model = model_named(name, tokens)
    assert calls_in(model, f"[run(code='{code}')END") == [("run", {"code": code})]
    code = code.replace("'", '"')
    found = calls_in(model, f'[save(code="{code}", path="a"), run(count=1, code="{code}"), run(code="")END')
    assert found == [("save", {"code": code, "path": "a"}), ("run", {"count": 1, "code": code}), ("run", {"code": ""})]


@pytest.mark.parametrize("tokens", [True, False])
def test_a_bracket_ends_the_list_only_with_its_tag(tokens):
    code = "x = [f('a')]\ny = [g('b')]"
    assert calls_in(model_named(LFM, tokens), f"[run(code='{code}')END") == [("run", {"code": code})]


@MODELS
@pytest.mark.parametrize("ending", [")END", "), run("])
def test_a_call_that_ends_too_early_must_go_on_with_what_it_lacks(name, tokens, ending):
    model = model_named(name, tokens)
    assert calls_in(model, f"[save(code='a'{ending}") is None
    assert calls_in(model, f"[save(code='a'{ending}b', path='c')END") is None
    assert calls_in(model, f"[save(code='a'{ending}, path='c')END") == [("save", {"code": "a", "path": "c"})]


@MODELS
@pytest.mark.parametrize(
    "options", [{"parallel_tool_calls": False}, {"tool_choice": {"type": "function", "function": {"name": "run"}}}]
)
def test_a_call_that_may_not_follow_does_not_become_part_of_a_string(name, tokens, options):
    model = model_named(name, tokens)
    assert calls_in(model, "[run(code='a'), save(code='b')END", **options) is None
    assert calls_in(model, "[run(code='a'), save(END", **options) == [("run", {"code": "a"})]


@MODELS
def test_any_key_ends_a_string_where_the_schema_allows_any(name, tokens):
    tools = [{"type": "function", "function": {"name": "run", "parameters": {"type": "object"}}}]
    found = calls_in(model_named(name, tokens), "[run(code='f('a'), 'b', c', end='')END", tools)
    assert found == [("run", {"code": "f('a'), 'b', c", "end": ""})]
