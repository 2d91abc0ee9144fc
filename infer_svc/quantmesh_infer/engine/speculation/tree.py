"""Grows one request's guesses into a tree, the likeliest first."""

import heapq
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from quantmesh_infer.engine.draft import ROOT, Draft
from quantmesh_infer.engine.speculation.drafter import Guess, Path


class Node(NamedTuple):
    path: Path
    # The index of the node that it follows, or `ROOT`.
    parent: int
    # The chance that it is accepted, along with all its ancestors.
    chance: float


def combine(proposals: Iterable[Sequence[Guess]]) -> dict[int, float]:
    """Merges several drafters' guesses at one token. Gives each token's chance.

    The drafter with the surest guess is believed. The others share only the chance that all of its guesses are wrong.
    """
    chances: dict[int, float] = {}
    for guesses in sorted(filter(None, proposals), key=lambda guesses: -guesses[0].chance):
        left = max(0.0, 1 - sum(chances.values()))
        left_to_drafter = 1 - sum(guess.chance for guess in guesses if guess.token in chances)
        share = left / left_to_drafter if left < left_to_drafter else 1.0
        for guess in guesses:
            chances.setdefault(guess.token, guess.chance * share)
    return chances


def grow(expand: Callable[[Node], dict[int, float]], min_chances: Sequence[float], may_branch: bool) -> list[Node]:
    """Gives the likeliest nodes in order, so that any first few of them are a tree.

    `expand` gives the chances of the tokens after a node. The n-th node is taken only if it is likelier than
    `min_chances[n]`, and no more are taken than there are of those.
    """
    nodes: list[Node] = []
    frontier: list[tuple[float, Path, int]] = []
    node = Node((), ROOT, 1.0)
    for min_chance in min_chances:
        if node.chance > min_chance:
            children = [
                (-node.chance * chance, (*node.path, token), len(nodes) - 1) for token, chance in expand(node).items()
            ]
            for child in children if may_branch else sorted(children)[:1]:
                heapq.heappush(frontier, child)
        if not frontier or -frontier[0][0] <= min_chance:
            break
        negated_chance, path, parent = heapq.heappop(frontier)
        node = Node(path, parent, -negated_chance)
        nodes.append(node)
    return nodes


def as_draft(nodes: Sequence[Node]) -> Draft:
    """Lays out a tree with its likeliest path as the trunk. An accepted guess off the trunk is computed again."""
    trunk = [ROOT]
    branches = []
    for index, node in enumerate(nodes):
        if node.parent == trunk[-1]:
            trunk.append(index)
        else:
            branches.append(index)
    order = [*trunk[1:], *branches]
    new_indexes = {ROOT: ROOT} | {old: new for new, old in enumerate(order)}
    return Draft([nodes[old].path[-1] for old in order], [new_indexes[nodes[old].parent] for old in order])
