"""Writes the grammar of values in Python's syntax, in Gemma's, and as nested elements. This runs in `sandbox.py`."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from quantmesh_gateway.text.grammars.rules import FREE_TEXT, NO_TEXT, Rules
from quantmesh_gateway.text.json_grammar import schemas, string_grammars, string_rules
from quantmesh_gateway.text.json_grammar.json_rules import TRACKED_MEMBERS, any_order
from quantmesh_gateway.text.json_grammar.references import Json
from quantmesh_gateway.text.replies.branches import ANYTHING, Schema
from quantmesh_gateway.text.replies.formats import Parameters
from quantmesh_gateway.text.replies.patterns import GAP, GEMMA_QUOTE, escape
from quantmesh_gateway.text.replies.syntax import (
    ANY_KEY,
    GEMMA_KEY,
    ITEM,
    NUMBER,
    PYTHON_STRING,
    QUOTES,
    python_text,
)

# Takes a member's key, or None for any key that is not declared, and its schema. Gives the member's rule.
MemberWriter = Callable[[str | None, Any], str]

_CONSTANTS = {"boolean": "/true|false|True|False/", "null": "/null|None/"}
_NUMERIC = ("type", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_STRING_CONSTRAINTS = {"pattern", "minLength", "maxLength", string_grammars.KEYWORD}


def key_pattern(key: str | None) -> str:
    return ANY_KEY if key is None else escape(key)


class ValueWriter:
    """Each method gives an expression of Lark."""

    def __init__(self, form: Parameters, rules: Rules, schema: Schema) -> None:
        self._form = form
        self._rules = rules
        self._schema = schema
        self._spell = rules.speller.lark
        self._names: dict[str, str] = {}  # by a schema's text, since a schema may refer to itself

    def members(self, branch: Json, write: MemberWriter, separator: str) -> str:
        """An object's members, in any order."""
        members = [write(key, inner) for key, inner in self.declared(branch).items()]
        rest = self._schema.other_properties(branch)
        other = "" if rest is None else write(None, rest)
        needed = min(TRACKED_MEMBERS, self._schema.required_count(branch))
        return any_order(self._rules, members, needed, other, separator, ordered=False)

    def declared(self, branch: Json) -> Json:
        properties = self._schema.properties(branch)
        if len(properties) > TRACKED_MEMBERS:
            self._schema.unenforced(f"more than {TRACKED_MEMBERS} properties")
        return properties

    def raw_text(self, branch: Json) -> tuple[str, bool]:
        """The text of a string that is not escaped, and whether that is a terminal. A recursive grammar is none."""
        if "const" in branch:
            return f"/{escape(branch['const'])}/" if branch["const"] else NO_TEXT, True
        return self._constrained(string_rules.raw_string, branch) or (FREE_TEXT, True)

    def string_until(self, branch: Json, ender: str) -> str:
        """A string that is not escaped, and the pattern that ends it."""
        text, is_terminal = self.raw_text(branch)
        if not is_terminal:
            return f"{text} {self._rules.by_character(ender)}"
        return self._rules.text_until([ender], text)[0]

    def literal(self, branch: Json, free_string: str = "") -> str:
        """A value in Gemma's syntax or in Python's. `free_string` replaces Python's string without constraints."""
        kind = branch["type"]
        self._schema.check(branch)
        if kind == "string" and self._form.values == "gemma":
            return f"{self._spell(GEMMA_QUOTE)} {self.string_until(branch, GEMMA_QUOTE)}"
        if kind == "array":
            inside = self._items(branch, self._any_literal(branch.get("items", ANYTHING)), f"/,{GAP}/")
            return self._rules.add(f'"[" {inside} "]"')
        if kind == "object":
            return self._rules.add(f'"{{" {self.members(branch, self._literal_member, f"/,{GAP}/")} "}}"')
        if "const" in branch:
            return _constant(branch["const"])
        if kind == "string":
            free = (self._rules.quoted(f"/{quote}/", f"/{python_text(quote)}/") for quote in QUOTES)
            return self._constrained(string_rules.json_string, branch) or free_string or f"({' | '.join(free)})"
        if kind in _CONSTANTS:
            return _CONSTANTS[kind]
        if len(bounds := {key: branch[key] for key in _NUMERIC if key in branch}) > 1:
            return self._rules.add(schemas.schema_rule(bounds, self._schema.lenient))
        return f"/{NUMBER}/" if kind == "number" else "/-?(0|[1-9][0-9]{0,63})/"

    def element(self, key: str | None, schema: Any, prefix: str = "") -> str:
        """An element. Inside another, the prefix of its opening tag has already been taken."""
        name = key_pattern(key)
        opening = self._spell(f"{prefix}<$key>", key=name)
        return self._rules.add(f"{opening} {self._named(schema, self._content)} /<\\x2f{name}>/")

    def _content(self, branch: Json) -> str:
        """What is inside an element, and the prefix of its closing tag."""
        self._schema.check(branch)
        if branch["type"] == "string":
            return self.string_until(branch, self._form.prefix)
        prefix = self._rules.until(self._form.prefix, NO_TEXT)

        def child(key: str | None, schema: Any) -> str:
            return self._rules.add(f"{self.element(key, schema)} {prefix}")

        if branch["type"] == "object":
            return f"{prefix} {self.members(branch, child, NO_TEXT)}"
        if branch["type"] == "array":
            return f"{prefix} {self._items(branch, child(ITEM, branch.get('items', ANYTHING)), NO_TEXT)}"
        value = self.literal(branch)
        return f"({value}){'?' if branch['type'] == 'null' else ''} {prefix}"

    def _constrained(self, write: Callable[[Rules, Json], Any], branch: Json) -> Any:
        """Gives what `write` makes of a string's constraints, or None if it has none that can be enforced."""
        if not branch.keys() & _STRING_CONSTRAINTS:
            return None
        try:
            return write(self._rules, branch)
        except ValueError:
            if string_grammars.KEYWORD in branch or not self._schema.lenient:
                raise
            return None

    def _named(self, schema: Any, write: Callable[[Json], str]) -> str:
        if (text := json.dumps(schema)) not in self._names:
            name = self._names[text] = self._rules.new_name()
            branches: Sequence[Json] = self._schema.branches(schema) or [{"type": "null"}]
            self._rules.define(name, " | ".join(map(write, branches)))
        return self._names[text]

    def _any_literal(self, schema: Any) -> str:
        return self._named(schema, self.literal)

    def _items(self, branch: Json, item: str, separator: str) -> str:
        least = branch.get("minItems", 0)
        most = branch.get("maxItems")
        if most == 0:
            return NO_TEXT
        count = f"{{{max(least, 1) - 1},{'' if most is None else most - 1}}}"
        more = "" if most == 1 else f"({separator} {item}){count}"
        return f"({item} {more}){'' if least else '?'}"

    def _literal_member(self, key: str | None, schema: Any) -> str:
        if self._form.values != "gemma":
            name = f"/{PYTHON_STRING}/" if key is None else _constant(key)
        elif key is None:
            name = f"/{GEMMA_KEY}/ | {self.literal({'type': 'string'})}"
        else:
            bare = f"/{escape(key)}/ | " if re.fullmatch(GEMMA_KEY, key) else ""
            name = bare + self.literal({"type": "string", "const": key})
        return self._rules.add(f"({name}) /:{GAP}/ {self._any_literal(schema)}")


def _constant(value: Any) -> str:
    return f"/{escape(json.dumps(value, ensure_ascii=False))}|{escape(repr(value))}/"
