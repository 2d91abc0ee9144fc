"""The literals of arguments that are not JSON, as regular expressions that both the grammar and the parser use."""

_QUOTES = (r"\x27", r"\x22")
_ESCAPE = r"\\(?s:.)"

NUMBER = r"-?(0|[1-9][0-9]{0,63})(\.[0-9]+)?([eE][+-]?[0-9]{1,2})?"  # within the range of a float
PYTHON_STRING = "|".join(rf"{quote}([^{quote}\\]|{_ESCAPE})*{quote}" for quote in _QUOTES)
# Templates write a keyword's string without escaping it, so a quote ends it only before a comma or a parenthesis.
KEYWORD_STRING = "|".join(
    rf"{quote}([^{quote}\\]|{quote}*{_ESCAPE}|{quote}+[^{quote},)\\])*{quote}+" for quote in _QUOTES
)
