"""Writes the grammar of the JSON values that a schema allows. This runs in `sandbox.py`.

llguidance has a compiler for that, but its objects take their keys in one order, and its strings lack some escapes. A
model that strays from either loses a property or a character, and nobody is told. So objects, arrays and strings are
written here. llguidance gets the rest: bounded numbers, formats, and keywords that cannot be merged.
"""

import json
from collections.abc import Collection, Sequence
from typing import Any

import regex

from quantmesh_gateway.text.json_grammar import guidance, references, string_grammars
from quantmesh_gateway.text.json_grammar.references import Json, Schema
from quantmesh_gateway.text.json_grammar.rule_set import RuleSet
from quantmesh_gateway.text.json_grammar.string_rules import JsonStrings

TRACKED_MEMBERS = 64  # the bits of a rule's parameter in llguidance

# Whitespace is part of the sign beside it. That saves symbols, of which a request's whole grammar may have 65,000.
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
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_STRING_KEYWORDS = {"pattern", "minLength", "maxLength", "format", string_grammars.KEYWORD}
# Today's llguidance refuses these in a strict schema. If a later one takes them, it must also enforce them.
_UNWRITTEN = {
    *("not", "if", "uniqueItems", "contains", "propertyNames", "dependencies", "dependentRequired"),
    *("dependentSchemas", "unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef"),
}


def value_rule(schema: Json, lenient: bool, tags: Collection[int] = ()) -> str:
    """Gives the body of a rule, for a schema that llguidance has accepted and that has no `oneOf`.

    Keys come in any order if `lenient`. Otherwise the required ones keep theirs, since people put a reasoning before
    its answer. That loses nothing: a required key cannot be skipped, and the optional ones may stand anywhere.
    """
    rules = RuleSet("json", tags)
    start = _Writer(rules, schema, lenient).value(schema)
    if start is None:
        raise ValueError("cannot be enforced: no value matches it")
    return f"%lark {{\nstart: {start}\n{rules}\n}}"


def any_order(rules: RuleSet, members: Sequence[str], needed: int, other: str, separator: str, ordered: bool) -> str:
    """Gives an expression for members in any order, each at most once. The first `needed` of them are required.

    `other`, unless it is empty, is a member that may come any number of times. If `ordered`, the required members keep
    their order, and `other` comes after them. The rules' parameter has a bit for each member that has been written.
    """
    if not members and not other:
        return '""'
    member = rules.new_name()
    more = rules.new_name()
    complete = f" %if is_ones([0:{needed}])" if needed else ""
    options = []
    for bit, rule in enumerate(members[:TRACKED_MEMBERS]):
        condition = (
            f"and(bit_clear({bit}), bit_set({bit - 1}))" if ordered and 0 < bit < needed else f"bit_clear({bit})"
        )
        options.append(f"{rule} {more}::set_bit({bit}) %if {condition}")
    options += [f"{rule} {more}::_" for rule in members[TRACKED_MEMBERS:]]
    if other:
        options.append(f"{other} {more}::_{complete if ordered else ''}")
    rules.define(f"{member}::_", " | ".join(options))
    unwritten = "" if other or len(members) > TRACKED_MEMBERS else f" %if not(is_ones([0:{len(members)}]))"
    rules.define(f"{more}::_", f'""{complete} | {rules.add(separator)} {member}::_{unwritten}')
    return rules.add(f"{member}::0x0") + ("" if needed else "?")


