"""Shows the model the whole schema that its calls are held to.

Most chat templates write a tool as JSON. The others write a declaration of their own, from a few keywords in a few
places, and drop the rest. Those get a schema without references, and what they would drop is added to a description.
"""

import functools
import itertools
from collections.abc import Callable, Collection
from typing import Any

from quantmesh_gateway.text.json_grammar import references, string_grammars
from quantmesh_gateway.text.json_grammar.references import NUMERIC_BOUNDS, Json
from quantmesh_gateway.text.prompts.plain_schemas import Inliner, with_one_type
from quantmesh_gateway.text.replies.writer import to_json

# A path leads from a function's parameters to a schema inside them. Each step is "properties" or "items".
_Path = tuple[str, ...]

# Anything that is more steps deep than this goes into a description.
_MAX_SHOWN_DEPTH = 4
# The probes use a long name, because gpt-oss's template drops an array's items if their text is long.
_LONG_NAME = "probe_name_" * 6
_TEXT = {"type": "string", "description": ""}
_TYPES = ("string", "integer", "number", "boolean", "array", "object", "null")
_CONTENT_KEYWORDS = {"object": "additionalProperties", "array": "items"}
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems")
# A template shows a keyword if these two values give different prompts.
_SAMPLES: dict[str, tuple[Any, Any]] = {
    "type": ("integer", "boolean"),
    "nullable": (True, False),
    "enum": ([f"{_LONG_NAME}a"], [f"{_LONG_NAME}b"]),
    "required": ([_LONG_NAME], []),
    "properties": ({f"{_LONG_NAME}a": _TEXT}, {f"{_LONG_NAME}b": _TEXT}),
    **dict.fromkeys(("description", "pattern", "format"), (f"{_LONG_NAME}a", f"{_LONG_NAME}b")),
    **dict.fromkeys((*NUMERIC_BOUNDS, *_COUNTS), (7, 8)),
}
# A declaration need not show these: they hold the model to nothing that it would otherwise do.
_UNIMPORTANT = (references.ANNOTATIONS - {"description"}) | {"$id", "$anchor", "discriminator"}


def without_grammars(function: Json) -> Json:
    """Takes each string's grammar out of the schema. In the description it is readable, with no escapes."""
    definitions = []

    def stripped(schema: Any) -> Any:
        if not isinstance(schema, dict):
            return schema
        if isinstance(grammar := schema.get(string_grammars.KEYWORD), dict):
            definitions.append(str(grammar.get("definition", "")))
        return references.map_subschemas(references.without(schema, string_grammars.KEYWORD), stripped)

    parameters = stripped(function.get("parameters"))
    for definition in definitions:
        if definition not in str(function.get("description", "")):
            function = _with_note(function, f"A string must match this grammar:\n{definition}", "\n\n")
    return function | {"parameters": parameters} if definitions else function


