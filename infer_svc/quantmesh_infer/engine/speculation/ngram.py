"""Prompt lookup: it guesses that a request goes on as an earlier passage of its prompt or its output did.

The chance of a guess is learned for each length of match, from every token, whether or not it was guessed. A model that
edits a text leaves a long match for a few tokens and then resumes it, so such a resumed match has rates of its own.
"""

import bisect
import sys
from collections.abc import Sequence
from typing import NamedTuple

from quantmesh_infer.engine.request import Request
from quantmesh_infer.engine.sampling.logits_processor import LogitsProcessor
from quantmesh_infer.engine.speculation.drafter import AcceptanceRate, Guess, Path

# Matches are sorted by their length into classes that begin here, each with a first estimate of its acceptance rate.
_MATCH_LENGTHS = (1, 2, 3, 4, 6, 8, 16)
_FRESH_PRIORS = (0.15, 0.3, 0.45, 0.6, 0.7, 0.8, 0.9)
_RESUMED_PRIORS = (0.6, 0.7, 0.8, 0.8, 0.85, 0.85, 0.9)
# A match of this length is followed without looking for a better one.
_LONG_MATCH = 8
# An edit may add or skip this many tokens, and the copying still counts as resumed.
_MAX_EDIT_TOKENS = 24
# After a time without drafts, up to this many new tokens are read one by one. With more, the lookup starts afresh.
_MAX_UNREAD_TOKENS = 64


class _Rates(NamedTuple):
    """An acceptance rate for each class of `_MATCH_LENGTHS`."""

    fresh: list[AcceptanceRate]
    resumed: list[AcceptanceRate]

    def for_request(self) -> "_Rates":
        return _Rates([rate.for_request() for rate in self.fresh], [rate.for_request() for rate in self.resumed])


class _Lookup:
    """Follows one request, and knows where its next token would be copied from.

    The tokens are the characters of a string, whose search needs no index to be built or kept.
    """

    def __init__(self, tokens: Sequence[int], rates: _Rates) -> None:
        self._text = _as_text(tokens)
        self._rates = rates
        # The last `match_length` tokens equal those just before `source`, so the token there is the next guess.
        self.source = 0
        self.match_length = 0
        self._is_resumed = False
        # When a long match last ended, these were its source and the length of the text.
        self._edit_source = 0
        self._edit_start = 0
        self._search()

    @property
    def length(self) -> int:
        return len(self._text)

    def rate(self, ahead: int) -> AcceptanceRate:
        """Gives the rate for a guess that follows `ahead` right ones."""
        rates = self._rates.resumed if self._is_resumed else self._rates.fresh
        return rates[bisect.bisect_right(_MATCH_LENGTHS, self.match_length + ahead) - 1]

    def catch_up(self, tokens: Sequence[int]) -> None:
        """Reads the new tokens. Each shows whether a guess would have been right, even if none was made."""
        for character in _as_text(tokens[len(self._text) :]):
            self._read(character)

    def _read(self, character: str) -> None:
        is_hit = self.match_length > 0 and self._text[self.source] == character
        if self.match_length:
            self.rate(0).record(is_hit)
        if is_hit:
            self.source += 1
            self.match_length += 1
        else:
            was_copying = self.match_length >= _LONG_MATCH or (self._is_resumed and self.match_length > 1)
            if was_copying:
                self._edit_source = self.source
                self._edit_start = len(self._text)
            self.source = 0
            self.match_length = 0
        self._text += character
        if self.match_length < _LONG_MATCH and not (is_hit and self._is_resumed):
            self._search()

    def _search(self) -> None:
        """Takes the latest of the longest matches, unless one nearly as long lies just after the last edit."""
        self._is_resumed = False
        self._find_longest_match()
        if self._edit_start and len(self._text) - self._edit_start <= _MAX_EDIT_TOKENS:
            self._resume_after_edit()

    def _find_longest_match(self) -> None:
        text = self._text
        end = len(text) - 1
        for length in _MATCH_LENGTHS:
            if length <= self.match_length:
                continue
            found = text.rfind(text[-length:], 0, end)
            if found < 0:
                return
            # A longer match cannot end later than the latest shorter one does.
            end = found + length
            self.source = end
            self.match_length = length

    def _resume_after_edit(self) -> None:
        text = self._text
        end = min(self._edit_source + _MAX_EDIT_TOKENS, len(text) - 1)
        longest = min(len(text) - self._edit_start, self.match_length + 1)
        shortest = max(1, self.match_length - 2)
        for length in range(longest, shortest - 1, -1):
            found = text.find(text[-length:], self._edit_source, end)
            if found >= 0:
                self.source = found + length
                self.match_length = length
                self._is_resumed = True
                return


def _as_text(tokens: Sequence[int]) -> str:
    return "".join([chr(token % sys.maxunicode) for token in tokens])


class NgramDrafter:
    """A `Drafter` that copies from the request's own tokens."""

    def __init__(self) -> None:
        self._rates = _Rates(list(map(AcceptanceRate, _FRESH_PRIORS)), list(map(AcceptanceRate, _RESUMED_PRIORS)))
        self._lookups: dict[Request, _Lookup] = {}

    def guess(self, request: Request, processor: LogitsProcessor, path: Path) -> list[Guess]:
        lookup = self._lookups[request] if path else self._catch_up(request)
        if not lookup.match_length:
            return []
        # A passage that reaches the end of the text goes on with itself.
        *before, token = (request.tokens[lookup.source : lookup.source + len(path) + 1] * (len(path) + 1))[
            : len(path) + 1
        ]
        return [Guess(token, lookup.rate(len(path)).value)] if tuple(before) == path else []

    def forget(self, request: Request) -> None:
        self._lookups.pop(request, None)

    def _catch_up(self, request: Request) -> _Lookup:
        lookup = self._lookups.get(request)
        if lookup is None or len(request.tokens) - lookup.length > _MAX_UNREAD_TOKENS:
            lookup = _Lookup(request.tokens, self._rates.for_request())
            self._lookups[request] = lookup
        lookup.catch_up(request.tokens)
        return lookup
