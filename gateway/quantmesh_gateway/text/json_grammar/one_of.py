"""Makes `oneOf` enforceable. This runs in the sandbox.

A grammar can say "any of these", but not "and none of the others". So a `oneOf` becomes an `anyOf` whose branches each
have no value in common with the other branches.
"""

import itertools
from collections.abc import Iterator
from typing import Any

from quantmesh_gateway.text.json_grammar import guidance, references
from quantmesh_gateway.text.json_grammar.references import Json

_OBJECT_KEYWORDS = {"properties", "required", "additionalProperties", *references.ANNOTATIONS}


def settle_one_of(root: Json, lenient: bool) -> None:
    """Changes each `oneOf` in place. Where branches cannot be kept apart, it raises `ValueError` unless `lenient`."""
    if not any("oneOf" in node for node in references.reachable(root)):
        return
    # A reference may point into a oneOf, which is about to change.
    standalone = references.standalone(root, root)
    root.clear()
    root.update(standalone)
    nodes = [node for node in references.subschemas(root) if isinstance(node.get("oneOf"), list)]
    # A branch must exclude the others as they were given, so nothing changes until all have been looked at.
    settled = [_OneOf(node, root).separate(lenient) for node in nodes]
    for node, branches in zip(nodes, settled, strict=True):
        del node["oneOf"]
        # The discriminator is only a hint, but llguidance takes no such key in a recursive schema.
        node.pop("discriminator", None)
        if "anyOf" not in node:
            node["anyOf"] = branches
        elif isinstance(node.setdefault("allOf", []), list):
            node["allOf"].append({"anyOf": branches})


class _OneOf:
    """One `oneOf`, with the keywords beside it."""

    def __init__(self, node: Json, root: Json) -> None:
        self._root = root
        self._siblings = references.without(node, "oneOf")
        self._branches: list[Any] = node["oneOf"]

    def separate(self, lenient: bool) -> list[Any]:
        """Gives branches for an `anyOf`, each narrowed until it shares no value with the other original ones."""
        if self._are_pairwise_disjoint(self._branches):
            return self._branches
        flattened = (references.flatten(branch, self._root) for branch in self._branches)
        flat = [branch if isinstance(branch, dict) else {"allOf": []} for branch in flattened]
        conditions = [[branch] for branch in self._branches]
        if "type" not in self._siblings and all(branch.keys() <= _OBJECT_KEYWORDS for branch in flat):
            # Any value but an object fits all of these branches, and is therefore not valid.
            conditions = [[branch, {"type": "object"}] for branch in self._branches]
        for index, other in itertools.permutations(range(len(flat)), 2):
            for narrowing in _narrowings(flat[index], flat[other]):
                if self._are_disjoint([{"allOf": conditions[index] + narrowing}], [self._branches[other]]):
                    conditions[index] += narrowing
                    break
            else:
                if lenient:
                    return self._branches
                raise ValueError(
                    f"cannot be enforced: a value may fit both branch {index} and branch {other} of a oneOf; "
                    "use anyOf, or give each branch a required property with its own const"
                )
        return [self._as_one_schema(parts) for parts in conditions]

    def _as_one_schema(self, parts: list[Any]) -> Any:
        """Merges the parts into a definition, since llguidance refuses an `allOf` within a cycle of references."""
        if len(parts) == 1:
            return parts[0]
        merged = references.flatten({"allOf": parts}, self._root)
        if not isinstance(merged, dict) or "oneOf" in merged:
            return {"allOf": parts}
        definitions = self._root.setdefault("$defs", {})
        name = f"branch{len(definitions)}"
        definitions[name] = merged
        return {"$ref": f"#/$defs/{name}"}

    def _are_pairwise_disjoint(self, branches: list[Any]) -> bool:
        constants = [branch.get("const") if isinstance(branch, dict) else None for branch in branches]
        if all(isinstance(constant, str) for constant in constants):
            return len(set(constants)) == len(constants)
        half = len(branches) // 2
        left = branches[:half]
        right = branches[half:]
        return not half or (
            self._are_disjoint(left, right) and self._are_pairwise_disjoint(left) and self._are_pairwise_disjoint(right)
        )

    def _are_disjoint(self, first: list[Any], second: list[Any]) -> bool:
        """Tells whether no value can fit a schema of both lists."""
        both = {"allOf": [self._siblings, {"anyOf": first}, {"anyOf": second}]}
        # llguidance cannot intersect recursive schemas, so the outline comes first. It usually has the discriminator.
        if guidance.is_unsatisfiable(self._outline(both, levels=1)):
            return True
        return guidance.is_unsatisfiable(references.standalone(both, self._root))

    def _outline(self, schema: Any, levels: int, followed: tuple[str, ...] = ()) -> Any:
        """Gives a schema without references that allows at least as much. It looks so many levels into a value."""
        if not isinstance(schema, dict):
            return schema
        if levels < 0:
            return True
        same_level = {key: schema[key] for key in ("allOf", "anyOf", "oneOf") if key in schema}
        deeper = references.without(schema, "$ref", *same_level, *references.DEFINITIONS)
        parts = [
            references.map_subschemas(deeper, lambda inner: self._outline(inner, levels - 1)),
            references.map_subschemas(same_level, lambda inner: self._outline(inner, levels, followed)),
        ]
        target = references.resolve(self._root, schema.get("$ref"))
        if target is not None and schema["$ref"] not in followed:
            parts.append(self._outline(target, levels, (*followed, schema["$ref"])))
        return {"allOf": parts}


def _narrowings(branch: Json, other: Json) -> Iterator[list[Json]]:
    """Gives further conditions that may keep a branch from `other`, and lose none of its meaning. The first is none."""
    yield []
    declared = branch.get("properties", {})
    required = branch.get("required", [])
    if not (isinstance(declared, dict) and isinstance(required, list) and isinstance(other.get("required", []), list)):
        return
    # Pydantic leaves a tag that has a default out of the required properties.
    for name, schema in declared.items():
        if name not in required and isinstance(schema, dict) and schema.keys() & {"const", "enum"}:
            yield [{"required": [name]}]
    # A branch needs no property that it does not know of, and by which the other is recognized.
    for name in other.get("required", []):
        if isinstance(name, str) and name not in declared and name not in required:
            yield [{"properties": {name: False}}]
