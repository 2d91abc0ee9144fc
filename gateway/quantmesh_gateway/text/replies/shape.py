"""What is known of a reply before the model writes it. The grammar and the parser both follow from this."""

from dataclasses import dataclass, field
from typing import Literal

from quantmesh_gateway.text.conversation import ToolUse
from quantmesh_gateway.text.replies.formats import CallFormat, ReasoningFormat
from quantmesh_gateway.text.replies.patterns import PatternCompiler, alternatives, concatenate

# The prompt leaves off before everything, inside a thought, after it, or inside the answer.
Start = Literal["start", "thought", "thought over", "answer"]


@dataclass(frozen=True)
class ReplyShape:
    compiler: PatternCompiler = field(default_factory=lambda: PatternCompiler({}), compare=False)
    reasoning_format: ReasoningFormat | None = None
    # This is None unless the model may call a tool.
    call_format: CallFormat | None = None
    tools: ToolUse = field(default_factory=ToolUse)
    start: Start = "start"

    @property
    def channel_format(self) -> ReasoningFormat | None:
        """The reasoning format, if the answer has tags around it too."""
        reasoning = self.reasoning_format
        return reasoning if reasoning and reasoning.answer_opening else None

    @property
    def first_head(self) -> tuple[str, ...]:
        """The first call's start, without the marker."""
        return concatenate(self.call_format.opening, self.call_format.head) if self.call_format else ()

    @property
    def overruled_names(self) -> list[str]:
        """The tools whose call may not follow another, although its start ends a string in Python's syntax."""
        if not (self.call_format and self.call_format.has_values("python")):
            return []
        return [*self.tools.barred, *(() if self.tools.parallel else self.tools.functions)]

    @property
    def text_opening(self) -> str:
        """What the model must write before any text, in a call format that has such a thing."""
        return self.call_format.text_opening if self.call_format and self.start != "answer" else ""

    @property
    def may_open_thought(self) -> bool:
        """Whether the reply may begin with a thought. Some models open one even after the prompt has closed one."""
        return bool(self.reasoning_format) and self.start in ("start", "thought over")

    @property
    def may_skip_thought(self) -> bool:
        """Whether the reply may begin with a thought's closing. That could hide a call without a marker."""
        return self.may_open_thought and not (self.call_format and self.call_format.marker_optional)

    @property
    def call_format_in_thought(self) -> CallFormat | None:
        """The call format, if calls can be found in a thought. Their start and their end must both be marked."""
        calls = self.call_format
        if not calls or not calls.marker:
            return None
        has_clear_end = calls.closing or not calls.separator or alternatives(calls.separator)[0].endswith(calls.marker)
        return calls if has_clear_end else None
