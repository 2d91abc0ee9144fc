"""Writes what a reply may be, structured output and tool calls, as a grammar in llguidance's dialect of Lark."""

import dataclasses
import json
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from quantmesh_gateway.text.conversation import Json
from quantmesh_gateway.text.grammars.layout import reply_rules
from quantmesh_gateway.text.prompts.encoder import PromptEncoder
from quantmesh_gateway.text.replies.branches import Signature
from quantmesh_gateway.text.replies.patterns import choices
from quantmesh_gateway.text.replies.shape import ReplyShape
from quantmesh_gateway.text.sandbox import RefusedError
from quantmesh_protos import limits
from quantmesh_protos.errors import InvalidArgumentError, invalid
from quantmesh_protos.request_json import parse_json

_NEEDS_ESCAPE = re.compile(r"""["'\\\x00-\x1f]""")
_COMBINING = {"allOf", "anyOf", "oneOf", "$ref", "patternProperties", "minProperties", "additionalProperties"}


class Constraint(NamedTuple):
    grammar: str  # empty if the reply is free
    types: Mapping[str, Signature]  # by function, where its arguments are not JSON


FREE = Constraint("", {})


def build(encoder: PromptEncoder, structure: Mapping[str, Any] | None, shape: ReplyShape, name: str) -> Constraint:
    """Writes the reply's grammar. `name` is what the caller calls `structure`."""
    constraint = _written(encoder, structure, shape, name)
    if constraint.grammar:
        field, subject = ("tools", "the grammar of all tools") if shape.tools.functions else (name, "its grammar")
        _compile(encoder, field, subject, 0, "check_size", constraint.grammar, seconds=2 * limits.SANDBOX_SECONDS)
    return constraint


def _written(encoder: PromptEncoder, structure: Mapping[str, Any] | None, shape: ReplyShape, name: str) -> Constraint:
    answer = _structured(encoder, structure, name) if structure else ""
    functions = shape.tools.functions
    if not functions and not (answer and shape.thoughts):
        return Constraint(f"start: {answer}" if answer else "", {})
    if sum(len(json.dumps(each.get("parameters"))) for each in functions.values()) > limits.GRAMMAR_BYTES:
        raise invalid("tools", f"the schemas may have {limits.GRAMMAR_BYTES:,} bytes in all")
    names = {function: f"arguments_{at}" for at, function in enumerate(functions)}
    written = {function: _arguments(encoder, shape, functions[function], rule) for function, rule in names.items()}
    tags = set(encoder.opaque_tokens.values()) - set(encoder.end_token_ids)
    lines = [reply_rules(shape, answer and "answer", names, tags), answer and f"answer: {answer}"]
    lines += [rules for rules, _ in written.values()]
    return Constraint("\n".join(lines), {function: types for function, (_, types) in written.items()})


def _regex(pattern: str) -> str:
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(pattern, 'dw')}/"


def _structured(encoder: PromptEncoder, structure: Mapping[str, Any], name: str) -> str:
    """The body of a rule, and any further rules that it needs."""
    [(kind, value)] = structure.items()
    if kind == "json_object":
        return _schema_rule(encoder, {"type": "object"}, name, "it", _string_tags(encoder))
    if kind == "json":
        if not isinstance(schema := parse_json(name, value), dict):
            raise invalid(name, "a schema should be a JSON object")
        return _schema_rule(encoder, schema, name, "it", _string_tags(encoder))
    if kind == "grammar":
        return str(_compile(encoder, name, "it", len(value), "grammar_rule", value))
    if kind == "choice":  # as one terminal, since the parser can follow only so many alternatives
        rule = f"CHOICE\nCHOICE: {' | '.join(map(json.dumps, value))}"
    else:
        rule = _regex("".join(each if each.isprintable() else f"\\x{{{ord(each):x}}}" for each in value))
    _compile(encoder, name, "it", len(rule), "check_rule", rule)
    return rule


def _arguments(encoder: PromptEncoder, shape: ReplyShape, function: Json, rule: str) -> tuple[str, Signature]:
    """Defines the rule for a function's arguments.

    Unless the function is strict, its schema is enforced as far as it can be.
    """
    schema = {**function.get("parameters", {"properties": {}}), "type": "object"}
    declared = schema.get("properties")
    required = schema.get("required", [])
    plain = isinstance(required, list) and not _COMBINING & schema.keys()
    if plain and isinstance(declared, dict) and all(str(key) in declared for key in required):
        schema["additionalProperties"] = False  # a function would not know what to do with others
    if shape.calls and shape.calls.sorts_keys:
        schema = json.loads(json.dumps(schema, sort_keys=True))
    strict = bool(function.get("strict"))
    subject = f"{function['name']}'s schema"
    tags = _string_tags(encoder, shape.speller.stand_ins)

    def write(schema: Json) -> tuple[str, Signature]:
        if not shape.calls or not (form := shape.calls.parameters):
            return f"{rule}: {_schema_rule(encoder, schema, 'tools', subject, tags, lenient=not strict)}", ()
        ending = [choices(each)[0] for each in (shape.calls.tail, shape.calls.closing)]
        given = (dataclasses.asdict(form), ending, shape.speller.tokens, tags, rule, schema, not strict)
        rules, types = _compile(encoder, "tools", subject, 0, "parameter_rules", *given)
        return rules, types

    try:
        return write(schema)
    except InvalidArgumentError:  # too large or slow to compile, whichever keyword is left out
        if strict:
            raise
        return write({"type": "object"})


def _string_tags(encoder: PromptEncoder, markers: Collection[int] = ()) -> list[int]:
    """Lists the tokens that a string may hold although llguidance does not take them as text, such as <table>.

    The text of a special token does not reach the caller, unless it is one of the `markers` that the parser spells.
    """
    barred = {*encoder.special_tokens.keys() - set(markers), *encoder.end_token_ids}
    return [
        token
        for spelling, token in encoder.opaque_tokens.items()
        if token not in barred and not _NEEDS_ESCAPE.search(spelling)
    ]


def _schema_rule(
    encoder: PromptEncoder, schema: Json, name: str, subject: str, tags: list[int], lenient: bool = False
) -> str:
    return str(_compile(encoder, name, subject, len(json.dumps(schema)), "schema_rule", schema, lenient, tags))


def _compile(
    encoder: PromptEncoder, name: str, subject: str, size: int, *job: Any, seconds: int = limits.SANDBOX_SECONDS
) -> Any:
    """Runs a job of `schemas.py`. An error names the request's field, and the subject within it."""
    if size > limits.GRAMMAR_BYTES:
        raise invalid(name, f"{subject} may have {limits.GRAMMAR_BYTES:,} bytes at most")
    try:
        return encoder.sandbox.run(*job, seconds=seconds)
    except RefusedError as error:
        raise invalid(name, f"{subject} {error}") from None
