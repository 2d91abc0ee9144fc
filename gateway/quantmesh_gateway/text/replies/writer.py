"""Writes tool calls as a model would, for a chat template that cannot."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from quantmesh_gateway.text.replies.formats import CallFormat, Parameters
from quantmesh_gateway.text.replies.patterns import GEMMA_QUOTE, example
from quantmesh_gateway.text.replies.syntax import CDATA_CLOSING, CDATA_OPENING, ITEM


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def write_calls(form: CallFormat, functions: Sequence[Mapping[str, Any]]) -> str:
    """Each function has a name and arguments. Those are a mapping, or text if they were nested too deep for one."""
    calls = [
        example(form.head, name=each["name"]) + _arguments(form.parameters, each["arguments"]) + example(form.tail)
        for each in functions
    ]
    marker = "" if form.marker_optional else form.marker
    return marker + example(form.opening) + example(form.separator).join(calls) + example(form.closing)


def _arguments(form: Parameters | None, arguments: Any) -> str:
    if isinstance(arguments, str):
        return arguments
    if form is None:
        return to_json(arguments)
    return example(form.separator).join(_parameter(form, key, value) for key, value in arguments.items())


def _parameter(form: Parameters, key: str, value: Any) -> str:
    if form.values == "elements":
        return _element(form.prefix, key, value)
    is_string = isinstance(value, str)
    if is_string and form.cdata and "<" in value:
        value = CDATA_OPENING + value + CDATA_CLOSING
    opening = example(form.opening, key=key, type=form.types[not is_string] if form.types else "")
    if form.values == "raw":
        return f"{opening}{form.padding}{value if is_string else to_json(value)}{form.padding}{form.closing}"
    return opening + (_gemma(value) if form.values == "gemma" else to_json(value) if is_string else repr(value))


def _element(prefix: str, key: str, value: Any) -> str:
    if isinstance(value, Mapping):
        content = "".join(_element(prefix, *member) for member in value.items())
    elif isinstance(value, list):
        content = "".join(_element(prefix, ITEM, item) for item in value)
    else:
        content = value if isinstance(value, str) else to_json(value)
    return f"{prefix}<{key}>{content}{prefix}</{key}>"


def _gemma(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_gemma(inner)}" for key, inner in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_gemma, value))}]"
    return f"{GEMMA_QUOTE}{value}{GEMMA_QUOTE}" if isinstance(value, str) else to_json(value)
