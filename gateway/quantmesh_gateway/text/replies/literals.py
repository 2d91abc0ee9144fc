"""Converts the complete text of a value, as a model wrote it, to JSON."""

import contextlib
import json
from collections.abc import Callable, Collection
from typing import Any

import regex

from quantmesh_gateway.text.replies.syntax import PYTHON_STRING

JSON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
PYTHON_ESCAPE = r"""\\(?:[\\'"abfnrtv]|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4})"""
_TYPE_BY_FIRST_CHARACTER = {"{": "object", "[": "array", "t": "boolean", "f": "boolean", "n": "null"}


def json_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def unescape(text: str) -> str:
    """Replaces Python's escapes. A pair of escaped surrogates becomes one character, as it does in JSON."""
    plain = regex.sub(PYTHON_ESCAPE, lambda found: found[0].encode().decode("unicode_escape"), text)
    return plain.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def raw_to_json(text: str, types: Collection[str]) -> str:
    """Gives a raw value as JSON: as the value that it spells if `types` allow that, and otherwise as a string."""
    parsers: tuple[Callable[[str], Any], ...] = (json.loads, _parse_python_literal)
    for parse in parsers:
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = parse(text.strip())
            as_json = json.dumps(value, ensure_ascii=False, allow_nan=False)
            if not isinstance(value, str) and ("string" not in types or _json_types(value, as_json) & set(types)):
                return as_json.encode(errors="replace").decode()
    return json_string(text)


def _json_types(value: Any, as_json: str) -> set[str]:
    if as_json[0] in _TYPE_BY_FIRST_CHARACTER:
        return {_TYPE_BY_FIRST_CHARACTER[as_json[0]]}
    return {"integer", "number"} if isinstance(value, int) else {"number"}


def _parse_python_literal(text: str) -> Any:
    """Reads a Python literal, in which JSON's constants may stand too."""

    def as_json(found: regex.Match[str]) -> str:
        return JSON_CONSTANTS.get(found[0]) or json_string(unescape(found[0][1:-1]))

    return json.loads(regex.sub(f"{PYTHON_STRING}|{'|'.join(JSON_CONSTANTS)}", as_json, text))
