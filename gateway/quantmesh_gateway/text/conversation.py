"""A chat request's messages and tools, checked and put in the form that chat templates expect."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from quantmesh_protos import limits
from quantmesh_protos.errors import InvalidArgumentError, invalid
from quantmesh_protos.request_json import parse_written_object

Message = Mapping[str, Any]
Json = dict[str, Any]

# The fields of `Conversation` that gRPC has under the same names.
SWITCHES = ("parallel_tool_calls", "add_generation_prompt", "continue_final_message", "reasoning_effort")
_TOOL_NAME = re.compile(r"[\w.:/-]{1,128}", re.ASCII)
_ROLES = {"developer": "system", "function": "tool"}
_CALL_KEYS = ("tool_calls", "function_call")
_REFUSED_KEYS = {
    **dict.fromkeys(["audio", "images"], "only text is"),
    **dict.fromkeys(["prefix", "partial"], "use continue_final_message"),
}


@dataclass(frozen=True)
class Conversation:
    """A chat as the caller gave it, in OpenAI's forms. None stands for a default."""

    messages: Sequence[Message]
    tools: Sequence[Mapping[str, Any]] | None = None
    tool_choice: str | Mapping[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    reasoning_effort: str | None = None


@dataclass(frozen=True)
class ToolUse:
    """What the model may call."""

    functions: Mapping[str, Json] = field(default_factory=dict)  # by name; empty when it may call nothing
    required: bool = False
    parallel: bool = True
    barred: Sequence[str] = ()  # the names of the other tools that the model is shown


def plain_messages(messages: Sequence[Message]) -> list[Json]:
    """Checks the messages, and puts them in one form.

    Each has a role and a string, and the arguments of its tool calls are a mapping.
    """
    if not messages or isinstance(messages, str | Mapping):
        raise invalid("messages", "give a list of at least one message")
    plain = []
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or not isinstance(role := message.get("role"), str) or not role:
            raise InvalidArgumentError(f"messages[{index}] has no role")
        for key, advice in _REFUSED_KEYS.items():
            if message.get(key):
                raise invalid(f"messages[{index}].{key}", f"it is not supported; {advice}")
        fields = {key: value for key, value in message.items() if value is not None and key not in _CALL_KEYS}
        fields["role"] = _ROLES.get(role, role)
        fields["content"] = _text(message.get("content") or message.get("refusal"), f"messages[{index}].content")
        older = [{"function": message["function_call"]}] if message.get("function_call") else None
        if calls := message.get("tool_calls") or older:
            name = f"messages[{index}].tool_calls"
            if role != "assistant":
                raise invalid(name, "only the assistant's messages have calls")
            fields["tool_calls"] = [
                _call(call, name) for call in (calls if isinstance(calls, list | tuple) else [None])
            ]
        plain.append(fields)
    return plain


def _text(content: Any, name: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list):
        raise invalid(name, "give a string or a list of parts")
    texts = []
    for part in content:
        kind = part.get("type") if isinstance(part, Mapping) else None
        if kind not in ("text", "refusal"):
            raise invalid(name, f"a part of type {kind!r:.40} is not supported; only text is")
        if not isinstance(text := part.get(kind), str):
            raise invalid(name, f"a part has no {kind}")
        texts.append(text)
    return "\n".join(texts)


def _call(call: Any, name: str) -> Json:
    function = _function(call, name)
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        arguments = parse_written_object(f"{name}.function.arguments", arguments) or {}
    if not isinstance(arguments, Mapping) and not (isinstance(arguments, str) and arguments.lstrip()[:1] == "{"):
        raise invalid(name, "arguments should be a JSON object")
    given_id = {"id": str(call["id"])} if call.get("id") else {}
    return {**given_id, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _function(item: Any, name: str) -> Json:
    if isinstance(item, Mapping) and item.get("type") not in ("function", None):
        raise invalid(name, f"the type {item['type']!r:.40} is not supported; only function is")
    function = item.get("function") if isinstance(item, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise invalid(name, 'give objects such as {"type": "function", "function": {"name": ...}}')
    return {key: value for key, value in function.items() if value is not None}


def plain_tools(tools: Any) -> dict[str, Json]:
    """Checks the tools, and gives the functions by name."""
    if not isinstance(tools or [], list | tuple) or len(tools or []) > limits.TOOLS:
        raise invalid("tools", f"give a list of at most {limits.TOOLS}")
    functions: dict[str, Json] = {}
    for tool in tools or []:
        function = _function(tool, "tools")
        if not _TOOL_NAME.fullmatch(name := function["name"]):
            raise invalid("tools", f"the name {name!r:.80} should be 1 to 128 letters, digits and _ . : / -")
        if not isinstance(function.get("parameters", {}), dict):
            raise invalid("tools", f"the parameters of {name} should be a JSON schema")
        if tool.get("defer_loading"):
            function["defer_loading"] = True  # as in vLLM, this is the template's business
        if functions.setdefault(name, function) is not function:
            raise invalid("tools", f"two are named {name}")
    return functions


def tool_use(conversation: Conversation, functions: Mapping[str, Json]) -> ToolUse:
    choice, parallel = conversation.tool_choice, conversation.parallel_tool_calls is not False
    offered = functions
    if isinstance(choice, Mapping) and choice.get("type") == "allowed_tools":
        allowed = choice.get("allowed_tools")
        mode, tools = (allowed.get("mode"), allowed.get("tools")) if isinstance(allowed, Mapping) else (None, None)
        if mode not in ("auto", "required") or not isinstance(tools, list | tuple):
            raise invalid("tool_choice", "allowed_tools needs a mode, auto or required, and a list of tools")
        choice, functions = mode, _chosen(tools, functions)
    if isinstance(choice, Mapping):
        functions = _chosen([choice], functions)
        choice = "required"
        parallel = False
    if choice not in (None, "auto", "none", "required"):
        raise invalid("tool_choice", f"give auto, none, required or a function, not {choice!r:.40}")
    if choice == "required" and not functions:
        raise invalid("tool_choice", "required needs tools")
    barred = [name for name in offered if name not in functions]
    return ToolUse() if choice == "none" else ToolUse(functions, choice == "required", parallel, barred)


def _chosen(tools: Sequence[Any], functions: Mapping[str, Json]) -> dict[str, Json]:
    names = [_function(tool, "tool_choice")["name"] for tool in tools]
    for name in names:
        if name not in functions:
            raise invalid("tool_choice", f"{name!r:.80} is not among the tools")
    return {name: functions[name] for name in names}
