"""Splits streamed text into content and tool calls. The grammar has made sure that calls are well formed."""

import re

import regex

from quantmesh_gateway.text.call_formats import CallFormat
from quantmesh_gateway.text.conversation import ToolUse
from quantmesh_gateway.text.stops import start_of_prefix
from quantmesh_protos.v1.inference_pb2 import ToolCall


class CallParser:
    """Parses a reply as it streams.

    The result is the same however the text is cut. Unless `after_text`, calls can only begin the reply.
    """

    def __init__(self, form: CallFormat, use: ToolUse, after_text: bool) -> None:
        self.calls = 0
        self._format, self._after_text = form, after_text
        head = form.head_pattern(f"({'|'.join(map(re.escape, use.functions))})") + r"(?=\{)"
        self._head = regex.compile(head, cache_pattern=False)
        self._held = ""
        self._calling = self._spoke = False
        self._depth, self._in_string, self._escaped = 0, False, False  # within a call's arguments

    def push(self, text: str) -> tuple[str, list[ToolCall]]:
        self._held += text
        content, parts = "" if self._calling else self._content(), []
        while self._calling and self._held:
            part = ToolCall(index=self.calls - 1)
            if not self._depth:
                if not (head := self._head.search(self._held)):
                    break
                part = ToolCall(index=self.calls, id=self._format.new_id(), name=head[1])
                self._held, self.calls = self._held[head.end() :], self.calls + 1
            part.arguments = self._arguments()
            parts.append(part)
        return content, parts

    def flush(self) -> str:
        """Ends the reply. Gives content that was held back, or the start of a first call that never got its name."""
        return "" if self.calls else self._held

    def _content(self) -> str:
        text, marker = self._held, self._format.marker
        if self._format.marker_optional and not self._spoke and (head := self._head.match(text, partial=True)):
            self._calling = not head.partial
            return ""
        found = text.find(marker)
        cut = len(text[: found if found >= 0 else start_of_prefix(text, marker)].rstrip())  # space may lead to a call
        if not self._after_text and (cut or self._spoke):
            found, cut = -1, len(text)
        self._calling, self._spoke, self._held = found >= 0, self._spoke or cut > 0, text[cut:]
        return text[:cut]

    def _arguments(self) -> str:
        """As much of the JSON object as has come."""
        text = self._held
        for at, character in enumerate(text, 1):
            if self._in_string:
                self._in_string = self._escaped or character != '"'
                self._escaped = not self._escaped and character == "\\"
            else:
                self._in_string = character == '"'
                self._depth += (character == "{") - (character == "}")
                if not self._depth:
                    self._held = text[at:]
                    return text[:at]
        self._held = ""
        return text
