"""Arguments that are not JSON are held to their schema, and typed by it."""

import json

import jsonschema
import numpy as np
import pytest

from quantmesh import QuantmeshError
from quantmesh_gateway.text.replies import arguments as argument_reader
from quantmesh_gateway.text.replies.writer import write_calls
from quantmesh_infer.engine.sampling.grammars import Grammars
from quantmesh_protos.v1.worker_pb2 import Output
from tests.support.replies import END, real_model, start, written

NAMES = ["Qwen3-Coder", "GLM-4.7-Flash", "deepseek-ai-DeepSeek-V4", "google-gemma-4-31B-it", "LFM2.5-8B-A1B"]
TREE = {"type": "object", "properties": {"twigs": {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 2}}}
SCHEMA = {
    "type": "object",
    "properties": {
        "size": {"type": "integer", "minimum": 1, "maximum": 9},
        "kind": {"enum": ["a b", "\u00e9", None]},
        "limit": {"anyOf": [{"type": "number"}, {"type": "null"}]},
        "tree": {"$ref": "#/$defs/tree"},
        "on": {"type": "boolean"},
    },
    "required": ["size", "kind"],
    "$defs": {"tree": TREE | {"additionalProperties": False}},
    "additionalProperties": False,
}


def tools(schema, strict=True):
    return [{"type": "function", "function": {"name": "f", "parameters": schema, "strict": strict}}]


def round_trip(name, arguments, schema, strict=True):
    """Gives the arguments as they come back from a call, or None if the grammar bars them."""
    model = real_model(name)
    text = write_calls(model.encoder.chat_template.traits.call_format, [{"name": "f", "arguments": arguments}])
    output = written(model, text, tools=tools(schema, strict), tool_choice="required", reasoning_effort="none")
    return output and json.loads(output.tool_calls[0]["function"]["arguments"])


@pytest.mark.parametrize("name", NAMES)
def test_the_grammar_takes_what_the_schema_does_in_any_order(name):
    good = {"on": False, "kind": "a b", "tree": {"twigs": [{"twigs": []}, {}]}, "limit": None, "size": 9}
    for changes in (
        {},
        {"kind": None},
        {"limit": -1.5e-7},
        {"size": 10},
        {"kind": "c"},
        {"on": 1},
        {"other": 1},
        {"tree": {"twigs": [1]}},
    ):
        given = good | changes
        assert round_trip(name, given, SCHEMA) == (
            given if jsonschema.Draft202012Validator(SCHEMA).is_valid(given) else None
        )
    assert round_trip(name, {"size": 1}, SCHEMA) is None
    assert round_trip(name, {}, {"type": "object", "properties": {}}) == {}


@pytest.mark.parametrize("name", NAMES)
def test_a_string_stays_a_string_and_other_values_are_typed(name):
    schema = {"properties": {"a": {"type": "string"}, "b": {"type": ["string", "null"]}, "c": {}}}
    for given in ({"a": "1", "b": "[2]", "c": [3, "x"]}, {"a": "null", "b": None, "c": "C:\\new"}):
        assert round_trip(name, given, schema) == given
    assert round_trip(name, {"any-key": {"x": 1}}, {"type": "object"}) == {"any-key": {"x": 1}}


@pytest.mark.parametrize("name", NAMES)
def test_only_a_strict_tool_is_refused_for_what_cannot_be_enforced(name):
    schema = {"properties": {"a": {"type": "string", "format": "email"}}}
    assert round_trip(name, {"a": "aa"}, schema, strict=False) == {"a": "aa"}
    with pytest.raises(QuantmeshError, match=r"f's schema cannot be enforced.*format"):
        round_trip(name, {"a": "aa"}, schema)


@pytest.mark.parametrize(
    "name", [*NAMES, "MiniMax-M3", "openai-gpt-oss-120b", "meta-llama-Llama-3.1-8B-Instruct", "muse-glimmer"]
)
def test_whatever_the_grammar_allows_is_parsed_as_valid_calls(name):
    model = real_model(name)
    random = np.random.default_rng(0)
    finished = 0
    grammars = Grammars(model.vocabulary())
    for _ in range(8):
        generation = start(model, tools=tools(SCHEMA), tool_choice="required", parallel_tool_calls=False)
        matcher = grammars.start(generation.group.grammar)
        arguments = ""
        token = None
        for _ in range(1500):
            allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8))
            token = END if END in allowed else int(random.choice(allowed))
            piece = generation.advance(Output(token_id=token, finish_reason="stop" * (token == END)))
            arguments += "".join(call.arguments for call in piece.tool_calls)
            if token == END:
                assert piece.finish_reason == "tool_calls", model.encoder.decode(
                    generation.to_submit().resumed_token_ids
                )
                jsonschema.validate(json.loads(arguments), SCHEMA)
                finished += 1
                break
            assert matcher.consume_token(token), matcher.get_error()
    assert finished > 2


def test_the_random_walks_catch_a_parser_that_leaves_every_value_a_string(monkeypatch):
    monkeypatch.setattr(argument_reader, "raw_to_json", lambda text, _types: json.dumps(text))
    with pytest.raises(jsonschema.ValidationError):
        test_whatever_the_grammar_allows_is_parsed_as_valid_calls("Qwen3-Coder")
