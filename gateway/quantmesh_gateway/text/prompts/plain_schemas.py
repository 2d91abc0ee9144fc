"""Rewrites a JSON schema in the plain forms that a chat template is most likely to understand."""

from typing import Any

from quantmesh_gateway.text.json_grammar import references
from quantmesh_gateway.text.json_grammar.references import Json
from quantmesh_gateway.text.replies.writer import to_json

_MAX_INLINED_DEPTH = 24
_MAX_MERGED_PARTS = 16
_TYPE_NAMES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}


class Inliner:
    """Replaces references by what they point to, as far as that keeps the schema finite and small."""

    def __init__(self, root: Json) -> None:
        self._root = root
        self._characters_left = 10_000 + 4 * len(to_json(root))
        # This is set when a reference had to stay.
        self.is_incomplete = False

    def inline(self, schema: Any, depth: int = 0, open_references: tuple[str, ...] = ()) -> Any:
        if not isinstance(schema, dict):
            return schema
        schema = references.without(schema, *references.DEFINITIONS)
        inlined = references.map_subschemas(schema, lambda inner: self.inline(inner, depth + 1, open_references))
        parts = inlined.pop("allOf") if isinstance(inlined.get("allOf"), list) else []
        if "$ref" in schema:
            reference = str(schema["$ref"])
            may_follow = depth < _MAX_INLINED_DEPTH and self._characters_left > 0 and reference not in open_references
            target = references.resolve(self._root, reference) if may_follow and reference.startswith("#/") else None
            if target is None:
                self.is_incomplete = True
            else:
                self._characters_left -= len(to_json(target))
                del inlined["$ref"]
                parts.insert(0, self.inline(target, depth + 1, (*open_references, reference)))
        return _merge_parts(inlined, parts)


def _merge_parts(schema: Json, parts: list[Any]) -> Json:
    """Merges the parts into the schema. Those that cannot be merged stay in an `allOf`."""
    unmerged = parts[_MAX_MERGED_PARTS:]
    for part in parts[:_MAX_MERGED_PARTS]:
        merged = references.merge(schema, part) if isinstance(part, dict | bool) else None
        if isinstance(merged, dict) and "allOf" not in merged:
            schema = merged
        else:
            unmerged.append(part)
    return schema | {"allOf": unmerged} if unmerged else schema


def with_one_type(schema: Json) -> Json:
    """Says "or null" with `nullable`, a constant with `enum`, and a type that is implied with `type`."""
    if (merged := _without_nullable_union(schema)) is not None:
        return with_one_type(merged)
    if isinstance(types := schema.get("type"), list):
        not_null = [name for name in types if name != "null"]
        if len(not_null) == 1:
            schema = schema | {"type": not_null[0]} | ({"nullable": True} if len(types) > 1 else {})
    if "const" in schema:
        schema = references.without(schema, "const") | {"enum": [schema["const"]]}
    if "type" not in schema and len(implied := _implied_types(schema)) == 1:
        return schema | {"type": implied.pop()}
    return schema


def _without_nullable_union(schema: Json) -> Json | None:
    """Merges a union that has one branch besides null into its schema. Gives None if there is no such union."""
    for keyword in ("anyOf", "oneOf"):
        branches = schema.get(keyword)
        if not isinstance(branches, list):
            continue
        not_null = [branch for branch in branches if not isinstance(branch, dict) or branch.get("type") != "null"]
        if len(not_null) == 1 and isinstance(not_null[0], dict):
            merged = references.merge(references.without(schema, keyword), not_null[0])
            if isinstance(merged, dict):
                return merged | ({"nullable": True} if len(branches) > 1 else {})
    return None


def _implied_types(schema: Json) -> set[str]:
    values = schema["enum"] if isinstance(schema.get("enum"), list) else []
    implied = {_TYPE_NAMES.get(type(value), "null") for value in values}
    if "properties" in schema:
        implied.add("object")
    if "items" in schema:
        implied.add("array")
    return implied
