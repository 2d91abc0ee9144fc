"""Writes the grammar of arguments that are not one JSON object. This runs in `sandbox.py`.

A `ValueError` completes the sentence "the schema ...".
"""

import copy
import json
from collections.abc import Mapping, Sequence
from typing import Any

from quantmesh_gateway.text import schemas
from quantmesh_gateway.text.replies.patterns import ANY_KEY, GAP, GEMMA_QUOTE, Speller, escape
from quantmesh_gateway.text.replies.rules import Rules
from quantmesh_gateway.text.replies.syntax import KEYWORD_STRING, NUMBER, PYTHON_STRING
from quantmesh_protos.reply_formats import Parameters

Json = dict[str, Any]

_TYPES = {"string": str, "boolean": bool, "integer": int, "number": float, "array": list, "object": dict}
_CONSTANTS = {"boolean": "/true|false|True|False/", "null": "/null|None/"}
_NUMERIC = ("type", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_UNENFORCED = {
    "string": ("pattern", "format", "minLength", "maxLength"),
    "array": ("prefixItems", "uniqueItems", "contains"),
    "object": ("patternProperties", "propertyNames", "minProperties", "maxProperties", "dependentRequired"),
}
_LOGIC = ("allOf", "anyOf", "oneOf", "$ref", "not", "if", "dependentSchemas")
_TRACKED = 64  # the bits of a rule's parameter in llguidance
_DEEPEST = 32
_ANYTHING: Json = {}


def parameter_rules(
    fields: Json, tokens: Mapping[str, int], tags: Sequence[int], name: str, schema: Json, lenient: bool
) -> tuple[str, dict[str, list[str]]]:
    """Gives rules among which `name` is a function's arguments, and the JSON types that each parameter may have."""
    rules = Rules(Speller(tokens), name, tags)
    writer = _Writer(Parameters(**fields), rules, schema, lenient)
    try:
        rules.define(name, writer.arguments())
    except (TypeError, AttributeError, RecursionError):
        raise ValueError("cannot be enforced: it is no JSON schema, or is nested too deep") from None
    schemas.check_rule(f"{name}\n{rules}")
    return str(rules), writer.types


def _type_of(value: Any) -> str:
    return next((name for name, kind in _TYPES.items() if isinstance(value, kind)), "null")


class _Writer:
    def __init__(self, form: Parameters, rules: Rules, root: Json, lenient: bool) -> None:
        self.types: dict[str, list[str]] = {}
        self._form, self._rules, self._root, self._lenient = form, rules, root, lenient
        self._spell = rules.speller.lark
        self._literals: dict[int, str] = {}  # by the id of a schema, which may refer to itself

    def arguments(self) -> str:
        first, *others = self._branches(self._root)
        if others:
            self._unenforced("a choice among objects")
            first = {"type": "object"}
        self._check(first)
        members = {key: self._parameter(key, inner) for key, inner in self._properties(first).items()}
        rest = self._other_properties(first)
        other = "" if rest is None else self._parameter(None, rest)
        return self._members(members, first.get("required", []), other, self._spell(self._form.separator))

    def _unenforced(self, what: str) -> None:
        if not self._lenient:
            raise ValueError(f"cannot be enforced: this model's format of calls has no way to hold {what}")

    def _check(self, branch: Json) -> None:
        for keyword in (*_LOGIC, *_UNENFORCED.get(branch["type"], ())):
            if keyword in branch:
                self._unenforced(keyword)

    def _branches(self, schema: Any, depth: int = 0) -> list[Json]:
        """Splits a schema into alternatives, each of one type and perhaps one constant."""
        if depth > _DEEPEST:
            self._unenforced("so long a chain of references")
        if not isinstance(schema, dict) or depth > _DEEPEST:
            return [] if schema is False else self._branches(_ANYTHING)
        for keyword in ("$ref", "anyOf", "oneOf", "allOf"):
            if keyword not in schema or (keyword == "allOf" and len(schema[keyword]) != 1):
                continue
            beside = {key: value for key, value in schema.items() if key != keyword}
            inner = [self._resolve(schema[keyword])] if keyword == "$ref" else schema[keyword]
            return [found for each in inner for found in self._branches(self._merge(beside, each), depth + 1)]
        given = schema.get("type", [*_TYPES, "null"])
        types = [each for each in ([given] if isinstance(given, str) else given) if each in (*_TYPES, "null")]
        if not types:
            self._unenforced(f"the type {given!r:.40}")
            return self._branches(_ANYTHING)
        if "const" in schema or "enum" in schema:
            values = [schema["const"]] if "const" in schema else schema["enum"]
            allowed = {*types, *(["integer"] if "number" in types else [])}
            return [{"type": _type_of(each), "const": each} for each in values if _type_of(each) in allowed]
        return [schema | {"type": each} for each in types]

    def _merge(self, beside: Json, inner: Any) -> Any:
        if not isinstance(inner, dict):
            return inner and beside
        for key in beside.keys() & inner.keys() - {"title", "description", "default", "$defs", "definitions"}:
            if beside[key] != inner[key]:
                self._unenforced(f"two values of {key:.40}")
        return beside | inner

    def _resolve(self, reference: str) -> Any:
        start, *steps = reference.split("/")
        found: Any = self._root if start == "#" else None
        for step in steps:
            found = found.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(found, dict) else None
        if found is None:
            self._unenforced(f"the reference {reference:.80}")
        return _ANYTHING if found is None else found

    def _properties(self, branch: Json) -> Json:
        """The named properties that can have a value, the required ones first."""
        declared = branch.get("properties", {})
        named = {key: declared.get(key, _ANYTHING) for key in branch.get("required", [])} | declared
        return {key: inner for key, inner in named.items() if self._branches(inner)}

    def _other_properties(self, branch: Json) -> Any:
        """The schema of properties that are not named, or None. A grammar cannot keep the named ones out of those."""
        rest = branch.get("additionalProperties", "properties" not in branch)
        if rest is False or (self._properties(branch) and not self._lenient):
            return None
        return rest if isinstance(rest, dict) else _ANYTHING

    def _members(self, members: Mapping[str, str], required: Sequence[str], other: str, separator: str) -> str:
        """Members in any order, each at most once. The rules' parameter has a bit for each that has been written."""
        if not members and not other:
            return '""'
        if len(members) > _TRACKED:
            self._unenforced(f"more than {_TRACKED} properties")
        needed = min(_TRACKED, len(members.keys() & set(required)))
        member, more = self._rules.new_name(), self._rules.new_name()
        options = [
            f"{rule} {more}::set_bit({bit}) %if bit_clear({bit})" if bit < _TRACKED else f"{rule} {more}::_"
            for bit, rule in enumerate(members.values())
        ]
        if other:
            options.append(f"{other} {more}::_")
        self._rules.define(f"{member}::_", " | ".join(options))
        complete = f" %if is_ones([0:{needed}])" if needed else ""
        unwritten = "" if other or len(members) > _TRACKED else f" %if not(is_ones([0:{len(members)}]))"
        self._rules.define(f"{more}::_", f'""{complete} | {self._rules.add(separator)} {member}::_{unwritten}')
        return self._rules.add(f"{member}::0x0") + ("" if needed else "?")

    def _parameter(self, key: str | None, schema: Any) -> str:
        form, branches = self._form, self._branches(schema)
        if key is not None:
            self.types[key] = sorted({branch["type"] for branch in branches})
        spelled = ANY_KEY if key is None else escape(key)
        if form.values != "raw":
            values = " | ".join(self._literal_branch(branch, keyword=True) for branch in branches)
            return self._rules.add(f"{self._spell(form.opening, key=spelled)} ({values})")
        options = []
        free = any(branch["type"] == "string" and "const" not in branch for branch in branches)
        for branch in branches:
            is_string = branch["type"] == "string"
            if free and not is_string and not form.types:
                continue  # any text will do, and the parser tells its type
            words = "|".join(form.types[:1] if is_string else form.types[1:])
            opening = self._spell(form.opening + form.padding, key=spelled, type=words)
            options.append(f"{opening} {self._raw(branch)}")
        return self._rules.add(" | ".join(dict.fromkeys(options)))

    def _raw(self, branch: Json) -> str:
        """A raw value, with its closing."""
        form, kind = self._form, branch["type"]
        if kind == "string":
            self._check(branch)
            if "const" not in branch:
                return self._rules.text_until(form.closing)
            return self._spell(f"$key{form.padding}{form.closing}", key=escape(branch["const"]))
        if kind in ("array", "object"):
            definitions = {key: self._root[key] for key in ("$defs", "definitions") if key in self._root}
            value = self._rules.add(schemas.schema_rule(copy.deepcopy(definitions | branch), self._lenient))
            if form.reprs and self._lenient:
                value = f"({value} | {self._literal_branch(branch)})"
        else:
            value = self._literal_branch(branch)
        return f"{value} {self._spell(f'~{form.closing}')}"

    def _literal(self, schema: Any) -> str:
        """A value in Gemma's syntax or in Python's."""
        if id(schema) not in self._literals:
            name = self._literals[id(schema)] = self._rules.new_name()
            self._rules.define(
                name, " | ".join(map(self._literal_branch, self._branches(schema) or [{"type": "null"}]))
            )
        return self._literals[id(schema)]

    def _literal_branch(self, branch: Json, keyword: bool = False) -> str:
        kind, is_gemma = branch["type"], self._form.values == "gemma"
        self._check(branch)
        if "const" in branch and kind in ("array", "object"):
            self._unenforced("a constant list or object")
        elif "const" in branch:
            return self._constant(branch["const"])
        if kind in _CONSTANTS:
            return _CONSTANTS[kind]
        if kind == "string" and is_gemma:
            return f"{self._spell(GEMMA_QUOTE)} {self._rules.text_until(GEMMA_QUOTE)}"
        if kind == "string":
            return f"/{KEYWORD_STRING if keyword else PYTHON_STRING}/"
        if kind == "array":
            return self._array(branch)
        if kind == "object":
            return self._object(branch)
        if len(bounds := {key: branch[key] for key in _NUMERIC if key in branch}) > 1:
            return self._rules.add(schemas.schema_rule(bounds, self._lenient))
        return f"/{NUMBER}/" if kind == "number" else "/-?(0|[1-9][0-9]{0,63})/"

    def _constant(self, value: Any) -> str:
        if isinstance(value, str) and self._form.values == "gemma":
            return self._spell(f"{GEMMA_QUOTE}$key{GEMMA_QUOTE}", key=escape(value))
        return f"/{escape(json.dumps(value, ensure_ascii=False))}|{escape(repr(value))}/"

    def _array(self, branch: Json) -> str:
        item = self._literal(branch.get("items", _ANYTHING))
        least, most = branch.get("minItems", 0), branch.get("maxItems")
        more = f"{{{max(least, 1) - 1},{'' if most is None else most - 1}}}"
        items = "" if most == 0 else item if most == 1 else f"{item} (/,{GAP}/ {item}){more}"
        return self._rules.add(f'"[" ({items}){"" if least else "?"} "]"' if items else '"[]"')

    def _object(self, branch: Json) -> str:
        is_gemma = self._form.values == "gemma"

        def member(key: str | None, schema: Any) -> str:
            if is_gemma:
                name = f"/{ANY_KEY if key is None else escape(key)}/"
            else:
                name = f"/{PYTHON_STRING}/" if key is None else self._constant(key)
            return self._rules.add(f"{name} /:{GAP}/ {self._literal(schema)}")

        members = {key: member(key, inner) for key, inner in self._properties(branch).items()}
        rest = self._other_properties(branch)
        other = "" if rest is None else member(None, rest)
        inside = self._members(members, branch.get("required", []), other, f"/,{GAP}/")
        return self._rules.add(f'"{{" {inside} "}}"')
