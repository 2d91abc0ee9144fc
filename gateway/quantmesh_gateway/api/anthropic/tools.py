"""Which tools a conversation offers by its end. A deferred one is offered once a message refers to it."""

from typing import Any

from quantmesh_gateway.text.conversation import Json
from quantmesh_protos.errors import invalid

# For each key of a chat's function, this has Anthropic's name.
_ANTHROPIC_KEYS = {
    "description": "description",
    "parameters": "input_schema",
    "strict": "strict",
    "input_examples": "input_examples",
}


class OfferedTools:
    """The tools that the model is shown, which change while the messages are read."""

    def __init__(self, declared: list[Json]) -> None:
        self._declared: dict[str, Json] = {}
        for tool in declared:
            name = _tool_name(tool, "tools")
            if name in self._declared:
                raise invalid("tools", f"two are named {name:.130}")
            self._declared[name] = tool
        self._offered = {name: tool for name, tool in self._declared.items() if not tool.get("defer_loading")}

    def load(self, name: Any, field: str) -> str:
        """Follows a tool_reference in a tool's result, and returns the text that stands for it."""
        self._offered[name] = self._find(name, field)
        return f"The tool {name} is available."

    def change(self, block: Json, field: str) -> None:
        """Follows a tool_addition or a tool_removal."""
        match block["type"], block.get("tool"):
            case "tool_addition", {"type": "tool_definition", "definition": dict(tool)}:
                name = _tool_name(tool, field)
                self._declared[name] = tool
                self._offered[name] = tool
            case "tool_addition", {"type": "tool_reference", "name": name}:
                self.load(name, field)
            case "tool_removal", {"type": "tool_reference", "name": name}:
                self._offered.pop(self._find(name, field)["name"], None)
            case kind, _:
                raise invalid(field, f"a {kind} must hold a tool_reference or a tool_definition")

    def functions(self) -> list[Json]:
        """Gives the offered tools in the form that a chat has."""
        return [{"function": _as_function(name, tool)} for name, tool in self._offered.items()]

    def _find(self, name: Any, field: str) -> Json:
        if not isinstance(name, str) or name not in self._declared:
            raise invalid(field, f"no tool is named {name!r:.130}")
        return self._declared[name]


def _as_function(name: str, tool: Json) -> Json:
    return {"name": name} | {chat_key: tool.get(key) for chat_key, key in _ANTHROPIC_KEYS.items()}


def _tool_name(tool: Json, field: str) -> str:
    if tool.get("type") not in (None, "custom"):
        raise invalid(field, f"the type {tool['type']!r:.40} is not supported; only tools with an input_schema are")
    name = tool.get("name")
    if not isinstance(name, str):
        raise invalid(field, "a tool has no name")
    return name
