"""Writes what a reply may be, structured output and tool calls, as a grammar in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Mapping
from typing import Any

from quantmesh_gateway.text.call_formats import CallFormat, Marker, Parts
from quantmesh_gateway.text.conversation import Json, ToolUse
from quantmesh_gateway.text.prompt_encoder import Codec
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


def build(codec: Codec, structure: Mapping[str, Any] | None, use: ToolUse, name: str) -> str:
    """Empty when the reply is free. `name` is what the caller calls `structure`."""
    answer = _structured(codec, structure, name) if structure else ""
    if not use.functions:
        return f"start: {answer}" if answer else ""
    form = codec.call_format
    if sum(len(json.dumps(each.get("parameters"))) for each in use.functions.values()) > limits.GRAMMAR_BYTES:
        raise invalid("tools", f"the schemas may have {limits.GRAMMAR_BYTES:,} bytes in all")

    def spell(parts: Parts, function: str = "") -> str:
        return " ".join(
            _marker(codec, part) if isinstance(part, Marker) else _regex(part.replace("NAME", re.escape(function)))
            for part in parts
        )

    calls = [f"{spell(form.head, key)} {_arguments(codec, each)}" for key, each in use.functions.items()]
    more = f"({spell(form.separator)} call)*" if use.parallel else ""
    at_once = f"{_marker(codec, form.marker)}{'?' * form.marker_optional} calls"
    start = at_once if use.required else f"answer | {at_once}" if answer else _after_text(codec, form, use)
    return "\n".join(
        [
            f"start: {start}",
            f"calls: {spell(form.opening)} call {more} {spell(form.closing)}",
            f"call: ({' | '.join(calls)}) {spell(form.tail)}",
            f"answer: {answer}" if answer else "",
        ]
    )


def _after_text(codec: Codec, form: CallFormat, use: ToolUse) -> str:
    """The start rule for any text, which may end in calls, and the rules that it needs."""
    marker_id = codec.opaque_tokens.get(form.marker)
    others = sorted(set(codec.opaque_tokens.values()) - {marker_id, *codec.end_token_ids})
    aside = f"(TEXT? <[{','.join(map(str, others))}]>)*" if others else ""  # such as <think>
    by_token = "" if marker_id is None else f"| TEXT? <[{marker_id}]> calls"
    text = _ANY_TEXT
    if form.marker_optional:
        head = form.head_pattern(f"(?:{'|'.join(map(re.escape, use.functions))})")
        text += f" & ~{_regex(head + '(?s:.*)')}"
    return (
        f"{aside} (TEXT? | spelled calls {by_token}) {'| calls' * form.marker_optional}\n"
        f"TEXT: {text}\nspelled[lazy]: TEXT {json.dumps(form.marker)}"
    )


def _marker(codec: Codec, marker: str) -> str:
    return f"<[{codec.opaque_tokens[marker]}]>" if marker in codec.opaque_tokens else json.dumps(marker)


def _regex(pattern: str) -> str:
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(pattern, 'dw')}/"


def _structured(codec: Codec, structure: Mapping[str, Any], name: str) -> str:
    """The body of a rule, and any further rules that it needs."""
    [(kind, value)] = structure.items()
    if kind == "json_object":
        return _ANY_OBJECT
    if kind == "json":
        if not isinstance(schema := parse_json(name, value), dict):
            raise invalid(name, "a schema should be a JSON object")
        return _schema_rule(codec, schema, name, "it")
    if kind == "choice":  # as one terminal, since the parser can follow only so many alternatives
        rule = f"CHOICE\nCHOICE: {' | '.join(map(json.dumps, value))}"
    else:
        rule = _regex("".join(each if each.isprintable() else f"\\x{{{ord(each):x}}}" for each in value))
    _compile(codec, name, "it", len(rule), "check_rule", rule)
    return rule


def _arguments(codec: Codec, function: Json) -> str:
    """Unless the function is strict, its schema is enforced as far as it can be."""
    schema = {**function.get("parameters", {"properties": {}}), "type": "object"}
    declared, required = schema.get("properties"), schema.get("required", [])
    plain = isinstance(required, list) and not _COMBINING & schema.keys()
    if plain and isinstance(declared, dict) and all(str(key) in declared for key in required):
        schema["additionalProperties"] = False  # a function would not know what to do with others
    strict = bool(function.get("strict"))
    try:
        return _schema_rule(codec, schema, "tools", f"{function['name']}'s schema", lenient=not strict)
    except InvalidArgumentError:  # too large or slow to compile, whichever keyword is left out
        if strict:
            raise
        return _schema_rule(codec, {"type": "object"}, "tools", "any object")


def _schema_rule(codec: Codec, schema: Json, name: str, subject: str, lenient: bool = False) -> str:
    return str(_compile(codec, name, subject, len(json.dumps(schema)), "schema_rule", schema, lenient))


def _compile(codec: Codec, name: str, subject: str, size: int, *job: Any) -> Any:
    """Runs a job of `schemas.py`. An error names the request's field, and the subject within it."""
    if size > limits.GRAMMAR_BYTES:
        raise invalid(name, f"{subject} may have {limits.GRAMMAR_BYTES:,} bytes at most")
    try:
        return codec.sandbox.run(*job)
    except RefusedError as error:
        raise invalid(name, f"{subject} {error}") from None
