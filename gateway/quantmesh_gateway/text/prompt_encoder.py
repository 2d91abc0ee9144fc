"""Turns a prompt or a conversation into a model's token ids, and ids back into text."""

import contextlib
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tokenizers import Tokenizer

from quantmesh_gateway.text import call_formats
from quantmesh_gateway.text.conversation import Conversation, Json, ToolUse, plain_messages, plain_tools, tool_use
from quantmesh_gateway.text.sandbox import RefusedError, Sandbox
from quantmesh_gateway.text.special_tokens import ControlTokens, any_of, mark_values, restore_marks, unmark
from quantmesh_protos import limits, sampling
from quantmesh_protos.errors import InvalidArgumentError, invalid, too_long
from quantmesh_protos.v1.model_pb2 import TextSpec

_CHUNK = 1 << 16  # characters
# Byte-level vocabularies spell a printable byte as itself, and the others with the characters from U+0100 on.
_PRINTABLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


@dataclass(frozen=True)
class Prompt:
    token_ids: Sequence[int]
    text: str | None = None  # None when it came as ids
    tools: ToolUse = field(default_factory=ToolUse)


class PromptEncoder:
    """One model's tokenizer and chat template."""

    def __init__(self, spec: TextSpec) -> None:
        self.spec = spec
        self.tokenizer = Tokenizer.from_str(spec.tokenizer_json)
        self.end_token_ids = tuple(spec.end_token_ids)
        self.defaults = sampling.given_fields(spec.sampling_defaults)
        self.call_format = call_formats.format_of(spec.tool_template or spec.chat_template)
        self.sandbox = Sandbox()
        added = self.tokenizer.get_added_tokens_decoder()
        self.special_tokens: dict[int, str] = {index: token.content for index, token in added.items() if token.special}
        self.special_spellings = any_of(self.special_tokens.values())
        templates = "".join([spec.chat_template, spec.tool_template, *call_formats.SPELLED_TAGS])
        self._controls = ControlTokens(self.tokenizer, templates, self.call_format.markers)
        # Tokens that llguidance matches by their id, and never as text.
        self.opaque_tokens: dict[str, int] = {
            token.content: index
            for index, token in added.items()
            if token.special or (token.content.startswith("<") and token.content.endswith(">"))
        }
        probe = self.tokenizer.encode("a")
        # The BOS that the tokenizer puts before a text, if it does.
        self.bos: list[int] = probe.ids[:1] if probe.special_tokens_mask[:1] == [1] else []
        self.token_bytes = functools.cache(functools.partial(_token_bytes, self.tokenizer, self.encode("a", False)))

    def encode(self, text: str, add_special_tokens: bool = True, max_model_len: int | None = None) -> list[int]:
        """Tokenizes a text.

        A text that begins with BOS does not get a second. One far beyond the context is refused unread.
        """
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidArgumentError(f"the text is not valid Unicode at character {error.start}") from None
        counted, most = 0, max_model_len or limits.TOKENIZED
        for start in range(0, len(text) if len(text) > max(most, _CHUNK) else 0, _CHUNK):
            counted += len(self._encode(text[start : start + _CHUNK], False)) - 16  # a cut may add a few
            if counted > most and max_model_len:
                raise too_long(f"more than {most}", max_model_len)
            if counted > most:
                raise InvalidArgumentError(f"the text has more than {most} tokens; tokenize it in parts")
        ids = self._encode(text, add_special_tokens)
        return ids[1:] if add_special_tokens and self.bos and ids[:2] == self.bos * 2 else ids

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # Of the tokenizer's methods, only those for batches release the GIL.
        ids: list[int] = self.tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return ids

    def decode(self, token_ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode_batch([list(token_ids)], skip_special_tokens=False)[0])

    def prompt(
        self,
        given: str | Sequence[int] | Conversation,
        add_special_tokens: bool = True,
        max_model_len: int | None = None,
    ) -> Prompt:
        """Makes a prompt of any input. A conversation has one BOS if the template or the tokenizer asks for it."""
        if isinstance(given, str):
            return Prompt(self.encode(given, add_special_tokens, max_model_len), given)
        if not isinstance(given, Conversation):
            return Prompt(given)
        marked, tools = self._render(given)
        text = marked if self.spec.parse_special_tokens else unmark(marked)
        ids = self.encode(text, False, max_model_len)
        if text != marked and self._controls.breaks_any(marked):
            ids = self._controls.encode(marked)
        return Prompt(ids if ids[:1] == self.bos else self.bos + ids, text, tools)

    def _render(self, chat: Conversation) -> tuple[str, ToolUse]:
        """Renders a conversation.

        The text has marks where the request spells a control token; see `special_tokens.py`.
        """
        messages, functions = plain_messages(chat.messages), plain_tools(chat.tools)
        tools, extra = tool_use(chat, functions), chat.chat_template_kwargs or {}
        source = (functions and self.spec.tool_template) or self.spec.chat_template
        if not source:
            raise InvalidArgumentError(
                "this model has no chat template; give one with --chat-template, or use completions"
            )
        if chat.continue_final_message and chat.add_generation_prompt:
            raise invalid("continue_final_message", "it cannot be combined with add_generation_prompt")
        if not isinstance(extra, dict) or {"messages", "tools"} & extra.keys():
            raise invalid("chat_template_kwargs", "give an object, without messages or tools")
        if self.call_format.short_ids:
            call_formats.shorten_ids(messages)
        spelled_out = not call_formats.shows_tools(source) and bool(functions or "tool" not in source)
        given = messages, tools.functions if spelled_out else functions, extra
        fill = functools.partial(self._fill, chat, source, spelled_out)
        if self.spec.parse_special_tokens:
            return fill(*given), tools
        lightly, fully = (self._mark(m, *given) for m in (self._controls.mark_spellings, self._controls.mark_fragments))
        text = fill(*lightly)
        if fully != lightly:
            # A template that looks for a tag in a message may miss it among so many marks, and write something else.
            with contextlib.suppress(InvalidArgumentError):
                if unmark(safer := fill(*fully)) == unmark(text):
                    text = safer
        return text, tools

    def _mark(
        self, mark: Callable[[str], str], messages: list[Json], functions: Mapping[str, Json], extra: Mapping[str, Any]
    ) -> tuple[list[Json], Json, Json]:
        try:
            return (
                [self._controls.mark_message(message, mark) for message in messages],
                {name: mark_values(function, mark) for name, function in functions.items()},
                {name: mark_values(value, mark) for name, value in extra.items()},
            )
        except RecursionError:
            raise InvalidArgumentError("the conversation is nested too deep, or contains itself") from None

    def _fill(
        self,
        chat: Conversation,
        source: str,
        spelled_out: bool,
        messages: list[Json],
        functions: Mapping[str, Json],
        extra: Mapping[str, Any],
    ) -> str:
        """Runs the template. `spelled_out`: it knows nothing of tools, so they go into the messages."""
        if spelled_out:
            messages, functions = call_formats.spell_out_tools(messages, functions), {}
        variables = {
            **self.spec.special_tokens,
            "add_generation_prompt": chat.add_generation_prompt is not False and not chat.continue_final_message,
            "documents": None,
            **extra,
            "messages": messages,
            "tools": [{"type": "function", "function": each} for each in functions.values()] or None,
        }
        try:
            text = restore_marks(self.sandbox.run("render", source, variables, 2 * limits.BODY_BYTES))
        except RefusedError as error:
            raise InvalidArgumentError(f"the chat template {unmark(str(error))}") from None
        return _cut_after(text, messages[-1]["content"]) if chat.continue_final_message else text


def _cut_after(text: str, last: str) -> str:
    """Cuts a rendered chat after its last message. A template may have trimmed the message."""
    kept = next((each for each in (last.lstrip(), last.strip()) if each and each in text), None)
    if kept is None:
        raise invalid("continue_final_message", "the last message is empty, or the chat template leaves it out")
    start = text.rindex(last.strip())
    return text[: start + len(kept if text.startswith(kept, start) else last.strip())]


def _token_bytes(tokenizer: Tokenizer, before: list[int], token_id: int) -> bytes:
    """Gives a token's bytes as they read after other text: a decoder may drop the space at the very start."""
    text: str = tokenizer.decode([*before, token_id], skip_special_tokens=False)[len(tokenizer.decode(before)) :]
    if "\N{REPLACEMENT CHARACTER}" in text:
        piece = tokenizer.id_to_token(token_id) or ""
        if re.fullmatch(r"<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        if set(piece) <= _BYTE_OF.keys():
            return bytes(map(_BYTE_OF.__getitem__, piece))
    return text.encode()
