"""Writes the grammar of a string that a schema constrains. This runs in the sandbox.

JSON has several spellings for a character. llguidance's own strings lack some, such as `\\/`, and `\\u00e9` under a
pattern, so a model that began one would have to finish another character. Here each character has all of its spellings.

A `ValueError` completes the sentence "the schema ...".
"""

import functools
import graphlib
import json
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from quantmesh_gateway.text.json_grammar import regular_expressions, string_grammars
from quantmesh_gateway.text.json_grammar.regular_expressions import (
    ANY_CHARACTER,
    ANY_TEXT,
    Characters,
    Choice,
    Node,
    Ranges,
    Reference,
    Repeat,
    Series,
)
from quantmesh_gateway.text.json_grammar.rule_set import RuleSet

_QUOTE = r'"\""'
_UNESCAPED: Ranges = ((0x20, 0x21), (0x23, 0x5B), (0x5D, 0xD7FF), (0xE000, 0x10FFFF))
_SHORT_ESCAPES = {'"': '"', "\\": r"\\", "/": r"\x2f", "\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t"}
# From this code point on, an escape is a pair of surrogates.
_FIRST_ASTRAL = 0x10000


def json_string(rules: RuleSet, schema: Mapping[str, Any]) -> str:
    """Gives a rule or a terminal for a string in JSON's syntax, with its quotes."""
    return JsonStrings(rules).constrained(schema)


def raw_string(rules: RuleSet, schema: Mapping[str, Any]) -> tuple[str, bool]:
    """Gives an expression for a string's text as it is, and whether that may be part of a terminal."""
    return _TreeWriter(rules, _character_class).value(schema)


class JsonStrings:
    """Defines JSON strings, with their quotes. Each method gives the name of a terminal or a rule."""

    def __init__(self, rules: RuleSet) -> None:
        self._rules = rules
        self._writer = _TreeWriter(rules, _json_spellings)

    def free(self) -> str:
        """Matches any string. It may hold the rules' tags, which a model writes as one token wherever they stand."""
        return self._rules.quoted(_QUOTE, self._writer.expression(ANY_TEXT))

    def constrained(self, schema: Mapping[str, Any]) -> str:
        value, is_regular = self._writer.value(schema)
        define = self._rules.terminal if is_regular else self._rules.add
        return define(f"{_QUOTE} {value} {_QUOTE}")

    def one_of(self, texts: Iterable[str]) -> str:
        """Matches any of the texts.

        Letters and digits of ASCII cannot be escaped here: no model does that, and the grammar stays small.
        """
        options = dict.fromkeys(" ".join(self._constant_parts(text)) for text in texts)
        return self._rules.terminal(f"{_QUOTE} ({' | '.join(options)}) {_QUOTE}")

    def other_key(self, pattern: str | None, barred_names: Collection[str], barred_patterns: Iterable[str]) -> str:
        """Gives the strings that match `pattern`, if there is one, and nothing that is barred."""
        barred = [self.constrained({"pattern": barred_pattern}) for barred_pattern in sorted(barred_patterns)]
        if barred_names:
            names = self._writer.expression(Choice(tuple(map(regular_expressions.literal, barred_names))))
            barred.append(self._rules.terminal(f"{_QUOTE} {names} {_QUOTE}"))
        allowed = self.constrained({} if pattern is None else {"pattern": pattern})
        return self._rules.terminal(" & ~".join([allowed, *barred]))

    def _constant_parts(self, text: str) -> Iterable[str]:
        plain = ""
        for character in text:
            if character.isascii() and (character.isalnum() or character in " _-."):
                plain += character
            else:
                yield json.dumps(plain)
                yield self._writer.expression(regular_expressions.literal(character))
                plain = ""
        yield json.dumps(plain)


