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
        self._names: dict[tuple[str, str], str] = {}
        self._terminals: dict[str, str] = {}  # by their bodies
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

    def terminal(self, body: str) -> str:
        """Gives the name of a terminal with that body."""
        if body not in self._terminals:
            self._terminals[body] = self.new_name().upper()
            self.define(self._terminals[body], body)
        return self._terminals[body]

    def any_tag(self, barred: Collection[int | None] = ()) -> str:
        """Gives an expression for one of the tags. It is empty if none is left."""
        tags = sorted(set(self.tags).difference(barred))
        runs = [[tag for _, tag in run] for _, run in itertools.groupby(enumerate(tags), lambda at: at[1] - at[0])]
        return f"<[{','.join(f'{run[0]}-{run[-1]}' for run in runs)}]>" if runs else ""

    def quoted(self, quote: str, text: str) -> str:
        """Gives a rule for a string between quotes, with tags anywhere. The arguments may be parts of a terminal."""
        whole = self.terminal(f"{quote} {text} {quote}")
        if not (tag := self.any_tag()):
            return whole
        start = self.terminal(f"{quote} {text}")
        end = self.terminal(f"{text} {quote}")
        return self.add(f"{whole} | {start} {tag} ({self.terminal(text)} {tag})* {end}")
