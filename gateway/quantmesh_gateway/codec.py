"""Turns a prompt or a conversation into a model's token ids."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tokenizers import Tokenizer

from quantmesh_gateway.template import Message, compile_template
from quantmesh_protos.errors import InvalidArgumentError
from quantmesh_protos.v1.model_pb2 import TextSpec


@dataclass(frozen=True)
class Prompt:
    token_ids: Sequence[int]
    text: str | None = None  # None when it came as ids


class Codec:
    def __init__(self, spec: TextSpec) -> None:
        self.tokenizer = Tokenizer.from_str(spec.tokenizer_json)
        self.end_token_ids = tuple(spec.end_token_ids)
        self._render = compile_template(spec.chat_template, dict(spec.special_tokens))
        probe = self.tokenizer.encode("a")
        # The BOS that the tokenizer puts before a text, if it does.
        self.bos: list[int] = probe.ids[:1] if probe.special_tokens_mask[:1] == [1] else []

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """A text that begins with BOS does not get a second."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidArgumentError(f"the text is not valid Unicode at character {error.start}") from None
        # Of the tokenizer's methods, only those for batches release the GIL.
        ids: list[int] = self.tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return ids[1:] if add_special_tokens and self.bos and ids[:2] == self.bos * 2 else ids

    def completion_prompt(self, prompt: str | Sequence[int]) -> Prompt:
        return Prompt(self.encode(prompt), prompt) if isinstance(prompt, str) else Prompt(prompt)

    def chat_prompt(self, messages: Sequence[Message]) -> Prompt:
        """There is one BOS if the template or the tokenizer asks for it."""
        text = self._render(plain_messages(messages))
        ids = self.encode(text, add_special_tokens=False)
        return Prompt(ids if ids[:1] == self.bos else self.bos + ids, text)


def plain_messages(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """OpenAI's forms of a message, as the role and string that templates expect."""
    if not messages or isinstance(messages, str | Mapping):
        raise InvalidArgumentError("messages: give a list of at least one message")
    plain = []
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or not isinstance(role := message.get("role"), str) or not role:
            raise InvalidArgumentError(f"messages[{index}] has no role")
        content = _text(message.get("content"), f"messages[{index}].content")
        plain.append({**message, "role": "system" if role == "developer" else role, "content": content})
    return plain


def _text(content: Any, name: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list):
        raise InvalidArgumentError(f"{name} should be a string or a list of parts")
    for part in content:
        kind = part.get("type") if isinstance(part, Mapping) else None
        if kind != "text" or not isinstance(part.get("text"), str):
            raise InvalidArgumentError(f"{name} has a part of type {kind!r:.40} without text; only text is supported")
    return "\n".join(part["text"] for part in content)
