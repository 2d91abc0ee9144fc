"""Reads a text that is still arriving. Its methods are generators, which yield when they need more."""

import functools
from collections.abc import Callable, Generator
from typing import TypeVar

import regex

T = TypeVar("T")
Waiting = Generator[None, None, T]
Match = regex.Match[str]

_compile = functools.lru_cache(512)(functools.partial(regex.compile, cache_pattern=False))


class Cursor:
    """The result is the same however the text is cut, unless a pattern's match can grow into a longer one."""

    def __init__(self) -> None:
        self.text = ""  # what has come and is not yet taken
        self.ended = False
        self.transcript: list[str] | None = None  # If it is a list, all that is taken is added to it.

    def take(self, pattern: str) -> Waiting[Match | None]:
        """Takes the pattern, if it comes next."""
        while (found := _compile(pattern).match(self.text, partial=not self.ended)) and found.partial:
            yield
        if found:
            self._advance(found.end())
        return found

    def skip(self, pattern: str) -> Waiting[None]:
        """Takes the longest match of a pattern that may be empty."""
        while (found := _compile(pattern).match(self.text)) and found.end() == len(self.text) and not self.ended:
            yield
        self._advance(found.end() if found else 0)

    def seek(self, pattern: str, emit: Callable[[str], object]) -> Waiting[bool]:
        """Passes on the text before the pattern, which stays. Tells whether it came."""
        while True:
            found = _compile(pattern).search(self.text, partial=not self.ended)
            cut = found.start() if found else len(self.text)
            emit(self.text[:cut])
            self._advance(cut)
            if self.ended or (found and not found.partial):
                return bool(found)
            yield

    def ends_with(self, pattern: str) -> Waiting[bool]:
        """Takes the pattern, if nothing comes after it."""
        while not self.ended and _compile(pattern).fullmatch(self.text, partial=True):
            yield
        is_last = self.ended and bool(_compile(pattern).fullmatch(self.text))
        self._advance(len(self.text) if is_last else 0)
        return is_last

    def _advance(self, length: int) -> None:
        if self.transcript is not None:
            self.transcript.append(self.text[:length])
        self.text = self.text[length:]
