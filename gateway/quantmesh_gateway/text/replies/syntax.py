"""The syntax of arguments that are not JSON. The grammar and the parser both use these regular expressions."""

import re
from typing import NamedTuple

from quantmesh_gateway.text.replies.formats import Parameters
from quantmesh_gateway.text.replies.patterns import Speller

QUOTES = (r"\x27", r"\x22")
_ESCAPE = r"\\(?s:.)"
_NOT_IN_KEYS = r"""\x00-\x1f"'(),:<=>\[\]{}"""
_NOT_IN_GEMMA_KEYS = r"\x00-\x1f,:<\[\]{}"

CDATA_OPENING = "<![CDATA["
CDATA_CLOSING = "]]>"
ITEM = "item"  # the name of the elements in a list
CALL_ENDING = "call_ending"  # the name of the rule for what may follow a call's arguments in Python's syntax

GEMMA_KEY = rf"[^{_NOT_IN_GEMMA_KEYS} ][^{_NOT_IN_GEMMA_KEYS}]{{0,255}}"  # without quotes, inside a parameter
NUMBER = r"-?(0|[1-9][0-9]{0,63})(\.[0-9]+)?([eE][+-]?[0-9]{1,2})?"  # within the range of a float


def any_key(barred: str = "") -> str:
    """The key of a parameter that is not declared. `barred` is a part of a character class."""
    return rf"[^{_NOT_IN_KEYS}{barred} \x2f][^{_NOT_IN_KEYS}{barred}]{{0,127}}"


ANY_KEY = any_key()


def python_text(quote: str) -> str:
    """What is between the quotes of a string."""
    return rf"([^{quote}\\]|{_ESCAPE})*"


PYTHON_STRING = "|".join(quote + python_text(quote) + quote for quote in QUOTES)


def first_tag(pattern: str) -> str:
    """Cuts a pattern after its first tag, if it has one."""
    found = re.search(r"[\w|]>", pattern)
    return pattern[: found.end()] if found else pattern


class RawTags(NamedTuple):
    """The patterns around raw values."""

    opening: str  # a parameter's, up to its key
    key: str  # the rest of that
    tail: str  # the first tag after the last parameter
    looks_ahead: bool  # A closing that is plain text ends a string only if `opening` or `tail` comes next.

    @classmethod
    def of(cls, form: Parameters, tail: str, speller: Speller) -> "RawTags":
        opening, key, rest = form.opening.partition("$key")
        return cls(opening, key + rest, first_tag(tail), speller.first_token(form.closing) is None)
