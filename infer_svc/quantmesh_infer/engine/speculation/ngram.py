"""Guesses that a request goes on as an earlier passage of its prompt or its output did."""

import bisect
import sys
from collections.abc import Iterator, Sequence

from quantmesh_infer.engine.sampling.logits_processor import LogitsProcessor
from quantmesh_infer.engine.scheduler import Request
from quantmesh_infer.engine.speculation.drafter import HitRate

# Matches are sorted by their length into classes that begin here, each with a first estimate of its hit rate.
_LENGTHS = (1, 2, 3, 4, 6, 8, 16)
_PRIORS = (0.15, 0.3, 0.45, 0.6, 0.7, 0.8, 0.9)
_RESUMED_PRIORS = (0.6, 0.7, 0.8, 0.8, 0.85, 0.85, 0.9)
_SURE_LENGTH = 8  # of a match that is followed without looking for a better one
_EDIT_TOKENS = 24  # the most that an edit may add or skip, for the copying to count as resumed
_MOST_UNREAD = 64  # tokens, after a time without drafts, that are read one by one


class _Follower:
    """Follows one request, and knows where its next token would be copied from.

    The tokens are the characters of a string, whose search needs no index to be built or kept.
    """

    def __init__(self, prompt: Sequence[int], rates: dict[bool, list[HitRate]]) -> None:
        self._text = _as_text(prompt)
        self._rates = {resumed: [rate.for_request() for rate in own] for resumed, own in rates.items()}
        self.source, self.matched, self._resumed = 0, 0, False
        self._left_source = self._left_length = 0  # where a long match last ended, and how long the text was then
        self._search()

    @property
    def length(self) -> int:
        return len(self._text)

    def rate(self, ahead: int) -> HitRate:
        return self._rates[self._resumed][bisect.bisect_right(_LENGTHS, self.matched + ahead) - 1]

    def catch_up(self, tokens: Sequence[int]) -> None:
        """Reads the new tokens. Each shows whether a guess would have been right, even if none was made."""
        for character in _as_text(tokens[len(self._text) :]):
            is_hit = bool(self.matched) and self._text[self.source] == character
            if self.matched:
                self.rate(0).note(is_hit)
            if not is_hit and (self.matched >= _SURE_LENGTH or (self._resumed and self.matched > 1)):
                self._left_source, self._left_length = self.source, len(self._text)
            self._text += character
            self.source, self.matched = (self.source + 1, self.matched + 1) if is_hit else (0, 0)
            if self.matched < _SURE_LENGTH and not (is_hit and self._resumed):
                self._search()

    def _search(self) -> None:
        """Takes the latest of the longest matches, unless one nearly as long lies just after the last edit."""
        text, end = self._text, len(self._text) - 1
        self._resumed = False
        for length in _LENGTHS:
            if length > self.matched:
                if (found := text.rfind(text[-length:], 0, end)) < 0:
                    break
                self.source = end = found + length
                self.matched = length
        if self._left_length and len(text) - self._left_length <= _EDIT_TOKENS:
            end = min(self._left_source + _EDIT_TOKENS, len(text) - 1)
            for length in range(min(len(text) - self._left_length, self.matched + 1), max(0, self.matched - 3), -1):
                if (found := text.find(text[-length:], self._left_source, end)) >= 0:
                    self.source, self.matched, self._resumed = found + length, length, True
                    return


def _as_text(tokens: Sequence[int]) -> str:
    return "".join([chr(token % sys.maxunicode) for token in tokens])


class NgramDrafter:
    token_seconds = 0.0

    def __init__(self) -> None:
        self._rates = {False: list(map(HitRate, _PRIORS)), True: list(map(HitRate, _RESUMED_PRIORS))}
        self._followers: dict[Request, _Follower] = {}

    def chances(self, request: Request, processor: LogitsProcessor) -> Iterator[float]:
        if request not in self._followers or len(request.tokens) - self._followers[request].length > _MOST_UNREAD:
            self._followers[request] = _Follower(request.tokens, self._rates)
        follower, ahead = self._followers[request], 0
        follower.catch_up(request.tokens)
        while follower.matched:
            yield follower.rate(ahead).value
            ahead += 1

    def draft(self, request: Request, processor: LogitsProcessor, count: int) -> list[int]:
        source = self._followers[request].source
        following = request.tokens[source : source + count]
        return (following * count)[:count]  # a passage that reaches the end goes on with itself

    def learn(self, request: Request, drafted: int, accepted: int) -> None:
        """Does nothing, since a follower learns from the tokens themselves."""

    def forget(self, request: Request) -> None:
        self._followers.pop(request, None)
