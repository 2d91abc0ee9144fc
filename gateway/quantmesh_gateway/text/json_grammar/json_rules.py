"""Writes the grammar of the JSON values that a schema allows. This runs in the sandbox.

llguidance has a compiler for that, but its objects take their keys in one order, and its strings lack some escapes. A
model that strays from either loses a property or a character, and nobody is told. So objects, arrays and strings are
written here. llguidance gets the rest: bounded numbers, formats, and keywords that cannot be merged.
"""

import json
from collections.abc import Collection, Sequence
from typing import Any

import regex

from quantmesh_gateway.text.json_grammar import guidance, references, string_grammars
from quantmesh_gateway.text.json_grammar.references import NUMERIC_BOUNDS, Json, Schema
from quantmesh_gateway.text.json_grammar.rule_set import RuleSet
from quantmesh_gateway.text.json_grammar.string_rules import JsonStrings

# A rule of llguidance can take a mask of 64 bits, so a grammar can keep track of that many members of an object.
TRACKED_MEMBERS = 64

# Whitespace is part of the punctuation beside it. That saves symbols, of which a whole grammar may have 65,000.
_GAP = f"(?:{guidance.WHITESPACE})?"
_COMMA = f"/{_GAP},{_GAP}/"
_COLON = f"/{_GAP}:{_GAP}/"
_SCALARS = {
    "null": '"null"',
    "boolean": '"true" | "false"',
    "integer": "/-?(0|[1-9][0-9]*)/",
    "number": r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?/",
}
_ALL_TYPES = ("null", "boolean", "number", "string", "array", "object")
_STRING_KEYWORDS = {"pattern", "minLength", "maxLength", "format", string_grammars.KEYWORD}
# Today's llguidance refuses these in a strict schema. If a later one takes them, it must also enforce them.
_LEFT_TO_LLGUIDANCE = {
    *("not", "if", "uniqueItems", "contains", "propertyNames", "dependencies", "dependentRequired"),
    *("dependentSchemas", "unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef"),
}


def value_rule(schema: Json, lenient: bool, tags: Collection[int] = ()) -> str:
    """Gives the body of a rule, for a schema that llguidance has accepted and that has no `oneOf`.

    Keys come in any order if `lenient`. Otherwise the required ones keep their order, since people put a reasoning
    before its answer. That loses nothing: a required key cannot be skipped, and the optional ones may stand anywhere.
    """
    rules = RuleSet("json", tags)
    start = _JsonWriter(rules, schema, lenient).value(schema)
    if start is None:
        raise ValueError("cannot be enforced: no value matches it")
    return f"%lark {{\nstart: {start}\n{rules}\n}}"


def has_grammar(schema: Any) -> bool:
    return any(string_grammars.KEYWORD in node for node in references.subschemas(schema))


def any_order(
    rules: RuleSet, members: Sequence[str], required_count: int, other: str, separator: str, ordered: bool
) -> str:
    """Gives an expression for members in any order, each at most once. The first `required_count` must come.

    `other`, unless it is empty, is a member that may come any number of times. If `ordered`, the required members keep
    their order, and `other` comes after them. The rules take a mask with a bit for each member that has been written.
    """
    if not members and not other:
        return '""'
    member = rules.new_name()
    after_member = rules.new_name()
    if_complete = f" %if is_ones([0:{required_count}])" if required_count else ""
    options = []
    for bit, rule in enumerate(members[:TRACKED_MEMBERS]):
        condition = f"bit_clear({bit})"
        if ordered and 0 < bit < required_count:
            condition = f"and({condition}, bit_set({bit - 1}))"
        options.append(f"{rule} {after_member}::set_bit({bit}) %if {condition}")
    options += [f"{rule} {after_member}::_" for rule in members[TRACKED_MEMBERS:]]
    if other:
        options.append(f"{other} {after_member}::_{if_complete if ordered else ''}")
    rules.define(f"{member}::_", " | ".join(options))

    # A separator after the last possible member would be a dead end.
    if_any_left = "" if other or len(members) > TRACKED_MEMBERS else f" %if not(is_ones([0:{len(members)}]))"
    rules.define(f"{after_member}::_", f'""{if_complete} | {rules.add(separator)} {member}::_{if_any_left}')
    return rules.add(f"{member}::0x0") + ("" if required_count else "?")


