"""Takes a function's JSON schema apart, for formats whose arguments are not one JSON object.

A `ValueError` completes the sentence "the schema ...".
"""

import json
from collections.abc import Iterable, Sequence
from typing import Any, NotRequired, TypedDict

from quantmesh_gateway.text.json_grammar import references
from quantmesh_gateway.text.json_grammar.references import Json

ANYTHING: Json = {}
_TYPES = {"string": str, "boolean": bool, "integer": int, "number": float, "array": list, "object": dict}
_UNENFORCED = {
    "string": ("format",),
    "array": ("prefixItems", "uniqueItems", "contains"),
    "object": ("patternProperties", "propertyNames", "minProperties", "maxProperties", "dependentRequired"),
}
_LOGIC = ("not", "if", "dependentSchemas")
_DEEPEST = 32


class Keywords(TypedDict):
    """The keys that a function takes in Python's syntax. They decide where a string ends; see `keywords.py`."""

    required: list[str]
    once: list[str]  # those that may not come again, the required ones among them
    repeatable: list[str | None]  # None stands for any key that is not declared.


class Slot(TypedDict):
    """What a value may be. A number is the index of another slot, since a schema may refer to itself."""

    types: list[str]
    members: dict[str, int]  # an object's declared properties
    others: int  # its other properties
    items: int  # a list's items
    keywords: NotRequired[Keywords]  # only in the slot of all the arguments


# The parser needs a function's slots to tell the string "1" from the number. The first is that of all the arguments.
Signature = Sequence[Slot]


def _type_of(value: Any) -> str:
    return next((name for name, kind in _TYPES.items() if isinstance(value, kind)), "null")


class Schema:
    """A function's schema. If it is `lenient`, what cannot be enforced is left out, and is otherwise refused."""

    def __init__(self, root: Json, lenient: bool) -> None:
        self.root = root
        self.lenient = lenient

    def unenforced(self, what: str) -> None:
        if not self.lenient:
            raise ValueError(f"cannot be enforced: this model's format of calls has no way to hold {what}")

    def check(self, branch: Json) -> None:
        for keyword in (*_LOGIC, *_UNENFORCED.get(branch["type"], ())):
            if keyword in branch:
                self.unenforced(keyword)
        if "const" in branch and branch["type"] in ("array", "object"):
            self.unenforced("a constant list or object")

    def branches(self, schema: Any, depth: int = 0) -> list[Json]:
        """Splits a schema into alternatives, each of one type and perhaps one constant."""
        if depth > _DEEPEST:
            self.unenforced("so long a chain of references")
        if not isinstance(schema, dict) or depth > _DEEPEST:
            return [] if schema is False else self.branches(ANYTHING)
        if schema.keys() & {"$ref", "allOf"}:
            if (flat := references.flatten(schema, self.root)) is None:
                self.unenforced("this $ref or allOf")
                flat = references.without(schema, "$ref", "allOf")
            return self.branches(flat, depth + 1)
        if keyword := next((each for each in ("anyOf", "oneOf") if each in schema), None):
            beside = references.without(schema, keyword)
            merged = [references.merge(beside, each) for each in schema[keyword]]
            if None in merged:
                self.unenforced(f"{keyword} with the keywords beside it")
                merged = schema[keyword]
            return [found for each in merged for found in self.branches(each, depth + 1)]
        given = schema.get("type", [*_TYPES, "null"])
        types = [each for each in ([given] if isinstance(given, str) else given) if each in (*_TYPES, "null")]
        if not types:
            self.unenforced(f"the type {given!r:.40}")
            return self.branches(ANYTHING)
        if "const" in schema or "enum" in schema:
            values = [schema["const"]] if "const" in schema else schema["enum"]
            allowed = {*types, *(["integer"] if "number" in types else [])}
            return [{"type": _type_of(each), "const": each} for each in values if _type_of(each) in allowed]
        return [schema | {"type": each} for each in types]

    def properties(self, branch: Json) -> Json:
        """The named properties that can have a value, the required ones first."""
        declared = branch.get("properties", {})
        named = {key: declared.get(key, ANYTHING) for key in branch.get("required", [])} | declared
        return {key: inner for key, inner in named.items() if self.branches(inner)}

    def required_count(self, branch: Json) -> int:
        return len(self.properties(branch).keys() & set(branch.get("required", [])))

    def other_properties(self, branch: Json) -> Any:
        """The schema of properties that are not named, or None. A grammar cannot keep the named ones out of those."""
        rest = branch.get("additionalProperties", "properties" not in branch)
        if rest is False or (self.properties(branch) and not self.lenient):
            return None
        return rest if isinstance(rest, dict) else ANYTHING

    def signature(self, nested: bool) -> list[Slot]:
        """Unless `nested`, the slots tell nothing of what is inside a parameter."""
        found: list[list[Any]] = [[self.root]]  # for each slot, the schemas that may apply there
        indexes: dict[frozenset[str], int] = {}  # by the schemas' texts

        def index_of(schemas: Iterable[Any]) -> int:
            by_text = {json.dumps(each): each for each in schemas if each is not None} or {"{}": ANYTHING}
            if (index := indexes.setdefault(frozenset(by_text), len(found))) == len(found):
                found.append(list(by_text.values()))
            return index

        slots: list[Slot] = []
        while len(slots) < len(found):
            branches = [branch for schema in found[len(slots)] for branch in self.branches(schema)]
            containers = branches if nested or not slots else []
            objects = [branch for branch in containers if branch["type"] == "object"]
            declared = [self.properties(branch) for branch in objects]
            slot = Slot(
                types=sorted({branch["type"] for branch in branches}),
                members={key: index_of(each.get(key) for each in declared) for keys in declared for key in keys},
                others=index_of(map(self.other_properties, objects)),
                items=index_of(branch.get("items", ANYTHING) for branch in containers if branch["type"] == "array"),
            )
            slots.append(slot)
        return slots
