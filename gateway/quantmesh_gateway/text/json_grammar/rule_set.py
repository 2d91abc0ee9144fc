"""Collects the rules of a grammar, in llguidance's dialect of Lark."""

import itertools


class RuleSet:
    """Rules whose names begin with `prefix`."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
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
