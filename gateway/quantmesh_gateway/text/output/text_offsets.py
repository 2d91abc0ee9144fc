"""Finds where each token begins in a completion's text, for `text_offset`."""

import codecs
from collections.abc import Sequence

from quantmesh_gateway.text.prompts.encoder import PromptEncoder


class TextOffsets:
    """Counts characters as tokens are decoded. The tokens of one character all begin where it does."""

    def __init__(
        self, encoder: PromptEncoder, before: Sequence[int], skip_special_tokens: bool, start: int = 0
    ) -> None:
        self._encoder, self._length = encoder, start
        self._skipped = encoder.special_tokens if skip_special_tokens else {}
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._is_first = all(token_id in self._skipped for token_id in before)

    def push(self, token_id: int) -> int:
        start = self._length
        if token_id in self._skipped:
            return start
        data = self._encoder.token_bytes(token_id)
        if self._is_first and not self._encoder.decode([token_id]).startswith(" "):
            data = data.removeprefix(b" ")  # the decoder drops it
        self._is_first = False
        self._length += len(self._decoder.decode(data))
        whole = data.decode(errors="ignore")
        return self._length - len(whole) if whole.encode() == data else start


def prompt_offsets(encoder: PromptEncoder, token_ids: Sequence[int], text: str | None) -> list[int]:
    """Finds each token in the prompt's text, or in the text of its ids. A BOS that was added takes no room."""
    if text is None:
        return list(map(TextOffsets(encoder, (), skip_special_tokens=False).push, token_ids))
    [found] = encoder.tokenizer.encode_batch([text])
    spans = found.offsets
    if found.ids != list(token_ids):  # nothing was added, or no second BOS
        spans = [span for span, added in zip(spans, found.special_tokens_mask, strict=True) if not added]
        spans += [(0, 0)] * (len(token_ids) - len(spans))
    offsets, reached = [], 0
    for start, end in spans:
        offsets.append(min(start, reached) if end else reached)  # a span may leave out its token's first space
        reached = max(reached, end)
    return offsets
