"""The bounds on one request. They are far above real use, and keep one client from taking a server's time or memory."""

from typing import Any

import pydantic_core

from quantmesh_protos.errors import invalid

BODY_BYTES = 16 << 20
HELD_BYTES = 256 << 20  # of all open requests together
JSON_DEPTH = 64
GRAMMAR_BYTES = 1 << 20  # of a request's schemas together
N = 128
OUTPUTS = 1024  # prompts times n
STOPS, STOP_LENGTH = 256, 1024
LOGPROBS = 20
TOOLS = 512
TOKENIZED = 1 << 20  # tokens that are tokenized or detokenized without generating
SANDBOX_SECONDS = 2  # of processor time, to render a template or check a schema
SANDBOX_BYTES = 1 << 30
STALL_SECONDS = 60  # for a client to send or take the next bytes


def parse_json(name: str, text: str | bytes) -> Any:
    try:
        value = pydantic_core.from_json(text, allow_inf_nan=False)
    except (ValueError, TypeError) as error:
        raise (_too_deep(name) if "recursion" in str(error) else invalid(name, f"not valid JSON: {error}")) from None
    return check_depth(name, value)


def check_depth(name: str, value: Any) -> Any:
    level = [[value]]
    for _ in range(JSON_DEPTH + 1):
        values = (each.values() if isinstance(each, dict) else each for each in level)
        if not (level := [inner for each in values for inner in each if isinstance(inner, dict | list)]):  # type: ignore[misc]
            return value
    raise _too_deep(name)


def _too_deep(name: str) -> Exception:
    return invalid(name, f"JSON may be nested {JSON_DEPTH} levels deep at most")
