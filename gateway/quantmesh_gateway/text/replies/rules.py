"""Collects the rules of a grammar, in llguidance's dialect of Lark."""

import itertools
from collections.abc import Collection

from quantmesh_gateway.text.replies.patterns import Speller, as_lark

ANY_TEXT = "(?s:.*)"


class Rules:
    """Rules whose names begin with `prefix`. `tags` are the ids of tokens that free text may hold besides text."""

    def __init__(self, speller: Speller, prefix: str, tags: Collection[int]) -> None:
        self.speller, self._prefix, self._tags = speller, prefix, tags
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._numbers = itertools.count()

    def __str__(self) -> str:
        return "\n".join(self._lines)

    def new_name(self) -> str:
        return f"{self._prefix}_{next(self._numbers)}"

    def define(self, head: str, body: str) -> None:
        self._lines.append(f"{head}: {body}")

    def add(self, body: str, attributes: str = "") -> str:
        """Gives the name of a rule with that body."""
        if (body, attributes) not in self._names:
            name = self._names[body, attributes] = self.new_name()
            self.define(name + attributes, body)
        return self._names[body, attributes]

    def tagged(self, *enders: str, text: str = f"/{ANY_TEXT}/") -> str:
        """Any text that ends in a tag, but for the tags that begin one of the patterns."""
        barred = {next((p for p in self.speller.pieces(each) if isinstance(p, int)), None) for each in enders}
        tags = sorted(set(self._tags) - barred)
        runs = [[tag for _, tag in run] for _, run in itertools.groupby(enumerate(tags), lambda at: at[1] - at[0])]
        listed = ",".join(f"{run[0]}-{run[-1]}" for run in runs)
        return f"{self.add(f'{text}? <[{listed}]>')}*" if runs else ""

    def until(self, ender: str) -> str:
        """Text without tags, and then the pattern."""
        first, *rest = self.speller.pieces(ender)
        if isinstance(first, int):
            return f"/{ANY_TEXT}/? {as_lark([first, *rest])}"
        if rest:
            return as_lark([ANY_TEXT + first, *rest])
        return self.add(f"/{ANY_TEXT}{first}/", "[lazy]")

    def text_until(self, ender: str) -> str:
        """Any text, and then the pattern."""
        return self.add(f"{self.tagged(ender)} {self.until(ender)}")
