"""Fits JSON schemas to what llguidance can enforce, and checks grammars. This runs in the sandbox.

A `ValueError` completes the sentence "the schema ...".
"""

import math
from collections.abc import Collection
from typing import Any

import regex
from llguidance import gbnf_to_lark

from quantmesh_gateway.text.json_grammar import guidance, json_rules, references
from quantmesh_gateway.text.json_grammar.one_of import settle_one_of
from quantmesh_gateway.text.json_grammar.references import Json

# A keyword's occurrence is a schema, one of its keys, and the value.
_Keyword = tuple[Json, str, Any]

_HOLDING_NAMED_SCHEMAS = ("properties", *references.DEFINITIONS)
# Each second keyword covers whatever the first does not, so it becomes too strict when the first is left out.
_COVERS_THE_REST = {"patternProperties": "additionalProperties", "prefixItems": "items"}
_INT64_MAX = 2**63 - 1
# This is the last float in the range of an int64.
_LARGEST_BOUND = 2**63 - 1024


def check_rule(rule: str) -> None:
    """Refuses a rule that does not compile. `rule` is the body of a Lark rule, and any further rules that it needs."""
    if problem := guidance.problem(rule):
        raise ValueError(f"cannot be enforced: {problem}")
    if guidance.is_stuck(rule):
        raise ValueError("cannot be enforced: no text matches it")


def check_size(grammar: str) -> None:
    """Refuses a reply's whole grammar if its parts, each of which compiles, are too large together."""
    if guidance.has_too_many_symbols(grammar):
        raise ValueError("is too large: it may have about 65,000 symbols, so give fewer or simpler schemas")


def grammar_rule(text: str) -> str:
    """Gives the body of a rule for a grammar in GBNF or in Lark."""
    try:
        lark = text if gbnf_to_lark.is_lark_syntax(text) else gbnf_to_lark.gbnf_to_lark(text + "\n")
    except Exception as error:
        # The converter raises nothing narrower.
        raise ValueError(f"is neither Lark with a start rule nor GBNF with a root rule: {error}") from None
    rule = f"%lark {{\n{lark}\n}}"
    check_rule(rule)
    return rule


def schema_rule(schema: Json, lenient: bool, tags: Collection[int] = ()) -> str:
    """Gives the body of a rule for a schema. If `lenient`, a keyword that cannot be enforced is left out.

    `tags` are the ids of tokens that a string may hold besides text.
    """
    for node in references.reachable(schema):
        _narrow_bounds(node)
        _check_constants(node, lenient)
        _close_properties(node)
    is_one_document = references.is_one_document(schema)
    if is_one_document:
        settle_one_of(schema, lenient)
    problem = _schema_problem(schema, lenient)
    if problem and lenient:
        _relax(schema)
        problem = _schema_problem(schema, lenient)
    if problem:
        raise ValueError(f"cannot be enforced: {problem}")
    try:
        if not is_one_document:
            raise ValueError("cannot be enforced: it has an $id inside it")
        rule = json_rules.value_rule(schema, lenient, tags)
        check_rule(rule)
    except (ValueError, RecursionError) as error:
        if json_rules.has_grammar(schema):
            raise ValueError(str(error)) from None
        # llguidance's own rule is as safe, and copes with some schemas that are too large or too tangled for ours.
        return guidance.json_rule(schema, lenient)
    return rule


def _schema_problem(schema: Json, lenient: bool) -> str:
    return guidance.problem(guidance.json_rule(schema, lenient))


def _narrow_bounds(node: Json) -> None:
    """Fits numeric bounds to llguidance.

    llguidance reads a bound as a float in the range of an int64. One that is not moves inwards until it is.
    """
    for key, outward in (("minimum", -1), ("exclusiveMinimum", -1), ("maximum", 1), ("exclusiveMaximum", 1)):
        bound = node.get(key)
        if not isinstance(bound, int | float):
            continue
        if bound * outward > _LARGEST_BOUND:
            # llguidance does take an integer's maximum from the largest int64 on.
            is_taken = key == "maximum" and node.get("type") == "integer" and bound >= _INT64_MAX
            if not is_taken:
                node[key] = outward * _LARGEST_BOUND
        elif abs(bound) < _LARGEST_BOUND:
            rounds_outward = (int(float(bound)) - int(bound)) * outward > 0
            if rounds_outward:
                node[key] = int(math.nextafter(float(bound), -outward * math.inf))


