"""Parses a regular expression into a tree of character sets, so that each character can be given other spellings.

The syntax is that of llguidance. A `ValueError` says what is not supported.
"""

import array
import functools
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass

import regex

# Each range is its first and its last code point.
Ranges = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Characters:
    ranges: Ranges


@dataclass(frozen=True)
class Series:
    items: tuple["Node", ...]


@dataclass(frozen=True)
class Choice:
    options: tuple["Node", ...]


@dataclass(frozen=True)
class Repeat:
    item: "Node"
    min_count: int
    max_count: int | None


@dataclass(frozen=True)
class Anchor:
    at_end: bool


@dataclass(frozen=True)
class Reference:
    """A rule or a terminal of a grammar, by its name."""

    name: str


Node = Characters | Series | Choice | Repeat | Anchor | Reference

NOTHING = Series(())
ANY_CHARACTER = Characters(((0, 0xD7FF), (0xE000, sys.maxunicode)))
ANY_TEXT = Repeat(ANY_CHARACTER, 0, None)
QUANTIFIERS = {"?": (0, 1), "*": (0, None), "+": (1, None)}

_ESCAPE = r"\\(?:[pPxuU]\{[^}]*\}|[pP].|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)"
_ATOM = regex.compile(rf"(?s){_ESCAPE}|(\[\^?\]?(?:{_ESCAPE}|(?1)|[^\]])*+\])|[^*+?{{\[\\]")
_GROUP = re.compile(r"\((?:\?(?:P?<\w+>|(?P<on>[isu]*)(?:-(?P<off>[is]+))?(?P<ending>[:)]))|(?!\?))")
_QUANTIFIER = re.compile(r"(?:([?*+])|\{ *(\d+) *(,?) *(\d*) *\})\??")
_ANCHORS = {"^": False, r"\A": False, "$": True, r"\z": True}
_ASCII_CLASSES = {r"\d": "[0-9]", r"\D": "[^0-9]", r"\w": "[0-9A-Za-z_]", r"\W": "[^0-9A-Za-z_]"}


def parse(pattern: str, *, flags: str = "", search: bool = False) -> Node:
    """Gives the texts that match as a whole, or with `search` those that contain a match.

    The flags are `i` to ignore case, `s` for a dot that takes newlines, and `a` for digits and words of ASCII only.
    """
    parser = _Parser(pattern)
    tree = parser.choice(set(flags))
    if parser.position < len(pattern):
        raise parser.unsupported()
    margin = ANY_TEXT if search else NOTHING
    tree = _apply_anchor(tree, Anchor(at_end=False), margin)
    tree = _apply_anchor(tree, Anchor(at_end=True), margin)
    if _has_anchor(tree, {False, True}):
        raise ValueError(f"^ and $ may stand only at the ends, in the pattern {pattern:.200}")
    return tree


def literal(text: str, ignore_case: bool = False) -> Node:
    if ignore_case:
        return Series(tuple(_character_set(regex.escape(character), "i") for character in text))
    return Series(tuple(Characters(((ord(character), ord(character)),)) for character in text))


def children(node: Node) -> tuple[Node, ...]:
    match node:
        case Series(inner) | Choice(inner):
            return inner
        case Repeat(item):
            return (item,)
    return ()


