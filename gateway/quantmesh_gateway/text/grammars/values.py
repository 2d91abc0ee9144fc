"""Writes the grammar of values in Python's syntax, in Gemma's, and as nested XML elements. This runs in the sandbox."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from quantmesh_gateway.text.grammars.rules import FREE_TEXT, NO_TEXT, ReplyRules
from quantmesh_gateway.text.json_grammar import schemas, string_grammars, string_rules
from quantmesh_gateway.text.json_grammar.json_rules import TRACKED_MEMBERS, any_order
from quantmesh_gateway.text.json_grammar.references import NUMERIC_BOUNDS, Json
from quantmesh_gateway.text.replies.formats import ParameterFormat
from quantmesh_gateway.text.replies.function_schema import ANYTHING, FunctionSchema
from quantmesh_gateway.text.replies.patterns import GAP, GEMMA_QUOTE, escape
from quantmesh_gateway.text.replies.syntax import ANY_KEY, GEMMA_KEY, ITEM, NUMBER, PYTHON_STRING, QUOTES, python_text

T = TypeVar("T")
# This takes a member's key, or None for any key that is not declared, and its schema. It gives the member's rule.
MemberWriter = Callable[[str | None, Any], str]

_CONSTANTS = {"boolean": "/true|false|True|False/", "null": "/null|None/"}
_INTEGER = "/-?(0|[1-9][0-9]{0,63})/"
_COMMA = f"/,{GAP}/"
_STRING_CONSTRAINTS = {"pattern", "minLength", "maxLength", string_grammars.KEYWORD}


def key_pattern(key: str | None) -> str:
    return ANY_KEY if key is None else escape(key)


def mark_written(bit: int, key: str | None) -> str:
    """Gives a rule's bit mask after a member, with the condition that the member has not been written before.

    An undeclared key, or one beyond the mask's width, leaves the mask as it is.
    """
    return f"set_bit({bit}) %if bit_clear({bit})" if key is not None and bit < TRACKED_MEMBERS else "_"


def all_bits_set(count: int) -> str:
    """Gives the condition that the first `count` members have been written."""
    return f"is_ones([0:{count}])" if count else "true"


class ValueWriter:
    """Writes the values of one function's arguments as expressions of Lark."""

    def __init__(self, parameters: ParameterFormat, rules: ReplyRules, schema: FunctionSchema) -> None:
        self._format = parameters
        self._rules = rules
        self._schema = schema
        self._lark = rules.compiler.lark
        # A schema may refer to itself, so its rule gets a name before it is written.
        self._rule_by_schema: dict[str, str] = {}

    def all_members(self, branch: Json) -> list[tuple[str | None, Any]]:
        """Lists an object's keys with their schemas. The required ones come first, and None stands for any other."""
        members: list[tuple[str | None, Any]] = list(self._schema.properties(branch).items())
        if len(members) > TRACKED_MEMBERS:
            self._schema.refuse_if_strict(f"more than {TRACKED_MEMBERS} properties")
        if (additional := self._schema.other_properties(branch)) is not None:
            members.append((None, additional))
        return members

    def required_count(self, branch: Json) -> int:
        """Counts the required members that the grammar can keep track of."""
        return min(TRACKED_MEMBERS, self._schema.required_count(branch))

    def members(self, branch: Json, write_member: MemberWriter, separator: str) -> str:
        """Matches an object's members, in any order."""
        written = {key: write_member(key, schema) for key, schema in self.all_members(branch)}
        other = written.pop(None, "")
        return any_order(
            self._rules, list(written.values()), self.required_count(branch), other, separator, ordered=False
        )

    def raw_text(self, branch: Json) -> tuple[str, bool]:
        """Matches a string that is not escaped, and tells whether that is a terminal. A recursive grammar is not."""
        if "const" in branch:
            return (f"/{escape(branch['const'])}/" if branch["const"] else NO_TEXT), True
        return self._constrained_string(string_rules.raw_string, branch) or (FREE_TEXT, True)

    def _string_until(self, branch: Json, delimiter: str) -> str:
        """Matches a string that is not escaped, and the pattern that ends it."""
        text, is_terminal = self.raw_text(branch)
        if not is_terminal:
            return f"{text} {self._rules.by_character(delimiter)}"
        return self._rules.text_until([delimiter], text)[0]

    def literal(self, branch: Json, free_string: str = "") -> str:
        """Matches a value in Gemma's syntax or Python's. `free_string` replaces Python's unconstrained string."""
        kind = branch["type"]
        self._schema.check(branch)
        if kind == "string" and self._format.values == "gemma":
            return f"{self._lark(GEMMA_QUOTE)} {self._string_until(branch, GEMMA_QUOTE)}"
        if kind == "array":
            item = self._rule_for(branch.get("items", ANYTHING), self.literal)
            return self._rules.add(f'"[" {_items(branch, item, _COMMA)} "]"')
        if kind == "object":
            return self._rules.add(f'"{{" {self.members(branch, self._literal_member, _COMMA)} "}}"')
        if "const" in branch:
            return _constant(branch["const"])
        if kind == "string":
            return self._constrained_string(string_rules.json_string, branch) or free_string or self._python_string()
        if kind in _CONSTANTS:
            return _CONSTANTS[kind]
        if bounds := {key: branch[key] for key in NUMERIC_BOUNDS if key in branch}:
            return self._rules.add(schemas.schema_rule({"type": kind, **bounds}, self._schema.lenient))
        return f"/{NUMBER}/" if kind == "number" else _INTEGER

    def _python_string(self) -> str:
        options = [self._rules.quoted(f"/{quote}/", f"/{python_text(quote)}/") for quote in QUOTES]
        return f"({' | '.join(options)})"

    def _literal_member(self, key: str | None, schema: Any) -> str:
        if self._format.values != "gemma":
            name = f"/{PYTHON_STRING}/" if key is None else _constant(key)
        elif key is None:
            name = f"/{GEMMA_KEY}/ | {self.literal({'type': 'string'})}"
        else:
            unquoted = f"/{escape(key)}/ | " if re.fullmatch(GEMMA_KEY, key) else ""
            name = unquoted + self.literal({"type": "string", "const": key})
        return self._rules.add(f"({name}) /:{GAP}/ {self._rule_for(schema, self.literal)}")

    def element(self, key: str | None, schema: Any, prefix: str = "") -> str:
        """Matches an XML element. Inside another, the prefix of its opening tag has already been consumed."""
        name = key_pattern(key)
        opening = self._lark(f"{prefix}<$key>", key=name)
        return self._rules.add(f"{opening} {self._rule_for(schema, self._element_content)} /<\\x2f{name}>/")

    def _element_content(self, branch: Json) -> str:
        """Matches what is inside an element, and the prefix of its closing tag."""
        kind = branch["type"]
        self._schema.check(branch)
        if kind == "string":
            return self._string_until(branch, self._format.prefix)
        prefix = self._rules.until(self._format.prefix, NO_TEXT)

        def child(key: str | None, schema: Any) -> str:
            return self._rules.add(f"{self.element(key, schema)} {prefix}")

        if kind == "object":
            return f"{prefix} {self.members(branch, child, NO_TEXT)}"
        if kind == "array":
            return f"{prefix} {_items(branch, child(ITEM, branch.get('items', ANYTHING)), NO_TEXT)}"
        optional = "?" if kind == "null" else ""
        return f"({self.literal(branch)}){optional} {prefix}"

    def _constrained_string(self, write: Callable[[ReplyRules, Json], T], branch: Json) -> T | None:
        """Gives what `write` makes of a string's constraints, or None if it has none that can be enforced."""
        if not branch.keys() & _STRING_CONSTRAINTS:
            return None
        try:
            return write(self._rules, branch)
        except ValueError:
            if string_grammars.KEYWORD in branch or not self._schema.lenient:
                raise
            return None

    def _rule_for(self, schema: Any, write_branch: Callable[[Json], str]) -> str:
        """Gives the name of a rule that matches any branch of the schema."""
        text = json.dumps(schema)
        if text not in self._rule_by_schema:
            name = self._rules.new_name()
            self._rule_by_schema[text] = name
            branches: Sequence[Json] = self._schema.branches(schema) or [{"type": "null"}]
            self._rules.define(name, " | ".join(map(write_branch, branches)))
        return self._rule_by_schema[text]


def _items(array: Json, item: str, separator: str) -> str:
    min_items = array.get("minItems", 0)
    max_items = array.get("maxItems")
    if max_items == 0:
        return NO_TEXT
    count = f"{{{max(min_items, 1) - 1},{'' if max_items is None else max_items - 1}}}"
    more_items = "" if max_items == 1 else f"({separator} {item}){count}"
    return f"({item} {more_items}){'' if min_items else '?'}"


def _constant(value: Any) -> str:
    """Matches a value as JSON or Python writes it."""
    return f"/{escape(json.dumps(value, ensure_ascii=False))}|{escape(repr(value))}/"
