"""Finds where each token begins in a completion's text, for OpenAI's `text_offset`."""

import codecs
from collections.abc import Sequence

from quantmesh_gateway.text.prompts.encoder import PromptEncoder


class TextOffsets:
    """Counts characters as tokens are decoded. The tokens of one character all begin where it does."""

    def __init__(
        self, encoder: PromptEncoder, earlier_tokens: Sequence[int], skip_special_tokens: bool, start: int = 0
    ) -> None:
        self._encoder = encoder
        self._length = start
        self._skipped = encoder.special_tokens if skip_special_tokens else {}
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._is_first = all(token_id in self._skipped for token_id in earlier_tokens)

    def push(self, token_id: int) -> int:
        """Takes the next token, and gives its offset."""
        start = self._length
        if token_id in self._skipped:
            return start
        data = self._encoder.token_bytes(token_id)
        if self._is_first and not self._encoder.decode([token_id]).startswith(" "):
            # The tokenizer's decoder drops the space at the very start.
            data = data.removeprefix(b" ")
        self._is_first = False
        self._length += len(self._decoder.decode(data))
        text = data.decode(errors="ignore")
        has_whole_characters = text.encode() == data
        return self._length - len(text) if has_whole_characters else start


def prompt_offsets(encoder: PromptEncoder, token_ids: Sequence[int], text: str | None) -> list[int]:
    """Finds each token in the prompt's text, or in the text of its ids. A BOS that was added takes no room."""
    if text is None:
        return list(map(TextOffsets(encoder, (), skip_special_tokens=False).push, token_ids))
    [encoding] = encoder.tokenizer.encode_batch([text])
    spans = encoding.offsets
    if encoding.ids != list(token_ids):
        # The prompt got no special tokens added, or no second BOS.
        spans = [span for span, is_added in zip(spans, encoding.special_tokens_mask, strict=True) if not is_added]
        spans += [(0, 0)] * (len(token_ids) - len(spans))
    offsets = []
    reached = 0
    for start, end in spans:
        # A span may leave out its token's first space.
        offsets.append(min(start, reached) if end else reached)
        reached = max(reached, end)
    return offsets
