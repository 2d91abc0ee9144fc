"""A chat request's messages and tools, checked and put in the form that chat templates expect."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from PIL import Image

from quantmesh_gateway.text.content import ImagePart, PartSyntax, flatten, read_content, read_image_url
from quantmesh_protos import image_files, limits
from quantmesh_protos.errors import InvalidArgumentError, invalid
from quantmesh_protos.request_json import parse_written_object

Message = Mapping[str, Any]
Json = dict[str, Any]

# gRPC's `ChatRequest` has these fields of `Conversation` under the same names and with the same types.
GRPC_CHAT_FIELDS = ("parallel_tool_calls", "add_generation_prompt", "continue_final_message", "reasoning_effort")
_TOOL_NAME = re.compile(r"[\w.:/-]{1,128}", re.ASCII)
_ROLE_ALIASES = {"developer": "system", "function": "tool"}
_CALL_KEYS = ("tool_calls", "function_call")
# Other servers honour these keys of a message. Each is refused with its advice.
_REFUSED_KEYS = {
    "audio": "only text and images are",
    "images": "give parts of the type image_url in its content",
    "prefix": "use continue_final_message",
    "partial": "use continue_final_message",
}


def _read_pillow_image(given: Mapping[str, Any], field_name: str) -> ImagePart:
    image = given.get("image_pil")
    if not isinstance(image, Image.Image):
        raise invalid(field_name, "image_pil needs an image of Pillow's")
    return ImagePart(image_files.to_png(image))


_CHAT_PARTS = PartSyntax(
    {"text": "text", "refusal": "refusal"},
    image_readers={"image_url": read_image_url, "input_image": read_image_url, "image_pil": _read_pillow_image},
)


@dataclass(frozen=True)
class Conversation:
    """A chat as the caller gave it, in OpenAI's forms. None stands for a default.

    A message's content is a `Content`, or else a string or a list of OpenAI's parts, which is read into one.
    """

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

    # The functions are keyed by name. With none, the model may call nothing.
    functions: Mapping[str, Json] = field(default_factory=dict)
    required: bool = False
    parallel: bool = True
    # These name the tools that the model is shown, but may not call.
    barred: Sequence[str] = ()


def with_read_contents(messages: Sequence[Message]) -> list[Json]:
    """Gives copies of the messages, each with a role and a `Content`."""
    if not messages or isinstance(messages, str | Mapping):
        raise invalid("messages", "give a list of at least one message")
    read = []
    for index, message in enumerate(messages):
        role = message.get("role") if isinstance(message, Mapping) else None
        if not isinstance(role, str) or not role:
            raise InvalidArgumentError(f"messages[{index}] has no role")
        given = message.get("content") or message.get("refusal")
        read.append({**message, "content": read_content(given, _CHAT_PARTS, f"messages[{index}].content")})
    return read


def plain_messages(messages: Sequence[Message]) -> list[Json]:
    """Checks the messages, and puts them in one form.

    Each has a role and its text as its content, and the arguments of its tool calls are a mapping. Images are left out,
    so a prompt's must have become text before.
    """
    return [_plain_message(message, f"messages[{index}]") for index, message in enumerate(with_read_contents(messages))]


def _plain_message(message: Json, field_name: str) -> Json:
    role = message["role"]
    for key, advice in _REFUSED_KEYS.items():
        if message.get(key):
            raise invalid(f"{field_name}.{key}", f"it is not supported; {advice}")

    plain = {key: value for key, value in message.items() if value is not None and key not in _CALL_KEYS}
    plain["role"] = _ROLE_ALIASES.get(role, role)
    plain["content"] = flatten(message["content"])

    calls = message.get("tool_calls")
    # Before OpenAI had tools, a message had one `function_call`.
    if not calls and message.get("function_call"):
        calls = [{"function": message["function_call"]}]
    if calls:
        plain["tool_calls"] = _plain_calls(calls, role, f"{field_name}.tool_calls")
    return plain


def _plain_calls(calls: Any, role: str, field_name: str) -> list[Json]:
    if role != "assistant":
        raise invalid(field_name, "only the assistant's messages have calls")
    if not isinstance(calls, list | tuple):
        raise _not_a_function(field_name)
    return [_plain_call(call, field_name) for call in calls]


def _plain_call(call: Any, field_name: str) -> Json:
    function = _read_function(call, field_name)
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        arguments = parse_written_object(f"{field_name}.function.arguments", arguments) or {}
    # An object that is nested too deep to parse stays text.
    is_object_text = isinstance(arguments, str) and arguments.lstrip().startswith("{")
    if not isinstance(arguments, Mapping) and not is_object_text:
        raise invalid(field_name, "arguments should be a JSON object")
    given_id = {"id": str(call["id"])} if call.get("id") else {}
    return {**given_id, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _read_function(item: Any, field_name: str) -> Json:
    """Takes the `function` object out of a tool, a call or a tool choice, without its null fields."""
    if not isinstance(item, Mapping):
        raise _not_a_function(field_name)
    if item.get("type") not in ("function", None):
        raise invalid(field_name, f"the type {item['type']!r:.40} is not supported; only function is")
    function = item.get("function")
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise _not_a_function(field_name)
    return {key: value for key, value in function.items() if value is not None}


def _not_a_function(field_name: str) -> InvalidArgumentError:
    return invalid(field_name, 'give objects such as {"type": "function", "function": {"name": ...}}')


def plain_tools(tools: Any) -> dict[str, Json]:
    """Checks the tools, and gives the functions by name."""
    tools = tools or []
    if not isinstance(tools, list | tuple) or len(tools) > limits.TOOLS:
        raise invalid("tools", f"give a list of at most {limits.TOOLS}")
    functions: dict[str, Json] = {}
    for tool in tools:
        function = _read_function(tool, "tools")
        name = function["name"]
        if not _TOOL_NAME.fullmatch(name):
            raise invalid("tools", f"the name {name!r:.80} should be 1 to 128 letters, digits and _ . : / -")
        if not isinstance(function.get("parameters", {}), dict):
            raise invalid("tools", f"the parameters of {name} should be a JSON schema")
        if name in functions:
            raise invalid("tools", f"two are named {name}")
        # As in vLLM, the chat template decides what a deferred tool means.
        if tool.get("defer_loading"):
            function["defer_loading"] = True
        functions[name] = function
    return functions


def tool_use(conversation: Conversation, functions: Mapping[str, Json]) -> ToolUse:
    """Works out from `tool_choice` which of the offered functions the model may or must call."""
    choice = conversation.tool_choice
    parallel = conversation.parallel_tool_calls is not False
    allowed = functions
    if isinstance(choice, Mapping) and choice.get("type") == "allowed_tools":
        choice, allowed = _read_allowed_tools(choice.get("allowed_tools"), functions)
    elif isinstance(choice, Mapping):
        allowed = _select_functions([choice], functions)
        choice = "required"
        parallel = False

    if choice not in (None, "auto", "none", "required"):
        raise invalid("tool_choice", f"give auto, none, required or a function, not {choice!r:.40}")
    if choice == "required" and not allowed:
        raise invalid("tool_choice", "required needs tools")
    if choice == "none":
        return ToolUse()
    barred = [name for name in functions if name not in allowed]
    return ToolUse(allowed, required=choice == "required", parallel=parallel, barred=barred)


def _read_allowed_tools(given: Any, functions: Mapping[str, Json]) -> tuple[str, dict[str, Json]]:
    """Gives the mode of a `tool_choice` of the type allowed_tools, and the functions that it names."""
    if (
        not isinstance(given, Mapping)
        or given.get("mode") not in ("auto", "required")
        or not isinstance(given.get("tools"), list | tuple)
    ):
        raise invalid("tool_choice", "allowed_tools needs a mode, auto or required, and a list of tools")
    return given["mode"], _select_functions(given["tools"], functions)


def _select_functions(tools: Sequence[Any], functions: Mapping[str, Json]) -> dict[str, Json]:
    names = [_read_function(tool, "tool_choice")["name"] for tool in tools]
    for name in names:
        if name not in functions:
            raise invalid("tool_choice", f"{name!r:.80} is not among the tools")
    return {name: functions[name] for name in names}
