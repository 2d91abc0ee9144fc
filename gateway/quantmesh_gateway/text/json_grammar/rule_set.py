"""Collects the rules of a grammar, in llguidance's dialect of Lark."""

import itertools
from collections.abc import Collection


class RuleSet:
    """Rules whose names begin with `prefix`.

    `tags` are the ids of tokens that free text may hold. llguidance matches those by their id, and never as text.
    """

    def __init__(self, prefix: str, tags: Collection[int] = ()) -> None:
        self.tags = tags
        self._prefix = prefix
        self._lines: list[str] = []
        self._rule_by_definition: dict[tuple[str, str], str] = {}
        self._terminal_by_body: dict[str, str] = {}
        self._numbers = itertools.count()

    def __str__(self) -> str:
        return "\n".join(self._lines)

    def new_name(self) -> str:
        return f"{self._prefix}_{next(self._numbers)}"

    def define(self, head: str, body: str) -> None:
        self._lines.append(f"{head}: {body}")

    def add(self, body: str, attributes: str = "") -> str:
        """Gives the name of a rule with that body."""
        if (body, attributes) not in self._rule_by_definition:
            name = self.new_name()
            self._rule_by_definition[body, attributes] = name
            self.define(name + attributes, body)
        return self._rule_by_definition[body, attributes]

    def terminal(self, body: str) -> str:
        """Gives the name of a terminal with that body."""
        if body not in self._terminal_by_body:
            self._terminal_by_body[body] = self.new_name().upper()
            self.define(self._terminal_by_body[body], body)
        return self._terminal_by_body[body]

    def any_tag(self, barred: Collection[int | None] = ()) -> str:
        """Gives an expression for one of the tags. It is empty if none is left."""
        tags = sorted(set(self.tags).difference(barred))
        # Consecutive ids all differ from their index by the same amount.
        groups = itertools.groupby(enumerate(tags), lambda indexed: indexed[1] - indexed[0])
        runs = [[tag for _, tag in group] for _, group in groups]
        return f"<[{','.join(f'{run[0]}-{run[-1]}' for run in runs)}]>" if runs else ""

    def quoted(self, quote: str, text: str) -> str:
        """Gives a rule for a string between quotes, with tags anywhere. The arguments may be parts of a terminal."""
        whole = self.terminal(f"{quote} {text} {quote}")
        if not (tag := self.any_tag()):
            return whole
        start = self.terminal(f"{quote} {text}")
        end = self.terminal(f"{text} {quote}")
        return self.add(f"{whole} | {start} {tag} ({self.terminal(text)} {tag})* {end}")
