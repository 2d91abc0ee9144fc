"""What is known of a reply before the model writes it. The grammar and the parser both follow from this."""

from dataclasses import dataclass, field
from typing import Literal

from quantmesh_gateway.text.conversation import ToolUse
from quantmesh_gateway.text.replies.patterns import Speller, joined
from quantmesh_protos.reply_formats import CallFormat, ThoughtFormat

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
