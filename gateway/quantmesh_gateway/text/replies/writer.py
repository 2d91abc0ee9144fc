"""Writes tool calls as a model would, for a chat template that cannot."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from quantmesh_gateway.text.replies.formats import CallFormat, ParameterFormat
from quantmesh_gateway.text.replies.patterns import GEMMA_QUOTE, example
from quantmesh_gateway.text.replies.syntax import CDATA_CLOSING, CDATA_OPENING, ITEM


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def write_calls(call_format: CallFormat, functions: Sequence[Mapping[str, Any]]) -> str:
    """Writes a call for each function, which has a name and arguments.

    The arguments are a mapping, or text if they were nested too deep for one.
    """
    calls = []
    for function in functions:
        head = example(call_format.head, name=function["name"])
        calls.append(head + _arguments(call_format.parameters, function["arguments"]) + example(call_format.tail))
    marker = "" if call_format.marker_optional else call_format.marker
    all_calls = example(call_format.separator).join(calls)
    return marker + example(call_format.opening) + all_calls + example(call_format.closing)


def _arguments(parameters: ParameterFormat | None, arguments: Any) -> str:
    if isinstance(arguments, str):
        return arguments
    if parameters is None:
        return to_json(arguments)
    return example(parameters.separator).join(_parameter(parameters, key, value) for key, value in arguments.items())


def _parameter(parameters: ParameterFormat, key: str, value: Any) -> str:
    if parameters.values == "elements":
        return _element(parameters.prefix, key, value)
    is_string = isinstance(value, str)
    if is_string and parameters.cdata and "<" in value:
        value = CDATA_OPENING + value + CDATA_CLOSING
    type_word = parameters.types[0 if is_string else 1] if parameters.types else ""
    opening = example(parameters.opening, key=key, type=type_word)
    if parameters.values == "raw":
        text = value if is_string else to_json(value)
        return f"{opening}{parameters.padding}{text}{parameters.padding}{parameters.closing}"
    if parameters.values == "gemma":
        return opening + _gemma_value(value)
    return opening + (to_json(value) if is_string else repr(value))


def _element(prefix: str, key: str, value: Any) -> str:
    if isinstance(value, Mapping):
        content = "".join(_element(prefix, *member) for member in value.items())
    elif isinstance(value, list):
        content = "".join(_element(prefix, ITEM, item) for item in value)
    else:
        content = value if isinstance(value, str) else to_json(value)
    return f"{prefix}<{key}>{content}{prefix}</{key}>"


def _gemma_value(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_gemma_value(inner)}" for key, inner in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_gemma_value, value))}]"
    return f"{GEMMA_QUOTE}{value}{GEMMA_QUOTE}" if isinstance(value, str) else to_json(value)
