"""Parses the JSON in a request, to a bounded depth."""

from typing import Any

import pydantic_core

from quantmesh_protos.errors import InvalidArgumentError, invalid
from quantmesh_protos.limits import JSON_DEPTH


def parse_json(name: str, text: str | bytes) -> Any:
    try:
        value = pydantic_core.from_json(text, allow_inf_nan=False)
    except (ValueError, TypeError) as error:
        if _is_too_deep(error):
            raise _too_deep(name) from None
        raise _not_json(name, error) from None
    return check_depth(name, value)


def parse_written_object(name: str, text: str) -> Any:
    """Parses a JSON object as a model may have left it.

    One that was cut short gives as much as it has, and one that is nested too deep stays text.
    """
    if not text.lstrip().startswith("{"):
        return parse_json(name, text)
    try:
        return check_depth(name, _parse_cut_short(text))
    except InvalidArgumentError:
        return text
    except (ValueError, TypeError) as error:
        if _is_too_deep(error):
            return text
        raise _not_json(name, error) from None


def _parse_cut_short(text: str) -> Any:
    """Parses JSON that may end too early. Any other fault is an error."""
    try:
        return pydantic_core.from_json(text, allow_inf_nan=False)
    except ValueError as error:
        if not str(error).startswith("EOF"):
            raise
    return pydantic_core.from_json(text, allow_inf_nan=False, allow_partial="trailing-strings")


def check_depth(name: str, value: Any) -> Any:
    """Returns the value, unless it is nested too deep. It goes level by level, so that it needs no stack itself."""
    values = [value]
    for _ in range(JSON_DEPTH + 1):
        containers = [item for item in values if isinstance(item, dict | list)]
        if not containers:
            return value
        values = []
        for container in containers:
            values.extend(container.values() if isinstance(container, dict) else container)
    raise _too_deep(name)


def _is_too_deep(error: Exception) -> bool:
    """Tells whether the parser gave up at its own limit of depth."""
    return "recursion" in str(error)


def _too_deep(name: str) -> InvalidArgumentError:
    return invalid(name, f"JSON may be nested {JSON_DEPTH} levels deep at most")


def _not_json(name: str, error: Exception) -> InvalidArgumentError:
    return invalid(name, f"not valid JSON: {error}")
