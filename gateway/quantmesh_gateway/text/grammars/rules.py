"""Writes rules for text that may hold tags, which are the tokens that llguidance matches by id and never as text."""

from collections.abc import Collection, Sequence

from quantmesh_gateway.text.json_grammar.rule_set import RuleSet
from quantmesh_gateway.text.replies.formats import Pattern
from quantmesh_gateway.text.replies.patterns import PatternCompiler, alternatives, as_lark

ANY_TEXT = "(?s:.*)"
FREE_TEXT = f"/{ANY_TEXT}/"
NO_TEXT = '""'


class ReplyRules(RuleSet):
    """The rules of a reply, with ways to write text that runs up to one of a format's patterns.

    Each method gives an expression of Lark. A `text` argument is an expression that may be part of a terminal.
    """

    def __init__(self, compiler: PatternCompiler, prefix: str, tags: Collection[int]) -> None:
        super().__init__(prefix, tags)
        self.compiler = compiler

    def up_to_tag(self, *delimiters: str, text: str = FREE_TEXT) -> str:
        """Matches text and then one tag, but not the first tag of a delimiter. It is empty if there is no such tag."""
        tag = self.any_tag(barred=[self.compiler.first_token(delimiter) for delimiter in delimiters])
        return self.add(f"{text}? {tag}") if tag else ""

    def text_with_tags(self, *delimiters: str, text: str = FREE_TEXT) -> str:
        """Matches any number of `up_to_tag`."""
        once = self.up_to_tag(*delimiters, text=text)
        return f"{once}*" if once else ""

    def until(self, delimiter: str, text: str = FREE_TEXT, **values: str) -> str:
        """Matches text without tags, and then the delimiter."""
        first, *rest = self.compiler.pieces(delimiter, **values)
        if isinstance(first, int):
            return f"{self.terminal(text)} {as_lark([first, *rest])}"
        lexeme = self.terminal(f"{text} /{first}/")
        return f"{lexeme} {as_lark(rest)}" if rest else self.add(lexeme, "[lazy]")

    def lazy(self, pattern: Pattern, **values: str) -> str:
        """Matches the pattern, with its text up to any token as one lazy lexeme.

        When that lexeme is complete, it cuts off any other text that could go on.
        """
        options = [self.until(option, NO_TEXT, **values) for option in alternatives(pattern)]
        return f"({' | '.join(options)})"

    def text_until(self, delimiters: Sequence[str], text: str = FREE_TEXT, first_text: str = "") -> list[str]:
        """Gives a rule for each delimiter: a text that has none of them, and then that delimiter.

        Free text may hold tags. `first_text` then narrows what comes before the first of those.
        """
        if text != FREE_TEXT:
            text = self._without(text, delimiters)
            return [self.add(self.until(delimiter, text)) for delimiter in delimiters]
        endings = [self.add(f"{self.text_with_tags(*delimiters)} {self.until(delimiter)}") for delimiter in delimiters]
        if not first_text:
            return endings
        first_tag = self.up_to_tag(*delimiters, text=first_text)
        rules = []
        for delimiter, ending in zip(delimiters, endings, strict=True):
            without_tags = self.until(delimiter, first_text)
            rules.append(self.add(f"{without_tags} | {first_tag} {ending}" if first_tag else without_tags))
        return rules

    def _without(self, text: str, delimiters: Sequence[str]) -> str:
        """Narrows a text so that it holds none of the delimiters that are plain text."""
        compiler = self.compiler
        plain = [str(compiler.pieces(pattern)[0]) for pattern in delimiters if compiler.first_token(pattern) is None]
        if not plain:
            return text
        return self.terminal(f"{self.terminal(text)} & ~/{ANY_TEXT}({'|'.join(plain)}){ANY_TEXT}/")

    def by_character(self, literal: str) -> str:
        """Matches a text with one lexeme for each character.

        That can follow other lexemes of one character, although the lexer never goes back.
        """
        return " ".join(as_lark(self.compiler.pieces(unit)) for unit in self.compiler.split(literal))
