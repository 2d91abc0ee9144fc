"""What a constraint lets a model write, token by token, as a worker would ask. jsonschema says what is valid."""

import json

import jsonschema
import pytest

from quantmesh import QuantmeshError
from quantmesh_gateway.text.generation import GenerationRequest, plan
from tests.support.constraints import MODEL, allows, allows_arguments

LOOKAHEAD = r"^(?!\.)[a-z.]+$"


@pytest.mark.parametrize("spelling", ["Montréal", r"Montr\u00e9al", r"\u004d\u00E9", r"\ud83d\ude00", r"\"\\\n\u0000"])
def test_a_string_may_have_escapes(spelling):
    text = f'{{"city": "{spelling}"}}'
    schema = {"properties": {"city": {"type": "string", "maxLength": 8}}}
    jsonschema.validate(json.loads(text), schema)
    assert allows(text, json_object=True)
    assert allows(text, json=schema)
    assert allows_arguments(text, schema)


def test_any_object_is_json_and_nothing_else():
    value = {"a": [1, -0.5, 1e30, True, None, {}, []], "": {"é": "\x7f"}}
    for text in (json.dumps(value), json.dumps(value, indent=2, ensure_ascii=False), r'{"url":"a:\/\/b"}', "{}"):
        assert allows(text, json_object=True)
    for text in ("[]", '{"a": 01}', '{"a": 1,}', '{"a": [1,]}', r'{"\x": 1}', '{"\n": 1}', r'{"\ud83d": 1}', "{"):
        assert not allows(text, json_object=True)


@pytest.mark.parametrize(
    "unenforceable",
    [
        {"pattern": LOOKAHEAD},
        {"$ref": "#/absent"},
        {"anyOf": [{"pattern": LOOKAHEAD}, {"maxLength": "three"}]},
        {"minLength": "one"},
    ],
)
def test_only_the_keyword_that_cannot_be_enforced_is_relaxed(unenforceable):
    schema = {
        "properties": {
            "pattern": {"$ref": "#/$defs/unit"},
            "host": {"type": "string", "maxLength": 3, **unenforceable},
            "code": {"type": "string", "pattern": "^[0-9]+$"},
        },
        "required": ["pattern"],
        "$defs": {"unit": {"enum": ["C", "F"]}},
    }
    good = {"pattern": "C", "host": "a.b", "code": "12"}
    assert allows_arguments(json.dumps(good), schema)
    for change in ({"pattern": "K"}, {"host": 1}, {"host": "long"}, {"code": "x"}, {"other": 1}):
        assert not allows_arguments(json.dumps(good | change), schema)
    assert not allows_arguments("{}", schema)
    with pytest.raises(QuantmeshError, match="f's schema cannot be enforced"):
        allows_arguments("{}", schema, strict=True)


def test_a_property_that_is_no_schema_costs_the_others_nothing():
    schema = {"properties": {"a": "string", "b": {"enum": [1]}}}
    assert allows_arguments('{"a": 2, "b": 1}', schema)
    assert not allows_arguments('{"a": 2, "b": 2}', schema)


def test_a_relaxed_key_pattern_does_not_forbid_its_keys():
    schema = {"patternProperties": {LOOKAHEAD: {}}, "additionalProperties": False, "required": []}
    assert allows_arguments('{"a": 1}', schema)


def test_wide_constraints_are_followed_to_the_end():
    labels = [f"label {n * 7919}" for n in range(2500)]
    assert allows(labels[2345], choice=labels)
    assert not allows("label 1", choice=labels)
    assert allows("", choice=["", 'é"\n'])
    assert allows('é"\n', choice=["", 'é"\n'])
    assert allows(json.dumps(labels[2345]), json={"enum": labels})
    wide = {"type": "object", "properties": {f"p{n}": {"type": "string"} for n in range(600)}}
    assert allows('{"p3": "", "p599": ""}', json=wide)


@pytest.mark.parametrize(
    "schema",
    [
        {"patternProperties": {"^a$": {"minimum": 1}}, "additionalProperties": False},
        {
            "patternProperties": {"^(a|b)$": {"minimum": 1}},
            "properties": {"a": {}, "b": {}},
            "additionalProperties": False,
        },
        {"patternProperties": {"^a": {"minimum": 1}}, "additionalProperties": False},
        {"patternProperties": {"^b": False, "^a": {"minimum": 1}}},
        {"patternProperties": {"": False}},
    ],
)
def test_pattern_properties_lead_to_no_dead_end(schema):
    schema = {"type": "object", "properties": {"a": {"type": "integer"}}} | schema
    for value in ({}, {"a": 1}, {"a": 0}, {"a": 1, "b": 1}, {"a": 1, "ab": 1}, {"a": 1, "b": 1, "c": 1}):
        assert allows(json.dumps(value), json=schema) == jsonschema.Draft202012Validator(schema).is_valid(value)


@pytest.mark.parametrize("kind", ["integer", "number"])
@pytest.mark.parametrize(("least", "most"), [(-(2**63), 2**63 - 1), (0, 2**64 - 1), (-1e308, 1e308), (-9, 2**53 + 3)])
def test_the_bounds_of_machine_types_work(kind, least, most):
    schema = {"type": kind, "minimum": least, "maximum": most}
    for value in (0, -5, 2**53, -(2**62), 2**62, int(least) - 1, int(most) + 1):
        assert allows(str(value), json=schema) == jsonschema.Draft202012Validator(schema).is_valid(value)


@pytest.mark.parametrize(
    ("structure", "cause"),
    [
        ({"json": {"type": "string", "pattern": "(a"}}, r"unclosed group, in the pattern \(a"),
        ({"json": {"type": "string", "pattern": LOOKAHEAD}}, "look-around"),
        ({"regex": "a{2,1}"}, "invalid repetition count range"),
        ({"regex": r"a[^\s\S]"}, "no text matches it"),
        ({"json": {"enum": [2**53 + 1]}}, "9007199254740993 in enum has too many digits"),
        ({"grammar": "root ::= other"}, "neither Lark.*nor GBNF"),
        ({"structural_tag": "a"}, "structural_tag is not supported"),
    ],
)
def test_a_refusal_comes_before_any_output_and_gives_the_cause(structure, cause):
    with pytest.raises(QuantmeshError, match=cause):
        plan(MODEL, GenerationRequest(["a"], {"structured_outputs": structure}))
