"""A draft: the guessed tokens that a step computes after a request's known ones."""

from collections.abc import Sequence
from typing import NamedTuple

# This index stands for the request's last known token, from which every guess descends.
ROOT = -1


class Draft(NamedTuple):
    """A tree of guesses. A chain is the tree in which each guess follows the one before."""

    tokens: Sequence[int] = ()
    # For each guess, this is the index of the earlier one that it follows, or `ROOT`.
    parents: Sequence[int] = ()

    @property
    def trunk_length(self) -> int:
        """Counts the first guesses that form a chain. Only their keys and values end up at the right positions."""
        return next((index for index, parent in enumerate(self.parents) if parent != index - 1), len(self.parents))

    def child(self, parent: int, token: int) -> int | None:
        """Finds the guess of that token after `parent`."""
        for index in range(parent + 1, len(self.tokens)):
            if self.parents[index] == parent and self.tokens[index] == token:
                return index
        return None

    def accepted(self, sampled: Sequence[int]) -> list[int]:
        """Lists the guesses from whose rows the step's second and later tokens were sampled."""
        path: list[int] = []
        for token in sampled[:-1]:
            index = self.child(path[-1] if path else ROOT, token)
            assert index is not None
            path.append(index)
        return path

    def paths(self) -> list[tuple[int, ...]]:
        """Gives the tokens from the root to each guess."""
        paths: list[tuple[int, ...]] = []
        for token, parent in zip(self.tokens, self.parents, strict=True):
            paths.append((token,) if parent == ROOT else (*paths[parent], token))
        return paths

    def segment_parents(self, known_tokens: int) -> list[int]:
        """Gives the `parents` of a segment in which the draft follows so many tokens. A chain needs none."""
        if self.trunk_length == len(self.tokens):
            return []
        return [*range(-1, known_tokens - 1), *(known_tokens + parent for parent in self.parents)]
