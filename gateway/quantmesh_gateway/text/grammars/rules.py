"""Writes rules for text that may hold tags, which are the tokens that llguidance matches by id and never as text."""

from collections.abc import Collection, Sequence

from quantmesh_gateway.text.json_grammar.rule_set import RuleSet
from quantmesh_gateway.text.replies.formats import Pattern
from quantmesh_gateway.text.replies.patterns import Speller, as_lark, choices

ANY_TEXT = "(?s:.*)"
FREE_TEXT = f"/{ANY_TEXT}/"
NO_TEXT = '""'


class Rules(RuleSet):
    """The rules of a reply, in a format whose patterns `speller` spells."""

    def __init__(self, speller: Speller, prefix: str, tags: Collection[int]) -> None:
        super().__init__(prefix, tags)
        self.speller = speller

    def up_to_tag(self, *enders: str, text: str = FREE_TEXT) -> str:
        """Text and then one tag, but not the first tag of one of the patterns. Empty if there is no such tag."""
        tag = self.any_tag(barred=[self.speller.first_token(each) for each in enders])
        return tag and self.add(f"{text}? {tag}")

    def tagged(self, *enders: str, text: str = FREE_TEXT) -> str:
        """Any number of `up_to_tag`."""
        once = self.up_to_tag(*enders, text=text)
        return once and f"{once}*"

    def until(self, ender: str, text: str = FREE_TEXT, **values: str) -> str:
        """Text without tags, and then the pattern. `text` is an expression that may be part of a terminal."""
        first, *rest = self.speller.pieces(ender, **values)
        if isinstance(first, int):
            return f"{self.terminal(text)} {as_lark([first, *rest])}"
        lexeme = self.terminal(f"{text} /{first}/")
        return f"{lexeme} {as_lark(rest)}" if rest else self.add(lexeme, "[lazy]")

    def at_once(self, pattern: Pattern, **values: str) -> str:
        """The pattern, whose text up to any token is one lazy lexeme. That cuts off any other text that could go on."""
        return f"({' | '.join(self.until(each, NO_TEXT, **values) for each in choices(pattern))})"

    def text_until(self, enders: Sequence[str], text: str = FREE_TEXT, first_text: str = "") -> list[str]:
        """Gives a rule for each pattern: a text that has none of them, and then that one.

        Free text may hold tags. `first_text` then narrows what comes before the first of those.
        """
        if text != FREE_TEXT:
            spelled = [self.speller.pieces(each)[0] for each in enders if self.speller.first_token(each) is None]
            if spelled:
                text = self.terminal(f"{self.terminal(text)} & ~/{ANY_TEXT}({'|'.join(map(str, spelled))}){ANY_TEXT}/")
            return [self.add(self.until(each, text)) for each in enders]
        endings = [self.add(f"{self.tagged(*enders)} {self.until(each)}") for each in enders]
        if not first_text:
            return endings
        tag = self.up_to_tag(*enders, text=first_text)
        return [
            self.add(self.until(each, first_text) + (tag and f" | {tag} {ending}"))
            for each, ending in zip(enders, endings, strict=True)
        ]

    def by_character(self, literal: str) -> str:
        """A text with a lexeme for each character. It can follow such lexemes, though the lexer never goes back."""
        return " ".join(as_lark(self.speller.pieces(each)) for each in self.speller.split(literal))
