"""Parses the grammar that a string's schema gives under "x-grammar", as OpenAI's custom tools have it.

A `ValueError` says what is wrong or not supported.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from quantmesh_gateway.text.json_grammar import regular_expressions
from quantmesh_gateway.text.json_grammar.regular_expressions import Characters, Choice, Node, Reference, Repeat, Series

KEYWORD = "x-grammar"
START = "start"

_TOKEN = re.compile(
    r"""
      (?P<gap> (?: [ \t\r] | \\\n | (?://|\#)[^\n]* )+ )
    | (?P<string> "(?:\\.|[^"\\\n])*"i? )
    | (?P<regex> /(?:\\.|[^/\\])+/[a-z]* )
    | (?P<name> [A-Za-z_][\w-]*?(?=->|[^\w-]|$) )
    | (?P<count> \{\s*\d*\s*,?\s*\d*\s*\} | ~\s*\d+(?:\s*\.\.\s*\d+)? )
    | (?P<symbol> %\w+ | \.\. | -> | [\s\S] )
    """,
    re.VERBOSE,
)
_EXPONENT = r"[eE][+-]?[0-9]+"
_DECIMAL = r"([0-9]+\.[0-9]*|\.[0-9]+)"
_FLOAT = rf"([0-9]+{_EXPONENT}|{_DECIMAL}({_EXPONENT})?)"
# `%import common.NAME` can name these terminals.
_COMMON_TERMINALS = {
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "INT": "[0-9]+",
    "SIGNED_INT": "[+-]?[0-9]+",
    "DECIMAL": _DECIMAL,
    "FLOAT": _FLOAT,
    "SIGNED_FLOAT": f"[+-]?{_FLOAT}",
    "NUMBER": f"{_FLOAT}|[0-9]+",
    "SIGNED_NUMBER": f"[+-]?({_FLOAT}|[0-9]+)",
    "ESCAPED_STRING": r'"([^"\\\n]|\\.)*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[a-zA-Z]",
    "WORD": "[a-zA-Z]+",
    "CNAME": "[a-zA-Z_][a-zA-Z0-9_]*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(\r?\n)+",
    "SH_COMMENT": r"#.*",
    "CPP_COMMENT": r"//.*",
    "C_COMMENT": r"/\*([^*]|\*+[^*/])*\*+/",
    "SQL_COMMENT": r"--.*",
}
# The definition of this name matches what may stand between terminals.
_IGNORED = "%ignore"


def parse(grammar: Any) -> dict[str, Node]:
    """Gives the definitions by name. `START` is the whole string's."""
    syntax = grammar.get("syntax") if isinstance(grammar, dict) else None
    if syntax not in ("lark", "regex") or not isinstance(definition := grammar.get("definition"), str):
        raise ValueError("a grammar needs a syntax, lark or regex, and a definition")
    if syntax == "regex":
        return {START: regular_expressions.parse(definition)}
    definitions = _LarkParser(definition).definitions()
    for name in (START, *(name for node in definitions.values() for name in references(node))):
        if name not in definitions:
            raise ValueError(f"the grammar does not define {name:.80}")
    return definitions


def references(node: Node) -> Iterator[str]:
    if isinstance(node, Reference):
        yield node.name
    for child in regular_expressions.children(node):
        yield from references(child)


class _LarkParser:
    def __init__(self, text: str) -> None:
        tokens = [(found.lastgroup or "", found[0]) for found in _TOKEN.finditer(text + "\n")]
        # Each token is its kind and its text. They are in reverse, so that the next one is last.
        self._tokens: list[tuple[str, str]] = []
        for kind, token in reversed(tokens):
            continues_definition = token == "\n" and self._tokens[-1:] == [("symbol", "|")]
            if kind != "gap" and not continues_definition:
                self._tokens.append((kind, token))
        self._has_ignore = ("symbol", "%ignore") in self._tokens
        self._in_rule = False

    def definitions(self) -> dict[str, Node]:
        definitions: dict[str, Node] = {}
        ignored: list[Node] = []
        while self._tokens:
            self._in_rule = False
            if self._take("\n"):
                continue
            if self._take("%ignore"):
                ignored.append(self._choice())
            elif self._take("%import"):
                definitions |= self._imports()
            else:
                # These prefixes only shape Lark's tree.
                self._take("?", "!")
                name = self._expect("name")
                if name in definitions:
                    raise ValueError(f"the grammar defines {name:.80} twice")
                self._expect(":")
                self._in_rule = not name.isupper()
                definitions[name] = self._choice()
            self._expect("\n")
        if ignored and START in definitions:
            definitions[_IGNORED] = Repeat(Choice(tuple(ignored)), 0, None)
            definitions[START] = Series((definitions[START], Reference(_IGNORED)))
        return definitions

    def _take(self, *wanted: str) -> str:
        """Takes the next token if it is one of these symbols, or of one of these kinds."""
        kind, token = self._tokens[-1] if self._tokens else ("", "")
        if (token if kind == "symbol" else kind) not in wanted:
            return ""
        self._tokens.pop()
        return token

    def _expect(self, wanted: str) -> str:
        if token := self._take(wanted):
            return token
        rest = "".join(token for _, token in self._tokens[:-5:-1]).partition("\n")[0]
        raise ValueError(f"the grammar's syntax at {rest or 'the end of a line'!r:.60} is wrong or not supported")

    def _imports(self) -> dict[str, Node]:
        module = self._expect("name")
        if self._take("("):
            names = [self._expect("name")]
            while self._take(","):
                names.append(self._expect("name"))
            self._expect(")")
            aliases = {name: name for name in names}
        else:
            self._expect(".")
            name = self._expect("name")
            alias = self._expect("name") if self._take("->") else name
            aliases = {alias: name}
        for name in aliases.values():
            if module != "common" or name not in _COMMON_TERMINALS:
                raise ValueError(f"the grammar cannot import {module:.40}.{name:.40}")
        return {alias: regular_expressions.parse(_COMMON_TERMINALS[name]) for alias, name in aliases.items()}

    def _choice(self) -> Node:
        options: list[Node] = []
        while not options or self._take("|"):
            items = []
            while atom := self._atom():
                items.append(self._repeated(atom))
            if self._take("->"):
                # An alias only shapes Lark's tree.
                self._expect("name")
            options.append(Series(tuple(items)))
        return Choice(tuple(options))

    def _atom(self) -> Node | None:
        if bracket := self._take("(", "["):
            inner = self._choice()
            self._expect(")" if bracket == "(" else "]")
            return inner if bracket == "(" else Repeat(inner, 0, 1)
        terminal: Node
        if name := self._take("name"):
            terminal = Reference(name)
            if not name.isupper():
                return terminal
        elif token := self._take("string"):
            terminal = self._string_or_range(token)
        elif token := self._take("regex"):
            pattern, _, flags = token[1:].rpartition("/")
            if set(flags) - set("isu"):
                raise ValueError(f"the flags of {token:.200} are not supported")
            terminal = regular_expressions.parse(pattern, flags=flags)
        else:
            return None
        return Series((Reference(_IGNORED), terminal)) if self._has_ignore and self._in_rule else terminal

    def _string_or_range(self, token: str) -> Node:
        first = _unquoted(token)
        if not self._take(".."):
            return regular_expressions.literal(first, ignore_case=token.endswith("i"))
        last = _unquoted(self._expect("string"))
        if len(first) != 1 or len(last) != 1 or first > last:
            raise ValueError(f"the range from {token:.40} is not one of characters")
        return Characters(((ord(first), ord(last)),))

    def _repeated(self, item: Node) -> Node:
        if symbol := self._take(*regular_expressions.QUANTIFIERS):
            return Repeat(item, *regular_expressions.QUANTIFIERS[symbol])
        if count := self._take("count"):
            bounds = [bound.strip() for bound in re.split(r",|\.\.", count.strip("~{}"))]
            return Repeat(item, int(bounds[0] or 0), int(bounds[-1]) if bounds[-1] else None)
        return item


def _unquoted(token: str) -> str:
    """Reads a string as Lark does: a backslash that begins no escape stands for itself."""

    def unescaped(found: re.Match[str]) -> str:
        return chr(int(found[0][2:], 16)) if found[0][1] in "xuU" else str(json.loads(f'"{found[0]}"'))

    escape = r'\\(?:[\\"nrtf]|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5})'
    return re.sub(escape, unescaped, token.removesuffix("i")[1:-1])