class _JsonWriter:
    """Each method gives an expression of Lark, or None if no value is valid."""

    def __init__(self, rules: RuleSet, root: Json, lenient: bool) -> None:
        self._rules = rules
        self._root = root
        self._lenient = lenient
        self._strings = JsonStrings(rules)
        # A schema may refer to itself, so its rule gets a name before it is written.
        self._rule_by_schema: dict[str, str | None] = {}

    def value(self, schema: Schema) -> str | None:
        if isinstance(schema, dict):
            schema = references.without(schema, *references.ANNOTATIONS, *references.DEFINITIONS)
        text = json.dumps(schema)
        if text not in self._rule_by_schema:
            name = self._rules.new_name()
            self._rule_by_schema[text] = name
            options = [option for option in self._options(schema) if option is not None]
            if options:
                self._rules.define(name, " | ".join(options))
            else:
                self._rule_by_schema[text] = None
        return self._rule_by_schema[text]

    def _options(self, original: Schema) -> list[str | None]:
        if isinstance(original, bool):
            return [self.value({})] if original else []
        schema = references.flatten(original, self._root)
        if isinstance(schema, bool):
            return self._options(schema)
        if schema is None or (schema.keys() & _LEFT_TO_LLGUIDANCE and not self._lenient):
            return [self._by_llguidance(original)]
        if "anyOf" in schema:
            siblings = references.without(schema, "anyOf")
            branches = [references.merge(siblings, branch) for branch in schema["anyOf"]]
            if None in branches:
                return [self._by_llguidance(original)]
            return [self.value(branch) for branch in branches if branch is not None]
        types = schema.get("type", _ALL_TYPES)
        types = [types] if isinstance(types, str) else types
        if "const" in schema or "enum" in schema:
            return [self._constants(schema, types)]
        return [self._of_one_type(schema | {"type": kind}) for kind in types]

    def _by_llguidance(self, schema: Json) -> str | None:
        schema = references.standalone(schema, self._root)
        if has_grammar(schema):
            raise ValueError(f"cannot be enforced: {string_grammars.KEYWORD} does not go with the keywords around it")
        if guidance.is_unsatisfiable(schema):
            return None
        is_scalar = schema.get("type") in ("string", "integer", "number")
        options = {"whitespace_flexible": False, "whitespace_pattern": None} if is_scalar else {}
        return self._rules.add(guidance.json_rule(schema, self._lenient, **options))

    def _constants(self, schema: Json, types: Sequence[str]) -> str | None:
        values = [schema["const"]] if "const" in schema else schema["enum"]
        strings = [value for value in values if isinstance(value, str) and "string" in types]
        if not strings or schema.keys() & _STRING_KEYWORDS or {"const", "enum"} <= schema.keys():
            return self._by_llguidance(schema)
        options: list[str | None] = [self._strings.one_of(strings)]
        if other_values := [value for value in values if not isinstance(value, str)]:
            options.append(self._by_llguidance(schema | {"enum": other_values}))
        return " | ".join(filter(None, options))

    def _of_one_type(self, schema: Json) -> str | None:
        kind = schema["type"]
        if kind == "string":
            return self._string(schema)
        if kind == "array":
            return self._array(schema)
        if kind == "object":
            return self._object(schema)
        if kind in ("integer", "number") and schema.keys() & NUMERIC_BOUNDS:
            return self._by_llguidance(schema)
        return _SCALARS[kind]

    def _string(self, schema: Json) -> str | None:
        constraints = {key: value for key, value in schema.items() if key in _STRING_KEYWORDS or key == "type"}
        if "format" in schema:
            is_known_format = not guidance.problem(guidance.json_rule({"format": schema["format"]}, lenient=False))
            if is_known_format:
                return self._by_llguidance(constraints)
        if constraints.keys() <= {"type", "format"}:
            return self._strings.free()
        if guidance.is_unsatisfiable(constraints):
            return None
        try:
            return self._strings.constrained(constraints)
        except ValueError:
            if string_grammars.KEYWORD in schema:
                raise
            # The pattern has a rare syntax that only llguidance knows.
            return self._by_llguidance(constraints)

    def _array(self, schema: Json) -> str | None:
        if isinstance(schema.get("items"), list) or "additionalItems" in schema:
            return self._by_llguidance(schema)
        min_items = int(schema.get("minItems", 0))
        max_items = int(schema["maxItems"]) if "maxItems" in schema else None
        item = self.value(schema.get("items", True))
        # The first item has no comma before it, so it counts as a leading one even without `prefixItems`.
        leading = [self.value(inner) for inner in schema.get("prefixItems", [])[:max_items]] or [item][:max_items]
        if None in leading or item is None:
            # The array must end before the first item that no value can fill.
            max_items = [*leading, None].index(None)
        if max_items is not None and max_items < min_items:
            return None

        # The expression is built from the end, since each optional item holds all those after it.
        items = ""
        if max_items is None or max_items > len(leading):
            min_repeats = max(min_items - len(leading), 0)
            max_repeats = "" if max_items is None else max_items - len(leading)
            items = f"({_COMMA} {item}){{{min_repeats},{max_repeats}}}"
        for index, rule in reversed(list(enumerate(leading[:max_items]))):
            comma = _COMMA if index else ""
            optional = "" if index < min_items else "?"
            items = self._rules.add(f"{comma} {rule} {items}") + optional
        return rf"/\[{_GAP}/ {items} /{_GAP}\]/"

    def _object(self, schema: Json) -> str | None:
        required = list(dict.fromkeys(schema.get("required", [])))
        if self._needs_counting(schema, required) or len(required) > TRACKED_MEMBERS:
            return self._by_llguidance(schema)
        names = list(schema.get("properties", {}) | dict.fromkeys(required))
        members = []
        for name in sorted(names, key=lambda name: name not in required):
            value = self.value(_property_schema(schema, name))
            if value is not None:
                members.append(f"{self._strings.one_of([name])} {_COLON} {value}")
            elif name in required:
                return None
        other = self._other_member(schema, names)
        needs_a_member = schema.get("minProperties", 0)
        if needs_a_member and not members and not other:
            return None
        inside = any_order(self._rules, members, len(required), other, _COMMA, ordered=not self._lenient)
        if needs_a_member:
            inside = inside.removesuffix("?")
        return rf"/\{{{_GAP}/ {inside} /{_GAP}\}}/"

    def _needs_counting(self, schema: Json, required: list[str]) -> bool:
        """Tells whether an object has a bound on its number of properties that llguidance should enforce."""
        has_bound = "maxProperties" in schema or schema.get("minProperties", 0) > max(len(required), 1)
        # With optional properties, llguidance counts only up to one. If it is lenient, it ignores any other count.
        can_count = schema.get("properties", {}).keys() <= set(required) or schema.get("maxProperties") in (0, 1)
        return has_bound and (can_count or not self._lenient)

    def _other_member(self, schema: Json, names: list[str]) -> str:
        """Matches a member whose key is none of the `names`. It is empty if there can be no such member."""
        patterns = schema.get("patternProperties", {})
        options = []
        for pattern, inner in [*patterns.items(), (None, schema.get("additionalProperties", True))]:
            if (value := self.value(inner)) is not None:
                key = self._strings.other_key(pattern, names, barred_patterns=patterns.keys() - {pattern})
                options.append(f"{key} {_COLON} {value}")
        return self._rules.add(" | ".join(options)) if options else ""


def _property_schema(schema: Json, name: str) -> Any:
    """Combines everything that an object's schema says about one property."""
    parts = [inner for pattern, inner in schema.get("patternProperties", {}).items() if regex.search(pattern, name)]
    if name in schema.get("properties", {}):
        parts.append(schema["properties"][name])
    if len(parts) > 1:
        return {"allOf": parts}
    return parts[0] if parts else schema.get("additionalProperties", True)
