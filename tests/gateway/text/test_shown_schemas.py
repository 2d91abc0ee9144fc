"""Each real template shows the model the schema that its calls are held to."""

import enum
import json
from typing import Literal

import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from quantmesh import QuantmeshError
from quantmesh_gateway.text.prompts.shown_schemas import SchemaView
from tests.support import fuzz
from tests.support.templates import (
    ASK,
    GEMMA_4,
    QWEN,
    by_transformers,
    every_template,
    prompt,
)

# These write a declaration of their own. Most templates write JSON.
DECLARING = {GEMMA_4, "openai-gpt-oss-120b", "CohereForAI-c4ai-command-r-plus-tool_use", "Qwen3-Coder"}


class Unit(enum.StrEnum):
    CELSIUS = "WORDcelsius"
    KELVIN = "WORDkelvin"


class Place(pydantic.BaseModel):
    WORDcity: str = pydantic.Field(description="WORDnamed", pattern="^WORDpattern")
    WORDfloor: int = pydantic.Field(3, le=73519)
    type: Literal["WORDhouse"]


class Tree(pydantic.BaseModel):
    WORDchildren: list["Tree"]


class Other(pydantic.BaseModel):
    WORDother: tuple[Literal["WORDfirst"], int]


class Arguments(pydantic.BaseModel):
    WORDplace: Place
    WORDplaces: list[Place] | None = None
    WORDunit: Unit | None = None
    WORDtree: Tree
    WORDeither: Other | Literal[73520, 73521]
    WORDmap: dict[str, Literal["WORDvalue"]]
    description: Literal["WORDshort", "WORDlong"]


ODD = {
    "properties": {
        "WORDany": True,
        "WORDuntyped": {},
        "WORDlist": {"type": "array"},
        "WORDtypes": {"type": ["string", "integer"], "maxLength": 73522},
        "WORDmixed": {"enum": ["WORDone", 73523, None], "default": 73523},
        "WORDboth": {"allOf": [{"type": "object", "properties": {"WORDa": {}}}, {"properties": {"WORDb": {}}}]},
        "WORDsame": {"$ref": "#/properties/WORDboth"},
    },
    "anyOf": [{"required": ["WORDany"]}, {"properties": {"WORDroot": {"type": "object"}}}],
}


def shown(name, parameters):
    return prompt(name, [ASK], [{"function": {"name": "f", "parameters": parameters}}])


def words(value):
    """Gives the names, values and bounds that the schemas above have marked."""
    if isinstance(value, dict):
        return {word for key, inner in value.items() if key not in ("title", "$ref") for word in words([key, inner])}
    if isinstance(value, list):
        return {word for inner in value for word in words(inner)}
    return {str(value).lstrip("^")} if "WORD" in str(value) or str(value).startswith("735") else set()


@pytest.mark.parametrize("name", every_template(DECLARING))
def test_every_name_value_and_bound_is_in_the_prompt(name):
    for schema in (Arguments.model_json_schema(), ODD, Tree.model_json_schema()):
        text = shown(name, schema)
        assert words(schema)
        assert {word for word in words(schema) if word not in text} == set()


def test_a_reference_is_declared_as_if_it_were_written_out():
    place = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    referring = {"type": "object", "properties": {"place": {"$ref": "#/$defs/Place"}}, "$defs": {"Place": place}}
    tools = [
        {
            "type": "function",
            "function": {"name": "f", "parameters": {"type": "object", "properties": {"place": place}}},
        }
    ]
    assert shown(GEMMA_4, referring) == by_transformers(GEMMA_4, [ASK], tools)


def test_a_template_that_writes_json_gets_the_schema_as_it_is():
    assert json.dumps(Arguments.model_json_schema()) in shown(QWEN, Arguments.model_json_schema())


def test_references_that_double_at_each_level_do_not_fill_the_prompt():
    levels = {
        f"level{depth}": {
            "type": "object",
            "properties": {side: {"$ref": f"#/$defs/level{depth + 1}"} for side in "ab"},
        }
        for depth in range(40)
    }
    text = shown(GEMMA_4, {"$ref": "#/$defs/level0", "$defs": levels | {"level40": {"const": "WORDlast"}}})
    assert "WORDlast" in text
    assert len(text) < 50_000


@pytest.mark.parametrize("name", [QWEN, GEMMA_4])
def test_a_grammar_is_shown_once_and_outside_the_schema(name):
    grammar = {"syntax": "regex", "definition": "WORD[0-9]+"}
    parameters = {"properties": {"input": {"type": "string", "x-grammar": grammar}}}
    for description in ("Does", "It takes WORD[0-9]+"):
        text = prompt(name, [ASK], [{"function": {"name": "f", "description": description, "parameters": parameters}}])
        assert (text.count("WORD[0-9]+"), text.count("x-grammar")) == (1, 0)


SCHEMAS_TO_DAMAGE = [Arguments.model_json_schema(), ODD]


@fuzz.examples(60)
@given(st.data())
def test_a_damaged_schema_still_renders(data):
    schema = fuzz.damaged(data, data.draw(st.sampled_from(SCHEMAS_TO_DAMAGE)))
    assert "ASK" in shown(data.draw(st.sampled_from(sorted(DECLARING))), schema)


def test_the_damaged_schemas_catch_a_schema_that_is_not_fitted_to_its_template(monkeypatch):
    monkeypatch.setattr(SchemaView, "fit", lambda _view, function: function)
    fuzz.assert_finds(QuantmeshError, test_a_damaged_schema_still_renders)
