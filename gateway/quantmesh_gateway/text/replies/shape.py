"""What is known of a reply before the model writes it. The grammar and the parser both follow from this."""

from dataclasses import dataclass, field
from typing import Literal

from quantmesh_gateway.text.conversation import ToolUse
from quantmesh_gateway.text.replies.formats import CallFormat, ThoughtFormat
from quantmesh_gateway.text.replies.patterns import Speller, choices, joined

# Where the prompt leaves off: before everything, inside a thought, after it, or inside the answer.
Start = Literal["start", "thought", "thought over", "answer"]


@dataclass(frozen=True)
class ReplyShape:
    speller: Speller = field(default_factory=lambda: Speller({}), compare=False)
    thoughts: ThoughtFormat | None = None
    calls: CallFormat | None = None  # None unless the model may call something
    tools: ToolUse = field(default_factory=ToolUse)
    start: Start = "start"

    @property
    def channels(self) -> ThoughtFormat | None:
        """The format of thoughts, if the answer has tags too."""
        return self.thoughts if self.thoughts and self.thoughts.answer_opening else None

    @property
    def first_head(self) -> tuple[str, ...]:
        """The first call's start, without the marker."""
        return joined(self.calls.opening, self.calls.head) if self.calls else ()

    @property
    def overruled_names(self) -> list[str]:
        """The tools whose call may not follow another, though its start ends a string in Python's syntax."""
        if not (self.calls and self.calls.parameters and self.calls.parameters.values == "python"):
            return []
        return [*self.tools.barred, *(() if self.tools.parallel else self.tools.functions)]

    @property
    def text_opening(self) -> str:
        """What the model must write before any text, in a format of calls that has such a thing."""
        return self.calls.text_opening if self.calls and self.start != "answer" else ""

    @property
    def may_open_thought(self) -> bool:
        """Some models open one even after the prompt has closed one."""
        return bool(self.thoughts) and self.start in ("start", "thought over")

    @property
    def may_skip_thought(self) -> bool:
        """Whether the reply may begin with a thought's closing. That could hide a call without a marker."""
        return self.may_open_thought and not (self.calls and self.calls.marker_optional)

    @property
    def calls_in_thought(self) -> CallFormat | None:
        """The format of calls, if they can be found in a thought. Their start and their end must both be marked."""
        form = self.calls
        if not form or not form.marker:
            return None
        is_closed = form.closing or not form.separator or choices(form.separator)[0].endswith(form.marker)
        return form if is_closed else None
