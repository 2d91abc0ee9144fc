"""The forms that `quant_kwargs` and `engine_kwargs` may be given in. Whoever uses the keys checks them."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from quantmesh_protos.documents import parse_json, parse_yaml, read_document
from quantmesh_protos.errors import InvalidArgumentError

_FORMS = "a mapping, a JSON object, key=value pairs, or a JSON or YAML file"
_LISTS = ("ignore", "ignore_keys")
_WORDS = {"true": True, "false": False, "none": None, "null": None}


def parse_kwargs(name: str, given: Any) -> dict[str, Any] | None:
    if isinstance(given, os.PathLike):
        given = _read_file(name, Path(given))
    elif isinstance(given, str):
        text = given.strip()
        if text.startswith(("{", "[")):
            given = parse_json(name, text)
        elif "=" in text and not os.path.isfile(text):
            given = _pairs(name, text)
        else:
            given = _read_file(name, Path(os.path.expanduser(text))) if text else None
    if given is None:
        return None
    if not isinstance(given, Mapping):
        raise InvalidArgumentError(f"{name} should be {_FORMS}, not {given!r:.80}")
    try:
        plain: dict[str, Any] = json.loads(json.dumps(dict(given), allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"{name} holds something that JSON cannot: {error}") from None
    return plain or None


def _read_file(name: str, path: Path) -> Any:
    if not os.path.isfile(path):
        raise InvalidArgumentError(f"{name}: there is no file {path!s:.200}; give {_FORMS}")
    return read_document(path)


def _pairs(name: str, text: str) -> dict[str, Any]:
    """Parses key=value pairs. A key that takes a list gathers its names, whether they follow one `key=` or several."""
    values: dict[str, Any] = {}
    key = ""
    for item in filter(None, map(str.strip, _split(text))):
        if pair := re.fullmatch(r"([\w-]+)\s*=\s*(.*)", item, re.DOTALL):
            key, item = pair[1].replace("-", "_"), pair[2]
        elif key not in _LISTS:
            raise InvalidArgumentError(f"{name}: {item!r:.80} is not of the form key=value")
        value = _value(name, item)
        if key in _LISTS:
            values.setdefault(key, []).extend(value if isinstance(value, list) else [value])
        elif values.setdefault(key, value) != value:
            raise InvalidArgumentError(f"{name}: {key} is given twice")
    return values


def _split(text: str) -> list[str]:
    """Splits at the commas outside brackets."""
    items, depth = [""], 0
    for character in text:
        depth += (character in "([{") - (character in ")]}")
        if character == "," and depth <= 0:
            items.append("")
        else:
            items[-1] += character
    return items


def _value(name: str, text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return parse_yaml(f"{name}: {text}", text) if text.startswith(("[", "{")) else text
