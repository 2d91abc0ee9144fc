"""Compiles a format's patterns for one vocabulary: to Lark for the grammar, and to regular expressions for the parser.

llguidance matches some tokens by their id and never as text. The parser reads each of those as a placeholder, a lone
surrogate that no real text has, so that both can tell a token from the same characters written out.
"""

import dataclasses
import re
from collections.abc import Collection, Iterable, Iterator, Mapping

from quantmesh_gateway.text.replies.formats import CallFormat, Pattern, ReasoningFormat

# Optional whitespace is bounded, or a small model may write nothing else.
GAP = r"[ \n\t]{0,16}"
GEMMA_QUOTE = '<|"|>'
# These newlines may follow a thought, and are no part of the answer.
NEWLINES = r"\n{0,4}"
NEVER_MATCHES = "(?!)"

_WILDCARD = re.compile(r"(~[ \n]?|\$[a-z]+)")
# The model makes up the values of these variables. The first table matches them, and the second fills in examples.
_FREE_VARIABLES = {
    "id": r"[A-Za-z0-9_\x2d]{1,64}",
    "n": "[0-9]{1,4}",
    "channel": "commentary|analysis",
    "syntax": "(?: json| code)?",
}
_EXAMPLE_VALUES = {"id": "000000000", "n": "0", "channel": "commentary", "syntax": " json"}
# Placeholders for tags count down from here. Those for stop strings count up from the first surrogate.
_LAST_SURROGATE = 0xDFFF

# A piece of a compiled pattern is a regular expression or a token's id.
Piece = str | int


def escape(text: str) -> str:
    """Escapes a text for the regular expressions of both Python and llguidance."""
    return "".join(char if char.isalnum() or not char.isascii() else f"\\x{ord(char):02x}" for char in text)


def any_of(texts: Iterable[str]) -> str:
    """Gives a regular expression that matches any of the texts."""
    return "|".join(map(escape, texts))


def alternatives(pattern: Pattern) -> tuple[str, ...]:
    return (pattern,) if isinstance(pattern, str) else pattern


def concatenate(*patterns: Pattern) -> tuple[str, ...]:
    """Gives the pattern that matches the patterns one after another."""
    if not patterns:
        return ("",)
    return tuple(first + rest for first in alternatives(patterns[0]) for rest in concatenate(*patterns[1:]))


def example(pattern: Pattern, **values: str) -> str:
    """Writes a pattern as a model usually does."""
    values = _EXAMPLE_VALUES | values

    def fill_in(wildcard: re.Match[str]) -> str:
        rest = wildcard[0][1:]
        return values[rest] if wildcard[0].startswith("$") else rest

    return _WILDCARD.sub(fill_in, alternatives(pattern)[0])


def tokens_in(row: CallFormat | ReasoningFormat | None, tokens: Collection[str]) -> set[str]:
    """Picks the tokens that occur in a format's patterns."""
    fields_after_names = dataclasses.astuple(row)[1:] if row else ()
    all_patterns = "\0".join(_texts_in(fields_after_names))
    return {token for token in tokens if token in all_patterns}


def _texts_in(value: object) -> Iterator[str]:
    if isinstance(value, tuple):
        for inner in value:
            yield from _texts_in(inner)
    elif isinstance(value, str):
        # A row names Gemma's syntax without spelling out its quote.
        yield GEMMA_QUOTE if value == "gemma" else value


class PatternCompiler:
    """Compiles patterns for one vocabulary.

    `tokens` maps the text of each tag in the patterns to its id. In each method, `values` gives a regular expression
    for each of the pattern's $ variables.
    """

    def __init__(self, tokens: Mapping[str, int]) -> None:
        self.tokens = tokens
        self.placeholders = {token_id: chr(_LAST_SURROGATE - index) for index, token_id in enumerate(tokens.values())}
        longest_first = sorted(tokens, key=len, reverse=True)
        self._any_token = re.compile(f"({'|'.join(map(re.escape, longest_first)) or NEVER_MATCHES})")

    def pieces(self, pattern: str, **values: str) -> list[Piece]:
        """Splits a pattern at its tokens. The text between two is one piece, since llguidance's lexer is greedy."""
        merged: list[Piece] = []
        for piece in self._unmerged_pieces(pattern, _FREE_VARIABLES | values):
            if merged and isinstance(piece, str) and isinstance(merged[-1], str):
                merged[-1] += piece
            else:
                merged.append(piece)
        return merged

    def _unmerged_pieces(self, pattern: str, values: Mapping[str, str]) -> Iterator[Piece]:
        for index, part in enumerate(_WILDCARD.split(pattern)):
            is_literal = index % 2 == 0
            if is_literal:
                yield from (self.tokens.get(text, escape(text)) for text in self._any_token.split(part) if text)
            elif part.startswith("~"):
                yield GAP
            else:
                yield f"(?:{values[part[1:]]})"

    def first_token(self, pattern: str) -> int | None:
        found = self._any_token.search(pattern)
        return self.tokens[found[0]] if found else None

    def split(self, literal: str) -> list[str]:
        """Splits a text into its tokens and its other characters."""
        units: list[str] = []
        for part in self._any_token.split(literal):
            units += [part] if part in self.tokens else list(part)
        return units

    def lark(self, pattern: Pattern, **values: str) -> str:
        options = [as_lark(self.pieces(option, **values)) for option in alternatives(pattern)]
        return f"({' | '.join(options)})"

    def regex(self, pattern: Pattern, **values: str) -> str:
        options = [self._as_regex(self.pieces(option, **values)) for option in alternatives(pattern)]
        return f"(?:{'|'.join(options)})"

    def _as_regex(self, pieces: list[Piece]) -> str:
        return "".join(self.placeholders[piece] if isinstance(piece, int) else piece for piece in pieces)


def as_lark(pieces: list[Piece]) -> str:
    return " ".join(f"<[{piece}]>" if isinstance(piece, int) else f"/{piece}/" for piece in pieces) or '""'
