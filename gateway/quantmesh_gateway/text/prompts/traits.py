"""What is known of a chat template once `probe.py` has tried it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from quantmesh_gateway.text.conversation import Json
from quantmesh_gateway.text.replies.formats import CallFormat, ReasoningFormat

# This takes the messages and further variables. It gives the template's text, or "" if the template refuses.
Render = Callable[[list[Json], Json], str]
ToolsPlace = Literal["variable", "system key", "unknown"]
SystemPlace = Literal["anywhere", "first", "nowhere"]

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
THOUGHT_KEYS = ("reasoning_content", "reasoning", "thinking")


@dataclass(frozen=True)
class CallStyle:
    """How a template takes the calls in a history.

    Attributes:
        arguments_as_text: It takes their arguments as JSON text, and not as a mapping.
        null_content: It writes calls only where the message's content is null.
        one_per_message: It writes only one call in a message.
    """

    arguments_as_text: bool = False
    null_content: bool = False
    one_per_message: bool = False


@dataclass(frozen=True)
class TemplateTraits:
    """The defaults are those of a template that is given everything as it is.

    Attributes:
        call_format: This is None if the format is unknown, or is not to be parsed.
        tools_place: Where the template takes the tools.
        needs_descriptions: It fails on a function that has no description or no parameters.
        call_style: This is None if the template writes no calls.
        shows_results: It writes the results of calls.
        system_place: Where it takes a system message.
        thought_key: A message's key for its reasoning. It is "content" where that is one of the content's parts.
        needs_thought: Each of the assistant's messages must have reasoning, even if that is empty.
        thought_beside_text: A message with calls may have both reasoning and text.
        switches: The variables that turn thinking on and off.
        efforts: The values of reasoning_effort that it accepts.
    """

    call_format: CallFormat | None = None
    reasoning_format: ReasoningFormat | None = None
    tools_place: ToolsPlace = "variable"
    needs_descriptions: bool = False
    call_style: CallStyle | None = CallStyle()
    shows_results: bool = True
    system_place: SystemPlace = "anywhere"
    thought_key: str = THOUGHT_KEYS[0]
    needs_thought: bool = False
    thought_beside_text: bool = True
    switches: tuple[str, ...] = ()
    efforts: tuple[str, ...] = EFFORTS
