"""Turns the tools and the `tool_choice` of the Responses dialect into those of a chat.

Chat templates know nothing of namespaces. So a tool in one is offered under the name "namespace.tool", and its
description begins with the namespace's.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from quantmesh_gateway.api.openai import custom_tools
from quantmesh_gateway.text.conversation import Json
from quantmesh_protos.errors import InvalidArgumentError, invalid

_TOOL_TYPES = ("function", "custom")


class OfferedTool(NamedTuple):
    """A tool by its name within its namespace, with the function that the model is shown for it."""

    name: str
    namespace: str | None
    is_custom: bool
    function: Json


def read_tools(tools: Sequence[Json]) -> dict[str, OfferedTool]:
    """Gives the tools by the names under which the model knows them."""
    offered: dict[str, OfferedTool] = {}
    for entry in tools:
        is_namespace = entry.get("type") == "namespace" and isinstance(entry.get("tools"), list)
        namespace = entry if is_namespace else {}
        for tool in entry["tools"] if is_namespace else [entry]:
            tool_type = tool.get("type") if isinstance(tool, dict) else tool
            if not isinstance(tool, dict) or tool_type not in _TOOL_TYPES:
                raise _unsupported_type(tool_type, "tools")
            name = full_name(tool.get("name"), namespace.get("name"), "tools")
            if name in offered:
                raise invalid("tools", f"two are named {name:.130}")
            function = _as_function(name, tool, namespace.get("description"))
            offered[name] = OfferedTool(tool["name"], namespace.get("name"), tool_type == "custom", function)
    return offered


def full_name(name: Any, namespace: Any, field: str) -> str:
    if not isinstance(name, str):
        raise invalid(field, "a tool has no name")
    return f"{namespace}.{name}" if namespace else name


def chat_tool_choice(choice: Any) -> Any:
    """Puts a `tool_choice` in the form that a chat has."""
    if not isinstance(choice, dict):
        return choice
    choice_type = choice.get("type")
    if choice_type == "allowed_tools" and isinstance(choice.get("tools"), list):
        tools = [chat_tool_choice(tool) for tool in choice["tools"]]
        return {"type": "allowed_tools", "allowed_tools": {"mode": choice.get("mode"), "tools": tools}}
    if choice_type not in _TOOL_TYPES:
        raise _unsupported_type(choice_type, "tool_choice")
    return {"function": {"name": full_name(choice.get("name"), choice.get("namespace"), "tool_choice")}}


def _as_function(name: str, tool: Json, namespace_description: Any) -> Json:
    definition = custom_tools.as_function(tool) if tool["type"] == "custom" else tool
    description = definition.get("description")
    if isinstance(namespace_description, str) and isinstance(description, str):
        description = f"{namespace_description}\n{description}"
    return {
        "name": name,
        "description": description,
        "parameters": definition.get("parameters"),
        "strict": definition.get("strict"),
    }


def _unsupported_type(tool_type: Any, field: str) -> InvalidArgumentError:
    return invalid(field, f"the type {tool_type!r:.40} is not supported; only function and custom are")
