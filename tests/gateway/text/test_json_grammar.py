"""The grammar of a schema takes what jsonschema calls valid, however it is spelled, and nothing else."""

import dataclasses
import functools
import json
from typing import Annotated, Literal

import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from llguidance import LLMatcher

from quantmesh import QuantmeshError
from quantmesh_gateway.text.json_grammar import schemas
from quantmesh_gateway.text.json_grammar.rule_set import RuleSet
from quantmesh_gateway.text.json_grammar.string_rules import raw_string
from quantmesh_protos import limits
from quantmesh_protos.errors import InvalidArgumentError
from tests.support import fuzz
from tests.support.constraints import BYTES, TEXT, allows, allows_arguments, closed, is_valid, matcher_of, takes
from tests.support.replies import real_model, written


@pytest.mark.parametrize("strict", [False, True])
def test_an_optional_argument_may_follow_a_later_one(strict):
    inner = closed(["b"], a=TEXT, b=TEXT)
    schema = closed(["path"], limit={"type": "integer"}, path=TEXT, rows={"type": "array", "items": inner})
    assert allows_arguments('{"rows": [{"b": "", "a": ""}], "path": "x", "limit": 3}', schema, strict)
    assert not allows_arguments('{"limit": 3}', schema, strict)
    assert not allows_arguments('{"path": "x", "path": "y"}', schema, strict)


@pytest.mark.parametrize("count", [{"minProperties": 1}, {"maxProperties": 2}])
def test_a_count_of_arguments_does_not_fix_their_order(count):
    schema = closed(a=TEXT, b=TEXT, c=TEXT) | count
    assert allows_arguments('{"c": "", "a": ""}', schema)
    assert allows_arguments("{}", schema) == is_valid(schema, {})


def test_structured_output_keeps_the_order_of_required_keys_and_loses_no_optional_one():
    schema = closed(["reasoning", "answer"], note=TEXT, reasoning=TEXT, answer=TEXT)
    assert allows('{"reasoning": "", "answer": "", "note": ""}', json=schema)
    assert not allows('{"answer": "", "reasoning": ""}', json=schema)


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        ({"pattern": "^[a-zé]+$"}, r'"caf\u00e9"'),
        ({"pattern": r"^\p{L}+ .$"}, r'"Caf\u00E9 \ud83d\ude00"'),
        ({"pattern": "^https://"}, r'"https:\/\/a"'),
        ({"enum": ["café", "caf\n"]}, r'"caf\u00e9"'),
        ({"type": "string"}, r'"a\/b"'),
        (closed(["é"], é=TEXT), r'{"\u00e9": ""}'),
    ],
)
def test_an_escape_that_a_model_begins_can_be_finished(schema, text):
    assert allows(text, json=schema)
    assert allows_arguments(f'{{"value": {text}}}', closed(value=schema))


def test_an_escape_does_not_get_past_a_pattern():
    assert not allows(r'"caf\u00e8"', json={"type": "string", "pattern": "^[a-zé]+$"})
    assert not allows(r'"\ud83d"', json={"type": "string", "pattern": "^.$"})
    assert not allows(r'{"\u0061": 1}', json={"type": "object", "properties": {"a": TEXT}})


@pytest.mark.parametrize(
    "schema",
    [
        {"oneOf": [{"type": "integer"}, {"type": "number"}]},
        {"oneOf": [{"type": "string", "maxLength": 3}, {"type": "string", "pattern": "^a"}]},
        {"oneOf": [{"const": "a"}, {"const": "a"}]},
        {"items": {"$ref": "#/components/choice"}, "components": {"choice": {"oneOf": [TEXT, {}]}}},
        {"$defs": {"a": {"$id": "http://a.invalid/a", "oneOf": [TEXT, {}]}}, "$ref": "http://a.invalid/a"},
    ],
)
def test_a_one_of_whose_branches_overlap_is_refused(schema):
    with pytest.raises(QuantmeshError, match="oneOf"):
        allows("1", json=schema)


class Number(pydantic.BaseModel):
    kind: Literal["number"] = "number"
    a: int = 0


class Negation(pydantic.BaseModel):
    kind: Literal["negation"] = "negation"
    inner: "Term | None" = None


class Square(pydantic.BaseModel):
    kind: Literal["square"]
    inner: "Term"


Term = Annotated[Number | Negation | Square, pydantic.Field(discriminator="kind")]
A_OR_B = [{"a": 1}, {"b": 1}, {"a": 1, "b": 1}, {}, "text"]


@pytest.mark.parametrize(
    ("schema", "values"),
    [
        ({"type": "object", "properties": {"a": {}, "b": {}}, "oneOf": [{"required": [n]} for n in "ab"]}, A_OR_B),
        ({"oneOf": [{"properties": {name: {}}, "required": [name]} for name in "ab"]}, A_OR_B),
        ({"oneOf": [{"type": "integer", "maximum": 0}, {"type": "integer", "minimum": 2}, TEXT]}, [0, 1, 2, ""]),
        ({"oneOf": [TEXT, {"type": "array", "items": {"$ref": "#/oneOf/0"}}]}, ["", [""], [1]]),
        ({"oneOf": [{"const": str(number), "title": "A"} for number in range(300)]}, ["299", "300"]),
        (
            pydantic.TypeAdapter(Term).json_schema(),
            [{}, {"a": 1}, {"kind": "square", "inner": {"kind": "number"}}, {"kind": "negation", "inner": {}}],
        ),
    ],
)
@pytest.mark.parametrize("lenient", [False, True])
def test_a_value_fits_exactly_one_branch(schema, values, lenient):
    matcher = matcher_of(schema, lenient)
    assert [takes(matcher, json.dumps(value)) for value in values] == [is_valid(schema, value) for value in values]


