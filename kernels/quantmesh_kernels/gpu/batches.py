"""A batch as one array of integers, which one copy takes to the device."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from quantmesh_kernels.ops import PAGE, Batch


@dataclass(frozen=True)
class Inputs:
    tokens: Tensor
    positions: Tensor
    slots: Tensor  # of each token in the cache: 16 * page + position within it
    selected: Tensor
    runs: Tensor  # [run, 4]: its first row, its tokens, its first position, and where its sequence's pages begin
    pages: Tensor
    run_tokens: int  # the most in a run


class Shape(NamedTuple):
    """Batches of one shape launch the same kernels on the same addresses."""

    tokens: int
    selected: int
    runs: int
    run_tokens: int

    def view(self, words: Tensor) -> Inputs:
        sizes = (self.tokens, self.tokens, self.tokens, self.selected, 4 * self.runs)
        starts = [0, *itertools.accumulate(size + -size % 4 for size in sizes)]
        tokens, positions, slots, selected, runs = (words[at : at + n] for at, n in zip(starts, sizes, strict=False))
        return Inputs(tokens, positions, slots, selected, runs.view(-1, 4), words[starts[-1] :], self.run_tokens)


def encode(batch: Batch, run_tokens: int) -> tuple[Shape, NDArray[np.int32]]:
    """Each list begins on 16 bytes, since Triton compiles a kernel anew for each alignment of its arguments."""
    if len(batch.segments) == len(batch.tokens):
        run_tokens = 1
    positions: list[int] = []
    slots: list[int] = []
    runs: list[int] = []
    pages: list[int] = []
    for first, count, own in batch.segments:
        for at in range(0, count, run_tokens):
            runs += (len(positions) + at, min(run_tokens, count - at), first + at, len(pages))
        positions += range(first, first + count)
        slots += (own[position // PAGE] * PAGE + position % PAGE for position in range(first, first + count))
        pages += own
    lists = (batch.tokens, positions, slots, batch.selected, runs, pages)
    words = np.array(list(itertools.chain.from_iterable((*each, *[0] * (-len(each) % 4)) for each in lists)), np.int32)
    return Shape(len(batch.tokens), len(batch.selected), len(runs) // 4, run_tokens), words
