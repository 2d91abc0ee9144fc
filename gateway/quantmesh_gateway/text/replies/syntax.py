"""The syntax of arguments that are not JSON. The grammar and the parser both use these regular expressions."""

import re
from typing import NamedTuple

from quantmesh_gateway.text.replies.formats import ParameterFormat
from quantmesh_gateway.text.replies.patterns import PatternCompiler

QUOTES = (r"\x27", r"\x22")
ANY_ESCAPE = r"\\(?s:.)"
_NOT_IN_KEYS = r"""\x00-\x1f"'(),:<=>\[\]{}"""
_NOT_IN_GEMMA_KEYS = r"\x00-\x1f,:<\[\]{}"

CDATA_OPENING = "<![CDATA["
CDATA_CLOSING = "]]>"
# Where values are nested XML, a list's elements have this name.
ITEM = "item"
# The rule of this name matches what may follow a call's arguments in Python's syntax.
CALL_ENDING = "call_ending"

# Gemma writes the keys of a nested object without quotes.
GEMMA_KEY = rf"[^{_NOT_IN_GEMMA_KEYS} ][^{_NOT_IN_GEMMA_KEYS}]{{0,255}}"
# The bounds on the digits keep a number within the range of a float.
NUMBER = r"-?(0|[1-9][0-9]{0,63})(\.[0-9]+)?([eE][+-]?[0-9]{1,2})?"


def any_key(barred: str = "") -> str:
    """Matches the key of a parameter that is not declared. `barred` is a part of a character class."""
    return rf"[^{_NOT_IN_KEYS}{barred} \x2f][^{_NOT_IN_KEYS}{barred}]{{0,127}}"


ANY_KEY = any_key()


def python_text(quote: str) -> str:
    """Matches what is between the quotes of a string."""
    return rf"([^{quote}\\]|{ANY_ESCAPE})*"


PYTHON_STRING = "|".join(quote + python_text(quote) + quote for quote in QUOTES)


def first_tag(pattern: str) -> str:
    """Cuts a pattern after its first XML-like tag, if it has one."""
    found = re.search(r"[\w|]>", pattern)
    return pattern[: found.end()] if found else pattern


class RawDelimiters(NamedTuple):
    """The patterns around raw values.

    Attributes:
        opening: A parameter's opening, up to its key.
        key: The rest of that opening.
        tail: The first tag after the last parameter.
        looks_ahead: The closing is plain text, so it ends a string only if `opening` or `tail` comes next.
    """

    opening: str
    key: str
    tail: str
    looks_ahead: bool

    @classmethod
    def of(cls, parameters: ParameterFormat, tail: str, compiler: PatternCompiler) -> "RawDelimiters":
        opening, key, rest = parameters.opening.partition("$key")
        return cls(opening, key + rest, first_tag(tail), looks_ahead=compiler.first_token(parameters.closing) is None)
