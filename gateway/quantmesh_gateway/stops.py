"""Ends streamed text at a stop string."""

from collections.abc import Sequence


class StopFilter:
    """Holds back whatever may be the start of a stop string. The result is the same however the text is cut."""

    def __init__(self, stops: Sequence[str], keep: bool = False) -> None:
        self.stopped = False
        self._stops, self._keep = stops, keep  # `keep`: the stop string is part of the text
        self._held = ""

    def push(self, text: str, armed: bool = True) -> str:
        """Unless it is `armed`, no stop string ends in this text."""
        old, text, self._held = len(self._held), self._held + text, ""
        found = ((text.find(stop, max(0, old - len(stop) + 1)), len(stop)) for stop in self._stops if armed)
        if matches := [(start + length, start) for start, length in found if start >= 0]:
            self.stopped = True
            end, start = min(matches)  # the one that ends first would have been seen first
            return text[: end if self._keep else start]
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
