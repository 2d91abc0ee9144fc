"""Writes what a reply may be, structured output and tool calls, as a grammar in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Mapping
from typing import Any

from quantmesh_gateway.text.call_formats import CallFormat, Marker, Parts
from quantmesh_gateway.text.conversation import Json, ToolUse
from quantmesh_gateway.text.prompt_encoder import PromptEncoder
from quantmesh_gateway.text.sandbox import RefusedError
from quantmesh_protos import limits
from quantmesh_protos.errors import InvalidArgumentError, invalid
from quantmesh_protos.request_json import parse_json

_ANY_TEXT = "/(?s:.*)/"
# Written out, because llguidance's own JSON has no \/ in its strings.
_ANY_OBJECT = r"""object
object: "{" GAP? (member ("," GAP? member)*)? "}"
member: STRING GAP? ":" GAP? value GAP?
array: "[" GAP? (value GAP? ("," GAP? value GAP?)*)? "]"
value: object | array | STRING | NUMBER | "true" | "false" | "null"
GAP: / |\n[ \t]{0,32}/
NUMBER: /-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?/
STRING: "\"" (/[^"\\\x00-\x1f]/ | /\\["\\\/bfnrt]/ | ESCAPE | SURROGATES)* "\""
ESCAPE: /\\u([0-9a-cefA-CEF][0-9a-fA-F]|[dD][0-7])[0-9a-fA-F]{2}/
SURROGATES: /\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}/"""
_COMBINING = {"allOf", "anyOf", "oneOf", "$ref", "patternProperties", "minProperties", "additionalProperties"}


def build(encoder: PromptEncoder, structure: Mapping[str, Any] | None, use: ToolUse, name: str) -> str:
    """Writes the reply's grammar, or "" if it is free. `name` is what the caller calls `structure`."""
    answer = _structured(encoder, structure, name) if structure else ""
    if not use.functions:
        return f"start: {answer}" if answer else ""
    form = encoder.call_format
    if sum(len(json.dumps(each.get("parameters"))) for each in use.functions.values()) > limits.GRAMMAR_BYTES:
        raise invalid("tools", f"the schemas may have {limits.GRAMMAR_BYTES:,} bytes in all")

    def spell(parts: Parts, function: str = "") -> str:
        return " ".join(
            _marker(encoder, part) if isinstance(part, Marker) else _regex(part.replace("NAME", re.escape(function)))
            for part in parts
        )

    calls = [f"{spell(form.head, key)} {_arguments(encoder, each)}" for key, each in use.functions.items()]
    more = f"({spell(form.separator)} call)*" if use.parallel else ""
    optional = "?" if form.marker_optional else ""
    at_once = f"{_marker(encoder, form.marker)}{optional} calls"
    if use.required:
        start = at_once
    elif answer:
        start = f"answer | {at_once}"
    else:
        start = _after_text(encoder, form, use)
    return "\n".join(
        [
            f"start: {start}",
            f"calls: {spell(form.opening)} call {more} {spell(form.closing)}",
            f"call: ({' | '.join(calls)}) {spell(form.tail)}",
            f"answer: {answer}" if answer else "",
        ]
    )


def _after_text(encoder: PromptEncoder, form: CallFormat, use: ToolUse) -> str:
    """The start rule for any text, which may end in calls, and the rules that it needs."""
    marker_id = encoder.opaque_tokens.get(form.marker)
    others = sorted(set(encoder.opaque_tokens.values()) - {marker_id, *encoder.end_token_ids})
    tagged = f"(TEXT? <[{','.join(map(str, others))}]>)*" if others else ""  # such as <think>
    by_token = "" if marker_id is None else f"| TEXT? <[{marker_id}]> calls"
    text, unmarked = _ANY_TEXT, ""
    if form.marker_optional:
        unmarked = "| calls"
        head = form.head_pattern(f"(?:{'|'.join(map(re.escape, use.functions))})")
        text += f" & ~{_regex(head + '(?s:.*)')}"
    return (
        f"{tagged} (TEXT? | spelled calls {by_token}) {unmarked}\n"
        f"TEXT: {text}\nspelled[lazy]: TEXT {json.dumps(form.marker)}"
    )


def _marker(encoder: PromptEncoder, marker: str) -> str:
    return f"<[{encoder.opaque_tokens[marker]}]>" if marker in encoder.opaque_tokens else json.dumps(marker)


def _regex(pattern: str) -> str:
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(pattern, 'dw')}/"


def _structured(encoder: PromptEncoder, structure: Mapping[str, Any], name: str) -> str:
    """The body of a rule, and any further rules that it needs."""
    [(kind, value)] = structure.items()
    if kind == "json_object":
        return _ANY_OBJECT
    if kind == "json":
        if not isinstance(schema := parse_json(name, value), dict):
            raise invalid(name, "a schema should be a JSON object")
        return _schema_rule(encoder, schema, name, "it")
    if kind == "choice":  # as one terminal, since the parser can follow only so many alternatives
        rule = f"CHOICE\nCHOICE: {' | '.join(map(json.dumps, value))}"
    else:
        rule = _regex("".join(each if each.isprintable() else f"\\x{{{ord(each):x}}}" for each in value))
    _compile(encoder, name, "it", len(rule), "check_rule", rule)
    return rule


def _arguments(encoder: PromptEncoder, function: Json) -> str:
    """Writes the rule for a function's arguments.

    Unless the function is strict, its schema is enforced as far as it can be.
    """
    schema = {**function.get("parameters", {"properties": {}}), "type": "object"}
    declared, required = schema.get("properties"), schema.get("required", [])
    plain = isinstance(required, list) and not _COMBINING & schema.keys()
    if plain and isinstance(declared, dict) and all(str(key) in declared for key in required):
        schema["additionalProperties"] = False  # a function would not know what to do with others
    strict = bool(function.get("strict"))
    try:
        return _schema_rule(encoder, schema, "tools", f"{function['name']}'s schema", lenient=not strict)
    except InvalidArgumentError:  # too large or slow to compile, whichever keyword is left out
        if strict:
            raise
        return _schema_rule(encoder, {"type": "object"}, "tools", "any object")


def _schema_rule(encoder: PromptEncoder, schema: Json, name: str, subject: str, lenient: bool = False) -> str:
    return str(_compile(encoder, name, subject, len(json.dumps(schema)), "schema_rule", schema, lenient))


def _compile(encoder: PromptEncoder, name: str, subject: str, size: int, *job: Any) -> Any:
    """Runs a job of `schemas.py`. An error names the request's field, and the subject within it."""
    if size > limits.GRAMMAR_BYTES:
        raise invalid(name, f"{subject} may have {limits.GRAMMAR_BYTES:,} bytes at most")
    try:
        return encoder.sandbox.run(*job)
    except RefusedError as error:
        raise invalid(name, f"{subject} {error}") from None
