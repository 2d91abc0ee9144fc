"""Takes a function's JSON schema apart, for formats whose arguments are not one JSON object.

A `ValueError` completes the sentence "the schema ...".
"""

import json
from collections.abc import Iterable, Sequence
from typing import Any, NotRequired, TypedDict

from quantmesh_gateway.text.json_grammar import references
from quantmesh_gateway.text.json_grammar.references import Json

ANYTHING: Json = {}
_PYTHON_TYPES = {"string": str, "boolean": bool, "integer": int, "number": float, "array": list, "object": dict}
_TYPE_NAMES = (*_PYTHON_TYPES, "null")
_UNENFORCED_BY_TYPE = {
    "string": ("format",),
    "array": ("prefixItems", "uniqueItems", "contains"),
    "object": ("patternProperties", "propertyNames", "minProperties", "maxProperties", "dependentRequired"),
}
_UNENFORCED_LOGIC = ("not", "if", "dependentSchemas")
_MAX_DEPTH = 32


class KeywordArguments(TypedDict):
    """The keys that a function takes in Python's syntax. They decide where a string ends; see `grammars/keywords.py`.

    Attributes:
        required: The keys that must come.
        once: The keys that may not come a second time, which include the required ones.
        repeatable: The other keys. None stands for any key that is not declared.
    """

    required: list[str]
    once: list[str]
    repeatable: list[str | None]


class TypeNode(TypedDict):
    """What a value may be. A number is the index of another node, since a schema may refer to itself.

    Attributes:
        types: The JSON types that the value may have.
        members: The node of each declared property of an object.
        others: The node of its other properties.
        items: The node of a list's items.
        keywords: Only the root has these, and only in Python's syntax.
    """

    types: list[str]
    members: dict[str, int]
    others: int
    items: int
    keywords: NotRequired[KeywordArguments]


# The parser needs a function's types to tell the string "1" from the number. The first node is the root, which
# describes all the arguments as one object.
Signature = Sequence[TypeNode]


def _type_of(value: Any) -> str:
    return next((name for name, python_type in _PYTHON_TYPES.items() if isinstance(value, python_type)), "null")


class FunctionSchema:
    """A function's schema. What cannot be enforced is left out if it is `lenient`, and is otherwise refused."""

    def __init__(self, root: Json, lenient: bool) -> None:
        self.root = root
        self.lenient = lenient

    def refuse_if_strict(self, what: str) -> None:
        if not self.lenient:
            raise ValueError(f"cannot be enforced: this model's format of calls has no way to hold {what}")

    def check(self, branch: Json) -> None:
        """Refuses the keywords of a strict schema that no grammar here enforces."""
        for keyword in (*_UNENFORCED_LOGIC, *_UNENFORCED_BY_TYPE.get(branch["type"], ())):
            if keyword in branch:
                self.refuse_if_strict(keyword)
        if "const" in branch and branch["type"] in ("array", "object"):
            self.refuse_if_strict("a constant list or object")

    def branches(self, schema: Any, depth: int = 0) -> list[Json]:
        """Splits a schema into alternatives, each of one type and perhaps one constant."""
        if depth > _MAX_DEPTH:
            self.refuse_if_strict("so long a chain of references")
        if not isinstance(schema, dict) or depth > _MAX_DEPTH:
            return [] if schema is False else self.branches(ANYTHING)
        if schema.keys() & {"$ref", "allOf"}:
            flat = references.flatten(schema, self.root)
            if flat is None:
                self.refuse_if_strict("this $ref or allOf")
                flat = references.without(schema, "$ref", "allOf")
            return self.branches(flat, depth + 1)
        for keyword in ("anyOf", "oneOf"):
            if keyword in schema:
                return self._union_branches(schema, keyword, depth)
        return self._typed_branches(schema)

    def _union_branches(self, schema: Json, keyword: str, depth: int) -> list[Json]:
        siblings = references.without(schema, keyword)
        options = [references.merge(siblings, option) for option in schema[keyword]]
        if None in options:
            self.refuse_if_strict(f"{keyword} with the keywords beside it")
            options = schema[keyword]
        return [branch for option in options for branch in self.branches(option, depth + 1)]

    def _typed_branches(self, schema: Json) -> list[Json]:
        declared = schema.get("type", _TYPE_NAMES)
        types = [name for name in ([declared] if isinstance(declared, str) else declared) if name in _TYPE_NAMES]
        if not types:
            self.refuse_if_strict(f"the type {declared!r:.40}")
            return self.branches(ANYTHING)
        if "const" in schema or "enum" in schema:
            values = [schema["const"]] if "const" in schema else schema["enum"]
            allowed = {*types, *(["integer"] if "number" in types else [])}
            return [{"type": _type_of(value), "const": value} for value in values if _type_of(value) in allowed]
        return [schema | {"type": name} for name in types]

    def properties(self, branch: Json) -> Json:
        """Gives the named properties that can have a value, the required ones first."""
        declared = branch.get("properties", {})
        named = {key: declared.get(key, ANYTHING) for key in branch.get("required", [])} | declared
        return {key: inner for key, inner in named.items() if self.branches(inner)}

    def required_count(self, branch: Json) -> int:
        return len(self.properties(branch).keys() & set(branch.get("required", [])))

    def other_properties(self, branch: Json) -> Any:
        """Gives the schema of the properties that are not named, or None if there may be none.

        A grammar cannot keep the named keys out of those, so a strict object with named properties gets no others.
        """
        additional = branch.get("additionalProperties", "properties" not in branch)
        if additional is False or (self.properties(branch) and not self.lenient):
            return None
        return additional if isinstance(additional, dict) else ANYTHING

    def signature(self, nested: bool) -> list[TypeNode]:
        """Gives the types that the parser needs. Unless `nested`, they tell nothing of what is inside a parameter."""
        schemas_of_node: list[list[Any]] = [[self.root]]
        index_by_texts: dict[frozenset[str], int] = {}

        def node_index(schemas: Iterable[Any]) -> int:
            """Finds or queues the node for a value that any of these schemas may describe."""
            by_text = {json.dumps(schema): schema for schema in schemas if schema is not None} or {"{}": ANYTHING}
            texts = frozenset(by_text)
            if texts not in index_by_texts:
                index_by_texts[texts] = len(schemas_of_node)
                schemas_of_node.append(list(by_text.values()))
            return index_by_texts[texts]

        nodes: list[TypeNode] = []
        while len(nodes) < len(schemas_of_node):
            branches = [branch for schema in schemas_of_node[len(nodes)] for branch in self.branches(schema)]
            is_root = not nodes
            containers = branches if nested or is_root else []
            objects = [branch for branch in containers if branch["type"] == "object"]
            arrays = [branch for branch in containers if branch["type"] == "array"]
            declared = [self.properties(branch) for branch in objects]
            keys = [key for properties in declared for key in properties]
            node = TypeNode(
                types=sorted({branch["type"] for branch in branches}),
                members={key: node_index(properties.get(key) for properties in declared) for key in keys},
                others=node_index(map(self.other_properties, objects)),
                items=node_index(branch.get("items", ANYTHING) for branch in arrays),
            )
            nodes.append(node)
        return nodes
