"""Walks JSON schemas, follows their references, and combines them."""

import re
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote

Json = dict[str, Any]
Schema = Json | bool

DEFINITIONS = ("$defs", "definitions")
# These keywords say nothing about which values are valid.
ANNOTATIONS = frozenset(
    ("title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "$comment", "$schema")
)
NUMERIC_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
# These keywords hold schemas by name.
_HOLDING_NAMED_SCHEMAS = ("properties", "patternProperties", *DEFINITIONS)
_PROPERTY_KEYWORDS = {"properties", "additionalProperties", "patternProperties"}
_ITEM_KEYWORDS = {"items", "prefixItems"}
_TIGHTER_BOUND: dict[str, Callable[[float, float], float]] = {
    **dict.fromkeys(("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties"), max),
    **dict.fromkeys(("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties"), min),
}
# These keywords hold a schema, or a list of schemas.
_HOLDING_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf")


def subschemas(schema: Any) -> Iterator[Json]:
    """Gives a schema, and then each one inside it."""
    if isinstance(schema, dict):
        yield schema
        for key, value in schema.items():
            if key in _HOLDING_NAMED_SCHEMAS and isinstance(value, dict):
                value = list(value.values())
            elif key not in _HOLDING_SCHEMAS:
                continue
            for inner in value if isinstance(value, list) else [value]:
                yield from subschemas(inner)


def reachable(root: Json) -> list[Json]:
    """Gives each schema in a document once, and also those that only a reference leads to."""
    found: dict[int, Json] = {}
    pending: list[Any] = [root]
    while pending:
        start = pending.pop()
        if id(start) not in found:
            for node in subschemas(start):
                found[id(node)] = node
                pending.append(resolve(root, node.get("$ref")))
    return list(found.values())


def is_one_document(root: Json) -> bool:
    """Tells whether `resolve` holds for each reference. An inner `$id` begins a document, and changes their meaning."""
    nodes = reachable(root)
    return not any("$id" in node for node in nodes[1:]) or not any("$ref" in node for node in nodes)


def map_subschemas(schema: Json, change: Callable[[Any], Any]) -> Json:
    """Copies a schema, with `change` applied to the schemas directly inside it."""
    changed = dict(schema)
    for key, value in schema.items():
        if key in _HOLDING_NAMED_SCHEMAS and isinstance(value, dict):
            changed[key] = {name: change(inner) for name, inner in value.items()}
        elif key in _HOLDING_SCHEMAS:
            changed[key] = [change(inner) for inner in value] if isinstance(value, list) else change(value)
    return changed


def resolve(root: Json, reference: Any) -> Schema | None:
    """Follows a JSON pointer or an anchor within a document. Gives None if that leads to no schema."""
    if not isinstance(reference, str):
        return None
    document, _, fragment = unquote(reference).partition("#")
    if document not in ("", root.get("$id")):
        return None
    anchor, *steps = fragment.split("/")
    found: Any = next((node for node in subschemas(root) if node.get("$anchor") == anchor), None) if anchor else root
    for step in steps:
        if isinstance(found, list) and re.fullmatch("[0-9]{1,9}", step) and int(step) < len(found):
            found = found[int(step)]
        else:
            found = found.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(found, dict) else None
    return found if isinstance(found, dict | bool) else None


def standalone(schema: Json, root: Json) -> Json:
    """Copies a part of a document, with everything that it refers to under its own `$defs`."""
    names: dict[str, str] = {}
    pending: list[tuple[str, Schema]] = []

    def copied(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        kept = {key: value for key, value in node.items() if key not in (*DEFINITIONS, "$id", "$anchor")}
        reference = node.get("$ref", 0)
        target = resolve(root, reference)
        if target is not None:
            if reference not in names:
                names[reference] = str(len(names))
                pending.append((names[reference], target))
            kept["$ref"] = f"#/$defs/{names[reference]}"
        return map_subschemas(kept, copied)

    result: Json = copied(schema)
    while pending:
        name, target = pending.pop()
        result.setdefault("$defs", {})[name] = copied(target)
    return result


def without(schema: Json, *keywords: str) -> Json:
    return {key: value for key, value in schema.items() if key not in keywords}


def merge(first: Schema, second: Schema) -> Schema | None:
    """Writes as one schema what two say together. Gives None where their keywords are in each other's way."""
    if isinstance(first, bool):
        return first and second
    if isinstance(second, bool):
        return second and first
    merged = second | first
    in_both = first.keys() & second.keys()
    for key in in_both - ANNOTATIONS - {*DEFINITIONS, "properties", "additionalProperties"}:
        if key == "required" and isinstance(first[key], list) and isinstance(second[key], list):
            merged[key] = list(dict.fromkeys(map(str, first[key] + second[key])))
        elif key == "allOf" and isinstance(first[key], list) and isinstance(second[key], list):
            merged[key] = first[key] + second[key]
        elif key in _TIGHTER_BOUND and all(isinstance(side[key], int | float) for side in (first, second)):
            merged[key] = _TIGHTER_BOUND[key](first[key], second[key])
        elif key == "type" and first[key] != second[key]:
            if not (shared := _shared_types(first[key], second[key])):
                return False
            merged[key] = shared[0] if len(shared) == 1 else shared
        elif first[key] != second[key]:
            return None
    both_have_items = first.keys() & _ITEM_KEYWORDS and second.keys() & _ITEM_KEYWORDS
    if both_have_items and any(first.get(key) != second.get(key) for key in _ITEM_KEYWORDS):
        return None
    if first.keys() & _PROPERTY_KEYWORDS and second.keys() & _PROPERTY_KEYWORDS:
        return _with_merged_properties(merged, first, second)
    return merged


def _with_merged_properties(merged: Json, first: Json, second: Json) -> Json | None:
    """Completes `merge` for two schemas that both say something about an object's properties."""
    first_declared = first.get("properties", {})
    second_declared = second.get("properties", {})
    if "patternProperties" in merged or not isinstance(first_declared, dict) or not isinstance(second_declared, dict):
        return None
    first_additional: Schema = first.get("additionalProperties", True)
    second_additional: Schema = second.get("additionalProperties", True)
    merged["properties"] = {
        name: _all_of(first_declared.get(name, first_additional), second_declared.get(name, second_additional))
        for name in first_declared | second_declared
    }
    if "additionalProperties" in merged:
        merged["additionalProperties"] = _all_of(first_additional, second_additional)
    return merged


def _shared_types(first: Any, second: Any) -> list[str]:
    sides = [set(map(str, types if isinstance(types, list) else [types])) for types in (first, second)]
    shared = sides[0] & sides[1]
    if "number" not in shared and all(side & {"integer", "number"} for side in sides):
        shared.add("integer")
    return sorted(shared)


def _all_of(first: Schema, second: Schema) -> Schema:
    if isinstance(first, bool):
        return first and second
    if isinstance(second, bool):
        return second and first
    return first if first == second else {"allOf": [first, second]}


def flatten(schema: Any, root: Json) -> Schema | None:
    """Merges a schema's own `$ref` and `allOf` into it. Gives None where that cannot be done."""
    followed: set[str] = set()
    while isinstance(schema, dict) and schema.keys() & {"$ref", "allOf"}:
        if "$ref" in schema:
            target = resolve(root, schema["$ref"])
            if target is None or schema["$ref"] in followed:
                return None
            followed.add(schema["$ref"])
            schema = merge(without(schema, "$ref"), target)
        elif not isinstance(parts := schema["allOf"], list):
            return None
        elif not parts:
            schema = without(schema, "allOf")
        elif isinstance(parts[0], dict | bool):
            schema = merge(schema | {"allOf": parts[1:]}, parts[0])
        else:
            return None
    return schema if isinstance(schema, dict | bool) else None
