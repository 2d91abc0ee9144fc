"""Turns a prompt or a conversation into a model's token ids, and ids back into text."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from tokenizers import Tokenizer

from quantmesh_gateway import call_formats
from quantmesh_gateway.conversation import Conversation, ToolUse, plain_messages, plain_tools, tool_use
from quantmesh_gateway.sandbox import RefusedError, Sandbox
from quantmesh_protos import limits, sampling
from quantmesh_protos.errors import InvalidArgumentError, invalid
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


class Codec:
    def __init__(self, spec: TextSpec) -> None:
        self.spec = spec
        self.tokenizer = Tokenizer.from_str(spec.tokenizer_json)
        self.end_token_ids = tuple(spec.end_token_ids)
        self.defaults = sampling.given_fields(spec.sampling_defaults)
        self.call_format = call_formats.format_of(spec.tool_template or spec.chat_template)
        self.sandbox = Sandbox()
        # Tokens that llguidance matches by their id, and never as text.
        self.opaque_tokens: dict[str, int] = {
            token.content: index
            for index, token in self.tokenizer.get_added_tokens_decoder().items()
            if token.special or (token.content.startswith("<") and token.content.endswith(">"))
        }
        probe = self.tokenizer.encode("a")
        # The BOS that the tokenizer puts before a text, if it does.
        self.bos: list[int] = probe.ids[:1] if probe.special_tokens_mask[:1] == [1] else []
        self.token_bytes = functools.cache(functools.partial(_token_bytes, self.tokenizer, self.encode("a", False)))

    def encode(self, text: str, add_special_tokens: bool = True, most: int = limits.TOKENIZED) -> list[int]:
        """A text that begins with BOS does not get a second. One far beyond `most` tokens is refused unread."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidArgumentError(f"the text is not valid Unicode at character {error.start}") from None
        counted = 0
        for start in range(0, len(text) if len(text) > max(most, _CHUNK) else 0, _CHUNK):
            counted += len(self._encode(text[start : start + _CHUNK], False)) - 16  # a cut may add a few
            if counted > most:
                raise InvalidArgumentError(
                    f"the prompt has more than {most} tokens, the maximum context length; shorten the prompt"
                )
        ids = self._encode(text, add_special_tokens)
        return ids[1:] if add_special_tokens and self.bos and ids[:2] == self.bos * 2 else ids

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # Of the tokenizer's methods, only those for batches release the GIL.
        ids: list[int] = self.tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return ids

    def decode(self, token_ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode_batch([list(token_ids)], skip_special_tokens=False)[0])

    def prompt(
        self, given: str | Sequence[int] | Conversation, add_special_tokens: bool = True, most: int = limits.TOKENIZED
    ) -> Prompt:
        """A conversation has one BOS if the template or the tokenizer asks for it."""
        if not isinstance(given, Conversation):
            return (
                Prompt(self.encode(given, add_special_tokens, most), given) if isinstance(given, str) else Prompt(given)
            )
        text, tools = self._render(given)
        ids = self.encode(text, False, most)
        return Prompt(ids if ids[:1] == self.bos else self.bos + ids, text, tools)

    def _render(self, chat: Conversation) -> tuple[str, ToolUse]:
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
        if not call_formats.shows_tools(source) and (functions or "tool" not in source):
            messages, functions = call_formats.spell_out_tools(messages, tools.functions), {}
        variables = {
            **self.spec.special_tokens,
            "add_generation_prompt": chat.add_generation_prompt is not False and not chat.continue_final_message,
            "documents": None,
            **extra,
            "messages": messages,
            "tools": [{"type": "function", "function": each} for each in functions.values()] or None,
        }
        try:
            text: str = self.sandbox.run("render", source, variables, 2 * limits.BODY_BYTES)
        except RefusedError as error:
            raise InvalidArgumentError(f"the chat template {error}") from None
        return _cut_after(text, messages[-1]["content"]) if chat.continue_final_message else text, tools


def _cut_after(text: str, last: str) -> str:
    """A template may have trimmed the message."""
    kept = next((each for each in (last.lstrip(), last.strip()) if each and each in text), None)
    if kept is None:
        raise invalid("continue_final_message", "the last message is empty, or the chat template leaves it out")
    start = text.rindex(last.strip())
    return text[: start + len(kept if text.startswith(kept, start) else last.strip())]


def _token_bytes(tokenizer: Tokenizer, before: list[int], token_id: int) -> bytes:
    """As it reads after other text: a decoder may drop the space at the very start."""
    text: str = tokenizer.decode([*before, token_id], skip_special_tokens=False)[len(tokenizer.decode(before)) :]
    if "\N{REPLACEMENT CHARACTER}" in text:
        piece = tokenizer.id_to_token(token_id) or ""
        if re.fullmatch(r"<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        if set(piece) <= _BYTE_OF.keys():
            return bytes(map(_BYTE_OF.__getitem__, piece))
    return text.encode()
