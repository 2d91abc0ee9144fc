"""Ends streamed text at a stop string."""

from collections.abc import Sequence

from quantmesh_gateway.text.prompts.encoder import PromptEncoder

_SURROGATES = range(0xD800, 0xE000)


class StopStrings:
    """A request's stop strings, with the special tokens that they spell.

    Such a token has no text when special tokens are skipped. So it passes the filter as a placeholder: a lone
    surrogate, which no real text has.
    """

    def __init__(self, encoder: PromptEncoder, stops: Sequence[str], skip_special_tokens: bool) -> None:
        special = encoder.special_token_pattern
        token_texts = {text for stop in stops for text in special.findall(stop)} if skip_special_tokens else set()
        by_text = dict(zip(sorted(token_texts), map(chr, _SURROGATES), strict=False))
        self.placeholders = {encoder.tokenizer.token_to_id(text): placeholder for text, placeholder in by_text.items()}
        self._token_texts = {ord(placeholder): text for text, placeholder in by_text.items()}
        with_placeholders = [special.sub(lambda found: by_text.get(found[0], found[0]), stop) for stop in stops]
        # The original strings count too, since a model may write a token's text in ordinary tokens.
        self.strings = list(dict.fromkeys([*stops, *with_placeholders]))

    def remove_placeholders(self, text: str) -> str:
        return text.translate(dict.fromkeys(self._token_texts)) if self._token_texts else text

    def expand_placeholders(self, text: str) -> str:
        return text.translate(self._token_texts)


class StopFilter:
    """Holds back whatever may be the start of a stop string. The result is the same however the text is cut."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.stopped = False
        self.matched_stop = ""
        self._stops = stops
        self._held = ""

    def push(self, text: str, may_stop: bool = True) -> str:
        """Takes more text, and gives what may be sent. Unless `may_stop`, no stop string ends in this text."""
        held_length = len(self._held)
        text = self.flush() + text
        matches = []
        for stop in self._stops if may_stop else ():
            start = text.find(stop, max(0, held_length - len(stop) + 1))
            if start >= 0:
                matches.append((start + len(stop), start))
        if matches:
            # The match that ends first would have been seen first, had the text come character by character.
            end, start = min(matches)
            self.stopped = True
            self.matched_stop = text[start:end]
            return text[:start]
        cut = min((_start_of_partial_match(text, stop) for stop in self._stops), default=len(text))
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        text = self._held
        self._held = ""
        return text


def _start_of_partial_match(text: str, stop: str) -> int:
    """Finds where the longest ending of `text` that could grow into `stop` begins."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
