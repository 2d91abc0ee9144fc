"""Turns tokens into text as they arrive, without splitting a character."""

import functools
from collections.abc import Sequence

from tokenizers import Tokenizer

# The first bytes of a character decode to this while its last ones are missing.
_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
_MAX_CONTEXT_TOKENS = 8


class Detokenizer:
    """Decodes one output token by token.

    A token's text depends on the one before it, through a leading space or shared bytes. So the pending tokens are
    always decoded after a few tokens of context.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], skip_special_tokens: bool) -> None:
        self._decode = functools.partial(tokenizer.decode, skip_special_tokens=skip_special_tokens)
        self._context: list[int] = []
        self._context_text = ""
        self._pending: list[int] = []
        # So many characters of the pending tokens' text have already been returned.
        self._sent_length = 0
        for size in range(1, _MAX_CONTEXT_TOKENS + 1):
            context = list(prompt[-size:])
            text = self._decode(context)
            if text and _UNFINISHED not in text:
                self._context = context
                self._context_text = text
                break

    @property
    def in_character(self) -> bool:
        """Whether the last token ended inside a character."""
        return bool(self._pending) and self._pending_text().endswith(_UNFINISHED)

    def push(self, token_id: int) -> str:
        """Takes a token, and gives the characters that it completes."""
        self._pending.append(token_id)
        text = self._pending_text()
        complete = text.rstrip(_UNFINISHED)
        new_text = complete[self._sent_length :]
        self._sent_length += len(new_text)
        if complete and complete == text:
            self._context = self._pending
            self._context_text = self._decode(self._context)
            self._clear_pending()
        return new_text

    def flush(self) -> str:
        """Gives what was held back for a character that never ended."""
        text = self._pending_text()[self._sent_length :]
        self._clear_pending()
        return text

    def _clear_pending(self) -> None:
        self._pending = []
        self._sent_length = 0

    def _pending_text(self) -> str:
        text: str = self._decode(self._context + self._pending)
        if not text.startswith(self._context_text):
            # One bad byte spoils a whole run of byte tokens, including those of the context.
            return str(self._decode(self._pending))
        return text[len(self._context_text) :]