class SchemaView:
    """What one template shows of a schema, found out when it first matters.

    `render` gives the prompt for a function's parameters, or "" if the template refuses. `words` are those that the
    template may treat specially as a property's name.
    """

    def __init__(self, render: Callable[[Json], str], words: Collection[str]) -> None:
        self._render = render
        self._special_words = words
        self._minimal_schema = functools.cache(self._probe_minimal_schema)
        self._shows = functools.cache(self._probe_keyword)
        self._shows_name = functools.cache(self._probe_name)

    def fit(self, function: Json) -> Json:
        """Gives the function with a schema that the template shows, and with the rest in its descriptions."""
        if "parameters" not in function or self._shows_json:
            return function
        root = function["parameters"]
        inliner = Inliner(root)
        shown, hidden = self._split(inliner.inline(root) | {"type": "object"}, ())
        if inliner.is_incomplete:
            hidden |= {key: root[key] for key in references.DEFINITIONS if key in root}
        shown.setdefault("properties", {})
        if isinstance(hidden.get("properties"), dict) and self._shows(("properties",), "string", "description"):
            _describe_in_place(shown["properties"], hidden["properties"])
        if not hidden.get("properties"):
            hidden.pop("properties", None)
        function = function | {"parameters": shown}
        if hidden:
            function = _with_note(function, f"The JSON Schema of its arguments also has: {to_json(hidden)}")
        return function

    @functools.cached_property
    def _shows_json(self) -> bool:
        """Tells whether a schema can stay as it is. That is also so if nothing can be learned from the template."""
        definitions = {"$defs": {"a": {"const": "probe1"}}}
        inner = {"anyOf": [{"$ref": "#/$defs/a"}], "items": {"properties": {"type": {"const": "probe2"}}}}
        properties = {"a": inner, "b": {"type": ["string", "null"]}, "c": True}
        nested = self._render({"type": "object", "properties": properties, **definitions})
        is_whole = "probe1" in nested and "probe2" in nested and "probe1" in self._render(definitions)
        return is_whole or not self._render(self._at_path(("properties",), _TEXT))

    def _probe_minimal_schema(self, kind: str) -> Json:
        """Finds the least that the template needs of a schema of some type."""
        empty_parts: Json = {_CONTENT_KEYWORDS[kind]: {}} if kind in _CONTENT_KEYWORDS else {}
        for typed, described, parts in itertools.product(
            ({"type": kind}, {}), ({}, {"description": ""}), ({}, empty_parts)
        ):
            minimal: Json = {**typed, **described, **parts}
            if self._render({"type": "object", "properties": {"a": minimal}}):
                return minimal
        return {"type": kind}

    def _at_path(self, path: _Path, schema: Json) -> Json:
        """Makes a function's parameters that have the schema at the end of the path."""
        for step in reversed(path):
            if step == "items":
                schema = self._minimal_schema("array") | {"items": schema}
            else:
                schema = self._minimal_schema("object") | {"properties": {_LONG_NAME: schema}}
        return schema

    def _probe_keyword(self, path: _Path, kind: str, keyword: str) -> bool:
        base = self._minimal_schema(kind) | ({"properties": {_LONG_NAME: _TEXT}} if kind == "object" else {})
        first, second = (self._render(self._at_path(path, base | {keyword: value})) for value in _SAMPLES[keyword])
        return bool(first and second) and first != second

    def _probe_name(self, path: _Path, name: str) -> bool:
        """Tells whether a property of this name is shown. Gemma 4's template drops `type` and `description`."""
        schemas = (
            self._minimal_schema("object") | {"properties": {name: self._minimal_schema(kind)}}
            for kind in _SAMPLES["type"]
        )
        first, second = (self._render(self._at_path(path, schema)) for schema in schemas)
        return first != second

    def _split(self, original: Any, path: _Path) -> tuple[Json, Json]:
        """Gives the schema for the template, and the keywords that the template will not show."""
        if not isinstance(original, dict):
            original = {} if original else {"not": {}}
        schema = with_one_type(original)
        kind = schema.get("type")
        if kind not in _TYPES:
            kind = "any"
        shown = dict(self._minimal_schema(kind))
        hidden: Json = {}
        for keyword, value in schema.items():
            if keyword == "type":
                if path and (shown.get("type") != value or not self._shows(path, "string", "type")):
                    hidden["type"] = value
            elif keyword == "properties" and kind == "object" and isinstance(value, dict):
                shown[keyword], inner_hidden = self._split_properties(value, path)
                if inner_hidden:
                    hidden[keyword] = inner_hidden
            elif keyword == "items" and kind == "array" and isinstance(value, dict) and len(path) < _MAX_SHOWN_DEPTH:
                shown[keyword], inner_hidden = self._split(value, (*path, "items"))
                if inner_hidden:
                    hidden[keyword] = inner_hidden
            elif keyword in _UNIMPORTANT or (keyword, value) == ("additionalProperties", False):
                # gpt-oss's template joins the default of an enum to a text.
                if keyword != "default" or "enum" not in schema or isinstance(value, str):
                    shown[keyword] = value
            elif _is_like_sample(keyword, value) and self._shows(path, kind, keyword):
                shown[keyword] = value
            elif value not in ([], ""):
                hidden[keyword] = value
        return shown, hidden

    def _split_properties(self, properties: Json, path: _Path) -> tuple[Json, Json]:
        if len(path) >= _MAX_SHOWN_DEPTH or not self._shows(path, "object", "properties"):
            return {}, properties
        shown: Json = {}
        hidden: Json = {}
        for name, schema in properties.items():
            if name in self._special_words and not self._shows_name(path, name):
                hidden[name] = schema
                continue
            shown[name], inner_hidden = self._split(schema, (*path, "properties"))
            if inner_hidden:
                hidden[name] = inner_hidden
        return shown, hidden


def _is_like_sample(keyword: str, value: Any) -> bool:
    """Tells whether a value has the type that the template was tried with. It may fail on any other."""
    if keyword not in _SAMPLES or keyword == "properties":
        return False
    sample = _SAMPLES[keyword][0]
    if isinstance(sample, list):
        return isinstance(value, list) and all(isinstance(item, str) for item in value)
    return isinstance(value, int | float if keyword in NUMERIC_BOUNDS else type(sample))


def _describe_in_place(shown_properties: Json, hidden_properties: Json) -> None:
    """Moves what is hidden of each shown property into that property's own description."""
    for name in list(hidden_properties):
        if name in shown_properties:
            note = f"Its JSON Schema also has: {to_json(hidden_properties.pop(name))}"
            shown_properties[name] = _with_note(shown_properties[name], note)


def _with_note(described: Json, note: str, separator: str = " ") -> Json:
    description = described.get("description")
    return described | {"description": f"{description}{separator}{note}" if description else note}