class _TreeWriter:
    """Writes trees as Lark. `spell` gives a regular expression for one character of a set."""

    def __init__(self, rules: RuleSet, spell: Callable[[Ranges], str]) -> None:
        self._rules = rules
        self._spell = spell

    def value(self, schema: Mapping[str, Any]) -> tuple[str, bool]:
        """Gives an expression for a string's characters, and whether it may be part of a terminal."""
        conditions = []
        try:
            if "pattern" in schema:
                # JSON Schema takes its patterns from JavaScript, whose digits and words are ASCII's.
                conditions.append(self.expression(regular_expressions.parse(schema["pattern"], flags="a", search=True)))
            if "minLength" in schema or "maxLength" in schema:
                max_length = int(schema["maxLength"]) if "maxLength" in schema else None
                conditions.append(self.expression(Repeat(ANY_CHARACTER, int(schema.get("minLength", 0)), max_length)))
            if string_grammars.KEYWORD in schema:
                start, is_regular = self._grammar(string_grammars.parse(schema[string_grammars.KEYWORD]))
                if not is_regular and conditions:
                    raise ValueError("a recursive grammar cannot be combined with a pattern or a length")
                if not is_regular:
                    return start, False
                conditions.append(start)
        except ValueError as error:
            raise ValueError(f"cannot be enforced: {error}") from None
        except RecursionError:
            raise ValueError("cannot be enforced: a pattern or a grammar is nested too deep") from None
        if len(conditions) > 1:
            return self._rules.terminal(" & ".join(map(self._rules.terminal, conditions))), True
        return conditions[0] if conditions else self.expression(ANY_TEXT), True

    def _grammar(self, definitions: Mapping[str, Node]) -> tuple[str, bool]:
        """Defines a grammar as one terminal, or if it is recursive as rules with a terminal for each character.

        Its terminals cannot stay as they are. llguidance's lexer never goes back, so after /.+/ it would take the
        backslash of a newline for the start of one more character.
        """
        uses = {name: set(string_grammars.references(node)) for name, node in definitions.items()}
        try:
            graphlib.TopologicalSorter(uses).prepare()
            is_regular = True
        except graphlib.CycleError:
            is_regular = False
        names = {name: self._rules.new_name().upper() if is_regular else self._rules.new_name() for name in definitions}
        for name, node in definitions.items():
            self._rules.define(names[name], self.expression(node, names))
        return names[string_grammars.START], is_regular

    def expression(self, node: Node, names: Mapping[str, str] | None = None) -> str:
        match node:
            case Characters(ranges):
                return self._rules.terminal(f"/{self._spell(ranges)}/")
            case Reference(name) if names:
                return names[name]
            case Series(items):
                parts = [self.expression(item, names) for item in items]
                return " ".join(part for part in parts if part != '""') or '""'
            case Choice((option,)):
                return self.expression(option, names)
            case Choice(options):
                return f"({' | '.join(self.expression(option, names) for option in options)})"
            case Repeat(item, min_count, max_count):
                if max_count is not None and max_count < min_count:
                    raise ValueError(f"nothing is repeated at least {min_count} and at most {max_count} times")
                count = f"{{{min_count},{'' if max_count is None else max_count}}}"
                return '""' if max_count == 0 else f"({self.expression(item, names)}){count}"
        raise AssertionError(node)


def _intersect(ranges: Ranges, bounds: Ranges) -> Ranges:
    overlaps = ((max(first, low), min(last, high)) for first, last in ranges for low, high in bounds)
    return tuple((first, last) for first, last in overlaps if first <= last)


def _character_class(ranges: Ranges) -> str:
    runs = [f"\\x{{{first:x}}}-\\x{{{last:x}}}" for first, last in _intersect(ranges, ANY_CHARACTER.ranges)]
    return f"[{''.join(runs)}]" if runs else r"[^\s\S]"


@functools.lru_cache(4096)
def _json_spellings(ranges: Ranges) -> str:
    """Gives a regular expression for every way in which JSON can write one character of a set."""
    ranges = _intersect(ranges, ANY_CHARACTER.ranges)
    options = [_character_class(_intersect(ranges, _UNESCAPED))]
    letters = [letter for plain, letter in _SHORT_ESCAPES.items() if _intersect(ranges, ((ord(plain), ord(plain)),))]
    if letters:
        options.append(rf"\\[{''.join(letters)}]")
    if basic := _intersect(ranges, ((0, _FIRST_ASTRAL - 1),)):
        options.append(rf"\\u{_hexadecimal(basic, 4)}")
    # Each surrogate of a pair holds ten bits of the distance from the first astral code point.
    astral = _shifted(_intersect(ranges, ((_FIRST_ASTRAL, 0x10FFFF),)), -_FIRST_ASTRAL)
    for highs, lows in _divide(astral, 1 << 10):
        high = _hexadecimal(tuple((0xD800 + bits, 0xD800 + bits) for bits in highs), 4)
        options.append(rf"\\u{high}\\u{_hexadecimal(_shifted(lows, 0xDC00), 4)}")
    return "|".join(options)


def _shifted(ranges: Ranges, by: int) -> Ranges:
    return tuple((first + by, last + by) for first, last in ranges)


def _divide(ranges: Ranges, size: int) -> list[tuple[list[int], Ranges]]:
    """Divides numbers by `size`. Gives each set of remainders that occurs, after the quotients that have it."""
    remainders: dict[int, list[tuple[int, int]]] = {}
    for first, last in ranges:
        for quotient in range(first // size, last // size + 1):
            runs = remainders.setdefault(quotient, [])
            low = max(first - quotient * size, 0)
            if runs and runs[-1][1] + 1 == low:
                low = runs.pop()[0]
            runs.append((low, min(last - quotient * size, size - 1)))
    quotients: dict[Ranges, list[int]] = {}
    for quotient, runs in remainders.items():
        quotients.setdefault(tuple(runs), []).append(quotient)
    return [(shared, runs) for runs, shared in quotients.items()]


def _hexadecimal(ranges: Ranges, digits: int) -> str:
    """Gives a regular expression for some numbers, written with so many hexadecimal digits in either case."""
    if not digits:
        return ""
    options = []
    for leading, rest in _divide(ranges, 16 ** (digits - 1)):
        characters = "".join(f"{digit:x}{digit:X}" if digit > 9 else str(digit) for digit in leading)
        options.append(f"[{'0-9a-fA-F' if len(leading) == 16 else characters}]{_hexadecimal(rest, digits - 1)}")
    return options[0] if len(options) == 1 else f"(?:{'|'.join(options)})"
