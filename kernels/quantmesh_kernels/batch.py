"""What a step is given: named flat arrays. Back ends and ranks pass them on without knowing them all.

    tokens            [token]     segment after segment
    parents           [token]     the index of the token that it follows; it is left out if no segment is a tree
    positions         [segment]   of its first token
    lengths           [segment]   its number of tokens
    totals            [segment]   its sequence's length, which may reach beyond it; it is left out if none does
    selected          [row]       the indexes in `tokens` whose results are wanted
    pages.G           [page]      the page tables of cache group G, segment after segment
    page_counts.G     [segment]   the length of its table
    skipped_pages.G   [segment]   how many of the sequence's pages come before its table, and are gone
    state_sources     [segment]   the slot that holds its recurrent state, or -1 at its start
    state_slots       [segment]   the slot for its state after the step, which may be the same
    checkpoints       [token]     a further slot for the state after it, or -1; it is left out if none has one
    adapters          [segment]   the number of its adapter, or 0; it is left out if none has one
    image_rows        [token]     its row in the arrays of `Ops.overlay`, or -1; it is left out if none has one
    rope_offsets      [token]     what RoPE adds to its position; it is left out if all are zero
    span_ends         [token]     the position after its two-way span, or 0; it is left out if none is in one

Those are int32. A description may read further arrays, of float32, through `Ops.input` and `Ops.overlay`.

In a tree, a token's position is the one after its parent's, and it sees only its ancestors. The *trunk* is the tokens
from the segment's start that each follow the one before. Only their keys and values are of use after the step.

Where a device samples, the token -1 - n stands for the one that it has sampled from row n of the step before.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from quantmesh_kernels.weight import Array

Batch = Mapping[str, Array]


class PageTable(NamedTuple):
    """A sequence's pages in one cache group, in order. A sliding window may have left the first ones behind."""

    pages: Sequence[int]
    skipped: int = 0


class Segment(NamedTuple):
    """The part of one sequence that a step computes."""

    position: int  # The position of its first token.
    length: int
    tables: Sequence[PageTable]  # There is one table for each cache group.
    state: tuple[int, int] | None = None  # The slots that a recurrent state is read from and written to.
    adapter: int = 0
    prompt_length: int = 0  # It matters only where the prompt goes on beyond this part.
    # In a tree, the index within the segment of the token that each one follows. The first token has -1.
    parents: Sequence[int] = ()
    # These slots get the recurrent state as it is before each of the segment's last tokens, so those can be undone.
    checkpoints: Sequence[int] = ()


def make_batch(tokens: Iterable[int], segments: Sequence[Segment], selected: Iterable[int]) -> dict[str, Array]:
    columns: dict[str, Iterable[int]] = {
        "tokens": tokens,
        "positions": [segment.position for segment in segments],
        "lengths": [segment.length for segment in segments],
        "selected": selected,
    }
    for group, tables in enumerate(zip(*(segment.tables for segment in segments), strict=True)):
        columns[f"pages.{group}"] = itertools.chain.from_iterable(table.pages for table in tables)
        columns[f"page_counts.{group}"] = [len(table.pages) for table in tables]
        columns[f"skipped_pages.{group}"] = [table.skipped for table in tables]
    if states := [segment.state for segment in segments if segment.state]:
        columns["state_sources"], columns["state_slots"] = zip(*states, strict=True)
    if any(adapters := [segment.adapter for segment in segments]):
        columns["adapters"] = adapters
    if any(segment.prompt_length > segment.position + segment.length for segment in segments):
        columns["totals"] = [max(segment.prompt_length, segment.position + segment.length) for segment in segments]
    if any(segment.parents for segment in segments):
        columns["parents"] = _parents(segments)
    if any(segment.checkpoints for segment in segments):
        columns["checkpoints"] = _checkpoints(segments)
    return {name: np.fromiter(values, np.int32) for name, values in columns.items()}


def _parents(segments: Sequence[Segment]) -> Iterator[int]:
    first = 0
    for segment in segments:
        for parent in segment.parents or range(-1, segment.length - 1):
            yield first + parent
        first += segment.length


def _checkpoints(segments: Sequence[Segment]) -> Iterator[int]:
    for segment in segments:
        yield from itertools.repeat(-1, segment.length - len(segment.checkpoints) - 1)
        yield from segment.checkpoints
        yield -1


def token_checkpoints(batch: Batch) -> Array:
    """Gives the slot that keeps the recurrent state after each token, or -1."""
    return batch["checkpoints"] if "checkpoints" in batch else np.full(len(batch["tokens"]), -1, np.int32)


def token_positions(batch: Batch) -> Array:
    """Gives each token's position in its sequence, for a back end that runs no trees."""
    if "parents" in batch:
        raise ValueError("this back end cannot run a tree of tokens")
    lengths = batch["lengths"]
    first_rows = np.cumsum(lengths) - lengths
    positions: Array = np.arange(len(batch["tokens"])) + np.repeat(batch["positions"] - first_rows, lengths)
    return positions.astype(np.int32)


def rope_positions(batch: Batch) -> Array:
    return token_positions(batch) + batch["rope_offsets"] if "rope_offsets" in batch else token_positions(batch)


def token_totals(batch: Batch) -> Array:
    """Gives the length of each token's sequence."""
    return np.repeat(batch.get("totals", batch["positions"] + batch["lengths"]), batch["lengths"])
