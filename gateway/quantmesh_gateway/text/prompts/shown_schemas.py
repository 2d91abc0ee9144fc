"""Shows the model the whole schema that its calls are held to.

Most chat templates write a tool as JSON. The others write a declaration of their own, from a few keywords in a few
places, and drop the rest. Those get a schema without references, and what they would drop is added to a description.
"""

import functools
import itertools
from collections.abc import Callable, Collection
from typing import Any

from quantmesh_gateway.text.json_grammar import references, string_grammars
from quantmesh_gateway.text.json_grammar.references import Json
from quantmesh_gateway.text.replies.writer import to_json

# The way from a function's parameters to a schema inside them: "properties" or "items" for each step.
_Path = tuple[str, ...]

_DEEPEST_SHOWN = 4  # steps; anything deeper goes into a description
_DEEPEST_INLINED = 24  # levels of subschemas
_MOST_MERGED = 16  # parts of an allOf
_LONG_NAME = "probe_name_" * 6  # gpt-oss's template drops an array's items if their text is long.
_TEXT = {"type": "string", "description": ""}
_TYPES = ("string", "integer", "number", "boolean", "array", "object", "null")
_TYPE_NAMES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
_PARTS = {"object": "additionalProperties", "array": "items"}
_NUMERIC = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems")
# A template shows a keyword if these two values give different prompts.
_SAMPLES: dict[str, tuple[Any, Any]] = {
    "type": ("integer", "boolean"),
    "nullable": (True, False),
    "enum": ([f"{_LONG_NAME}a"], [f"{_LONG_NAME}b"]),
    "required": ([_LONG_NAME], []),
    "properties": ({f"{_LONG_NAME}a": _TEXT}, {f"{_LONG_NAME}b": _TEXT}),
    **dict.fromkeys(("description", "pattern", "format"), (f"{_LONG_NAME}a", f"{_LONG_NAME}b")),
    **dict.fromkeys((*_NUMERIC, *_COUNTS), (7, 8)),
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
        self._words = words
        self._least = functools.cache(self._probe_least)
        self._shows = functools.cache(self._probe_keyword)
        self._shows_name = functools.cache(self._probe_name)

    def fit(self, function: Json) -> Json:
        if "parameters" not in function or self._shows_json:
            return function
        root = function["parameters"]
        inliner = _Inliner(root)
        given, hidden = self._split(inliner.inline(root) | {"type": "object"}, ())
        if inliner.is_incomplete:
            hidden |= {key: root[key] for key in references.DEFINITIONS if key in root}
        given.setdefault("properties", {})
        if isinstance(hidden.get("properties"), dict) and self._shows(("properties",), "string", "description"):
            for name in [name for name in hidden["properties"] if name in given["properties"]]:
                note = f"Its JSON Schema also has: {to_json(hidden['properties'].pop(name))}"
                given["properties"][name] = _with_note(given["properties"][name], note)
        if not hidden.get("properties"):
            hidden.pop("properties", None)
        function = function | {"parameters": given}
        return (
            _with_note(function, f"The JSON Schema of its arguments also has: {to_json(hidden)}")
            if hidden
            else function
        )

    @functools.cached_property
    def _shows_json(self) -> bool:
        """Tells whether a schema can stay as it is. That is also so if nothing can be learned from the template."""
        definitions = {"$defs": {"a": {"const": "probe1"}}}
        inner = {"anyOf": [{"$ref": "#/$defs/a"}], "items": {"properties": {"type": {"const": "probe2"}}}}
        properties = {"a": inner, "b": {"type": ["string", "null"]}, "c": True}
        nested = self._render({"type": "object", "properties": properties, **definitions})
        is_whole = "probe1" in nested and "probe2" in nested and "probe1" in self._render(definitions)
        return is_whole or not self._render(self._nested(("properties",), _TEXT))

    def _probe_least(self, kind: str) -> Json:
        """Finds the least that the template needs of a schema of some type."""
        empty_parts: Json = {_PARTS[kind]: {}} if kind in _PARTS else {}
        for typed, described, parts in itertools.product(
            ({"type": kind}, {}), ({}, {"description": ""}), ({}, empty_parts)
        ):
            least: Json = {**typed, **described, **parts}
            if self._render({"type": "object", "properties": {"a": least}}):
                return least
        return {"type": kind}

    def _nested(self, path: _Path, schema: Json) -> Json:
        for step in reversed(path):
            if step == "items":
                schema = self._least("array") | {"items": schema}
            else:
                schema = self._least("object") | {"properties": {_LONG_NAME: schema}}
        return schema

    def _probe_keyword(self, path: _Path, kind: str, keyword: str) -> bool:
        base = self._least(kind) | ({"properties": {_LONG_NAME: _TEXT}} if kind == "object" else {})
        first, second = (self._render(self._nested(path, base | {keyword: value})) for value in _SAMPLES[keyword])
        return bool(first and second) and first != second

    def _probe_name(self, path: _Path, name: str) -> bool:
        """Gemma 4's template drops a property that is called `type` or `description`."""
        schemas = (self._least("object") | {"properties": {name: self._least(kind)}} for kind in _SAMPLES["type"])
        first, second = (self._render(self._nested(path, schema)) for schema in schemas)
        return first != second

    def _split(self, original: Any, path: _Path) -> tuple[Json, Json]:
        """Gives the schema for the template, and the keywords that the template will not show."""
        schema = _with_one_type(original if isinstance(original, dict) else {} if original else {"not": {}})
        kind = schema.get("type")
        if kind not in _TYPES:
            kind = "any"
        given = dict(self._least(kind))
        hidden: Json = {}
        for keyword, value in schema.items():
            if keyword == "type":
                if path and (given.get("type") != value or not self._shows(path, "string", "type")):
                    hidden["type"] = value
            elif keyword == "properties" and kind == "object" and isinstance(value, dict):
                given[keyword], inner_hidden = self._split_properties(value, path)
                hidden |= {keyword: inner_hidden} if inner_hidden else {}
            elif keyword == "items" and kind == "array" and isinstance(value, dict) and len(path) < _DEEPEST_SHOWN:
                given[keyword], inner_hidden = self._split(value, (*path, "items"))
                hidden |= {keyword: inner_hidden} if inner_hidden else {}
            elif keyword in _UNIMPORTANT or (keyword, value) == ("additionalProperties", False):
                # gpt-oss's template joins the default of an enum to a text.
                if keyword != "default" or "enum" not in schema or isinstance(value, str):
                    given[keyword] = value
            elif _is_like_sample(keyword, value) and self._shows(path, kind, keyword):
                given[keyword] = value
            elif value not in ([], ""):
                hidden[keyword] = value
        return given, hidden

    def _split_properties(self, properties: Json, path: _Path) -> tuple[Json, Json]:
        if len(path) >= _DEEPEST_SHOWN or not self._shows(path, "object", "properties"):
            return {}, properties
        given: Json = {}
        hidden: Json = {}
        for name, schema in properties.items():
            if name in self._words and not self._shows_name(path, name):
                hidden[name] = schema
                continue
            given[name], inner_hidden = self._split(schema, (*path, "properties"))
            if inner_hidden:
                hidden[name] = inner_hidden
        return given, hidden


class _Inliner:
    """Replaces references by what they point to, as far as that keeps the schema finite and small."""

    def __init__(self, root: Json) -> None:
        self._root = root
        self._room = 10_000 + 4 * len(to_json(root))  # the characters that may still be copied
        self.is_incomplete = False

    def inline(self, schema: Any, depth: int = 0, open_references: tuple[str, ...] = ()) -> Any:
        if not isinstance(schema, dict):
            return schema
        schema = references.without(schema, *references.DEFINITIONS)
        inlined = references.map_subschemas(schema, lambda inner: self.inline(inner, depth + 1, open_references))
        parts = inlined.pop("allOf") if isinstance(inlined.get("allOf"), list) else []
        if "$ref" in schema:
            reference = str(schema["$ref"])
            may_follow = depth < _DEEPEST_INLINED and self._room > 0 and reference not in open_references
            target = references.resolve(self._root, reference) if may_follow and reference.startswith("#/") else None
            if target is None:
                self.is_incomplete = True
            else:
                self._room -= len(to_json(target))
                del inlined["$ref"]
                parts.insert(0, self.inline(target, depth + 1, (*open_references, reference)))
        unmerged = parts[_MOST_MERGED:]
        for part in parts[:_MOST_MERGED]:
            merged = references.merge(inlined, part) if isinstance(part, dict | bool) else None
            if isinstance(merged, dict) and "allOf" not in merged:
                inlined = merged
            else:
                unmerged.append(part)
        return inlined | {"allOf": unmerged} if unmerged else inlined


def _with_one_type(schema: Json) -> Json:
    """Says "or null" with `nullable`, a constant with `enum`, and a type that is implied with `type`."""
    for keyword in ("anyOf", "oneOf"):
        if isinstance(branches := schema.get(keyword), list):
            others = [each for each in branches if not isinstance(each, dict) or each.get("type") != "null"]
            if len(others) == 1 and isinstance(others[0], dict):
                merged = references.merge(references.without(schema, keyword), others[0])
                if isinstance(merged, dict):
                    return _with_one_type(merged | ({"nullable": True} if len(branches) > 1 else {}))
    if isinstance(kinds := schema.get("type"), list) and len(others := [k for k in kinds if k != "null"]) == 1:
        schema = schema | {"type": others[0]} | ({"nullable": True} if len(kinds) > 1 else {})
    if "const" in schema:
        schema = references.without(schema, "const") | {"enum": [schema["const"]]}
    if "type" not in schema:
        values = schema["enum"] if isinstance(schema.get("enum"), list) else []
        implied = {_TYPE_NAMES.get(type(value), "null") for value in values}
        implied |= {kind for keyword, kind in (("properties", "object"), ("items", "array")) if keyword in schema}
        if len(implied) == 1:
            return schema | {"type": implied.pop()}
    return schema


def _is_like_sample(keyword: str, value: Any) -> bool:
    """A template may fail on a value of another type than the one that it was tried with."""
    if keyword not in _SAMPLES or keyword == "properties":
        return False
    sample = _SAMPLES[keyword][0]
    if isinstance(sample, list):
        return isinstance(value, list) and all(isinstance(each, str) for each in value)
    return isinstance(value, int | float if keyword in _NUMERIC else type(sample))


def _with_note(described: Json, note: str, separator: str = " ") -> Json:
    description = described.get("description")
    return described | {"description": f"{description}{separator}{note}" if description else note}
