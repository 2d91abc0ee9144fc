"""Splits a streamed reply into its reasoning, its answer and its tool calls."""

import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field

from quantmesh_gateway.text.replies.arguments import ArgumentReader
from quantmesh_gateway.text.replies.cursor import Cursor, Match, ParseStep
from quantmesh_gateway.text.replies.formats import CallFormat, Pattern, ReasoningFormat
from quantmesh_gateway.text.replies.function_schema import Signature
from quantmesh_gateway.text.replies.patterns import GAP, NEVER_MATCHES, NEWLINES, any_of, concatenate, escape
from quantmesh_gateway.text.replies.shape import ReplyShape
from quantmesh_protos.v1.inference_pb2 import ToolCall

_ANY_PLACEHOLDER = re.compile("[\ud800-\udfff]")
# An end token that is among the stop strings reaches the parser as one of these placeholders.
_STOP_PLACEHOLDER = "[\ud800-\udbff]"


@dataclass
class ReplyDelta:
    """What is new in a reply. The texts may hold placeholders."""

    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = field(default_factory=list)


class ReplyParser:
    """Parses one reply. The result is the same however the text is cut.

    Args:
        signatures: The types of each function's arguments, by the function's name.
        keep_thought: A thought stays in the content, with its tags.
        calls_after_text: Calls may follow some content. Otherwise a marker in the content is only text.
    """

    def __init__(
        self,
        shape: ReplyShape,
        signatures: Mapping[str, Signature],
        keep_thought: bool = False,
        calls_after_text: bool = True,
    ) -> None:
        self.call_count = 0
        self.calls_closed = False
        self.thinking = False
        self._shape = shape
        self._signatures = signatures
        self._keep_thought = keep_thought
        self._calls_after_text = calls_after_text
        self._cursor = Cursor()
        self._delta = ReplyDelta()
        self._regex = shape.compiler.regex
        self._arguments = ArgumentReader(self._cursor, shape, self._add_arguments)
        # Calls inside a thought are held back here, until it is known whether they end the reply.
        self._draft_calls: list[ToolCall] | None = None
        self._parsing = self._read_reply()
        self._resume()

    def push(self, text: str, ended: bool = False) -> ReplyDelta:
        self._cursor.unread += text
        self._resume()
        if ended:
            if self._shape.channel_format:
                self._drop_unfinished_tags()
            self._cursor.ended = True
            self._resume()
        delta = self._delta
        self._delta = ReplyDelta()
        return delta

    @property
    def may_close_thought(self) -> bool:
        """Whether the grammar takes a thought's closing next. It does not in the middle of a tag of several tokens."""
        return self.thinking and not _ANY_PLACEHOLDER.search(self._cursor.unread)

    def _resume(self) -> None:
        """Parses until more text is needed."""
        next(self._parsing, None)

    def _drop_unfinished_tags(self) -> None:
        """A reply that ends part way through a channel's tags must not show them as text."""
        unread = self._cursor.unread
        positions = [unread.index(tag) for tag in self._shape.compiler.placeholders.values() if tag in unread]
        self._cursor.unread = unread[: min(positions, default=None)]

    def _add_content(self, text: str) -> None:
        self._delta.content += text

    def _add_thought(self, text: str) -> None:
        if self._keep_thought:
            self._delta.content += text
        else:
            self._delta.reasoning += text

    def _add_thought_tag(self, text: str) -> None:
        if self._keep_thought:
            self._add_content(text)

    def _add_arguments(self, text: str) -> None:
        # An end token that is among the stop strings leaves a placeholder, which is no part of the arguments.
        text = _ANY_PLACEHOLDER.sub("", text)
        if not text:
            return
        if not self._new_calls:
            self._new_calls.append(ToolCall(index=self.call_count - 1))
        self._new_calls[-1].arguments += text

    @property
    def _new_calls(self) -> list[ToolCall]:
        return self._delta.calls if self._draft_calls is None else self._draft_calls

    def _take(self, pattern: Pattern) -> ParseStep[str]:
        found = yield from self._cursor.take(self._regex(pattern))
        return found[0] if found else ""

    def _read_reply(self) -> ParseStep[None]:
        shape = self._shape
        reasoning = shape.reasoning_format
        if reasoning and shape.start == "thought":
            yield from self._read_thought(reasoning)
        if shape.channel_format:
            yield from self._read_channels(shape.channel_format)
            return
        if reasoning and shape.may_open_thought:
            opening = yield from self._take(f"~{reasoning.opening}")
            if opening:
                self._add_thought_tag(opening)
                yield from self._read_thought(reasoning)
            elif shape.may_skip_thought:
                yield from self._close_thought(reasoning)
        yield from self._read_answer()

    def _read_thought(self, reasoning: ReasoningFormat) -> ParseStep[None]:
        """Reads a thought from after its opening."""
        call_format = self._shape.call_format_in_thought
        gap = "" if self._keep_thought else GAP
        marker = GAP + self._regex(call_format.marker) if call_format else NEVER_MATCHES
        closing_or_marker = f"{gap}{self._regex(reasoning.closing)}|{marker}"
        self.thinking = True
        if gap:
            yield from self._cursor.skip(gap)
        while (yield from self._cursor.seek(closing_or_marker, self._add_thought)):
            self.thinking = False
            is_closed = yield from self._close_thought(reasoning)
            if is_closed or (call_format and call_format.ends_thought):
                break
            if (yield from self._read_calls_in_thought(reasoning, marker)):
                break
            self.thinking = True
        self.thinking = False

    def _close_thought(self, reasoning: ReasoningFormat) -> ParseStep[bool]:
        closing = yield from self._take(f"~{reasoning.closing}")
        self._add_thought_tag(closing)
        if closing and not self._keep_thought and not reasoning.answer_opening:
            yield from self._cursor.skip(NEWLINES)
        return bool(closing)

    def _read_calls_in_thought(self, reasoning: ReasoningFormat, marker: str) -> ParseStep[bool]:
        """Reads from a marker in a thought. Calls count if they end the reply, and are otherwise its text."""
        draft_calls: list[ToolCall] = []
        transcript: list[str] = []
        self._draft_calls = draft_calls
        self._cursor.transcript = transcript
        if not (yield from self._read_calls(at_start=False)):
            yield from self._cursor.take(marker)
        self._draft_calls = None
        self._cursor.transcript = None

        reply_ending = rf"{GAP}(?:{self._regex(reasoning.closing)}{GAP})?{_STOP_PLACEHOLDER}?"
        if self.calls_closed and (yield from self._cursor.ends_with(reply_ending)):
            self._delta.calls += draft_calls
            return True
        self.call_count = 0
        self.calls_closed = False
        self._add_thought("".join(transcript))
        return False

    def _read_channels(self, channels: ReasoningFormat) -> ParseStep[None]:
        closing = self._regex(channels.answer_closing)
        in_answer = self._shape.start == "answer"
        while self._cursor.unread or not self._cursor.ended:
            if not in_answer:
                yield from self._take(channels.channel_separator)
                if (yield from self._take(channels.opening)):
                    yield from self._read_thought(channels)
                    continue
                if (yield from self._read_calls(at_start=True)):
                    return
                yield from self._take(channels.answer_opening)
            yield from self._cursor.seek(closing, self._add_content)
            yield from self._cursor.take(closing)
            in_answer = False

    def _read_answer(self) -> ParseStep[None]:
        call_format = self._shape.call_format
        reasoning = self._shape.reasoning_format
        if (yield from self._read_calls(at_start=True)):
            return
        yield from self._take(self._shape.text_opening)

        marker = NEVER_MATCHES
        if call_format and call_format.marker and self._calls_after_text:
            marker = GAP + self._marker_regex(call_format)
        thought_tag = NEVER_MATCHES
        if reasoning and reasoning.recurs and self._calls_after_text:
            thought_tag = self._regex((reasoning.opening, reasoning.closing))

        while (yield from self._cursor.seek(f"{marker}|{thought_tag}", self._add_content)):
            if reasoning and (tag := (yield from self._cursor.take(thought_tag))):
                self._add_thought_tag(tag[0])
                if re.fullmatch(self._regex(reasoning.opening), tag[0]):
                    yield from self._read_thought(reasoning)
            elif (yield from self._read_calls(at_start=False)):
                return
            elif stray_marker := (yield from self._cursor.take(marker)):
                self._add_content(stray_marker[0])

    def _marker_regex(self, call_format: CallFormat) -> str:
        """Matches the marker, which a model may also write out as text."""
        return f"(?:{self._regex(call_format.marker)}|{escape(call_format.marker)})"

    def _read_calls(self, at_start: bool) -> ParseStep[bool]:
        """Reads the calls, if they come next, and tells whether there were any. Nothing follows them."""
        call_format = self._shape.call_format
        if not call_format:
            return False
        name = f"(?P<name>{any_of(self._shape.tools.functions)})"
        if call_format.head[-5:] == "$name":
            # Nothing marks the end of the name, and one name may be the start of another.
            name += r"(?=[^\w.:/-])"
        marker = (GAP if call_format.marker else "") + self._marker_regex(call_format)
        if at_start and call_format.marker_optional:
            marker += "?"

        head = yield from self._cursor.take(marker + self._regex(self._shape.first_head, name=name))
        while head:
            if not (yield from self._read_call(call_format, head)):
                return True
            if not (call_format.separator and self._shape.tools.parallel):
                break
            next_head = self._regex(call_format.separator) + self._regex(call_format.head, name=name)
            head = yield from self._cursor.take(next_head)
        if self.call_count:
            yield from self._close_calls(call_format)
        return self.call_count > 0

    def _read_call(self, call_format: CallFormat, head: Match) -> ParseStep[bool]:
        """Reads one call from after its head, and tells whether it was complete."""
        call_id = secrets.token_hex(5)[:9] if call_format.short_ids else f"call_{secrets.token_hex(12)}"
        self._new_calls.append(ToolCall(index=self.call_count, id=call_id, name=head["name"]))
        self.call_count += 1
        if not (yield from self._arguments.read(call_format, self._signatures.get(head["name"], ()))):
            return False
        return bool((yield from self._cursor.take(self._regex(call_format.tail))))

    def _close_calls(self, call_format: CallFormat) -> ParseStep[None]:
        if overruled := any_of(self._shape.overruled_names):
            # The grammar let the model begin such a call, to end a string, and then forced the closing.
            next_head = concatenate(call_format.separator, call_format.head)
            yield from self._cursor.take(self._regex(next_head, name=overruled))
        self.calls_closed = bool((yield from self._cursor.take(self._regex(call_format.closing))))
