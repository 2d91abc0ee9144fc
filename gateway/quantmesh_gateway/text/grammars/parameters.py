"""Writes the grammar of arguments that are not one JSON object. This runs in the sandbox.

A `ValueError` completes the sentence "the schema ...".
"""

from collections.abc import Mapping, Sequence
from typing import Any

from quantmesh_gateway.text.grammars.keywords import KeywordWriter
from quantmesh_gateway.text.grammars.raw_parameters import RawParameterWriter
from quantmesh_gateway.text.grammars.rules import ReplyRules
from quantmesh_gateway.text.grammars.values import ValueWriter, key_pattern
from quantmesh_gateway.text.json_grammar import schemas
from quantmesh_gateway.text.json_grammar.one_of import settle_one_of
from quantmesh_gateway.text.json_grammar.references import Json
from quantmesh_gateway.text.replies.formats import ParameterFormat
from quantmesh_gateway.text.replies.function_schema import FunctionSchema, KeywordArguments, TypeNode
from quantmesh_gateway.text.replies.patterns import PatternCompiler
from quantmesh_gateway.text.replies.syntax import CALL_ENDING, RawDelimiters


def parameter_rules(
    format_fields: Json,
    ending: Sequence[str],
    format_tokens: Mapping[str, int],
    string_tags: Sequence[int],
    rule_name: str,
    root: Json,
    lenient: bool,
) -> tuple[str, list[TypeNode]]:
    """Gives the rules for a function's arguments, and the function's signature.

    Args:
        format_fields: The fields of a `ParameterFormat`.
        ending: The call's tail, and the closing of all calls. Raw parameters take the tail's first tag with them.
        format_tokens: The ids of the tags in the format's patterns.
        string_tags: The ids of the tags that a string may hold.
        rule_name: The name of the rule that matches all the arguments.
        root: The function's schema.
    """
    parameters = ParameterFormat(**format_fields)
    rules = ReplyRules(PatternCompiler(format_tokens), rule_name, string_tags)
    schema = FunctionSchema(root, lenient)
    try:
        settle_one_of(root, lenient)
        body, keywords = _arguments(parameters, ending, rules, schema)
        rules.define(rule_name, body)
        signature = schema.signature(nested=parameters.values == "elements")
    except (TypeError, AttributeError, RecursionError):
        raise ValueError("cannot be enforced: it is no JSON schema, or is nested too deep") from None
    if keywords:
        signature[0]["keywords"] = keywords
    # The reply's layout defines the real call ending. Any definition will do for this check.
    schemas.check_rule(f'{rule_name}\n{rules}\n{CALL_ENDING}: ")"')
    return str(rules), signature


def _arguments(
    parameters: ParameterFormat, ending: Sequence[str], rules: ReplyRules, schema: FunctionSchema
) -> tuple[str, KeywordArguments | None]:
    tail, closing = ending
    arguments, *other_branches = schema.branches(schema.root)
    if other_branches:
        schema.refuse_if_strict("a choice among objects")
        arguments = {"type": "object"}
    schema.check(arguments)
    values = ValueWriter(parameters, rules, schema)
    if parameters.values == "raw":
        delimiters = RawDelimiters.of(parameters, tail, rules.compiler)
        return RawParameterWriter(parameters, delimiters, rules, schema, values).arguments(arguments), None
    if parameters.values == "python":
        return KeywordWriter(parameters, tail + closing, rules, schema, values).arguments(arguments)

    def write_parameter(key: str | None, value_schema: Any) -> str:
        if parameters.values == "elements":
            return values.element(key, value_schema, parameters.prefix)
        literals = " | ".join(values.literal(branch) for branch in schema.branches(value_schema))
        return rules.add(f"{rules.compiler.lark(parameters.opening, key=key_pattern(key))} ({literals})")

    return values.members(arguments, write_parameter, rules.compiler.lark(parameters.separator)), None