def _check_constants(node: Json, lenient: bool) -> None:
    """Refuses constants that cannot be forced exactly.

    llguidance would round a long integer to a float, and force the wrong number.
    """
    for key, values in (("const", [node.get("const")]), ("enum", node.get("enum"))):
        for value in values if isinstance(values, list) else ():
            if _would_be_rounded(value):
                if not lenient:
                    raise ValueError(f"cannot be enforced: {value} in {key} has too many digits; make it a string")
                node.pop(key, None)


def _would_be_rounded(value: Any) -> bool:
    return isinstance(value, int) and value != _INT64_MAX and (abs(value) > _INT64_MAX or float(value) != value)


def _close_properties(node: Json) -> None:
    """Closes an object that can have no other keys.

    Where `patternProperties` leave no key but the named ones, llguidance would allow a comma and then be stuck.
    """
    patterns = node.get("patternProperties")
    declared = node.get("properties", {})
    required = node.get("required", [])
    if not (patterns and isinstance(patterns, dict) and isinstance(declared, dict) and isinstance(required, list)):
        return
    names = [*declared, *(name for name in required if isinstance(name, str) and name not in declared)]
    additional = node.get("additionalProperties", True)
    unnamed = {
        "type": "object",
        "properties": dict.fromkeys(names, False),
        "patternProperties": {pattern: schema is not False for pattern, schema in patterns.items()},
        "additionalProperties": additional is not False,
    }
    rule = guidance.json_rule(unnamed, lenient=False)
    # A faulty pattern is reported or relaxed later, with the rest of the schema.
    if guidance.problem(rule) or not guidance.is_stuck(rule, b'{"'):
        return
    node["properties"] = {}
    for name in names:
        matched = [schema for pattern, schema in patterns.items() if regex.search(pattern, name)]
        node["properties"][name] = {"allOf": [declared.get(name, bool(matched) or additional), *matched]}
    node["additionalProperties"] = False
    del node["patternProperties"]


def _relax(schema: Json) -> None:
    """Takes out every keyword, and puts back each one with which the schema still compiles."""
    nodes = references.reachable(schema)
    for node in nodes:
        for named in (node[key] for key in _HOLDING_NAMED_SCHEMAS if isinstance(node.get(key), dict)):
            named.update({name: {} for name, inner in named.items() if not isinstance(inner, dict | bool)})
        # The usual culprit is found without compiling the whole.
        if "pattern" in node and _schema_problem({"type": "string", "pattern": node["pattern"]}, lenient=True):
            del node["pattern"]
    keywords = [
        (node, key, value)
        for node in nodes
        for key, value in node.items()
        if not (key in _HOLDING_NAMED_SCHEMAS and isinstance(value, dict))
    ]
    for node, key, _ in keywords:
        del node[key]
    # References are put back last, after what they point to.
    _restore(schema, sorted(keywords, key=lambda keyword: keyword[1] == "$ref"))
    for node, key, _ in keywords:
        if key in _COVERS_THE_REST and key not in node:
            node.pop(_COVERS_THE_REST[key], None)


def _restore(schema: Json, keywords: list[_Keyword]) -> None:
    """Puts back the keywords with which the schema compiles, and finds the others by bisection."""
    for node, key, value in keywords:
        node[key] = value
    if _schema_problem(schema, lenient=True):
        for node, key, _ in keywords:
            del node[key]
        if half := len(keywords) // 2:
            _restore(schema, keywords[:half])
            _restore(schema, keywords[half:])
