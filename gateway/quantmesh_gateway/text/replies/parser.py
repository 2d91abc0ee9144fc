"""Splits a streamed reply into its thought, its answer and its tool calls."""

import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field

from quantmesh_gateway.text.replies.arguments import ArgumentReader
from quantmesh_gateway.text.replies.branches import Signature
from quantmesh_gateway.text.replies.cursor import Cursor, Waiting
from quantmesh_gateway.text.replies.formats import CallFormat, ThoughtFormat
from quantmesh_gateway.text.replies.patterns import GAP, NEWLINES, any_of, escape, joined
from quantmesh_gateway.text.replies.shape import ReplyShape
from quantmesh_protos.v1.inference_pb2 import ToolCall

_NEVER = "(?!)"
_STAND_INS = re.compile("[\ud800-\udfff]")
_STOP_STAND_IN = "[\ud800-\udbff]"  # for an end token that is among the stop strings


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
        self, shape: ReplyShape, types: Mapping[str, Signature], keep_thought: bool = False, after_text: bool = True
    ) -> None:
        self.calls = 0
        self.calls_closed = False
        self.thinking = False
        self._shape = shape
        self._types = types
        self._keep_thought = keep_thought
        self._after_text = after_text
        self._cursor = Cursor()
        self._parts = Parts()
        self._regex = shape.speller.regex
        spellings = {ord(shape.speller.stand_ins[index]): text for text, index in shape.speller.tokens.items()}
        self._arguments = ArgumentReader(
            self._cursor, shape, lambda text: text.translate(spellings), self._add_arguments
        )
        self._draft: list[ToolCall] | None = None  # calls inside a thought, which are held back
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
        parts = self._parts
        self._parts = Parts()
        return parts

    @property
    def may_close_thought(self) -> bool:
        """Whether the grammar takes a thought's closing next. It does not in the middle of a tag of several tokens."""
        return self.thinking and not _STAND_INS.search(self._cursor.text)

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
        if not self._new_calls:
            self._new_calls.append(ToolCall(index=self.calls - 1))
        self._new_calls[-1].arguments += text

    @property
    def _new_calls(self) -> list[ToolCall]:
        return self._parts.calls if self._draft is None else self._draft

    def _add_tag(self, text: str) -> None:
        self._add_content(text if self._keep_thought else "")

    def _reply(self) -> Waiting[None]:
        shape = self._shape
        thoughts = self._shape.thoughts
        if thoughts and shape.start == "thought":
            yield from self._thought(thoughts)
        if shape.channels:
            yield from self._channels(shape.channels)
            return
        if thoughts and shape.may_open_thought and (opening := (yield from self._take(f"~{thoughts.opening}"))):
            self._add_tag(opening)
            yield from self._thought(thoughts)
        elif thoughts and shape.may_skip_thought:
            yield from self._close_thought(thoughts)
        yield from self._answer()

    def _take(self, pattern: str | tuple[str, ...]) -> Waiting[str]:
        found = yield from self._cursor.take(self._regex(pattern))
        return found[0] if found else ""

    def _thought(self, form: ThoughtFormat) -> Waiting[None]:
        """Reads a thought from after its opening."""
        calls = self._shape.calls_in_thought
        gap = "" if self._keep_thought else GAP
        marker = GAP + self._regex(calls.marker) if calls else _NEVER
        self.thinking = True
        yield from self._cursor.skip(gap or _NEVER)
        while (yield from self._cursor.seek(f"{gap}{self._regex(form.closing)}|{marker}", self._add_thought)):
            self.thinking = False
            if (yield from self._close_thought(form)) or (calls and calls.ends_thought):
                break
            if (yield from self._calls_in_thought(form, marker)):
                break
            self.thinking = True
        self.thinking = False

    def _close_thought(self, form: ThoughtFormat) -> Waiting[bool]:
        closing = yield from self._take(f"~{form.closing}")
        self._add_tag(closing)
        if closing and not self._keep_thought and not form.answer_opening:
            yield from self._cursor.skip(NEWLINES)
        return bool(closing)

    def _calls_in_thought(self, form: ThoughtFormat, marker: str) -> Waiting[bool]:
        """Reads from a marker in a thought. Calls count if they are the reply's end, and are otherwise a draft."""
        draft: list[ToolCall] = []
        transcript: list[str] = []
        self._draft = draft
        self._cursor.transcript = transcript
        if not (yield from self._calls(leading=False)):
            yield from self._cursor.take(marker)
        self._draft = self._cursor.transcript = None
        ending = rf"{GAP}(?:{self._regex(form.closing)}{GAP})?{_STOP_STAND_IN}?"
        if self.calls_closed and (yield from self._cursor.ends_with(ending)):
            self._parts.calls += draft
            return True
        self.calls = 0
        self.calls_closed = False
        self._add_thought("".join(transcript))
        return False

    def _channels(self, form: ThoughtFormat) -> Waiting[None]:
        closing = self._regex(form.answer_closing)
        is_open = self._shape.start == "answer"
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
        thoughts = self._shape.thoughts
        if (yield from self._calls(leading=True)):
            return
        yield from self._take(self._shape.text_opening)
        marker = GAP + self._marker(form) if form and form.marker and self._after_text else _NEVER
        recurs = thoughts and thoughts.recurs and self._after_text
        tag = self._regex((thoughts.opening, thoughts.closing)) if thoughts and recurs else _NEVER
        while (yield from self._cursor.seek(f"{marker}|{tag}", self._add_content)):
            if thoughts and (found := (yield from self._cursor.take(tag))):
                self._add_tag(found[0])
                if re.fullmatch(self._regex(thoughts.opening), found[0]):
                    yield from self._thought(thoughts)
            elif (yield from self._calls(leading=False)):
                return
            elif no_call := (yield from self._cursor.take(marker)):
                self._add_content(no_call[0])

    def _marker(self, form: CallFormat) -> str:
        """The marker, which a model may also spell out."""
        return f"(?:{self._regex(form.marker)}|{escape(form.marker)})"

    def _calls(self, leading: bool) -> Waiting[bool]:
        """Reads the calls, if they come next. Nothing follows them."""
        if not (form := self._shape.calls):
            return False
        names = any_of(self._shape.tools.functions)
        # Nothing marks the end of some names, and one may be the start of another.
        name = f"(?P<name>{names})" + (r"(?=[^\w.:/-])" if form.head[-5:] == "$name" else "")
        marker = (GAP if form.marker else "") + self._marker(form)
        if leading and form.marker_optional:
            marker += "?"
        head = yield from self._cursor.take(marker + self._regex(self._shape.first_head, name=name))
        while head:
            new_id = secrets.token_hex(5)[:9] if form.short_ids else f"call_{secrets.token_hex(12)}"
            self._new_calls.append(ToolCall(index=self.calls, id=new_id, name=head["name"]))
            self.calls += 1
            whole = yield from self._arguments.read(form, self._types.get(head["name"], ()))
            if not whole or not (yield from self._cursor.take(self._regex(form.tail))):
                return True
            following = self._regex(form.separator) + self._regex(form.head, name=name)
            head = yield from self._cursor.take(following if form.separator and self._shape.tools.parallel else _NEVER)
        if self.calls:
            if overruled := any_of(self._shape.overruled_names):
                yield from self._cursor.take(self._regex(joined(form.separator, form.head), name=overruled))
            self.calls_closed = bool((yield from self._cursor.take(self._regex(form.closing))))
        return self.calls > 0
