"""Splits a streamed reply into its thought, its answer and its tool calls."""

import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field

from quantmesh_gateway.text.replies.arguments import ArgumentReader, Types
from quantmesh_gateway.text.replies.cursor import Cursor, Waiting
from quantmesh_gateway.text.replies.patterns import GAP, NEWLINES, escape
from quantmesh_gateway.text.replies.shape import ReplyShape
from quantmesh_protos.reply_formats import CallFormat, ThoughtFormat
from quantmesh_protos.v1.inference_pb2 import ToolCall

_NEVER = "(?!)"
_STAND_INS = re.compile("[\ud800-\udfff]")


@dataclass
class Parts:
    """What is new in a reply. The texts may hold stand-ins."""

    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = field(default_factory=list)


class ReplyParser:
    """Parses one reply. The result is the same however the text is cut.

    `types` are by function. With `keep_thought`, a thought is content, tags and all. Unless `after_text`, calls cannot
    follow any content.
    """

    def __init__(
        self, shape: ReplyShape, types: Mapping[str, Types], keep_thought: bool = False, after_text: bool = True
    ) -> None:
        self.calls = 0
        self.calls_closed = False
        self.thinking = False
        self._shape, self._types, self._keep_thought, self._after_text = shape, types, keep_thought, after_text
        self._cursor, self._parts, self._regex = Cursor(), Parts(), shape.speller.regex
        spellings = {ord(shape.speller.stand_ins[index]): text for text, index in shape.speller.tokens.items()}
        self._arguments = ArgumentReader(
            self._cursor, shape.speller, lambda text: text.translate(spellings), self._add_arguments
        )
        self._reading = self._reply()
        next(self._reading, None)

    def push(self, text: str, ended: bool = False) -> Parts:
        self._cursor.text += text
        next(self._reading, None)
        if ended:
            if self._shape.channels:  # the start of a channel's tags is no text
                tags = (self._cursor.text.find(each) for each in self._shape.speller.stand_ins.values())
                self._cursor.text = self._cursor.text[: min((at for at in tags if at >= 0), default=None)]
            self._cursor.ended = True
            next(self._reading, None)
        parts, self._parts = self._parts, Parts()
        return parts

    def _add_content(self, text: str) -> None:
        self._parts.content += text

    def _add_thought(self, text: str) -> None:
        if self._keep_thought:
            self._parts.content += text
        else:
            self._parts.reasoning += text

    def _add_arguments(self, text: str) -> None:
        if not (text := _STAND_INS.sub("", text)):  # as of an end token that is among the stop strings
            return
        if not self._parts.calls:
            self._parts.calls.append(ToolCall(index=self.calls - 1))
        self._parts.calls[-1].arguments += text

    def _reply(self) -> Waiting[None]:
        thoughts, start = self._shape.thoughts, self._shape.start
        if thoughts and start == "thought":
            yield from self._thought(thoughts)
        if channels := self._shape.channels:
            yield from self._channels(channels)
            return
        if thoughts and start == "start" and (opening := (yield from self._take(f"~{thoughts.opening}"))):
            self._add_content(opening if self._keep_thought else "")
            yield from self._thought(thoughts)
        yield from self._answer()

    def _take(self, pattern: str | tuple[str, ...]) -> Waiting[str]:
        found = yield from self._cursor.take(self._regex(pattern))
        return found[0] if found else ""

    def _thought(self, form: ThoughtFormat) -> Waiting[None]:
        """Reads a thought from after its opening."""
        calls, gap = self._shape.calls, "" if self._keep_thought else GAP
        closing = gap + self._regex(form.closing)
        self.thinking = True
        yield from self._cursor.skip(gap or _NEVER)
        ender = f"{closing}|{GAP}{self._regex(calls.marker)}" if calls and calls.ends_thought else closing
        yield from self._cursor.seek(ender, self._add_thought)
        closed = yield from self._cursor.take(closing)
        self.thinking = False
        if self._keep_thought:
            self._add_content(closed[0] if closed else "")
        elif not form.answer_opening:
            yield from self._cursor.skip(NEWLINES)

    def _channels(self, form: ThoughtFormat) -> Waiting[None]:
        closing, is_open = self._regex(form.answer_closing), self._shape.start == "answer"
        while self._cursor.text or not self._cursor.ended:
            if not is_open:
                yield from self._take(form.joint)
                if (yield from self._take(form.opening)):
                    yield from self._thought(form)
                    continue
                if (yield from self._calls(leading=True)):
                    return
                yield from self._take(form.answer_opening)
            yield from self._cursor.seek(closing, self._add_content)
            yield from self._cursor.take(closing)
            is_open = False

    def _answer(self) -> Waiting[None]:
        form = self._shape.calls
        if (yield from self._calls(leading=True)):
            return
        marker = GAP + self._marker(form) if form and form.marker and self._after_text else _NEVER
        while (yield from self._cursor.seek(marker, self._add_content)):
            if (yield from self._calls(leading=False)):
                return
            cut_short = yield from self._cursor.take(marker)
            self._add_content(cut_short[0] if cut_short else "")

    def _marker(self, form: CallFormat) -> str:
        """The marker, which a model may also spell out."""
        return f"(?:{self._regex(form.marker)}|{escape(form.marker)})"

    def _calls(self, leading: bool) -> Waiting[bool]:
        """Reads the calls, if they come next. Nothing follows them."""
        if not (form := self._shape.calls):
            return False
        names = "|".join(map(escape, self._shape.tools.functions))
        # Nothing marks the end of some names, and one may be the start of another.
        name = f"(?P<name>{names})" + (r"(?=[^\w.:/-])" if form.head[-5:] == "$name" else "")
        marker = (GAP if form.marker else "") + self._marker(form)
        if leading and form.marker_optional:
            marker += "?"
        head = yield from self._cursor.take(marker + self._regex(self._shape.first_head, name=name))
        while head:
            new_id = secrets.token_hex(5)[:9] if form.short_ids else f"call_{secrets.token_hex(12)}"
            self._parts.calls.append(ToolCall(index=self.calls, id=new_id, name=head["name"]))
            self.calls += 1
            whole = yield from self._arguments.read(form.parameters, self._types.get(head["name"], {}))
            if not whole or not (yield from self._cursor.take(self._regex(form.tail))):
                return True
            following = self._regex(form.separator) + self._regex(form.head, name=name) if form.separator else _NEVER
            head = yield from self._cursor.take(following)
        if self.calls:
            self.calls_closed = bool((yield from self._cursor.take(self._regex(form.closing))))
        return self.calls > 0