class _Parser:
    def __init__(self, pattern: str) -> None:
        self._pattern = pattern
        self.position = 0

    def unsupported(self) -> ValueError:
        rest = self._pattern[self.position :]
        return ValueError(f"the syntax at {rest[:10]!r} is not supported, in the pattern {self._pattern:.200}")

    def choice(self, flags: set[str]) -> Node:
        """Reads up to the end of a group. A setting such as `(?i)` changes `flags` for the rest of that group."""
        options: list[list[Node]] = [[]]
        while (character := self._pattern[self.position : self.position + 1]) not in ("", ")"):
            if character == "|":
                self.position += 1
                options.append([])
            else:
                item = self._group(flags) if character == "(" else self._atom(flags)
                options[-1].append(self._repeated(item))
        return Choice(tuple(Series(tuple(items)) for items in options))

    def _group(self, flags: set[str]) -> Node:
        if not (opening := _GROUP.match(self._pattern, self.position)):
            raise self.unsupported()
        self.position = opening.end()
        only_sets_flags = opening["ending"] == ")"
        inner_flags = flags if only_sets_flags else set(flags)
        inner_flags.update(opening["on"] or "")
        inner_flags.difference_update(opening["off"] or "")
        if only_sets_flags:
            return NOTHING
        inner = self.choice(inner_flags)
        if self.position == len(self._pattern):
            raise ValueError(f"a group is not closed, in the pattern {self._pattern:.200}")
        self.position += 1
        return inner

    def _atom(self, flags: set[str]) -> Node:
        found = _ATOM.match(self._pattern, self.position)
        if not found or re.fullmatch(r"\\[0-9bBGKRXZ]", found[0]):
            raise self.unsupported()
        self.position = found.end()
        if found[0] in _ANCHORS:
            return Anchor(_ANCHORS[found[0]])
        return _character_set(found[0], "".join(sorted(flags & {"a", "i", "s"})))

    def _repeated(self, item: Node) -> Node:
        while found := _QUANTIFIER.match(self._pattern, self.position):
            self.position = found.end()
            symbol, min_count, comma, max_count = found.groups()
            if symbol:
                item = Repeat(item, *QUANTIFIERS[symbol])
            elif max_count:
                item = Repeat(item, int(min_count), int(max_count))
            else:
                item = Repeat(item, int(min_count), None if comma else int(min_count))
        return item


@functools.lru_cache(4096)
def _character_set(atom: str, flags: str) -> Characters:
    """Finds the characters that a class, an escape or a single character matches."""
    if len(atom) == 1 and atom != "." and "i" not in flags:
        return Characters(((ord(atom), ord(atom)),))
    source = atom if len(atom) > 1 or atom == "." else regex.escape(atom)
    source = regex.sub(_ESCAPE, functools.partial(_python_escape, _ASCII_CLASSES if "a" in flags else {}), source)
    # Most classes are plain ASCII, and need no scan of all of Unicode.
    is_ascii = source.isascii() and not re.search(r"^\.$|\[:?\^|\\[dDwWpPsSuUx]", source)
    candidates = _all_characters(128 if is_ascii else sys.maxunicode + 1)
    try:
        runs = [found.span() for found in regex.finditer(f"(?V1{flags.replace('a', '')}-f:{source}+)", candidates)]
    except regex.error as error:
        raise ValueError(f"{error}, in {atom:.200}") from None
    return Characters(tuple((start, end - 1) for start, end in runs))


def _python_escape(classes: Mapping[str, str], found: regex.Match[str]) -> str:
    """Translates an escape from llguidance's syntax to that of the regex module."""
    if code := re.fullmatch(r"\\[xuU]\{([0-9a-fA-F]{1,6})\}", found[0]):
        return f"\\U{code[1]:0>8}"
    return classes.get(found[0], found[0])


@functools.cache
def _all_characters(count: int) -> str:
    """Gives a text in which each character's index is its code point."""
    return array.array("I", range(count)).tobytes().decode("utf-32", "surrogatepass")


def _apply_anchor(node: Node, anchor: Anchor, margin: Node) -> Node:
    """Takes an anchor out of the alternatives that have it at their edge, and puts `margin` there in the others."""
    if node == anchor:
        return NOTHING
    if _has_anchor(node, {anchor.at_end}):
        if isinstance(node, Choice):
            return Choice(tuple(_apply_anchor(option, anchor, margin) for option in node.options))
        if isinstance(node, Series):
            items = [item for item in node.items if item != NOTHING]
            edge = -1 if anchor.at_end else 0
            items[edge] = _apply_anchor(items[edge], anchor, margin)
            return Series(tuple(items))
    return Series((node, margin) if anchor.at_end else (margin, node))


def _has_anchor(node: Node, ends: set[bool]) -> bool:
    if isinstance(node, Anchor):
        return node.at_end in ends
    return any(_has_anchor(child, ends) for child in children(node))
