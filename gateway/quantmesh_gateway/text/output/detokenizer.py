"""Turns tokens into text as they arrive, without splitting a character."""

import functools
from collections.abc import Sequence

from tokenizers import Tokenizer

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"  # what the bytes of part of a character decode to
_MAX_CONTEXT = 8


class Detokenizer:
    """Decodes one output token by token.

    A token's text depends on the one before (a leading space, shared bytes), so a short window is decoded.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], skip_special_tokens: bool) -> None:
        self._decode = functools.partial(tokenizer.decode, skip_special_tokens=skip_special_tokens)
        self._context: list[int] = []
        self._pending: list[int] = []
        self._sent = 0  # characters of the pending tokens' text
        self._context_text = ""
        for size in range(1, _MAX_CONTEXT + 1):
            if (text := self._decode(list(prompt[-size:]))) and _UNFINISHED not in text:
                self._context, self._context_text = list(prompt[-size:]), text
                break

    @property
    def in_character(self) -> bool:
        return bool(self._pending) and self._pending_text().endswith(_UNFINISHED)

    def push(self, token_id: int) -> str:
        self._pending.append(token_id)
        text = self._pending_text()
        whole = text.rstrip(_UNFINISHED)
        new = whole[self._sent :]
        self._sent += len(new)
        if whole and whole == text:
            self._context, self._pending, self._sent = self._pending, [], 0
            self._context_text = self._decode(self._context)
        return new

    def flush(self) -> str:
        """Gives what was held back for a character that never ended."""
        text, self._pending, self._sent = self._pending_text()[self._sent :], [], 0
        return text

    def _pending_text(self) -> str:
        text: str = self._decode(self._context + self._pending)
        if not text.startswith(self._context_text):  # one bad byte spoils a whole run of byte tokens
            return str(self._decode(self._pending))
        return text[len(self._context_text) :]
