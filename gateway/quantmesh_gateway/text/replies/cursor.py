"""Reads a text that is still arriving. The methods are generators, which yield when they need more of it."""

import functools
from collections.abc import Callable, Generator
from typing import TypeVar

import regex

T = TypeVar("T")
# A step of parsing is run with `yield from`. It yields while it waits for text, and then returns its result.
ParseStep = Generator[None, None, T]
Match = regex.Match[str]

_compile = functools.lru_cache(512)(functools.partial(regex.compile, cache_pattern=False))


class Cursor:
    """A position in a streamed text.

    Each method has the same result however the text is cut, unless a pattern's match can grow into a longer one.
    """

    def __init__(self) -> None:
        self.unread = ""
        self.ended = False
        # While this is a list, all text that is consumed is added to it.
        self.transcript: list[str] | None = None

    def take(self, pattern: str) -> ParseStep[Match | None]:
        """Consumes the pattern, if it comes next."""
        while (found := _compile(pattern).match(self.unread, partial=not self.ended)) and found.partial:
            yield
        if found:
            self._consume(found.end())
        return found

    def peek(self, pattern: str) -> ParseStep[Match | None]:
        """Matches the pattern, if it comes next, and consumes nothing."""
        return self.take(f"(?={pattern})")

    def skip(self, pattern: str) -> ParseStep[None]:
        """Consumes the longest match of a pattern that may be empty."""
        while (found := _compile(pattern).match(self.unread)) and found.end() == len(self.unread) and not self.ended:
            yield
        self._consume(found.end() if found else 0)

    def seek(self, pattern: str, emit: Callable[[str], object]) -> ParseStep[bool]:
        """Passes the text before the pattern to `emit`, and leaves the pattern unread. Tells whether it came."""
        while True:
            found = _compile(pattern).search(self.unread, partial=not self.ended)
            cut = found.start() if found else len(self.unread)
            emit(self.unread[:cut])
            self._consume(cut)
            if self.ended or (found and not found.partial):
                return bool(found)
            yield

    def ends_with(self, pattern: str) -> ParseStep[bool]:
        """Consumes the pattern, if nothing comes after it."""
        while not self.ended and _compile(pattern).fullmatch(self.unread, partial=True):
            yield
        is_last = self.ended and bool(_compile(pattern).fullmatch(self.unread))
        self._consume(len(self.unread) if is_last else 0)
        return is_last

    def _consume(self, length: int) -> None:
        if self.transcript is not None:
            self.transcript.append(self.unread[:length])
        self.unread = self.unread[length:]
