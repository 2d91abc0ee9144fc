"""OpenAI's custom tools, whose input is free text or text in a grammar.

Models and their templates know only functions. So a custom tool is offered as a function with one string parameter.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from quantmesh_gateway.text.conversation import Json
from quantmesh_protos.errors import invalid

_PARAMETER = "input"
# This matches a call's arguments up to the quote that opens the string.
_OPENING = re.compile(r'\s*\{\s*"(?:[^"\\]|\\.)*"\s*:\s*"')
# This matches the complete characters of a JSON string. The first half of a surrogate pair waits for what follows it.
_COMPLETE_CHARACTERS = re.compile(
    r"""(?: [^"\\]+ | \\[^u] | \\u(?!d[89ab])[0-9a-f]{4} | \\u[0-9a-f]{4}\\ud[c-f][0-9a-f]{2}
          | \\u[0-9a-f]{4}(?=[^\\]|\\[^u]|\\u(?!d[c-f])[0-9a-f]{4}) )*+""",
    re.VERBOSE | re.IGNORECASE,
)


def as_function(tool: Mapping[str, Any]) -> Json:
    """Makes a function of a Responses tool, or of the `custom` object of a chat's tool."""
    description = tool.get("description") or ""
    if not isinstance(description, str):
        raise invalid("tools", "a description should be a string")
    parameter: Json = {"type": "string", "description": "The tool's whole input, as plain text."}
    if grammar := _read_grammar(tool.get("format")):
        # This keyword is all that the code below `api/` sees of a custom tool.
        parameter["x-grammar"] = grammar
        rule = f"The {_PARAMETER} must match this {grammar['syntax']} grammar:\n{grammar['definition']}"
        description = f"{description}\n\n{rule}".lstrip()
    schema = {"type": "object", "properties": {_PARAMETER: parameter}, "required": [_PARAMETER]}
    # The function is strict, so that it is refused if its grammar cannot be enforced.
    return {"name": tool.get("name"), "description": description, "parameters": schema, "strict": True}


def _read_grammar(tool_format: Any) -> Json | None:
    """Reads a tool's format. A chat nests the grammar in an object, and the Responses dialect does not."""
    match tool_format:
        case None | {"type": "text"}:
            return None
        case {"type": "grammar", "grammar": {"syntax": "lark" | "regex" as syntax, "definition": str(definition)}}:
            return {"syntax": syntax, "definition": definition}
        case {"type": "grammar", "syntax": "lark" | "regex" as syntax, "definition": str(definition)}:
            return {"syntax": syntax, "definition": definition}
    raise invalid("tools", "a custom tool's format should be text, or a grammar with a definition in lark or regex")


def as_arguments(call: Mapping[str, Any], field: str) -> Json:
    """Gives the arguments that stand for an earlier call's input."""
    text = call.get("input")
    if not isinstance(text, str):
        raise invalid(field, "the input of a custom tool's call should be a string")
    return {_PARAMETER: text}


def to_function_form(item: Any, field: str) -> Any:
    """Turns a chat's custom tool, custom call or choice of one into a function's. Anything else stays as it is."""
    if not isinstance(item, dict):
        return item
    if field == "tool_choice" and isinstance(allowed := item.get("allowed_tools"), dict):
        return item | {"allowed_tools": allowed | {"tools": to_function_forms(allowed.get("tools"), field)}}
    if item.get("type") != "custom":
        return item
    custom = item.get("custom")
    if not isinstance(custom, dict) or not isinstance(custom.get("name"), str):
        raise invalid(field, 'give a custom tool as {"type": "custom", "custom": {"name": ...}}')
    function = as_function(custom) if field == "tools" else {"name": custom["name"]}
    if field == "tool_calls":
        function["arguments"] = as_arguments(custom, field)
    return item | {"type": "function", "function": function}


def to_function_forms(items: Any, field: str) -> Any:
    return [to_function_form(item, field) for item in items] if isinstance(items, list) else items


class InputReader:
    """Takes the parts of one call's JSON arguments, and gives the parts of its input."""

    def __init__(self) -> None:
        self._unread = ""
        self._has_begun = False

    def read(self, arguments: str) -> str:
        self._unread += arguments
        if not self._has_begun:
            opening = _OPENING.match(self._unread)
            if not opening:
                return ""
            self._has_begun = True
            self._unread = self._unread[opening.end() :]
        complete = _COMPLETE_CHARACTERS.match(self._unread)
        # The match may be empty, and always is from the closing quote on.
        assert complete
        self._unread = self._unread[complete.end() :]
        text: str = json.loads(f'"{complete[0]}"', strict=False)
        # A surrogate without its other half cannot be sent as UTF-8, so it is replaced.
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
