"""Parses the JSON in a request, to a bounded depth."""

from typing import Any

import pydantic_core

from quantmesh_protos.errors import InvalidArgumentError, invalid
from quantmesh_protos.limits import JSON_DEPTH


def parse_json(name: str, text: str | bytes) -> Any:
    try:
        value = pydantic_core.from_json(text, allow_inf_nan=False)
    except (ValueError, TypeError) as error:
        raise (_too_deep(name) if "recursion" in str(error) else invalid(name, f"not valid JSON: {error}")) from None
    return check_depth(name, value)


def parse_written_object(name: str, text: str) -> Any:
    """Parses a JSON object as a model may have left it.

    One that was cut short gives as much as it has, and one that is nested too deep stays text.
    """
    if not text.lstrip().startswith("{"):
        return parse_json(name, text)
    try:
        try:
            value = pydantic_core.from_json(text, allow_inf_nan=False)
        except ValueError as error:
            if not str(error).startswith("EOF"):
                raise
            value = pydantic_core.from_json(text, allow_inf_nan=False, allow_partial="trailing-strings")
        return check_depth(name, value)
    except InvalidArgumentError:
        return text
    except (ValueError, TypeError) as error:
        if "recursion" in str(error):
            return text
        raise invalid(name, f"not valid JSON: {error}") from None


def check_depth(name: str, value: Any) -> Any:
    level = [[value]]
    for _ in range(JSON_DEPTH + 1):
        values = (each.values() if isinstance(each, dict) else each for each in level)
        if not (level := [inner for each in values for inner in each if isinstance(inner, dict | list)]):  # type: ignore[misc]
            return value
    raise _too_deep(name)


def _too_deep(name: str) -> Exception:
    return invalid(name, f"JSON may be nested {JSON_DEPTH} levels deep at most")
