"""Turns Anthropic's system prompt and messages, which are lists of blocks, into the messages of a chat."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from quantmesh_gateway.api.anthropic.signature import hidden_thought
from quantmesh_gateway.api.anthropic.tools import OfferedTools
from quantmesh_gateway.text.content import (
    Content,
    ImagePart,
    Part,
    PartSyntax,
    TextPart,
    flatten,
    read_part,
    read_text_part,
)
from quantmesh_gateway.text.conversation import Json
from quantmesh_protos.errors import invalid

_TEXT_BLOCKS = PartSyntax({"text": "text"}, noun="block", refusal="is not supported here")
_THINKING_BLOCKS = replace(_TEXT_BLOCKS, text_keys={"thinking": "thinking"})
# Claude Code begins its system prompt with a line for billing. It changes with each request, and spoils the cache.
_BILLING_PREFIX = "x-anthropic-billing-header:"


def _read_image(block: Mapping[str, Any], field: str) -> ImagePart:
    match block.get("source"):
        case {"type": "base64", "data": str(data)}:
            return ImagePart(f"data:;base64,{data}")
        case {"type": "url", "url": str(url)}:
            return ImagePart(url)
    raise invalid(field, "an image needs a source of the type base64 or url; files are not stored here")


_USER_BLOCKS = replace(_TEXT_BLOCKS, image_readers={"image": _read_image})


@dataclass
class MergedTurn:
    """The blocks of consecutive messages that have one role."""

    role: str
    blocks: list[Json]
    # This many of the blocks come from before the last of those messages.
    earlier_blocks: int = 0


def as_blocks(content: Any, field: str) -> list[Json]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    if not isinstance(content, list) or not all(isinstance(block, dict) for block in content):
        raise invalid(field, "give a string or a list of blocks")
    return content


def system_messages(system: Any) -> list[Json]:
    """Gives the system message, or no message if the system prompt is empty."""
    parts = [read_text_part(block, _TEXT_BLOCKS, "system") for block in as_blocks(system or [], "system")]
    content = Content.of((part for part in parts if not part.text.startswith(_BILLING_PREFIX)), separator="\n\n")
    return [{"role": "system", "content": content}] if content else []


def turn_messages(turn: MergedTurn, tools: OfferedTools, field: str) -> list[Json]:
    """Gives the messages that stand for a turn. Its blocks may add to `tools`, or remove from them."""
    if turn.role == "assistant":
        return [_assistant_message(turn.blocks, field)]
    return list(_user_or_system_messages(turn, tools, field))


def is_empty_prefill(message: Json) -> bool:
    """Tells whether a message is the assistant's, and has no text, thought or call."""
    return message["role"] == "assistant" and not any(value for key, value in message.items() if key != "role")


def _assistant_message(blocks: list[Json], field: str) -> Json:
    parts: list[TextPart] = []
    thoughts: list[Part] = []
    calls: list[Json] = []
    for block in blocks:
        match block.get("type"):
            case "thinking":
                shown = read_text_part(block, _THINKING_BLOCKS, field).text
                thoughts.append(TextPart(shown or hidden_thought(block.get("signature"), field)))
            case "tool_use":
                function = {"name": block.get("name"), "arguments": block.get("input")}
                calls.append({"id": block.get("id"), "function": function})
            case "redacted_thinking":
                # Only the server that wrote such a block can read it.
                pass
            case _:
                parts.append(read_text_part(block, _TEXT_BLOCKS, field))

    message: Json = {"role": "assistant", "content": Content.of(part for part in parts if part.text)}
    if thought := flatten(Content.of(thoughts)):
        message["reasoning_content"] = thought
    if calls:
        message["tool_calls"] = calls
    return message


def _user_or_system_messages(turn: MergedTurn, tools: OfferedTools, field: str) -> Iterator[Json]:
    """Yields a message for each tool result, and then one for the turn's own content."""
    parts: list[Part] = []
    for index, block in enumerate(turn.blocks):
        match block.get("type"):
            case "tool_result":
                yield _tool_message(block, tools, field)
            case "tool_addition" | "tool_removal":
                tools.change(block, field)
            case _:
                part = read_part(block, _USER_BLOCKS, field)
                if isinstance(part, ImagePart):
                    part = replace(part, is_earlier=index < turn.earlier_blocks)
                parts.append(part)
    if parts or (not turn.blocks and turn.role == "user"):
        yield {"role": turn.role, "content": Content.of(parts)}


def _tool_message(result: Json, tools: OfferedTools, field: str) -> Json:
    parts: list[Part] = []
    for block in as_blocks(result.get("content") or [], field):
        if block.get("type") == "tool_reference":
            parts.append(TextPart(tools.load(block.get("tool_name"), field)))
        else:
            parts.append(read_part(block, _USER_BLOCKS, field))
    content = Content.of(parts)
    # Chat templates have no flag for a failed call.
    if result.get("is_error"):
        content = content.with_prefix("Error: ")
    return {"role": "tool", "tool_call_id": result.get("tool_use_id"), "content": content}