class _Writer:
    """Each method gives an expression, or None if no value is valid."""

    def __init__(self, rules: RuleSet, root: Json, lenient: bool) -> None:
        self._rules = rules
        self._root = root
        self._lenient = lenient
        self._strings = JsonStrings(rules)
        self._written: dict[str, str | None] = {}  # by a schema's text, since a schema may refer to itself

    def value(self, schema: Schema) -> str | None:
        if isinstance(schema, dict):
            schema = references.without(schema, *references.ANNOTATIONS, *references.DEFINITIONS)
        text = json.dumps(schema)
        if text not in self._written:
            name = self._written[text] = self._rules.new_name()
            options = [option for option in self._options(schema) if option is not None]
            if options:
                self._rules.define(name, " | ".join(options))
            else:
                self._written[text] = None
        return self._written[text]

    def _options(self, given: Schema) -> list[str | None]:
        if isinstance(given, bool):
            return [self.value({})] if given else []
        schema = references.flatten(given, self._root)
        if isinstance(schema, bool):
            return self._options(schema)
        if schema is None or (schema.keys() & _UNWRITTEN and not self._lenient):
            return [self._delegated(given)]
        if "anyOf" in schema:
            beside = references.without(schema, "anyOf")
            branches = [references.merge(beside, branch) for branch in schema["anyOf"]]
            if None in branches:
                return [self._delegated(given)]
            return [self.value(branch) for branch in branches if branch is not None]
        types = schema.get("type", _ALL_TYPES)
        types = [types] if isinstance(types, str) else types
        if "const" in schema or "enum" in schema:
            return [self._constants(schema, types)]
        return [self._typed(schema | {"type": kind}) for kind in types]

    def _delegated(self, schema: Json) -> str | None:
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
        texts = [value for value in values if isinstance(value, str) and "string" in types]
        if not texts or schema.keys() & _STRING_KEYWORDS or {"const", "enum"} <= schema.keys():
            return self._delegated(schema)
        others = [value for value in values if not isinstance(value, str)]
        options = [self._strings.one_of(texts), self._delegated(schema | {"enum": others}) if others else None]
        return " | ".join(filter(None, options))

    def _typed(self, schema: Json) -> str | None:
        kind = schema["type"]
        if kind == "string":
            return self._string(schema)
        if kind == "array":
            return self._array(schema)
        if kind == "object":
            return self._object(schema)
        if kind in ("integer", "number") and schema.keys() & _BOUNDS:
            return self._delegated(schema)
        return _SCALARS[kind]

    def _string(self, schema: Json) -> str | None:
        constraints = {key: value for key, value in schema.items() if key in _STRING_KEYWORDS or key == "type"}
        if "format" in schema:
            is_known = not guidance.problem(guidance.json_rule({"format": schema["format"]}, lenient=False))
            if is_known:
                return self._delegated(constraints)
        if constraints.keys() <= {"type", "format"}:
            return self._strings.free()
        if guidance.is_unsatisfiable(constraints):
            return None
        try:
            return self._strings.constrained(constraints)
        except ValueError:
            if string_grammars.KEYWORD in schema:
                raise
            return self._delegated(constraints)  # Its pattern has a rare syntax.

    def _array(self, schema: Json) -> str | None:
        if isinstance(schema.get("items"), list) or "additionalItems" in schema:
            return self._delegated(schema)
        least = int(schema.get("minItems", 0))
        most = int(schema["maxItems"]) if "maxItems" in schema else None
        item = self.value(schema.get("items", True))
        leading = [self.value(each) for each in schema.get("prefixItems", [])[:most]] or [item][:most]
        if None in leading or item is None:
            most = [*leading, None].index(None)
        if most is not None and most < least:
            return None
        rest = ""
        if most is None or most > len(leading):
            count = f"{{{max(least - len(leading), 0)},{'' if most is None else most - len(leading)}}}"
            rest = f"({_COMMA} {item}){count}"
        for index, rule in reversed(list(enumerate(leading[:most]))):
            rest = self._rules.add(f"{_COMMA if index else ''} {rule} {rest}") + ("" if index < least else "?")
        return rf"/\[{_GAP}/ {rest} /{_GAP}\]/"

    def _object(self, schema: Json) -> str | None:
        required = list(dict.fromkeys(schema.get("required", [])))
        declared = schema.get("properties", {})
        least = schema.get("minProperties", 0)
        needs_count = "maxProperties" in schema or least > max(len(required), 1)
        # With optional properties, llguidance counts only up to one. If it is lenient, it ignores any other count.
        can_count = declared.keys() <= set(required) or schema.get("maxProperties") in (0, 1)
        is_counted = needs_count and (can_count or not self._lenient)
        if is_counted or len(required) > TRACKED_MEMBERS:
            return self._delegated(schema)
        patterns = schema.get("patternProperties", {})
        rest = schema.get("additionalProperties", True)
        names = list(declared | dict.fromkeys(required))
        members = []
        for name in sorted(names, key=lambda name: name not in required):
            parts = [inner for pattern, inner in patterns.items() if regex.search(pattern, name)]
            parts += [declared[name]] if name in declared else []
            value = self.value({"allOf": parts} if len(parts) > 1 else parts[0] if parts else rest)
            if value is not None:
                members.append(f"{self._strings.one_of([name])} {_COLON} {value}")
            elif name in required:
                return None
        others = []
        for pattern, inner in [*patterns.items(), (None, rest)]:
            if (value := self.value(inner)) is not None:
                key = self._strings.other_key(pattern, names, barred_patterns=patterns.keys() - {pattern})
                others.append(f"{key} {_COLON} {value}")
        other = self._rules.add(" | ".join(others)) if others else ""
        if least and not members and not other:
            return None
        inside = any_order(self._rules, members, len(required), other, _COMMA, ordered=not self._lenient)
        if least:
            inside = inside.removesuffix("?")
        return rf"/\{{{_GAP}/ {inside} /{_GAP}\}}/"


def has_grammar(schema: Any) -> bool:
    return any(string_grammars.KEYWORD in node for node in references.subschemas(schema))
