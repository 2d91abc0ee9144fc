"""Ends streamed text at a stop string."""

from collections.abc import Sequence

from quantmesh_gateway.text.prompts.encoder import PromptEncoder

_SURROGATES = range(0xD800, 0xE000)


class StopStrings:
    """A request's stop strings, with the special tokens that they spell.

    Such a token has no text when special tokens are skipped. So it passes the filter as a stand-in: a lone surrogate,
    which no real text has.
    """

    def __init__(self, encoder: PromptEncoder, stops: Sequence[str], skip_special_tokens: bool) -> None:
        pattern = encoder.special_spellings
        spelled = {found for stop in stops for found in pattern.findall(stop)} if skip_special_tokens else set()
        stand_ins = dict(zip(sorted(spelled), map(chr, _SURROGATES), strict=False))
        self.stand_ins = {encoder.tokenizer.token_to_id(text): each for text, each in stand_ins.items()}  # by token id
        self._spellings = {ord(each): text for text, each in stand_ins.items()}
        with_tokens = [pattern.sub(lambda found: stand_ins.get(found[0], found[0]), stop) for stop in stops]
        self.strings = list(dict.fromkeys([*stops, *with_tokens]))  # a model may also write the spelling as text

    def hide(self, text: str) -> str:
        return text.translate(dict.fromkeys(self._spellings)) if self._spellings else text

    def spell(self, text: str) -> str:
        return text.translate(self._spellings)


class StopFilter:
    """Holds back whatever may be the start of a stop string. The result is the same however the text is cut."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.stopped = False
        self.match = ""  # the stop string that ended the text
        self._stops = stops
        self._held = ""

    def push(self, text: str, armed: bool = True) -> str:
        """Takes more text, and gives what may be sent. Unless it is `armed`, no stop string ends in this text."""
        old, text, self._held = len(self._held), self._held + text, ""
        found = ((text.find(stop, max(0, old - len(stop) + 1)), len(stop)) for stop in self._stops if armed)
        if matches := [(start + length, start) for start, length in found if start >= 0]:
            self.stopped = True
            end, start = min(matches)  # the one that ends first would have been seen first
            self.match = text[start:end]
            return text[:start]
        cut = min((start_of_prefix(text, stop) for stop in self._stops), default=len(text))
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        text, self._held = self._held, ""
        return text


def start_of_prefix(text: str, stop: str) -> int:
    """Where the longest ending of `text` that could grow into `stop` begins."""
    at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
