"""Spells a format's patterns in one vocabulary: as Lark for the grammar, as regular expressions for the parser.

llguidance matches some tokens by their id and never as text. The parser reads each of those as a stand-in, a lone
surrogate that no real text has, so that both tell a token from its spelling.
"""

import dataclasses
import re
from collections.abc import Collection, Iterable, Iterator, Mapping

from quantmesh_gateway.text.replies.formats import CallFormat, Pattern, ThoughtFormat

GAP = r"[ \n\t]{0,16}"  # bounded, or a small model may write nothing else
GEMMA_QUOTE = '<|"|>'
NEWLINES = r"\n{0,4}"  # after a thought, and no part of the answer

_SIGNS = re.compile(r"(~[ \n]?|\$[a-z]+)")
_MADE_UP = {
    "id": r"[A-Za-z0-9_\x2d]{1,64}",
    "n": "[0-9]{1,4}",
    "channel": "commentary|analysis",
    "syntax": "(?: json| code)?",
}
_LAST_SURROGATE = 0xDFFF  # stop strings take theirs from the other end

Piece = str | int  # a regular expression, or a token's id


def escape(text: str) -> str:
    """Escapes a text for the regular expressions of both Python and llguidance."""
    return "".join(each if each.isalnum() or not each.isascii() else f"\\x{ord(each):02x}" for each in text)


def any_of(texts: Iterable[str]) -> str:
    return "|".join(map(escape, texts))


def choices(pattern: Pattern) -> tuple[str, ...]:
    return (pattern,) if isinstance(pattern, str) else pattern


def joined(*patterns: Pattern) -> tuple[str, ...]:
    """One pattern after another."""
    if not patterns:
        return ("",)
    return tuple(first + rest for first in choices(patterns[0]) for rest in joined(*patterns[1:]))


def example(pattern: Pattern, **values: str) -> str:
    """Writes a pattern as a model usually does."""
    values = {"id": "000000000", "n": "0", "channel": "commentary", "syntax": " json"} | values
    return _SIGNS.sub(lambda sign: values[sign[0][1:]] if sign[0][0] == "$" else sign[0][1:], choices(pattern)[0])


def tokens_in(form: CallFormat | ThoughtFormat | None, tokens: Collection[str]) -> set[str]:
    """Picks the tokens that a format's patterns spell."""

    def texts(value: object) -> Iterator[str]:
        if isinstance(value, tuple):
            yield from (text for inner in value for text in texts(inner))
        elif isinstance(value, str):
            yield GEMMA_QUOTE if value == "gemma" else value

    spelled = "\0".join(texts(dataclasses.astuple(form)[1:])) if form else ""
    return {token for token in tokens if token in spelled}


class Speller:
    """`tokens` are the ids, by spelling, of those in the patterns that are matched by id.

    The `values` of a pattern's $ signs are regular expressions.
    """

    def __init__(self, tokens: Mapping[str, int]) -> None:
        self.tokens = tokens
        self.stand_ins = {token_id: chr(_LAST_SURROGATE - at) for at, token_id in enumerate(tokens.values())}
        longest_first = sorted(tokens, key=len, reverse=True)
        self._spelled = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def pieces(self, pattern: str, **values: str) -> list[Piece]:
        """Splits a pattern at its tokens. The text between two is one piece, since llguidance's lexer is greedy."""
        found: list[Piece] = []
        for at, part in enumerate(_SIGNS.split(pattern)):
            if at % 2:
                found.append(GAP if part[0] == "~" else f"(?:{(_MADE_UP | values)[part[1:]]})")
            else:
                found += [self.tokens.get(each, escape(each)) for each in self._spelled.split(part) if each]
        merged: list[Piece] = []
        for piece in found:
            if merged and isinstance(piece, str) and isinstance(merged[-1], str):
                merged[-1] += piece
            else:
                merged.append(piece)
        return merged

    def first_token(self, pattern: str) -> int | None:
        found = self._spelled.search(pattern)
        return self.tokens[found[0]] if found else None

    def split(self, literal: str) -> list[str]:
        """Splits a text into its tokens and its other characters."""
        parts = self._spelled.split(literal)
        return [each for part in parts for each in ([part] if part in self.tokens else part)]

    def lark(self, pattern: Pattern, **values: str) -> str:
        return f"({' | '.join(as_lark(self.pieces(each, **values)) for each in choices(pattern))})"

    def regex(self, pattern: Pattern, **values: str) -> str:
        def spell(text: str) -> str:
            return "".join(self.stand_ins[p] if isinstance(p, int) else p for p in self.pieces(text, **values))

        return f"(?:{'|'.join(map(spell, choices(pattern)))})"


def as_lark(pieces: list[Piece]) -> str:
    return " ".join(f"<[{piece}]>" if isinstance(piece, int) else f"/{piece}/" for piece in pieces) or '""'
