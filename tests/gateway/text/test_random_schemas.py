"""Random schemas, patterns and values, for which jsonschema and Python's `re` say what is valid."""

import copy
import json
import random
import re

import jsonschema
import pytest

from quantmesh_gateway.text.json_grammar import json_rules, regular_expressions, schemas
from tests.support.constraints import TEXT, matcher_of, takes

ALPHABET = 'ab/"\\\n\x01é漢🙂 1'
PATTERNS = [
    *("a", "^a", "b$", "^$", "^(a|b)*$", "^a|b$", "(^a|^é)(b$|1$)", r"^\d{1,2}$", r"^[^\s\\]+$", "^.{2,}$", "(?s)^.$"),
    *("(?i)^A(?-i:b)", r"^[\w/-]+?$", r'^["\]]', "^[é-漢]+$", r"\x01", r"^(?:\u00e9|🙂){0,2}$", r"^[^\W\d]", "^(a|)+1"),
]


def random_text(draw):
    return "".join(draw.choices(ALPHABET, k=draw.randrange(4)))


def random_schema(draw, depth=0):
    def inner():
        return random_schema(draw, depth + 1)

    def an_object():
        names = draw.sample(["a", "b", "é", "c/"], draw.randrange(4))
        rest = draw.choice([{}, {"additionalProperties": False}, {"additionalProperties": inner()}])
        required = [name for name in [*names, "d"] if draw.random() < 0.3]
        return {"type": "object", "properties": {name: inner() for name in names}, "required": required, **rest}

    def some(**keywords):
        return {key: value for key, value in keywords.items() if draw.random() < 0.4}

    leaves = [
        lambda: TEXT | some(pattern=draw.choice(PATTERNS), minLength=1, maxLength=draw.randrange(3)),
        lambda: {"type": draw.choice(["integer", "number", ["integer", "null"]])} | some(minimum=0, maximum=2),
        lambda: {"enum": draw.sample(["a", "é/", "", 1, None, True], 3)} | some(type="string"),
        lambda: draw.choice([{}, {"type": "boolean"}, {"$ref": "#/$defs/tree"}]),
    ]
    containers = [
        an_object,
        lambda: an_object() | {"minProperties": 1},
        lambda: an_object() | {"patternProperties": {"^[ab]": inner()}},
        lambda: {"type": "array"} | some(items=inner(), prefixItems=[inner(), inner()], minItems=1, maxItems=2),
        lambda: {"anyOf": [inner(), inner()]},
        lambda: {"allOf": [an_object(), an_object()]},
    ]
    return draw.choice(leaves if depth > 1 else containers + leaves * depth)()


def random_value(draw, schema, depth=0):
    """Draws a value that leans towards what the schema asks for, so that many are valid."""
    schema = schema if isinstance(schema, dict) else {}
    if branches := schema.get("anyOf") or schema.get("allOf") or schema.get("oneOf"):
        return random_value(draw, draw.choice(branches), depth)
    kind = schema.get("type") if draw.random() < 0.9 else draw.choice(["object", "array", None])
    if kind == "object" and depth < 3:
        declared = schema.get("properties", {})
        names = {*schema.get("required", []), *(name for name in declared if draw.random() < 0.6)}
        names ^= {draw.choice("abx")} if draw.random() < 0.2 else set()
        shuffled = draw.sample(sorted(names), len(names))
        return {name: random_value(draw, declared.get(name), depth + 1) for name in shuffled}
    if kind == "array" and depth < 3:
        items = [*schema.get("prefixItems", []), *[schema.get("items")] * 3]
        return [random_value(draw, item, depth + 1) for item in items[: draw.randrange(4)]]
    return random_text(draw) if kind == "string" else draw.choice(schema.get("enum", [-1, 0, 2, 2.5, None, True, "a"]))


def random_spelling(draw, value):
    text = json.dumps(value, ensure_ascii=draw.random() < 0.5, **draw.choice([{}, {"indent": 2}, {"separators": ",:"}]))
    return text.replace("/", r"\/") if draw.random() < 0.5 else text


def random_reply(draw, matcher):
    """Follows the mask, as a model does. Gives None if the reply does not end soon."""
    matcher = matcher.deep_copy()
    reply = []
    while len(reply) < 80 and not matcher.is_accepting():
        mask = matcher.compute_bitmask()
        assert not matcher.get_error(), bytes(reply)
        allowed = [byte for byte in range(255) if mask[byte // 8] >> byte % 8 & 1]
        reply += draw.choices(allowed, [30 if chr(byte) in '"]},\\ab' else 1 for byte in allowed])
        matcher.consume_token(reply[-1])
    return json.loads(bytes(reply)) if matcher.is_accepting() else None


@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_pattern_matches_as_in_python(pattern):
    draw = random.Random(0)
    matcher = matcher_of(TEXT | {"pattern": pattern})
    texts = ["", "ab", "Ab", "é1", *(random_text(draw) for _ in range(150))]
    # JSON Schema has JavaScript's $, which does not match before a last newline, and its ASCII classes.
    matches = [bool(re.search(pattern.replace("$", r"\Z"), text, re.ASCII)) for text in texts]
    assert set(matches) == {False, True}
    assert [takes(matcher, random_spelling(draw, text)) for text in texts] == matches


@pytest.mark.parametrize("count", [40, pytest.param(600, marks=pytest.mark.slow)])
def test_random_schemas_take_exactly_their_valid_values(count):
    def pattern(_validator, source, value, _schema):
        if isinstance(value, str) and not re.search(source.replace("$", r"\Z"), value, re.ASCII):
            yield jsonschema.ValidationError("no match")

    validator = jsonschema.validators.extend(jsonschema.Draft202012Validator, {"pattern": pattern})
    tree = {"type": "array", "items": {"$ref": "#/$defs/tree"}}
    verdicts = []
    for seed in range(count):
        draw = random.Random(seed)
        schema = random_schema(draw) | {"$defs": {"tree": tree}}
        try:
            strict = matcher_of(schema)
        except ValueError as error:
            assert re.search("Unsatisfiable|intersection|maxProperties", str(error)), seed  # noqa: PT017
            continue
        lenient = matcher_of(schema, lenient=True)
        # Where keywords cannot be merged, llguidance writes the rule, and takes fewer spellings.
        is_written_here = '"allOf"' not in schemas.schema_rule(copy.deepcopy(schema), True)
        for _ in range(25):
            value = random_value(draw, schema)
            text = random_spelling(draw, value)
            verdicts.append(validator(schema).is_valid(value))
            assert takes(lenient, text) == verdicts[-1] or (verdicts[-1] and not is_written_here), (seed, schema, text)
        for matcher in (strict, lenient):
            reply = random_reply(draw, matcher)
            assert reply is None or validator(schema).is_valid(reply), (seed, schema, reply)
    assert 0.2 < sum(verdicts) / len(verdicts) < 0.8


def test_the_patterns_catch_a_parser_that_ignores_flags(monkeypatch):
    character_set = regular_expressions._character_set
    monkeypatch.setattr(regular_expressions, "_character_set", lambda atom, _flags: character_set(atom, "a"))
    with pytest.raises(AssertionError):
        test_a_pattern_matches_as_in_python("(?i)^A(?-i:b)")


def test_the_random_schemas_catch_a_grammar_that_forgets_required_keys(monkeypatch):
    any_order = json_rules.any_order

    def without_required(rules, members, _required_count, *others, **options):
        return any_order(rules, members, 0, *others, **options)

    monkeypatch.setattr(json_rules, "any_order", without_required)
    with pytest.raises(AssertionError, match="required"):
        test_random_schemas_take_exactly_their_valid_values(40)