PATCH = r"""
start: "BEGIN" LF change+ "END" LF?
// A comment.
change: "FILE " name LF line* -> edit
      | "drop "i name LF
name: /(.+)/
line: ("+" | "-") /.*/ LF
%import common.LF
"""
SUM = r"""
?start: start "+" atom | atom
atom: NUMBER | "(" start ")" | ESCAPED_STRING | "a".."c"~2..3
%import common (NUMBER, ESCAPED_STRING)
%import common.WS -> SPACE
%ignore SPACE
"""
GRAMMARS = [
    (
        "lark",
        PATCH,
        ['BEGIN\nFILE a/é\n+"x"\\\n-\nDROP b\nEND\n', "BEGIN\nFILE a\nEND"],
        ["BEGIN\nEND", "BEGIN\nFILE \n"],
    ),
    ("lark", SUM, ['(1 +\n"é\\"") + 2.5e3\n', "abc+((bb))"], ["(1", "1 2", "a", "abca", ""]),
    ("regex", r"\w+-[é\n]", ["12-é", "é-\n"], [" 12-é", "12-éé"]),
]


@pytest.mark.parametrize(("syntax", "definition", "good", "bad"), GRAMMARS, ids=["patch", "recursive", "regex"])
def test_a_string_obeys_its_grammar(syntax, definition, good, bad):
    string = TEXT | {"x-grammar": {"syntax": syntax, "definition": definition}}
    rules = RuleSet("value")
    rule, _ = raw_string(rules, string)
    raw = LLMatcher(BYTES, f"start: {rule}\n{rules}", log_level=0)
    for text in good + bad:
        assert takes(raw, text) == (text in good)
        for in_ascii in (False, True):
            arguments = json.dumps({"input": text}, ensure_ascii=in_ascii)
            assert allows_arguments(arguments, closed(["input"], input=string), strict=True) == (text in good)


@pytest.mark.parametrize(
    ("syntax", "definition", "cause"),
    [
        ("regex", "a(?=b)", r"\(\?=b"),
        ("lark", "start: other", "does not define other"),
        ("lark", 'start[lazy]: "a"', r"\[lazy\]"),
        ("lark", "start: A\n%import python.A", "cannot import python.A"),
        ("ebnf", "start = 'a'", "lark or regex"),
    ],
)
def test_a_grammar_that_cannot_be_kept_is_refused(syntax, definition, cause):
    string = TEXT | {"x-grammar": {"syntax": syntax, "definition": definition}}
    with pytest.raises(QuantmeshError, match=f"f's schema cannot be enforced: .*{cause}"):
        allows_arguments("{}", closed(input=string), strict=True)


@functools.cache
def varied_schema():
    grammar = TEXT | {"x-grammar": {"syntax": "regex", "definition": "a"}}
    whole = closed(
        term=pydantic.TypeAdapter(Term).json_schema(), text=TEXT | {"pattern": "a", "maxLength": 3}, input=grammar
    )
    whole["$defs"] = whole["properties"]["term"].pop("$defs")
    return whole


@fuzz.examples(40)
@given(st.data())
def test_a_damaged_schema_gives_a_rule_or_a_refusal(data):
    try:
        matcher_of(fuzz.damaged(data, varied_schema()), lenient=data.draw(st.booleans()))
    except ValueError as error:
        assert str(error).startswith("cannot be enforced")  # noqa: PT017


def test_the_damaged_schemas_catch_a_writer_that_gets_them_unchecked(monkeypatch):
    monkeypatch.setattr(schemas, "_schema_problem", lambda *_, **__: "")
    fuzz.assert_finds((TypeError, AttributeError, KeyError), test_a_damaged_schema_gives_a_rule_or_a_refusal)


@pytest.mark.slow
def test_the_most_tools_that_a_request_may_have_fit_in_one_grammar():
    others = {
        "count": {"type": "integer", "minimum": 0},
        "names": {"items": TEXT},
        "place": closed(x={"type": "number"}),
    }
    tools = [
        {"function": {"name": f"f{number}", "parameters": closed(**{f"text{number}": TEXT}, **others)}}
        for number in range(limits.TOOLS)
    ]
    model = dataclasses.replace(real_model("Qwen-Qwen3-0.6B"), max_model_len=1 << 20)
    reply = '<tool_call>\n{"name": "f500", "arguments": {"count": 1, "text500": "a"}}\n</tool_call>'
    assert written(model, reply, tools=tools).finish_reason == "tool_calls"


def test_tools_that_are_too_large_together_are_refused_by_the_gateway():
    def tools(count):
        lists = {f"list{at}": {"type": "array", "items": TEXT, "maxItems": 10**6 + at} for at in range(40)}
        return [{"function": {"name": f"f{number}", "parameters": closed(**lists)}} for number in range(count)]

    model = dataclasses.replace(real_model("Qwen-Qwen3-0.6B"), max_model_len=1 << 20)
    assert written(model, "Hi", tools=tools(2)).text == "Hi"
    with pytest.raises(InvalidArgumentError, match=r"tools.*too large.*65,000 symbols"):
        written(model, "Hi", tools=tools(40))
