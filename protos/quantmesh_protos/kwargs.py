"""Parses the options whose value is a mapping, such as `quant_kwargs`. The code that uses the keys checks them."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from quantmesh_protos.documents import parse_json, parse_yaml, read_document
from quantmesh_protos.errors import InvalidArgumentError

_FORMS = "a mapping, a JSON object, key=value pairs, or a JSON or YAML file"
_LIST_KEYS = ("ignore", "ignore_keys")
_KEYWORDS = {"true": True, "false": False, "none": None, "null": None}
_PAIR = re.compile(r"(?P<key>[\w-]+)\s*=\s*(?P<value>.*)", re.DOTALL)


def parse_kwargs(name: str, given: Any) -> dict[str, Any] | None:
    """Turns any form of the option `name` into a mapping that JSON can carry, or None if it is empty."""
    if isinstance(given, os.PathLike):
        given = _read_file(name, Path(given))
    elif isinstance(given, str):
        given = _parse_text(name, given.strip())
    if given is None:
        return None
    if not isinstance(given, Mapping):
        raise InvalidArgumentError(f"{name} should be {_FORMS}, not {given!r:.80}")
    try:
        plain: dict[str, Any] = json.loads(json.dumps(dict(given), allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"{name} holds something that JSON cannot: {error}") from None
    return plain or None


def _parse_text(name: str, text: str) -> Any:
    if not text:
        return None
    if text.startswith(("{", "[")):
        return parse_json(name, text)
    if "=" in text and not os.path.isfile(text):
        return _parse_pairs(name, text)
    return _read_file(name, Path(os.path.expanduser(text)))


def _read_file(name: str, path: Path) -> Any:
    if not os.path.isfile(path):
        raise InvalidArgumentError(f"{name}: there is no file {path!s:.200}; give {_FORMS}")
    return read_document(path)


def _parse_pairs(name: str, text: str) -> dict[str, Any]:
    """Parses key=value pairs. A key that takes a list gathers its items, whether they follow one `key=` or several."""
    values: dict[str, Any] = {}
    key = ""
    for item in _split_at_commas(text):
        if pair := _PAIR.fullmatch(item):
            key = pair["key"].replace("-", "_")
            value = _parse_value(name, pair["value"])
        elif key in _LIST_KEYS:
            value = _parse_value(name, item)
        else:
            raise InvalidArgumentError(f"{name}: {item!r:.80} is not of the form key=value")
        if key in _LIST_KEYS:
            values.setdefault(key, []).extend(value if isinstance(value, list) else [value])
        elif values.setdefault(key, value) != value:
            raise InvalidArgumentError(f"{name}: {key} is given twice")
    return values


def _split_at_commas(text: str) -> list[str]:
    """Splits at the commas outside brackets, and drops empty items."""
    items = [""]
    depth = 0
    for character in text:
        if character in "([{":
            depth += 1
        elif character in ")]}":
            depth -= 1
        if character == "," and depth <= 0:
            items.append("")
        else:
            items[-1] += character
    return [item.strip() for item in items if item.strip()]


def _parse_value(name: str, text: str) -> Any:
    if text.lower() in _KEYWORDS:
        return _KEYWORDS[text.lower()]
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        is_collection = text.startswith(("[", "{"))
        return parse_yaml(f"{name}: {text}", text) if is_collection else text
