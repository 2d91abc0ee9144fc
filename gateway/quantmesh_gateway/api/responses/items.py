"""Turns the input items of the Responses dialect into the messages of a chat.

In this dialect a reply's thought, its text and each of its calls are items of their own. In a chat they are one
message.
"""

from quantmesh_gateway.api.openai import custom_tools
from quantmesh_gateway.api.responses.tools import full_name
from quantmesh_gateway.text.content import PartSyntax, flatten, read_content, read_image_url
from quantmesh_gateway.text.conversation import Json
from quantmesh_protos.errors import invalid

_MESSAGE_PARTS = PartSyntax(
    {"input_text": "text", "output_text": "text", "text": "text", "refusal": "refusal"},
    image_readers={"input_image": read_image_url},
)
_THOUGHT_PARTS = PartSyntax({"reasoning_text": "text", "summary_text": "text", "text": "text"})


def add_item(messages: list[Json], item: Json, field: str) -> None:
    """Appends an item to `messages`, or merges it into the last of them."""
    match item.get("type") or "message":
        case "message":
            _add_message(messages, item, field)
        case "reasoning":
            _add_thought(messages, item, field)
        case "function_call" | "custom_tool_call":
            _add_call(messages, item, field)
        case "function_call_output" | "custom_tool_call_output":
            output = read_content(item.get("output"), _MESSAGE_PARTS, field)
            messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": output})
        case item_type:
            raise invalid(field, f"an item of type {item_type!r:.40} is not supported")


def _add_message(messages: list[Json], item: Json, field: str) -> None:
    role = item.get("role")
    if not isinstance(role, str):
        raise invalid(field, "a message has no role")
    content = read_content(item.get("content"), _MESSAGE_PARTS, field)
    if role == "assistant":
        _assistant_message(messages, without=("content", "tool_calls"))["content"] = content
    else:
        messages.append({"role": role, "content": content})


def _add_thought(messages: list[Json], item: Json, field: str) -> None:
    # Another server's thought may be encrypted, and then only its summary can be read.
    thought = read_content(item.get("content") or item.get("summary"), _THOUGHT_PARTS, field)
    if thought:
        message = _assistant_message(messages, without=("reasoning_content", "content", "tool_calls"))
        message["reasoning_content"] = flatten(thought)


def _add_call(messages: list[Json], item: Json, field: str) -> None:
    name = full_name(item.get("name"), item.get("namespace"), field)
    is_custom = item["type"] == "custom_tool_call"
    arguments = custom_tools.as_arguments(item, field) if is_custom else item.get("arguments")
    call = {"id": item.get("call_id"), "function": {"name": name, "arguments": arguments}}
    _assistant_message(messages).setdefault("tool_calls", []).append(call)


def _assistant_message(messages: list[Json], without: tuple[str, ...] = ()) -> Json:
    """Gives the last message if it is the assistant's and has none of those fields yet. Otherwise it adds one."""
    is_open = messages and messages[-1]["role"] == "assistant" and not any(messages[-1].get(key) for key in without)
    if not is_open:
        messages.append({"role": "assistant"})
    return messages[-1]
